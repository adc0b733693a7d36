"""Inverses, solves and determinants, for small matrices."""

from collections.abc import Sequence
from typing import Any

from lanewise._aten.operands import apply, filled, positions
from lanewise._aten.pairs import Complex
from lanewise._aten.registry import translates, translates_complex
from lanewise._aten.translator import Translator
from lanewise._aten.views import cut, join, transpose
from lanewise._graph import Dim, Value

_SINGULAR = "a matrix is singular"
_INDEFINITE = "a matrix is not positive definite"


def _flipped(t: Translator, x: Value, flips: bool = True) -> Value:
    return transpose(t, x, -1, -2) if flips else x


def _require_success(t: Translator, info: Value, failure: str) -> None:
    t.require_all(apply(t, "eq", info, 0), f"{t.name[-100:]}: {failure}")


def _solve_over(
    t: Translator, batch: Sequence[Dim], a: Value, b: Value, fn: str = "general"
) -> list[Value]:
    return t.nodes("solve", 2, *(t.broadcast(x, [*batch, *x.shape[-2:]]) for x in (a, b)), fn=fn)


def _identity(t: Translator, like: Value) -> Value:
    rows, columns = (positions(t, like, like.rank - axis) for axis in (2, 1))
    return t.cast(t.binary("eq", rows, columns), like.dtype)


@translates("aten.linalg_inv_ex")
def _inverse_ex(t: Translator, a: Value, checks: bool) -> list[Value]:
    info, inverse = _solve_over(t, a.shape[:-2], a, _identity(t, a))
    if checks:
        _require_success(t, info, _SINGULAR)
    return [inverse, info]


@translates("aten.linalg_inv", "aten.inverse")
def _inverse(t: Translator, a: Value) -> Value:
    return _inverse_ex(t, a, checks=True)[0]


def _holds_vectors(t: Translator, a: Value) -> bool:
    """Torch has decided, by the shapes, and its result shows how."""
    return len(t.shape) < a.rank


@translates("aten.linalg_solve_ex")
def _solve_ex(t: Translator, a: Value, b: Value, left: bool, checks: bool) -> list[Value]:
    vectors = _holds_vectors(t, a)
    batch = t.shape[: -1 if vectors else -2]
    b = t.reshape(b, [*b.shape, 1]) if vectors else _flipped(t, b, not left)
    a = _flipped(t, a, not left)
    info, x = _solve_over(t, batch, a, b)
    if info.shape != a.shape[:-2]:
        info, _ = _solve_over(t, a.shape[:-2], a, filled(t, 0, a.dtype, [a.shape[-1], 0]))
    if checks:
        _require_success(t, info, _SINGULAR)
    return [t.reshape(x, t.shape) if vectors else _flipped(t, x, not left), info]


@translates("aten.linalg_solve")
def _solve(t: Translator, a: Value, b: Value, left: bool) -> Value:
    return _solve_ex(t, a, b, left, checks=True)[0]


@translates("aten._linalg_solve_ex")
def _solve_with_factors(t: Translator, *arguments: Any) -> list[Value | None]:
    x, info = _solve_ex(t, *arguments)
    return [x, None, None, info]


def _as_real_matrix(t: Translator, a: Complex) -> Value:
    """The real matrix that acts on a vector's real part with its imaginary part below it."""
    rows = [[a.re, t.unary("neg", a.im)], [a.im, a.re]]
    return join(t, [join(t, row, a.re.rank - 1) for row in rows], a.re.rank - 2)


@translates_complex("aten.linalg_solve")
def _solve_complex(t: Translator, a: Complex, b: Complex, left: bool) -> Complex:
    vectors, size = _holds_vectors(t, a.re), a.shape[-1]
    a = Complex(_flipped(t, a.re, not left), _flipped(t, a.im, not left))
    sides = [
        t.reshape(x, [*x.shape, 1]) if vectors else _flipped(t, x, not left) for x in (b.re, b.im)
    ]
    batch = t.shape[: -1 if vectors else -2]
    info, both = _solve_over(t, batch, _as_real_matrix(t, a), join(t, sides, sides[0].rank - 2))
    _require_success(t, info, _SINGULAR)
    parts = (_flipped(t, cut(t, both, len(batch), i * size, size), not left) for i in range(2))
    return Complex(*(t.reshape(part, t.shape) for part in parts))


@translates_complex("aten.linalg_inv", "aten.inverse")
def _inverse_complex(t: Translator, a: Complex) -> Complex:
    ones = _identity(t, a.re)
    return _solve_complex(t, a, Complex(ones, filled(t, 0, ones.dtype, ones.shape)), left=True)


@translates("aten.linalg_solve_triangular")
def _solve_triangular(
    t: Translator, a: Value, b: Value, upper: bool, left: bool, unit: bool
) -> Value:
    fn = "unit_" * unit + ("upper" if upper == left else "lower")
    _, x = _solve_over(t, t.shape[:-2], _flipped(t, a, not left), _flipped(t, b, not left), fn)
    return _flipped(t, x, not left)


@translates("aten._linalg_check_errors")
def _check_errors(t: Translator, info: Value, operator: str, is_matrix: bool) -> None:
    _require_success(t, info, _INDEFINITE if "cholesky" in operator else _SINGULAR)


@translates("aten.linalg_det", "aten.det")
def _determinant(t: Translator, a: Value) -> Value:
    return t.nodes("determinant", 2, a)[0]


@translates("aten._linalg_det")
def _determinant_with_factors(t: Translator, a: Value) -> list[Value | None]:
    return [_determinant(t, a), None, None]


@translates("aten.linalg_slogdet", "aten.slogdet")
def _sign_and_logarithm(t: Translator, a: Value) -> list[Value]:
    return t.nodes("determinant", 2, a, log=True)[::-1]


@translates("aten._linalg_slogdet")
def _sign_and_logarithm_with_factors(t: Translator, a: Value) -> list[Value | None]:
    return [*_sign_and_logarithm(t, a), None, None]


@translates("aten.linalg_cholesky_ex")
def _cholesky_ex(t: Translator, a: Value, upper: bool, checks: bool) -> list[Value]:
    info, factor = t.nodes("cholesky", 2, _flipped(t, a, upper))
    if checks:
        _require_success(t, info, _INDEFINITE)
    return [_flipped(t, factor, upper), info]


@translates("aten.linalg_cholesky")
def _cholesky(t: Translator, a: Value, upper: bool) -> Value:
    return _cholesky_ex(t, a, upper, checks=True)[0]


@translates("aten.cholesky_solve")
def _cholesky_solve(t: Translator, b: Value, factor: Value, upper: bool) -> Value:
    lower = _flipped(t, factor, upper)
    _, halfway = _solve_over(t, t.shape[:-2], lower, b, "lower")
    return _solve_over(t, t.shape[:-2], _flipped(t, lower), halfway, "upper")[1]


@translates("aten.cholesky_inverse")
def _cholesky_inverse(t: Translator, factor: Value, upper: bool) -> Value:
    lower = _flipped(t, factor, upper)
    info, inverse = _solve_over(t, t.shape[:-2], lower, _identity(t, lower), "lower")
    _require_success(t, info, _SINGULAR)
    return _solve_over(t, t.shape[:-2], _flipped(t, lower), inverse, "upper")[1]
