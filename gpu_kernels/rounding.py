"""Weight rounding on NumPy or CuPy that makes the rounding errors cancel in the layer's output."""

from gpu_kernels.table import Array, ArrayModule

_BLOCK_SIZE = 64
_DAMPING = 0.02


def round_compensating(xp: ArrayModule, levels: Array, inputs: Array, minimum: Array, maximum: Array) -> Array:
    """Round `levels`, [groups, in, out], using calibration `inputs`, [rows, groups, in].

    Each weight's error is propagated to the unrounded weights according to the correlation of their inputs (GPTQ and
    LDLQ). Inputs are processed in blocks, which keeps the cost linear in the number of weights.
    """
    groups, depth, width = levels.shape
    block_count = -(-depth // _BLOCK_SIZE)
    block_size = -(-depth // block_count)
    if padding := block_count * block_size - depth:
        levels, inputs = xp.pad(levels, [(0, 0), (0, padding), (0, 0)]), xp.pad(inputs, [(0, 0), (0, 0), (0, padding)])
    feedback = _compute_error_feedback(xp, inputs.reshape(len(inputs), groups * block_count, block_size))
    exact = xp.ascontiguousarray(levels).reshape(groups * block_count, block_size, width)
    errors, rounded = xp.empty_like(exact), xp.empty_like(exact)
    for row in range(block_size):
        compensated = exact[:, row] + (feedback[:, row : row + 1, :row] @ errors[:, :row])[:, 0] if row else exact[:, 0]
        rounded[:, row] = xp.rint(compensated).clip(minimum, maximum)
        errors[:, row] = exact[:, row] - rounded[:, row]
    return rounded.reshape(groups, block_count * block_size, width)[:, :depth]


def _compute_error_feedback(xp: ArrayModule, inputs: Array) -> Array:
    """Return the fraction of each weight's error that each later weight compensates, as [blocks, to, from]."""
    rows, _, block_size = inputs.shape
    # Bias correction compensates for the mean, so it is subtracted.
    centred = (inputs - inputs.mean(0)).transpose(1, 0, 2)
    centred = centred / xp.maximum(xp.abs(centred).max((1, 2), keepdims=True), 1e-30)
    covariance = (centred.transpose(0, 2, 1) @ centred).astype(xp.float64)
    diagonal = xp.arange(block_size)
    variances = covariance[:, diagonal, diagonal]
    # Shrink towards the diagonal: correlations estimated from few rows are mostly sampling noise.
    covariance[:, diagonal, diagonal] += (
        variances * (block_size / rows) + _DAMPING * variances.mean(1, keepdims=True) + 1e-9
    )
    upper = xp.linalg.cholesky(covariance[:, ::-1, ::-1])[:, ::-1, ::-1]
    return xp.ascontiguousarray((upper / upper[:, diagonal, diagonal][:, None]).transpose(0, 2, 1), xp.float32)


def round_balanced(xp: ArrayModule, levels: Array) -> Array:
    """Round `levels`, [out, taps, in], without calibration data, so that errors sum to near zero per window and row.

    Neighbouring pixels are correlated and most activations are positive, so those sums dominate the output error.
    The weights with the largest rounding errors are rounded in the opposite direction (SQuant).
    """
    rounded = xp.rint(levels)
    if levels.shape[1] > 1:
        rounded -= _compute_corrections(xp, (rounded - levels).swapaxes(1, 2)).swapaxes(1, 2)
        # Each window may flip one more weight to balance the row: that with the largest error of the window sum's sign.
        errors = rounded - levels
        sums = errors.sum(1)
        is_candidate = (errors * xp.sign(sums)[:, None]).argmax(1)[:, None] == xp.arange(levels.shape[1])[:, None]
        return rounded - is_candidate * _compute_corrections(xp, sums)[:, None]
    return rounded - _compute_corrections(xp, rounded - levels)


def _compute_corrections(xp: ArrayModule, errors: Array) -> Array:
    """Return 1 or -1 for the `errors` along the last axis to flip by one step so that their sum cancels, else 0."""
    excess = xp.rint(errors.sum(-1, keepdims=True))
    aligned_errors = errors * xp.sign(excess)
    threshold = xp.take_along_axis(xp.sort(aligned_errors, -1), -xp.abs(excess).astype(xp.int64), -1)
    # Among tied errors, flip only as many as needed.
    is_tied = aligned_errors == threshold
    is_flipped = (aligned_errors > threshold) | (
        is_tied & (is_tied.cumsum(-1) <= xp.abs(excess) - (aligned_errors > threshold).sum(-1, keepdims=True))
    )
    return is_flipped * xp.sign(excess)
