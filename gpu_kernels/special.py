"""The error functions, which NumPy lacks, with a relative error of about 1e-10."""

import functools
import math
from typing import Any

import numpy as np

_SERIES_LIMIT = 0.25  # below this, 1 - erfc(x) suffers catastrophic cancellation
_UNDERFLOW_LIMIT = 26.0  # erfc underflows in float64 slightly above this


@functools.cache
def compute_erfc_coefficients(degree: int, limit: float = _UNDERFLOW_LIMIT) -> tuple[float, ...]:
    """Return polynomial p, highest power first, with erfc(x) = t * exp(-x*x) * p(t) for t = 3 / (3 + x).

    p has the specified `degree`, and is fitted on 0 <= x <= `limit`.
    """

    def compute_scaled_erfc(t: float) -> float:
        x = 3 / t - 3
        return math.erfc(x) * math.exp(x * x) / t

    fit = np.polynomial.Chebyshev.interpolate(np.vectorize(compute_scaled_erfc), degree, domain=[3 / (3 + limit), 1])
    return tuple(fit.convert(kind=np.polynomial.Polynomial).coef[::-1].tolist())


def _evaluate_polynomial(coefficients: tuple[float, ...], x: Any) -> Any:
    total = coefficients[0] * x + coefficients[1]
    for coefficient in coefficients[2:]:
        total *= x
        total += coefficient
    return total


def erfc(xp: Any, values: Any) -> Any:
    x = xp.abs(values.astype(np.float64))
    t = 3 / (3 + x)
    tail = t * xp.exp(-x * x) * _evaluate_polynomial(compute_erfc_coefficients(14), t)
    return xp.where(values < 0, 2 - tail, tail).astype(values.dtype)


def erf(xp: Any, values: Any) -> Any:
    x = values.astype(np.float64)
    series = tuple(2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(5, -1, -1))
    return xp.where(xp.abs(x) < _SERIES_LIMIT, x * _evaluate_polynomial(series, x * x), 1 - erfc(xp, x)).astype(
        values.dtype
    )
