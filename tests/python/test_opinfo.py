"""PyTorch's own OpInfo samples, for every operator that has a translation or expands into them.

By default a seeded choice of operators gets a few samples, in fp32 and in one other type.
CHECK=full takes every operator and type, and up to CHECK_SAMPLES samples of each.
"""

import itertools
import os
import random
import warnings

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

from lanewise._torch.region import Refusal
from recording import DTYPES, ENGINES, FULL, Recording, is_translated, tensors_of

QUICK_OPERATORS = 120
SAMPLES = int(os.environ.get("CHECK_SAMPLES", 200 if FULL else 2))
TOLERANCES = {
    torch.float16: (1e-3, 1e-5),
    torch.bfloat16: (8e-3, 1e-5),
    torch.float32: (2e-6, 1e-5),
    torch.float64: (1e-12, 1e-12),
}
TOLERANCES |= {dtype.to_complex(): TOLERANCES[dtype] for dtype in (torch.float32, torch.float64)}

# Operators that models use, which rely on torch's expansion.
EXPANDED = {
    *("einsum", "lerp", "logit", "nan_to_num", "eye", "isfinite", "outer", "tensordot"),
    *("nn.functional.grid_sample", "nn.functional.pixel_shuffle", "nn.functional.unfold"),
    *("nn.functional.normalize", "nn.functional.hardshrink", "nn.functional.local_response_norm"),
}
# Few operators of these families would be among the seeded choice, so they are always checked.
SPECTRAL = ("fft.", "stft", "istft", "polar", "angle", "view_as_complex", "view_as_real")
SOLVERS = ("linalg.inv", "linalg.solve", "linalg.det", "linalg.slogdet", "linalg.cholesky")
# Their contents are arbitrary.
UNINITIALIZED = {"empty", "empty_like", "empty_strided", "empty_permuted"} | {
    "new_empty",
    "new_empty_strided",
}
# Among equal values, eager may return the position of any.
ANY_TIE = {"topk", "kthvalue", "median"}
# So may these, but they can be asked for the stable order, which is Lanewise's.
SORTS = {"sort", "argsort"}
# Its samples take a softmax of scores in the hundreds, so eager is close to float64 only by luck.
ILL_CONDITIONED = {"nn.functional.multi_head_attention_forward"}
# The limits that docs/operators.md lists for operators that have a translation.
KNOWN_LIMITS = (
    "Lanewise has no torch.",
    "no such operator on complex numbers",
    "float8_",
    "not a dense one on the CPU",
    "it sorts slices whose size",
    "dropout is random",
    "it updates running statistics",
    "does not compute this result",
    "a tensor that has gaps",
    "must lie within its input",
    "an offset must not be negative",
)


def is_inexact(x):
    return x.is_floating_point() or x.is_complex()


def in_float64(info, arguments, change=lambda x: x):
    """The result without rounding, to judge whether eager or Lanewise is the one that is off."""

    def widen(x):
        if isinstance(x, torch.dtype):
            return torch.complex128 if x.is_complex else torch.float64 if x.is_floating_point else x
        return change(x.to(widen(x.dtype))) if isinstance(x, torch.Tensor) and is_inexact(x) else x

    args, kwargs = pytree.tree_map(widen, arguments)
    return tensors_of(info.op(*args, **kwargs))


def sensitivity(info, arguments, index, exact, dtype):
    """How far each exact result moves when the inputs move by one rounding of the type."""
    generator = torch.Generator().manual_seed(0)

    def nudge(x):
        halves = torch.randint(2, x.shape, generator=generator).double() - 0.5
        return x * (1 + halves * torch.finfo(dtype).eps)

    moves = [in_float64(info, arguments, nudge)[index] - exact for _ in range(8)]
    return torch.stack(moves).nan_to_num(0, 0, 0).abs().amax(0)


def stable_order(x, dim=-1, descending=False, stable=None):
    return x.argsort(dim=dim, descending=descending, stable=True)


def agrees(actual, expected, slack=0):
    if not is_inexact(actual):
        return torch.equal(actual, expected)
    rtol, atol = TOLERANCES.get(actual.dtype, (0, 0))
    wide = torch.complex128 if actual.is_complex() else torch.float64
    return torch.allclose(actual.to(wide), expected.to(wide), rtol, atol + slack, equal_nan=True)


def compare(info, arguments, actual, expected):
    assert [(x.dtype, x.shape) for x in actual] == [(x.dtype, x.shape) for x in expected]
    if info.name in SORTS:
        expected = [*expected[:-1], stable_order(*arguments[0], **arguments[1])]
    for index, (ours, eager) in enumerate(zip(actual, expected, strict=True)):
        if agrees(ours, eager) or (index == 1 and info.name in ANY_TIE):
            continue
        assert is_inexact(ours), f"got {ours}, want {eager}"
        exact = in_float64(info, arguments)[index]
        eager_error = (eager - exact).nan_to_num(0, 0, 0).abs().max().item()
        if agrees(ours, exact, 2 * eager_error):
            continue
        assert info.name in ILL_CONDITIONED, f"got {ours}, want {eager}"
        allowed = 2 * sensitivity(info, arguments, index, exact, ours.dtype)
        nearest = ours.double().clamp(exact - allowed, exact + allowed)
        assert agrees(ours, nearest), f"got {ours}, want {eager}"


def check_sample(info, sample, whole_composites):
    """Why the sample was not run, or None. Fails if Lanewise is wrong or refuses what it claims."""
    arguments = args, kwargs = (sample.input, *sample.args), sample.kwargs
    recording = Recording(info.op, args, kwargs, whole_composites)
    if not recording.is_usable:
        return "it computes no plain tensor, or works in place"
    if not (FULL or recording.is_direct or info.name in EXPANDED):
        return "it has no translation of its own"
    try:
        graph = recording.translate()
    except Refusal as refusal:
        claimed = is_translated(refusal.node) or info.name in EXPANDED
        assert not claimed or any(limit in str(refusal) for limit in KNOWN_LIMITS), refusal
        return refusal.cause.reason
    for engines in ENGINES:
        try:
            compare(info, arguments, recording.run(graph, engines=engines), recording.results)
        except Exception as error:
            error.add_note(f"on {engines}")
            raise
    return None


def check_dtype(info, dtype, chance):
    samples = list(itertools.islice(info.sample_inputs("cpu", dtype), 10 * SAMPLES))
    reasons = set()
    for index, sample in enumerate(chance.sample(samples, min(len(samples), SAMPLES))):
        try:
            reasons.add(check_sample(info, sample, whole_composites=index % 2 == 0))
        except Exception as error:
            error.add_note(f"in {dtype}, on {sample.summary()}")
            raise
    return reasons


def is_for_cpu_inference(info):
    elsewhere = ("backward", "grad", "loss", "cross_entropy", "jiterator")  # training, and CUDA
    return info.name not in UNINITIALIZED and not any(word in info.full_name for word in elsewhere)


INFOS = list(filter(is_for_cpu_inference, op_db))
if not FULL:
    CHOSEN = {info.full_name for info in random.Random(0).sample(INFOS, QUICK_OPERATORS)}
    INFOS = [
        info
        for info in INFOS
        if info.full_name in CHOSEN or info.name.startswith(SPECTRAL + SOLVERS)
    ]


@pytest.mark.parametrize("info", INFOS, ids=lambda info: info.full_name)
def test_samples_match_eager(info):
    chance = random.Random(info.full_name)
    supported = [dtype for dtype in DTYPES if dtype in info.supported_dtypes("cpu")]
    with warnings.catch_warnings(action="ignore"):
        reasons = check_dtype(info, supported[0], chance) if supported else set()
        if None not in reasons:
            pytest.skip(min(reasons, default="it has no samples in Lanewise's types"))
        others = supported[1:]
        for dtype in others if FULL else chance.sample(others, min(len(others), 1)):
            check_dtype(info, dtype, chance)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_a_negative_padding_index_counts_from_the_end(mode):
    arguments = torch.tensor([3, 0, 1, 3, 2]), torch.rand(4, 2), torch.tensor([0, 2])
    options = {"mode": mode, "padding_idx": -1}
    recording = Recording(torch.nn.functional.embedding_bag, arguments, options)
    torch.testing.assert_close(list(recording.run(recording.translate())), recording.results)
