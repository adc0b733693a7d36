"""Fourier transforms, spectrograms and their windows."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from lanewise._aten.complex_numbers import as_complex
from lanewise._aten.operands import apply, axis_of, filled, product
from lanewise._aten.pairs import Complex, joined, split
from lanewise._aten.reductions import reduce
from lanewise._aten.registry import Unsupported, translates
from lanewise._aten.short_slices import too_small
from lanewise._aten.translator import Translator
from lanewise._aten.views import cut, transpose
from lanewise._compat import disable_current_modes
from lanewise._graph import Dim, Value

# The op's `norm`, which is also that of ATen's _fft operators.
_UNSCALED, _BY_ROOT, _BY_LENGTH = range(3)
_LEAST_OVERLAP = 1e-11  # of istft's squared windows, in eager


def _transform(
    t: Translator, kind: str, x: Complex | Value, lengths: dict[int, Dim], inverse: bool, norm: int
) -> Value:
    """Along each axis of `lengths`. `kind` is that of the last, and the others are complex."""
    y = t.tensor(x, t.dtype) if kind == "real" else joined(t, as_complex(t, x))  # type: ignore[arg-type]
    axes = list(lengths)
    for axis in axes if kind == "hermitian" else axes[::-1]:
        fn = kind if axis == axes[-1] else "complex"
        y = t.node("fft", y, fn=fn, axis=axis, length=lengths[axis], inverse=inverse, norm=norm)
    return y


def _result_lengths(t: Translator, dims: Sequence[int]) -> dict[int, Dim]:
    shape = t.shape
    return {dim % len(shape): shape[dim] for dim in dims}


@translates("aten._fft_c2c", takes_complex=True)
def _c2c(t: Translator, x: Complex, dims: Sequence[int], norm: int, forward: bool) -> Value:
    return _transform(t, "complex", x, _result_lengths(t, dims), not forward, norm)


@translates("aten._fft_r2c", takes_complex=True)
def _r2c(t: Translator, x: Value, dims: Sequence[int], norm: int, onesided: bool) -> Value:
    lengths = {axis_of(x, dim): x.shape[dim] for dim in dims}
    return _transform(t, "real" if onesided else "complex", x, lengths, False, norm)


@translates("aten._fft_c2r", takes_complex=True)
def _c2r(t: Translator, x: Complex, dims: Sequence[int], norm: int, length: Dim) -> Value:
    return _transform(t, "hermitian", x, _result_lengths(t, dims), True, norm)


def _over_axes(
    kind: str,
    inverse: bool,
    t: Translator,
    x: Complex | Value,
    sizes: Sequence[Dim] | None,
    dims: Sequence[int] | None,
    mode: str | None,
) -> Value:
    dims = range(-len(x.shape if sizes is None else sizes), 0) if dims is None else dims
    lengths = _result_lengths(t, dims)
    if kind == "real":
        given = sizes[-1] if sizes else -1
        lengths[dims[-1] % len(x.shape)] = x.shape[dims[-1]] if given == -1 else given
    is_scaled = (mode == "forward") != inverse
    norm = _BY_ROOT if mode == "ortho" else _BY_LENGTH if is_scaled else _UNSCALED
    return _transform(t, kind, x, lengths, inverse, norm)


def _over_axis(
    kind: str, inverse: bool, t: Translator, x: Value, size: Dim | None, dim: int, mode: str | None
) -> Value:
    return _over_axes(kind, inverse, t, x, None if size is None else [size], [dim], mode)


for _name, _how in {
    "fft": ("complex", False),
    "ifft": ("complex", True),
    "rfft": ("real", False),
    "ihfft": ("real", True),
    "hfft": ("hermitian", False),
    "irfft": ("hermitian", True),
}.items():
    translates(f"aten.fft_{_name}", takes_complex=True)(functools.partial(_over_axis, *_how))
    translates(f"aten.fft_{_name}2", f"aten.fft_{_name}n", takes_complex=True)(
        functools.partial(_over_axes, *_how)
    )


def _shift(extra: int, t: Translator, x: Complex | Value, dims: Sequence[int] | None) -> Any:
    if isinstance(x, Complex):
        return Complex(_shift(extra, t, x.re, dims), _shift(extra, t, x.im, dims))
    dims = list(range(x.rank) if dims is None else dims)
    return t.call("aten.roll", x, [(x.shape[d] + extra) // 2 for d in dims], dims) if dims else x


translates("aten.fft_fftshift", takes_complex=True)(functools.partial(_shift, 0))
translates("aten.fft_ifftshift", takes_complex=True)(functools.partial(_shift, 1))


def _table(function: Any, t: Translator, *arguments: Any) -> Value:
    """Its arguments are all fixed numbers, so it is a constant."""
    with disable_current_modes():
        return t.constant(function(*arguments[:-1], dtype=t.results[0].dtype))


for _name, _variants in {
    "fft_fftfreq": [],
    "fft_rfftfreq": [],
    "bartlett_window": ["periodic"],
    "blackman_window": ["periodic"],
    "hamming_window": ["periodic", "periodic_alpha", "periodic_alpha_beta"],
    "hann_window": ["periodic"],
    "kaiser_window": ["periodic", "beta"],
}.items():
    translates(*(f"aten.{_name}.{variant}" for variant in ("default", *_variants)))(
        functools.partial(_table, getattr(torch.ops.aten, _name))
    )


def _pad_axis(t: Translator, x: Value, axis: int, before: Dim, after: Dim) -> Value:
    amounts = [[amount if i == axis else 0 for i in range(x.rank)] for amount in (before, after)]
    return t.node("pad", x, None, fn="constant", before=amounts[0], after=amounts[1])


def _frame_window(t: Translator, window: Value | None, width: int | None, length: int) -> Value:
    """A window that is shorter than a frame lies in its middle."""
    width = width or length
    window = filled(t, 1, t.dtype, [width]) if window is None else t.cast(window, t.dtype)
    return _pad_axis(t, window, 0, (length - width) // 2, (length - width + 1) // 2)


@translates("aten.stft", takes_complex=True)
def _stft(
    t: Translator,
    x: Complex | Value,
    length: int,
    hop: int | None,
    width: int | None,
    window: Complex | Value | None,
    normalized: bool,
    onesided: bool | None,
    returns_complex: bool | None,
    aligned: bool | None,
) -> Any:
    if isinstance(x, Complex) or isinstance(window, Complex) or onesided is False or aligned:
        return NotImplemented
    hop, samples = hop or length // 4, x.shape[-1]
    t.require("le", length, samples, too_small(t, "has room for a frame"))
    shape = [*x.shape[:-1], (samples - length) // hop + 1, length]
    strides = [samples, hop, 1][-len(shape) :]
    frames = t.node("restride", t.cast(x, t.dtype), shape=shape, strides=strides)
    spectra = t.node(
        "fft",
        frames,
        _frame_window(t, window, width, length),
        fn="real",
        axis=x.rank,
        length=length,
        norm=_BY_ROOT if normalized else _UNSCALED,
    )
    return transpose(t, spectra, -2, -3)


def _overlap_add(t: Translator, frames: Value, hop: int) -> Value:
    """From [batch, frames, length] to [batch, samples], rounded up to whole hops."""
    batch, count, length = frames.shape
    hops = -(-int(length) // hop)
    before, after = [0, hops - 1, 0], [0, hops - 1, hops * hop - length]
    padded = t.node("pad", frames, None, fn="constant", before=before, after=after)
    # Each hop of the result sums one hop from each of the frames over it, the earliest's last.
    pieces = t.node(
        "restride",
        padded,
        shape=[batch, count + hops - 1, hops, hop],
        strides=[product(padded.shape[1:]), hops * hop, (hops - 1) * hop, 1],
        offset=(hops - 1) * hop,
    )
    return t.reshape(reduce(t, "sum", pieces, 2), [batch, (count + hops - 1) * hop])


@translates("aten.istft", takes_complex=True)
def _istft(
    t: Translator,
    z: Complex,
    length: int,
    hop: int | None,
    width: int | None,
    window: Complex | Value | None,
    centred: bool,
    normalized: bool,
    onesided: bool | None,
    wanted: int | None,
    returns_complex: bool,
) -> Complex | Value:
    if isinstance(window, Complex):
        raise Unsupported("Lanewise has no such operator on complex numbers", "use a real window")
    hop, weights = hop or length // 4, _frame_window(t, window, width, length)
    bins, count = z.shape[-2:]
    spectra = t.reshape(t.cast(joined(t, z), t.dtype), [product(z.shape[:-2]), bins, count, 2])
    spectra, norm = transpose(t, spectra, 1, 2), _BY_ROOT if normalized else _BY_LENGTH
    attributes: dict[str, Any] = {"axis": 2, "length": length, "inverse": True, "norm": norm}
    start = length // 2 if centred else 0
    kept = t.size("min", t.shape[-1], length + hop * (count - 1) - start)
    squares = t.broadcast(t.unary("square", weights), [1, count, length])
    cover = cut(t, _overlap_add(t, squares, hop), 1, start, kept)
    is_covered = t.unary("not", apply(t, "lt", cover, _LEAST_OVERLAP))
    t.require_all(is_covered, f"{t.name[-100:]}: istft's windows leave a sample uncovered")

    def signal(frames: Value) -> Value:
        samples = t.binary("div", cut(t, _overlap_add(t, frames, hop), 1, start, kept), cover)
        return t.reshape(_pad_axis(t, samples, 1, 0, t.shape[-1] - kept), t.shape)

    if not returns_complex:
        return signal(t.node("fft", spectra, weights, fn="hermitian", **attributes))
    frames = split(t, t.node("fft", spectra, fn="complex", **attributes))
    return Complex(*(signal(t.binary("mul", part, weights)) for part in (frames.re, frames.im)))
