"""Complex numbers, which [many other operators](#complex-numbers) take too."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from lanewise._aten.operands import apply, choose, filled, finish
from lanewise._aten.pairs import Complex, joined
from lanewise._aten.reductions import Dims, vector_norm
from lanewise._aten.registry import translates, translates_complex
from lanewise._aten.translator import Operand, Translator
from lanewise._graph import DType, Number, Value

Either: TypeAlias = Complex | complex | Operand

_MOST_SQUARINGS = 6  # a whole power beyond 2^this goes by way of the logarithm


def _overloads(*names: str) -> list[str]:
    return [f"aten.{name}.{overload}" for name in names for overload in ("Tensor", "Scalar")]


def _is_real(x: Either) -> bool:
    return not isinstance(x, Complex | complex)


def _real(x: Either) -> Operand:
    return x.re if isinstance(x, Complex) else x.real if isinstance(x, complex) else x


def _imaginary(t: Translator, x: Either) -> Operand:
    if isinstance(x, Value):
        return filled(t, 0, x.dtype, x.shape)
    return x.im if isinstance(x, Complex) else x.imag if isinstance(x, complex) else 0


def as_complex(t: Translator, x: Either, dtype: DType | None = None) -> Complex:
    """With parts of `dtype`, or of the result's type."""
    dtype = t.dtype if dtype is None else dtype
    return Complex(t.tensor(_real(x), dtype), t.tensor(_imaginary(t, x), dtype))


def _each(function: Callable[[Value], Value], z: Complex) -> Complex:
    return Complex(function(z.re), function(z.im))


def _filling(t: Translator, z: Complex) -> Complex:
    return _each(lambda part: t.broadcast(part, t.shape), z)


# Between real and complex.


@translates("aten.view_as_real", takes_complex=True)
def _view_as_real(t: Translator, z: Complex) -> Value:
    return joined(t, z)


@translates("aten.view_as_complex", takes_complex=True)
def _view_as_complex(t: Translator, pairs: Value) -> Value:
    return pairs


@translates("aten.complex", takes_complex=True)
def _complex(t: Translator, re: Value, im: Value) -> Complex:
    return _filling(t, Complex(re, im))


@translates("aten.polar", takes_complex=True)
def _polar(t: Translator, magnitude: Value, angle: Value) -> Complex:
    return Complex(*(t.binary("mul", magnitude, t.unary(fn, angle)) for fn in ("cos", "sin")))


@translates("aten.real", takes_complex=True)
def _real_part(t: Translator, z: Complex | Value) -> Operand:
    return _real(z)


@translates("aten.imag", takes_complex=True)
def _imaginary_part(t: Translator, z: Complex) -> Value:
    return z.im


@translates(
    *("aten.conj", "aten._conj", "aten.conj_physical", "aten._conj_physical"), takes_complex=True
)
def conjugate(t: Translator, z: Complex | Value) -> Complex | Value:
    return Complex(z.re, t.unary("neg", z.im)) if isinstance(z, Complex) else z


@translates("aten._neg_view", takes_complex=True)
def _negated(t: Translator, z: Complex | Value) -> Complex | Value:
    negate = functools.partial(t.unary, "neg")
    return _each(negate, z) if isinstance(z, Complex) else negate(z)


@translates("aten.angle", takes_complex=True)
def _angle(t: Translator, z: Complex | Value) -> Value:
    if isinstance(z, Complex):
        return t.binary("atan2", z.im, z.re)
    x = t.cast(z, t.dtype)
    angle = choose(t, apply(t, "lt", x, 0), math.pi, 0, t.dtype)
    return choose(t, t.unary("isnan", x), x, angle, t.dtype)


@translates_complex("aten.abs")
def _abs(t: Translator, z: Complex) -> Value:
    return t.binary("hypot", z.re, z.im)


@translates_complex("aten.view.dtype")
def _reinterpret(t: Translator, x: Complex | Value, dtype: DType) -> Value:
    if isinstance(x, Complex):
        x = t.reshape(joined(t, x), [*x.shape[:-1], 2 * (x.shape[-1] if x.shape else 1)])
    result = t.node("reinterpret", t.reshape(x, x.shape or [1]), dtype=dtype)
    return t.reshape(result, [*t.shape, *[2] * t.results[0].is_complex()])


@translates_complex(
    *("aten.to.dtype", "aten.to.dtype_layout", "aten.to.device", "aten.to.other", "aten.type_as"),
    *("aten._to_copy", "dim_order_ops._to_dim_order_copy", "prims.convert_element_type"),
    "aten.scalar_tensor",
)
def _convert(t: Translator, x: Either, *_: object) -> Complex | Value:
    if t.results[0].is_complex():
        return as_complex(t, x)
    z = as_complex(t, x)
    return t.binary("or", z.re, z.im) if t.dtype == DType.BOOL else z.re


@translates_complex("aten.copy")
def _copy(t: Translator, destination: object, source: Either) -> Complex | Value:
    result = _convert(t, source)
    return _filling(t, result) if isinstance(result, Complex) else t.broadcast(result, t.shape)


@translates_complex("aten.ones", "aten.ones_like", "aten.new_ones")
def _ones(t: Translator, *_: object) -> Complex:
    return _filling(t, as_complex(t, 1))


# Operators that treat the two parts alike.


def _by_parts(name: str, data: Sequence[int], t: Translator, *arguments: Any) -> Any:
    """`data` are the positions of the arguments that hold the numbers."""

    def translate(part: Callable[[Either], Operand]) -> Any:
        def taken(x: Any) -> Any:
            return list(map(taken, x)) if isinstance(x, list) else x if x is None else part(x)

        given = [taken(x) if i in data or not _is_real(x) else x for i, x in enumerate(arguments)]
        return t.call(name, *given)

    if not all(result.is_complex() for result in t.results):
        return translate(_real)  # a sum as a real type, or zeros like a complex tensor
    re, im = translate(_real), translate(functools.partial(_imaginary, t))
    if re is NotImplemented:
        return re
    return list(map(Complex, re, im)) if isinstance(re, list) else Complex(re, im)


_BY_PARTS = {
    (0,): """
        view _unsafe_view reshape _reshape_alias view_as reshape_as flatten.using_ints unflatten.int
        unsqueeze squeeze squeeze.dim squeeze.dims expand expand_as broadcast_to permute
        transpose.int t numpy_T slice.Tensor narrow select.int split.Tensor split.sizes
        split_with_sizes chunk unbind.int cat concat concatenate stack repeat tile
        repeat_interleave.self_int flip roll as_strided unfold diagonal tril triu clone contiguous
        alias detach lift_fresh resolve_conj resolve_neg index_select take gather index.Tensor
        _unsafe_index.Tensor embedding neg sum sum.dim_IntList mean mean.dim cumsum zeros zeros_like
        new_zeros zero empty.memory_format empty_like new_empty empty_strided new_empty_strided
        empty_permuted reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d
        replication_pad2d replication_pad3d dim_order_ops._clone_dim_order prims.squeeze
        dim_order_ops._empty_dim_order prims.split_dim prims.collapse_view prims.view_of
        prims.broadcast_in_dim prims.transpose prims.rev dropout feature_dropout
    """,
    (1,): "full full_like fill.Scalar fill.Tensor",
    (2,): "new_full",
    (0, 1): "slice_scatter select_scatter diagonal_scatter",
    (0, 2): """
        constant_pad_nd masked_fill.Scalar masked_fill.Tensor masked_scatter index_put
        _unsafe_index_put put
    """,
    (0, 3): """
        pad index_copy index_fill.int_Scalar index_fill.int_Tensor scatter.src scatter.value
        scatter_add
    """,
    (1, 2): "where.self where.ScalarSelf where.ScalarOther where.Scalar",
}
for _data, _names in _BY_PARTS.items():
    for _name in _names.split():
        _name = _name if _name.startswith(("prims.", "dim_order_ops.")) else f"aten.{_name}"
        translates_complex(_name)(functools.partial(_by_parts, _name, _data))


@translates_complex("aten.index_add")
def _index_add(
    t: Translator, x: Complex, dim: int, indices: Value, source: Complex, alpha: Either
) -> Any:
    return _by_parts("aten.index_add", (0, 3), t, x, dim, indices, _scaled(t, source, alpha), 1)


# Arithmetic.


def _bilinear(
    t: Translator, times: Callable[[Value, Value], Value], a: Either, b: Either
) -> Complex:
    x, y = as_complex(t, a), as_complex(t, b)
    if _is_real(a):
        return _each(lambda part: times(x.re, part), y)
    if _is_real(b):
        return _each(lambda part: times(part, y.re), x)
    return Complex(
        t.binary("sub", times(x.re, y.re), times(x.im, y.im)),
        t.binary("add", times(x.re, y.im), times(x.im, y.re)),
    )


@translates_complex(*_overloads("mul", "multiply"))
def _mul(t: Translator, a: Either, b: Either) -> Complex:
    return _bilinear(t, functools.partial(t.binary, "mul"), a, b)


def _scaled(t: Translator, x: Either, factor: Either) -> Either:
    return x if factor == 1 else _mul(t, x, factor)


def _sum(fn: str, t: Translator, a: Either, b: Either, alpha: Either = 1) -> Complex:
    x, y = as_complex(t, a), as_complex(t, _scaled(t, b, alpha))
    return Complex(t.binary(fn, x.re, y.re), t.binary(fn, x.im, y.im))


translates_complex(*_overloads("add"))(functools.partial(_sum, "add"))
translates_complex(*_overloads("sub"))(functools.partial(_sum, "sub"))


@translates_complex(*_overloads("rsub"))
def _rsub(t: Translator, a: Either, b: Either, alpha: Either) -> Complex:
    return _sum("sub", t, b, a, alpha)


@translates_complex(*_overloads("div", "true_divide"), "aten.div.Tensor_mode")
def _div(t: Translator, a: Either, b: Either, mode: None = None) -> Complex:
    """The divisor's conjugate is first scaled by its larger part, so that no square overflows."""
    y = as_complex(t, b)
    if _is_real(b):
        return _each(lambda part: t.binary("div", part, y.re), as_complex(t, a))
    is_flat = t.binary("ge", t.unary("abs", y.re), t.unary("abs", y.im))
    larger, smaller = (choose(t, is_flat, p, q, t.dtype) for p, q in ((y.re, y.im), (y.im, y.re)))
    ratio = choose(t, apply(t, "eq", larger, 0), 0, t.binary("div", smaller, larger), t.dtype)
    across, up = (choose(t, is_flat, p, q, t.dtype) for p, q in ((1, ratio), (ratio, 1)))
    divisor = t.binary("add", larger, t.binary("mul", smaller, ratio))
    return _div(t, _mul(t, a, Complex(across, t.unary("neg", up))), divisor)


@translates_complex("aten.reciprocal")
def _reciprocal(t: Translator, z: Complex) -> Complex:
    return _div(t, 1, z)


@translates_complex("aten.sgn")
def _sgn(t: Translator, z: Complex) -> Complex:
    magnitude = _abs(t, z)
    return _div(t, z, choose(t, apply(t, "eq", magnitude, 0), 1, magnitude, t.dtype))


@translates_complex("aten.exp")
def _exp(t: Translator, z: Complex) -> Complex:
    return _polar(t, t.unary("exp", z.re), z.im)


@translates_complex("aten.log")
def _log(t: Translator, z: Complex) -> Complex:
    return Complex(t.unary("log", _abs(t, z)), _angle(t, z))


def _log_to_base(base: int, t: Translator, z: Complex) -> Complex:
    return _div(t, _log(t, z), math.log(base))


translates_complex("aten.log2")(functools.partial(_log_to_base, 2))
translates_complex("aten.log10")(functools.partial(_log_to_base, 10))


@translates_complex("aten.sqrt")
def _sqrt(t: Translator, z: Complex) -> Complex:
    halves = (apply(t, "mul", x, 0.5) for x in (t.unary("abs", z.re), _abs(t, z)))
    larger = t.unary("sqrt", t.binary("add", *halves))
    smaller = t.binary("div", t.unary("abs", z.im), apply(t, "mul", larger, 2))
    smaller = choose(t, apply(t, "eq", larger, 0), 0, smaller, t.dtype)
    is_left = apply(t, "lt", z.re, 0)
    re, im = (choose(t, is_left, p, q, t.dtype) for p, q in ((smaller, larger), (larger, smaller)))
    return Complex(re, t.binary("copysign", im, z.im))


@translates_complex("aten.rsqrt")
def _rsqrt(t: Translator, z: Complex) -> Complex:
    return _reciprocal(t, _sqrt(t, z))


def _hyperbolic(fn: str, t: Translator, z: Complex) -> Complex:
    if fn == "tanh":  # in this form nothing overflows
        a, b = t.unary("tanh", z.re), t.unary("tan", z.im)
        return _div(
            t, Complex(a, b), Complex(filled(t, 1, a.dtype, a.shape), t.binary("mul", a, b))
        )
    other = "cosh" if fn == "sinh" else "sinh"
    return Complex(
        t.binary("mul", t.unary(fn, z.re), t.unary("cos", z.im)),
        t.binary("mul", t.unary(other, z.re), t.unary("sin", z.im)),
    )


def _trigonometric(fn: str, t: Translator, z: Complex) -> Complex:
    """cos z = cosh iz, sin z = -i sinh iz, and tan z = -i tanh iz."""
    w = _hyperbolic(f"{fn}h", t, Complex(t.unary("neg", z.im), z.re))
    return w if fn == "cos" else Complex(w.im, t.unary("neg", w.re))


for _name in ("sin", "cos", "tan"):
    translates_complex(f"aten.{_name}")(functools.partial(_trigonometric, _name))
    translates_complex(f"aten.{_name}h")(functools.partial(_hyperbolic, f"{_name}h"))


def _whole_power(t: Translator, z: Complex, exponent: int) -> Complex:
    if exponent < 0:
        return _reciprocal(t, _whole_power(t, z, -exponent))
    if exponent <= 1:
        return z if exponent else _ones(t)
    even = _whole_power(t, _mul(t, z, z), exponent // 2)
    return _mul(t, even, z) if exponent % 2 else even


@translates_complex("aten.pow.Tensor_Scalar", "aten.pow.Tensor_Tensor", "aten.pow.Scalar")
def _pow(t: Translator, base: Either, exponent: Either) -> Complex:
    z = as_complex(t, base)
    if isinstance(exponent, Number) and exponent % 1 == 0 and abs(exponent) <= 2**_MOST_SQUARINGS:
        return _whole_power(t, z, int(exponent))
    if exponent == 0.5:
        return _sqrt(t, z)
    logarithm = _mul(t, _log(t, z), exponent)
    # A base of zero has no angle, and its logarithm's infinity would make one of NaN.
    angle = choose(t, apply(t, "eq", logarithm.re, -math.inf), 0, logarithm.im, t.dtype)
    return _exp(t, Complex(logarithm.re, angle))


@translates_complex("aten.square")
def _square(t: Translator, z: Complex) -> Complex:
    return _mul(t, z, z)


def _comparison(fn: str, both: str, t: Translator, a: Either, b: Either) -> Value:
    dtype = t.promoted(_real(a), _real(b))
    x, y = as_complex(t, a, dtype), as_complex(t, b, dtype)
    return t.binary(both, t.binary(fn, x.re, y.re), t.binary(fn, x.im, y.im))


translates_complex(*_overloads("eq"))(functools.partial(_comparison, "eq", "and"))
translates_complex(*_overloads("ne"))(functools.partial(_comparison, "ne", "or"))


def _test(fn: str, t: Translator, z: Complex) -> Value:
    return t.binary("or", t.unary(fn, z.re), t.unary(fn, z.im))


translates_complex("aten.isnan")(functools.partial(_test, "isnan"))
translates_complex("aten.isinf")(functools.partial(_test, "isinf"))


@translates_complex("aten.linalg_vector_norm")
def _vector_norm(t: Translator, x: Either, order: Number, dims: Dims, *_: object) -> Value:
    return finish(t, vector_norm(t, _abs(t, as_complex(t, x)), order, dims))


# Products, as four real ones.


@translates_complex("aten.matmul", "aten.mm", "aten.bmm", "aten.mv", "aten.dot")
def _matmul(t: Translator, a: Complex, b: Complex) -> Complex:
    return _bilinear(t, functools.partial(t.call, "aten.matmul"), a, b)


@translates_complex("aten.vdot")
def _vdot(t: Translator, a: Complex, b: Complex) -> Complex:
    return _matmul(t, as_complex(t, conjugate(t, a)), b)


@translates_complex("aten.addmm", "aten.baddbmm", "aten.addmv")
def _add_product(
    t: Translator, x: Complex, a: Complex, b: Complex, beta: Either, alpha: Either
) -> Either:
    result = _scaled(t, _matmul(t, a, b), alpha)
    return result if beta == 0 else _sum("add", t, result, x, beta)


def _layer(name: str, t: Translator, x: Complex, weight: Complex, bias: Any, *rest: Any) -> Complex:
    result = _bilinear(t, lambda a, b: t.call(name, a, b, None, *rest), x, weight)
    if bias is None:
        return result
    spatial = [1] * (len(weight.shape) - 2)
    return _sum("add", t, result, _each(lambda v: t.reshape(v, [*v.shape, *spatial]), bias))


for _name in (
    *("linear", "convolution", "conv1d", "conv2d", "conv3d", "conv_transpose1d"),
    *("conv1d.padding", "conv2d.padding", "conv3d.padding"),
    *("conv_transpose2d.input", "conv_transpose3d.input"),
):
    translates_complex(f"aten.{_name}")(functools.partial(_layer, f"aten.{_name}"))
