"""The final validation of a model before it is written."""

from batchconv.builder import Context, Pass
from batchconv.diagnostics import ConversionError, DiagnosticError, Problem
from batchconv.ir import GetResult, Model
from batchconv.ir.dims import has_size_overflow, is_static
from batchconv.ir.node import Input, NoValue


def check_each_array(model: Model, context: Context) -> None:
    """CheckEachArray: check that the target has a kernel for every op, and that each constant's size matches its
    type.
    """
    problems, constants, count, target = [], [], 0, context.target
    for count, node in enumerate(model.walk(), 1):  # noqa: B007
        for dim in node.shape:
            if isinstance(dim, int) and dim > target.max_dimension:
                problems.append(Problem(node.origin, f"{node.type} has a dimension beyond LiteRT's 32 bits"))
        if 0 in node.shape and has_size_overflow(node.shape):
            problems.append(Problem(node.origin, f"the size of {node.type} overflows"))
        if node.constant_data is not None and is_static(node.shape):
            constants.append((node, node.shape, node.dtype.itemsize, node.constant_data.nbytes))
        elif not isinstance(node.op, Input | GetResult | NoValue):
            try:
                target.check_node(node)
            except DiagnosticError as error:
                error.hint = error.hint or target.rejection_hint
                problems.append(error.to_problem(node.origin))
    required = context.device.compute_buffer_sizes([row[1] for row in constants], [row[2] for row in constants])
    for (node, _, _, actual_bytes), expected_bytes in zip(constants, required):
        if actual_bytes != expected_bytes:
            problems.append(
                Problem(
                    node.origin, f"{node.type} requires {expected_bytes:.0f} bytes, but the buffer has {actual_bytes}"
                )
            )
    if problems:
        raise ConversionError(problems)
    context.remarks.record_applied(Pass.CHECK_EACH_ARRAY, "tensors checked", count)
