"""A case or more for each public op, and for each of its functions."""

import functools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.ao.quantization.fx._decomposed
import torch.nn.functional as F
import torchvision
from torch import Tensor
from torch._higher_order_ops.map import map as map_rows

from benchmarks.operators.case import Case, Operand, indices, tensor, weight

F32, F16, BF16, F64 = torch.float32, torch.float16, torch.bfloat16, torch.float64
I64, I32, I8, U8, BOOL = torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool
FLOATS = (F32, BF16)

HIDDEN = tensor(512, 3072)  # inside BERT's feed-forward layer
TOKENS = tensor(512, 768)
HEADS = tensor(1, 12, 512, 64)
LOGITS = tensor(8, 128256)
FEATURES = tensor(1, 64, 112, 112)  # after ResNet's stem
PYRAMID = tensor(1, 256, 50, 50)
PHOTO = tensor(1, 3, 720, 1280)
CROP = tensor(1, 3, 256, 256)
VOLUME = tensor(1, 16, 32, 48, 48)
MASK = HIDDEN.to(BOOL)

Cases = Iterator[Case]


def _each(
    dtypes: Sequence[torch.dtype], op: str, variant: str, function: Any, *operands: Operand
) -> Cases:
    """The case with its fp32 operands in each of the types."""
    for dtype in dtypes:
        typed = [x.to(dtype) if x.dtype == F32 else x for x in operands]
        yield Case(op, variant, function, typed)


_fp32 = partial(_each, [F32])
_floats = partial(_each, FLOATS)


def _layouts(
    dtypes: Sequence[torch.dtype], op: str, variant: str, function: Any, *operands: Operand
) -> Cases:
    image, *rest = operands
    for layout, x in (("nchw", image), ("nhwc", image.channels_last())):
        yield from _each(dtypes, op, f"{variant}-{layout}".strip("-"), function, x, *rest)


def _copied(view: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: view(x).clone(memory_format=torch.contiguous_format)


def _views() -> Cases:
    """A view costs nothing until it is copied."""
    transposed = _copied(lambda x: x.T)
    yield from _each([F32, BF16, I64, BOOL], "permute", "matrix", transposed, HIDDEN)
    yield from _floats("permute", "heads", _copied(lambda x: x.transpose(1, 2)), HEADS)
    to_last = _copied(lambda x: x.permute(0, 2, 3, 1))
    yield from _floats("permute", "to-nhwc", to_last, FEATURES)
    yield from _each([F32, U8], "permute", "photo-to-nhwc", to_last, PHOTO)
    to_first = _copied(lambda x: x.permute(2, 0, 1))
    yield from _each([F32, U8], "permute", "photo-to-nchw", to_first, tensor(720, 1280, 3))
    yield from _fp32("permute", "pixel_shuffle", lambda x: F.pixel_shuffle(x, 2), FEATURES)
    yield from _fp32("permute", "pixel_unshuffle", lambda x: F.pixel_unshuffle(x, 2), FEATURES)
    yield from _fp32("reshape", "", lambda x: x.transpose(1, 2).reshape(512, 768), HEADS)
    yield from _floats("slice", "half", _copied(lambda x: x[:, :1536]), HIDDEN)
    yield from _floats("slice", "step", _copied(lambda x: x[:, ::2]), HIDDEN)
    yield from _floats("slice", "flip-inner", lambda x: x.flip(1), HIDDEN)
    yield from _fp32("slice", "flip-outer", lambda x: x.flip(0), HIDDEN)
    yield from _fp32("broadcast", "outer", lambda x: x.repeat(4, 1), TOKENS)
    yield from _fp32("broadcast", "inner", lambda x: x.repeat_interleave(2, 1), TOKENS)
    yield from _fp32("restride", "frames", _copied(lambda x: x.unfold(0, 400, 160)), tensor(480000))
    yield from _floats("restride", "unfold", lambda x: F.unfold(x, 3, padding=1), PYRAMID)
    yield from _fp32("restride", "patches", lambda x: F.unfold(x, 16, stride=16), PHOTO)
    yield from _fp32("bitcast", "", lambda x: x.view(I32).clone(), HIDDEN)


def _casts() -> Cases:
    targets = {
        F32: (BF16, F16, F64, I64, I32, U8, BOOL),
        BF16: (F32, F16, I64),
        F16: (F32,),
        F64: (F32,),
        I64: (F32, BF16, I32, BOOL),
        I32: (F32, I64),
        U8: (F32,),
        I8: (F32,),
        BOOL: (F32, BF16, I64),
    }
    for source, dtypes in targets.items():
        for dtype in dtypes:
            name = str(dtype).replace("torch.", "to-")
            x = HIDDEN.within(0, 100) if source != BOOL else HIDDEN
            yield from _each([source], "cast", name, partial(Tensor.to, dtype=dtype), x)


def _unary() -> Cases:
    plain = (
        *("abs", "neg", "sign", "square", "floor", "ceil", "round", "trunc", "reciprocal", "exp"),
        *("exp2", "expm1", "sin", "cos", "tan", "atan", "sinh", "cosh", "tanh", "asinh", "erf"),
        *("erfc", "sigmoid", "isnan", "isinf"),
    )
    domains = {
        **dict.fromkeys(plain, (0, 0)),
        **dict.fromkeys(("sqrt", "rsqrt", "log", "log2", "log10", "log1p"), (0.01, 9)),
        **dict.fromkeys(("asin", "acos", "atanh"), (-0.99, 0.99)),
        "acosh": (1, 9),
    }
    for fn, domain in domains.items():
        yield from _floats(f"unary.{fn}", "", getattr(torch, fn), HIDDEN.within(*domain))
    for fn in ("silu", "gelu", "hardsigmoid", "hardswish", "leaky_relu", "elu", "softplus"):
        yield from _floats(f"unary.{fn}", "", getattr(F, fn), HIDDEN)
    yield from _floats("unary.gelu_tanh", "", partial(F.gelu, approximate="tanh"), HIDDEN)
    yield from _floats("unary.clamp", "", F.relu, HIDDEN)
    for fn in ("abs", "neg", "sign", "square"):
        yield from _each([I64], f"unary.{fn}", "", getattr(torch, fn), HIDDEN.within(-99, 99))
    yield from _each([I64, BOOL], "unary.not", "", torch.bitwise_not, HIDDEN)
    yield from _each([F64], "unary.sqrt", "", torch.sqrt, HIDDEN.within(0, 9))


def _binary() -> Cases:
    numbers, bits = (*FLOATS, I64), (I64, BOOL)
    positive, small = HIDDEN.within(1, 9), HIDDEN.within(0, 4)
    functions: dict[str, tuple[Sequence[torch.dtype], Any, Operand, Operand]] = {
        "add": ((*numbers, F16, F64, I32, U8), torch.add, HIDDEN, HIDDEN),
        "sub": (numbers, torch.sub, HIDDEN, HIDDEN),
        "mul": ((*numbers, F64, BOOL), torch.mul, HIDDEN, HIDDEN),
        "div": (FLOATS, torch.div, HIDDEN, positive),
        "div_floor": (numbers, partial(torch.div, rounding_mode="floor"), HIDDEN, positive),
        "div_trunc": (numbers, partial(torch.div, rounding_mode="trunc"), HIDDEN, positive),
        "remainder": (numbers, torch.remainder, HIDDEN, positive),
        "fmod": (numbers, torch.fmod, HIDDEN, positive),
        "pow": (numbers, torch.pow, positive, small),
        "max": (numbers, torch.maximum, HIDDEN, HIDDEN),
        "min": (numbers, torch.minimum, HIDDEN, HIDDEN),
        "atan2": (FLOATS, torch.atan2, HIDDEN, HIDDEN),
        "hypot": (FLOATS, torch.hypot, HIDDEN, HIDDEN),
        "copysign": (FLOATS, torch.copysign, HIDDEN, HIDDEN),
        "prelu": (FLOATS, F.prelu, FEATURES, weight(64)),
        "shift_left": ((I64, I32), torch.bitwise_left_shift, HIDDEN, small),
        "shift_right": ((I64, U8), torch.bitwise_right_shift, HIDDEN, small),
        **{f: (bits, getattr(torch, f"bitwise_{f}"), HIDDEN, HIDDEN) for f in ("and", "or", "xor")},
        **{
            fn: (numbers, getattr(torch, fn), HIDDEN, HIDDEN)
            for fn in ("eq", "ne", "lt", "le", "gt", "ge")
        },
    }
    for fn, (dtypes, function, a, b) in functions.items():
        yield from _each(dtypes, f"binary.{fn}", "", function, a, b)
    yield from _each(numbers, "binary.add", "row", torch.add, HIDDEN, tensor(3072))
    yield from _each(numbers, "binary.mul", "column", torch.mul, HIDDEN, tensor(512, 1))
    yield from _each(numbers, "binary.mul", "scalar", lambda x: x * 3, HIDDEN)
    yield from _each([I64], "binary.div_floor", "scalar", lambda x: x // 7, HIDDEN)
    yield from _each([I64], "binary.le", "causal", torch.le, tensor(1024), tensor(1024, 1))
    yield from _fp32("binary.add", "transposed", lambda a, b: a + b.T, HIDDEN, tensor(3072, 512))
    yield from _layouts([F32], "binary.sub", "photo", torch.sub, PHOTO, tensor(3, 1, 1))
    yield from _layouts([F32], "binary.add", "image", torch.add, FEATURES, tensor(64, 1, 1))
    choose = lambda a, b, mask: torch.where(mask, a, b)  # noqa: E731
    yield from _each(numbers, "where", "", choose, HIDDEN, HIDDEN, MASK)
    yield from _floats("where", "masked_fill", lambda x, m: x.masked_fill(m, -9), HIDDEN, MASK)
    yield from _fp32("where", "tril", torch.tril, tensor(1024, 1024))
    statistics = weight(64), weight(64).within(1, 2)
    yield from _layouts(FLOATS, "affine", "batch_norm", F.batch_norm, FEATURES, *statistics)


def _reductions() -> Cases:
    functions: dict[str, tuple[Sequence[torch.dtype], Any]] = {
        "sum": ((*FLOATS, I64, BOOL), torch.sum),
        "mean": (FLOATS, torch.mean),
        "prod": ((F32, I64), torch.prod),
        "max": ((*FLOATS, I64), torch.amax),
        "min": ((*FLOATS, I64), torch.amin),
        "variance": (FLOATS, torch.var),
        "logsumexp": (FLOATS, torch.logsumexp),
        "argmax": ((*FLOATS, I64), torch.argmax),
        "argmin": ((*FLOATS, I64), torch.argmin),
    }
    for fn, (dtypes, function) in functions.items():
        x = HIDDEN.within(0.99, 1.01) if fn == "prod" else HIDDEN
        for name, axis in (("inner", 1), ("outer", 0)):
            yield from _each(dtypes, f"reduce.{fn}", name, partial(function, dim=axis), x)
    for fn in ("sum", "mean", "max", "variance", "argmax"):
        yield from _fp32(f"reduce.{fn}", "all", functions[fn][1], HIDDEN)
    yield from _each([I64], "reduce.sum", "all", torch.sum, HIDDEN)
    for name, axis in (("inner", 1), ("outer", 0)):
        rare, common = MASK.within(0, 0.001), MASK.within(0, 0.999)
        yield from _fp32("reduce.sum", f"any-{name}", partial(torch.any, dim=axis), rare)
        yield from _fp32("reduce.prod", f"all-{name}", partial(torch.all, dim=axis), common)
    yield from _fp32("reduce.sum", "short", lambda x: x.sum(-1), tensor(300000, 4))
    yield from _fp32("reduce.sum", "norm", lambda x: x.norm(dim=-1), HIDDEN)
    yield from _layouts([F32], "reduce.mean", "pixels", lambda x: x.mean((2, 3)), FEATURES)
    yield from _layouts([F32], "reduce.argmax", "channels", lambda x: x.argmax(1), FEATURES)
    yield from _fp32("reduce.argmax", "logits", lambda x: x.argmax(-1), LOGITS)
    points = tensor(300, 128), tensor(1000, 128)
    for fn, p in (("sum", 1), ("sum", 3), ("max", torch.inf)):
        yield from _fp32(f"reduce.{fn}", f"cdist-{p}", partial(torch.cdist, p=p), *points)
    exact = partial(torch.cdist, compute_mode="donot_use_mm_for_euclid_dist")
    yield from _fp32("reduce.sum", "cdist-2", exact, *points)
    yield from _fp32("reduce.sum", "cdist-boxes", partial(torch.cdist, p=1), *[tensor(900, 4)] * 2)
    yield from _fp32("matmul", "cdist", torch.cdist, *points)
    yield from _fp32("matmul", "cdist-points", torch.cdist, *[tensor(2048, 3)] * 2)


def _scans_and_sorts() -> Cases:
    functions: dict[str, tuple[Sequence[torch.dtype], Any]] = {
        "sum": ((*FLOATS, I64), torch.cumsum),
        "prod": ((F32,), torch.cumprod),
        "max": ((F32, I64), torch.cummax),
        "min": ((F32,), torch.cummin),
        "argmax": ((F32,), lambda x, dim: x.cummax(dim).indices),
        "argmin": ((F32,), lambda x, dim: x.cummin(dim).indices),
        "logsumexp": ((F32,), torch.logcumsumexp),
    }
    for name, axis in (("inner", 1), ("outer", 0)):
        for fn, (dtypes, function) in functions.items():
            x = TOKENS.within(0.99, 1.01) if fn == "prod" else TOKENS
            yield from _each(dtypes, f"scan.{fn}", name, partial(function, dim=axis), x)
        ordered = partial(torch.sort, dim=axis, stable=True)
        yield from _each([*FLOATS, I64], "sort", name, ordered, tensor(256, 256))
    yield from _each([F32, I64], "sort", "long", partial(torch.sort, stable=True), tensor(50000))

    def largest(k: int, x: Tensor) -> Tensor:
        return x.topk(k).values  # the order of equals is not defined

    yield from _floats("sort", "topk-logits", partial(largest, 50), LOGITS)
    yield from _fp32("sort", "topk-experts", partial(largest, 8), tensor(512, 128))
    yield from _fp32("sort", "topk-boxes", partial(largest, 1000), tensor(120000))
    yield from _fp32("sort", "median", lambda x: x.median(1).values, tensor(256, 256))
    edges = weight(255).after(lambda x: x.sort().values * 20)
    yield from _fp32("gather", "bucketize", torch.bucketize, tensor(256, 256), edges)


def _rows() -> Cases:
    for name, function in (("", F.softmax), ("log-", F.log_softmax)):
        yield from _floats("softmax", f"{name}inner", partial(function, dim=1), HIDDEN)
        yield from _floats("softmax", f"{name}channels", partial(function, dim=1), FEATURES)
    yield from _fp32("softmax", "short", partial(F.softmax, dim=1), tensor(80000, 16))
    vector = weight(3072)
    layer_norm = lambda x, w, b: F.layer_norm(x, [3072], w, b)  # noqa: E731
    yield from _floats("norm.layer", "", layer_norm, HIDDEN, vector, vector)
    yield from _floats("norm.rms", "", lambda x, w: F.rms_norm(x, [3072], w), HIDDEN, vector)
    group_norm = lambda x, w, b: F.group_norm(x, 32, w, b)  # noqa: E731
    yield from _layouts(
        FLOATS, "affine", "group_norm", group_norm, FEATURES, weight(64), weight(64)
    )
    yield from _fp32("norm.layer", "instance", F.instance_norm, FEATURES)

    def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return x * cos + torch.cat((-x[..., 32:], x[..., :32]), -1) * sin

    yield from _floats("rope", "", rope, HEADS, tensor(512, 64), tensor(512, 64))
    attend = F.scaled_dot_product_attention
    yield from _floats("attention", "", attend, *[tensor(1, 12, 256, 64)] * 3)
    yield from _fp32("attention", "causal", partial(attend, is_causal=True), *[HEADS] * 3)
    yield from _floats("attention", "decode", attend, tensor(1, 12, 1, 64), HEADS, HEADS)


def _caches() -> Cases:
    def prompt(q: Tensor, k: Tensor, v: Tensor, at: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        keys, values = keys.index_copy_(2, at, k), values.index_copy_(2, at, v)
        mask = torch.arange(512) <= at.view(1, 1, -1, 1)
        return F.scaled_dot_product_attention(q, keys, values, mask)

    for op, tokens in (("cache_attention", 512), ("cache_write", 32)):
        positions = indices(9, tokens).after(lambda x: torch.arange(len(x)))
        zeros = weight(1, 8, 512, 64).after(torch.zeros_like)
        operands = *[tensor(1, 8, tokens, 64)] * 3, positions, zeros, zeros
        yield Case(op, "", prompt, operands, mutates_weights=True, options={"context": 512})


def _products() -> Cases:
    every = (*FLOATS, F64)
    layer = weight(768, 768), weight(768)
    yield from _each(every, "linear", "", F.linear, tensor(128, 768), *layer)
    yield from _each(every, "linear", "one-row", F.linear, tensor(1, 768), weight(3072, 768))
    yield from _each(every, "matmul", "", torch.matmul, tensor(256, 512), tensor(512, 512))
    batches = tensor(12, 128, 64), tensor(12, 64, 128)
    yield from _each(every, "matmul", "batched", torch.matmul, *batches)
    yield from _each([F32, F64], "matmul", "vector", torch.matmul, HIDDEN, tensor(3072))
    yield from _fp32("matmul", "small", torch.matmul, *[tensor(20000, 4, 4)] * 2)
    x, same = tensor(1, 64, 56, 56), partial(F.conv2d, padding=1)
    yield from _layouts(FLOATS, "conv", "3x3", same, x, weight(64, 64, 3, 3))
    yield from _layouts([F32], "conv", "1x1", F.conv2d, x, weight(256, 64, 1, 1))
    depthwise = partial(same, groups=64)
    yield from _layouts([F32], "conv", "depthwise", depthwise, FEATURES, weight(64, 1, 3, 3))
    stem = partial(F.conv2d, stride=2, padding=3)
    yield from _fp32("conv", "stem", stem, CROP, weight(64, 3, 7, 7))
    up = partial(F.conv_transpose2d, stride=2)
    yield from _fp32("conv", "transposed", up, x, weight(64, 32, 2, 2))
    yield from _fp32("conv", "1d", F.conv1d, tensor(1, 128, 2000), weight(128, 128, 3))
    yield from _fp32("conv", "3d", F.conv3d, tensor(1, 16, 16, 32, 32), weight(16, 16, 3, 3, 3))


def _experts() -> Cases:
    def route(x: Tensor, ends: Tensor, experts: Tensor) -> Tensor:
        return F.grouped_mm(x, experts.mT, offs=ends)

    ends = indices(9, 8).to(I32).after(lambda x: torch.arange(16, 129, 16, dtype=x.dtype))
    yield from _floats("grouped_linear", "", route, tensor(128, 512), ends, weight(8, 768, 512))


def _pools() -> Cases:
    window: dict[str, Any] = {"kernel_size": 3, "stride": 2, "padding": 1}
    functions = {
        "pool.max": partial(F.max_pool2d, **window),
        "pool.average": partial(F.avg_pool2d, **window),
        "pool.argmax": partial(F.max_pool2d, **window, return_indices=True),
        "adaptive_pool.max": partial(F.adaptive_max_pool2d, output_size=6),
        "adaptive_pool.average": partial(F.adaptive_avg_pool2d, output_size=6),
        "adaptive_pool.argmax": partial(F.adaptive_max_pool2d, output_size=6, return_indices=True),
    }
    for op, function in functions.items():
        yield from _layouts([F32], op, "", function, FEATURES)
    yield from _layouts([BF16], "pool.max", "", functions["pool.max"], FEATURES)
    yield from _fp32("pool.average", "photo", partial(F.avg_pool2d, kernel_size=2), PHOTO)
    yield from _fp32("pool.max", "1d", partial(F.max_pool1d, kernel_size=2), tensor(1, 256, 4000))
    yield from _fp32("pool.max", "3d", partial(F.max_pool3d, kernel_size=2), VOLUME)


def _resampling() -> Cases:
    modes = {"nearest": "nearest", "nearest_exact": "nearest-exact"}
    modes |= {"linear": "bilinear", "cubic": "bicubic"}
    for fn, mode in modes.items():
        op, resize = f"resample.{fn}", partial(F.interpolate, mode=mode)
        yield from _layouts([F32], op, "double", partial(resize, scale_factor=2), PYRAMID)
        yield from _layouts([F32, U8], op, "enlarge", partial(resize, scale_factor=2.5), CROP)
        yield from _layouts([F32, U8], op, "shrink", partial(resize, size=(224, 224)), PHOTO)
        if fn in ("linear", "cubic"):
            smooth = partial(resize, size=(224, 224), antialias=True)
            yield from _layouts([F32, U8], op, "antialias", smooth, PHOTO.within(0, 256))
    double = partial(F.interpolate, scale_factor=2)
    yield from _layouts([BF16], "resample.linear", "", partial(double, mode="bilinear"), PYRAMID)
    yield from _fp32("resample.linear", "1d", partial(double, mode="linear"), tensor(1, 256, 2000))
    small = tensor(1, 16, 16, 24, 24)
    yield from _fp32("resample.linear", "3d", partial(double, mode="trilinear"), small)
    classes = partial(F.interpolate, scale_factor=4, mode="bilinear")
    yield from _fp32("resample.linear", "classes", classes, tensor(1, 21, 64, 64))
    table = partial(F.interpolate, size=(16, 16), mode="bicubic", antialias=True)
    yield from _layouts([F32], "resample.cubic", "positions", table, tensor(1, 768, 37, 37))


def _grid(*shape: int) -> Operand:
    return tensor(*shape).within(-1.1, 1.1)


def _sampling() -> Cases:
    for fn, mode in (("nearest", "nearest"), ("linear", "bilinear"), ("cubic", "bicubic")):
        op, sample = f"grid_sample.{fn}", partial(F.grid_sample, mode=mode, align_corners=False)
        for padding in ("zeros", "border", "reflection"):
            warp = partial(sample, padding_mode=padding)
            yield from _fp32(op, f"photo-{padding}", warp, CROP, _grid(1, 256, 256, 2))
        yield from _layouts([F32], op, "heads", sample, tensor(8, 32, 50, 50), _grid(8, 900, 4, 2))
        if fn != "cubic":
            yield from _fp32(op, "volume", sample, VOLUME, _grid(1, 16, 32, 32, 3))
    sample = partial(F.grid_sample, align_corners=True)
    costs = tensor(2000, 1, 23, 31), _grid(2000, 9, 9, 2)
    yield from _fp32("grid_sample.linear", "correlation", sample, *costs)

    def deform(x: Tensor, offsets: Tensor, mask: Tensor, filters: Tensor) -> Tensor:
        return torchvision.ops.deform_conv2d(x, offsets, filters, padding=1, mask=mask)  # type: ignore[no-any-return]

    operands = tensor(1, 64, 40, 40), tensor(1, 18, 40, 40), tensor(1, 9, 40, 40)
    yield from _fp32("grid_sample.linear", "deform_conv2d", deform, *operands, weight(64, 64, 3, 3))


def _joins() -> Cases:
    for name, axis in (("inner", 1), ("outer", 0)):
        join = lambda a, b, axis=axis: torch.cat((a, b), axis)  # noqa: E731
        yield from _each([*FLOATS, I64], "concat", name, join, TOKENS, TOKENS)
    yield from _fp32("concat", "stack", lambda a, b: torch.stack((a, b), -1), TOKENS, TOKENS)
    transposed = lambda a, b: torch.cat((a, b.T))  # noqa: E731
    yield from _fp32("concat", "transposed", transposed, TOKENS, tensor(768, 512))
    yield from _fp32("concat", "roll", lambda x: x.roll((3, 3), (1, 2)), tensor(1, 56, 56, 192))
    for fn in ("constant", "reflect", "replicate"):
        yield from _layouts([F32], f"pad.{fn}", "", partial(F.pad, pad=[2] * 4, mode=fn), FEATURES)
        yield from _floats(f"pad.{fn}", "rows", partial(F.pad, pad=[3, 3], mode=fn), HIDDEN)
    yield from _fp32(
        "pad.reflect", "sound", lambda x: F.pad(x, [200] * 2, "reflect"), tensor(1, 480000)
    )


def _selections() -> Cases:
    yield from _floats(
        "index", "embedding", lambda t, i: F.embedding(i, t), tensor(8000, 768), indices(8000, 512)
    )
    for name, axis in (("inner", 1), ("outer", 0)):
        length = HIDDEN.shape[axis]
        select = lambda x, i, axis=axis: x.index_select(axis, i)  # noqa: E731
        yield from _each([F32, I64], "index", name, select, HIDDEN, indices(length, length))
        gather = lambda x, i, axis=axis: x.gather(axis, i)  # noqa: E731
        yield from _each([*FLOATS, I64], "gather", name, gather, HIDDEN, indices(length, 512, 3072))
    pairs = indices(512, 200000), indices(3072, 200000)
    yield from _fp32("index", "pairs", lambda x, i, j: x[i, j], HIDDEN, *pairs)
    yield from _fp32("index", "flat", lambda x, i: x[i], tensor(2209), indices(2209, 576, 576))
    shared = lambda x, i: x.gather(-1, i.expand(12, -1, -1))  # noqa: E731
    yield from _fp32("gather", "heads", shared, tensor(12, 256, 512), indices(512, 1, 256, 256))
    rows = lambda x, i: x.gather(0, i.expand(-1, 3072))  # noqa: E731
    yield from _fp32("gather", "rows", rows, HIDDEN, indices(512, 512, 1))

    def bag(mode: str, table: Tensor, rows: Tensor, weights: Tensor | None = None) -> Tensor:
        offsets = torch.arange(0, len(rows), 20)
        return F.embedding_bag(rows, table, offsets, mode=mode, per_sample_weights=weights)

    bags = tensor(100000, 64), indices(100000, 40960)
    for fn in ("sum", "mean", "max"):
        yield from _floats(f"embedding_bag.{fn}", "", partial(bag, fn), *bags)
    yield from _fp32("embedding_bag.sum", "weighted", partial(bag, "sum"), *bags, tensor(40960))


def _distinct(x: Tensor) -> Tensor:
    """Indices that do not repeat along the last axis."""
    return x.argsort(stable=True)


def _updates() -> Cases:
    places, values = indices(512, 512), TOKENS.within(0.5, 1.5)
    copy = lambda x, i, v: x.index_copy(0, i, v)  # noqa: E731
    yield from _floats("index_put.replace", "rows", copy, TOKENS, places.after(_distinct), values)
    add = lambda x, i, v: x.index_add(0, i, v)  # noqa: E731
    yield from _each([F32, I64], "index_put.sum", "rows", add, TOKENS, places, TOKENS)
    edges = tensor(10000, 64), indices(10000, 50000), tensor(50000, 64)
    yield from _fp32("index_put.sum", "edges", add, *edges)
    count = lambda x, i, v: x.index_put((i,), v, accumulate=True)  # noqa: E731
    flat = tensor(1000), indices(1000, 200000), tensor(200000)
    yield from _each([F32, I64], "index_put.sum", "flat", count, *flat)
    fold = partial(F.fold, output_size=50, kernel_size=3, padding=1)
    yield from _fp32("index_put.sum", "fold", fold, tensor(1, 576, 2500))
    patches = partial(F.fold, output_size=512, kernel_size=16, stride=16)
    yield from _fp32("index_put.sum", "fold-patches", patches, tensor(1, 768, 1024))
    replace = lambda x, i, v: x.scatter(1, i, v)  # noqa: E731
    spread = indices(9999, 512, 768).after(_distinct)
    yield from _each([*FLOATS, I64], "scatter.replace", "", replace, TOKENS, spread, TOKENS)

    def reduce(how: str, axis: int, x: Tensor, i: Tensor, v: Tensor) -> Tensor:
        return x.scatter_reduce(axis, i.expand_as(v), v, how)

    for fn, how in (("sum", "sum"), ("prod", "prod"), ("max", "amax"), ("min", "amin")):
        for name, axis in (("inner", 1), ("outer", 0)):
            operands = TOKENS, indices(512, 512, 768), values
            yield from _fp32(f"scatter.{fn}", name, partial(reduce, how, axis), *operands)
        operands = TOKENS, indices(512, 512, 1), values
        yield from _fp32(f"scatter.{fn}", "rows", partial(reduce, how, 0), *operands)
        if fn != "sum":
            by_rows = lambda x, i, v, how=how: x.index_reduce(0, i, v, how)  # noqa: E731
            yield from _fp32(f"index_put.{fn}", "rows", by_rows, TOKENS, places, values)


def _quantization() -> Cases:
    ops = torch.ops.quantized_decomposed
    limits = -128, 127, I8
    quantize = lambda x: ops.quantize_per_tensor(x, 0.03125, 3, *limits)  # noqa: E731
    yield from _fp32("quantize", "", quantize, HIDDEN)
    dequantize = lambda q: ops.dequantize_per_tensor(q, 0.03125, 3, *limits)  # noqa: E731
    yield from _each([I8], "dequantize", "", dequantize, HIDDEN)
    scales = tensor(512).within(0.01, 0.02)
    by_rows = lambda q, s: ops.dequantize_per_channel(q, s, None, 0, *limits)  # noqa: E731
    yield from _fp32("dequantize", "rows", by_rows, HIDDEN.to(I8), scales)
    asymmetric = lambda x: ops.choose_qparams_per_token_asymmetric(x, I8)[0]  # noqa: E731
    yield from _fp32("choose_scale.asymmetric", "", asymmetric, HIDDEN)
    symmetric = lambda x: ops.choose_qparams_symmetric.tensor(x, -128, 127, 1e-7, I8)[0]  # noqa: E731
    yield from _fp32("choose_scale.symmetric", "", symmetric, HIDDEN)


def _recurrent() -> Cases:
    def run(function: Any, has_cell: bool, x: Tensor, *weights: Tensor) -> Any:
        start = x.new_zeros(1, x.shape[1], 256)
        state = (start, start) if has_cell else start
        return function(x, state, weights, False, 1, 0.0, False, False, False)[0]

    cells = {"lstm": (torch.lstm, 4), "gru": (torch.gru, 3)}
    cells |= {"tanh": (torch.rnn_tanh, 1), "relu": (torch.rnn_relu, 1)}
    for fn, (function, gates) in cells.items():
        operands = tensor(50, 4, 80), weight(gates * 256, 80), weight(gates * 256, 256)
        yield from _fp32(f"recurrent.{fn}", "", partial(run, function, fn == "lstm"), *operands)


def _transforms() -> Cases:
    def transform(function: Any, x: Tensor) -> Tensor:
        result = function(torch.view_as_complex(x) if x.shape[-1] == 2 else x)
        return torch.view_as_real(result) if result.is_complex() else result

    yield from _fp32("fft.real", "", partial(transform, torch.fft.rfft), tensor(3000, 400))
    yield from _fp32("fft.complex", "", partial(transform, torch.fft.fft), tensor(256, 1024, 2))
    yield from _fp32("fft.hermitian", "", partial(transform, torch.fft.irfft), tensor(500, 513, 2))
    yield from _fp32("reinterpret", "", lambda x: x.view(U8).clone(), HIDDEN)


def _positive_definite(x: Tensor) -> Tensor:
    return x @ x.mT / x.shape[-1] + torch.eye(x.shape[-1])


def _algebra() -> Cases:
    cameras, systems = (tensor(*s).after(_positive_definite) for s in ((1000, 4, 4), (32, 64, 64)))
    yield from _fp32("solve.general", "inverse", torch.linalg.inv, cameras)
    yield from _fp32("solve.general", "", torch.linalg.solve, systems, tensor(32, 64, 16))
    for fn in ("lower", "upper", "unit_lower", "unit_upper"):
        solve = partial(
            torch.linalg.solve_triangular, upper="upper" in fn, unitriangular="unit" in fn
        )
        yield from _fp32(f"solve.{fn}", "", solve, systems, tensor(32, 64, 16))
    yield from _fp32("determinant", "", torch.linalg.det, cameras)
    yield from _fp32("cholesky", "", torch.linalg.cholesky, systems)


def _corners(x: Tensor) -> Tensor:
    return torch.cat((x[:, :2], x[:, :2] + x[:, 2:] / 2 + 1), 1)


def _sizes_from_data() -> Cases:
    """A result of such a size is summed, since an output's size must be known beforehand."""
    for op in ("nonzero", "count_true", "set_size"):
        yield from _fp32(op, "", lambda mask: mask.nonzero().sum(0), MASK.within(0, 0.1))
    share = lambda x, mask: x / mask.nonzero().shape[0]  # noqa: E731
    yield from _fp32("size", "", share, TOKENS, MASK.within(0, 0.1))
    yield from _each([I64], "sort", "unique", lambda x: x.unique().sum(), indices(5000, 50000))
    boxes = tensor(2000, 4).within(0, 32).after(_corners)
    keep = lambda boxes, scores: torchvision.ops.nms(boxes, scores, 0.5).sum()  # noqa: E731
    yield from _fp32("suppress", "nms", keep, boxes, tensor(2000))
    regions = tensor(100, 4).within(0, 32).after(lambda x: F.pad(_corners(x), [1, 0]))
    for op in ("roi_align", "roi_pool"):
        yield from _fp32(
            op, "", partial(getattr(torchvision.ops, op), output_size=7), PYRAMID, regions
        )


def _control() -> Cases:
    """Eager runs these as Python."""

    def branch(x: Tensor) -> Any:
        if torch.compiler.is_exporting():
            return torch.cond(x[0, 0] > 0, lambda x: x.sin() * 2, lambda x: x.cos() * 2, (x,))
        return (x.sin() if x[0, 0] > 0 else x.cos()) * 2

    def repeat(x: Tensor, count: Tensor) -> Any:
        def step(left: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
            return left - 1, (y + x).tanh()

        if torch.compiler.is_exporting():
            return torch.while_loop(lambda left, _: left > 0, step, (count, x * 2))[1]
        y = x * 2
        while count > 0:
            count, y = step(count, y)
        return y

    def each_row(x: Tensor) -> Any:
        if torch.compiler.is_exporting():
            return map_rows(lambda row: row.tanh() * 2, x)  # type: ignore[arg-type, misc]
        return torch.stack([row.tanh() * 2 for row in x])

    yield from _fp32("if", "", branch, TOKENS)
    yield from _fp32("while", "", repeat, tensor(64, 768), indices(9).within(20, 21))
    yield from _fp32("for", "", each_row, TOKENS)


def _checks() -> Cases:
    def checked(mask: Tensor) -> Tensor:
        torch._assert_async(mask.all())
        return mask[0].clone()

    yield from _fp32("assert", "", checked, MASK.within(0, 1))
    yield from _fp32("iota", "", lambda x: torch.arange(1 << 20) + x, indices(9))


@functools.cache
def every_case() -> list[Case]:
    groups = (
        *(_views, _casts, _unary, _binary, _reductions, _scans_and_sorts, _rows, _products),
        *(_pools, _resampling, _sampling, _joins, _selections, _updates, _quantization, _checks),
        *(_experts, _caches, _recurrent, _transforms, _algebra, _sizes_from_data, _control),
    )
    return [case for group in groups for case in group()]


def select(filters: Sequence[str]) -> list[Case]:
    return [case for case in every_case() if not filters or any(map(case.matches, filters))]
