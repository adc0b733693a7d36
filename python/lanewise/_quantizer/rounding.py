"""Chooses the scales and codes of one matrix, so as to change its products as little as possible.

With E the error of a row of weights and H the second moments of the layer's inputs, the mean square
error of that output is E H E'. The scales are searched for with H's diagonal alone. The weights are
then rounded one input at a time, and each makes up for the errors so far, as in GPTQ.
Before all that, the inputs and weights may be rotated.
"""

import torch
from torch import Tensor

from lanewise import fp6
from lanewise._quantizer import rotation
from lanewise._quantizer.moments import Moments, linear
from lanewise._quantizer.weights import FP6, Format

_ROUNDED_AT_ONCE = 1 << 23  # weights, which bounds the float32 copies of a large table
_SEARCHED_AT_ONCE = 1 << 17  # so that the search stays in the second-level cache
_BLOCK = 64  # inputs whose feedback from all earlier ones is one GEMM

# Where a group's extreme weight may land, in steps from the least code. Past it, it is clipped.
_OFFSETS = (0.0, -0.2, 0.2, -0.4, 0.4, -0.6, 0.6, -0.8, 0.8, -1.0)
_OFFSETS_IN_LARGE_GROUPS = (0.0, -0.4, 0.4, 0.8, 1.2, 1.6, 2.0, 2.4, 3.0, 3.6)
_TINY = 1e-30


def _round_scales(scales: Tensor, format: Format) -> Tensor:
    """Of float32, to the format's significant bits."""
    unit = 1 << 24 - format.scale_bits
    return (scales.view(torch.int32) + unit // 2 & -unit).view(torch.float32)


def _search_groups(groups: Tensor, importance: Tensor, format: Format) -> Tensor:
    """The scales [G, 1, N] of weights [G, group, N], given the inputs' importance [G, 1, group]."""
    least = -(1 << format.bits - 1)
    low, high = groups.amin(1, keepdim=True), groups.amax(1, keepdim=True)
    # There is one more negative code than positive, so the extreme takes that side.
    extreme = torch.where(high > -low, high, low)
    extreme = torch.where(extreme.abs() > _TINY, extreme, 1)
    units = groups / extreme
    offsets = _OFFSETS if format.group < rotation.BLOCK else _OFFSETS_IN_LARGE_GROUPS
    fits, norms = torch.empty(2, len(offsets), *extreme.shape)
    codes, products = torch.empty(2, *groups.shape)
    for offset, fit, norm in zip(offsets, fits, norms, strict=True):
        torch.mul(units, least - offset, out=codes).round_().clamp_(least, -least - 1)
        torch.bmm(importance, torch.mul(codes, units, out=products), out=fit)
        torch.bmm(importance, codes.square_(), out=norm)
    # For each set of codes, the scale nearest to that of least squares.
    scales = _round_scales(fits / norms.clamp_(min=_TINY) * extreme, format)
    shares = scales / extreme
    best = (shares * (2 * fits - shares * norms)).max(0, keepdim=True).indices
    return torch.gather(scales, 0, best)[0]


def _search_scales(columns: Tensor, format: Format, importance: Tensor) -> Tensor:
    """The scales [G, N] of weights [K, N]."""
    if padding := -len(columns) % format.group:
        columns = torch.nn.functional.pad(columns, (0, 0, 0, padding))
        importance = torch.nn.functional.pad(importance, (0, padding))
    step = max(_SEARCHED_AT_ONCE // (format.group * columns.shape[1]), 1)
    groups = columns.unflatten(0, (-1, format.group)).split(step)
    weights = importance.view(-1, 1, format.group).split(step)
    return torch.cat(
        [_search_groups(*pair, format)[:, 0] for pair in zip(groups, weights, strict=True)]
    )


def _inverse(scales: Tensor) -> Tensor:
    return torch.where(scales.abs() > _TINY, 1 / scales, 0)


def _round_with_feedback(
    columns: Tensor, scales: Tensor, format: Format, moments: Moments
) -> Tensor:
    """The codes [K, N], from the most important input to the least."""
    least = -(1 << format.bits - 1)
    errors = columns[moments.order]  # each row holds its weights until it is rounded
    codes = torch.empty(columns.shape, dtype=torch.int8)
    steps, inverses = scales.unbind(), _inverse(scales).unbind()
    groups = (moments.order // format.group).tolist()
    for end in range(len(columns), 0, -_BLOCK):
        start = max(end - _BLOCK, 0)
        feedback = moments.feedback[start:end]
        targets = linear(feedback[:, end:], errors[end:].T).add_(errors[start:end])
        for k, target in zip(
            range(end - 1, start - 1, -1), reversed(targets.unbind()), strict=True
        ):
            target.addmv_(errors[k + 1 : end].T, feedback[k - start, k + 1 : end])
            target.mul_(inverses[groups[k]]).round_().clamp_(least, -least - 1)
            errors[k].addcmul_(target, steps[groups[k]], value=-1)
        codes[moments.order[start:end]] = targets.to(torch.int8)
    return codes


def _round_groups(rows: Tensor, format: Format, moments: Moments | None) -> tuple[Tensor, Tensor]:
    if moments and moments.factors is not None:
        rows = rotation.rotate(rows, moments.factors)
    columns = rows.T.contiguous()
    importance = moments.importance if moments else torch.ones(len(columns))
    scales = _search_scales(columns, format, importance)
    if moments:
        return _round_with_feedback(columns, scales, format, moments).T, scales.T
    least = -(1 << format.bits - 1)
    codes = _inverse(scales).repeat_interleave(format.group, 0)[: len(columns)].mul_(columns)
    return codes.round_().clamp_(least, -least - 1).to(torch.int8).T, scales.T


def _round_rows(rows: Tensor, format: Format) -> tuple[Tensor, Tensor]:
    """To the nearest code. With so many to choose from, little is gained by more."""
    largest = 7.5 if format == FP6 else 127
    scales = (rows.abs().amax(1, keepdim=True).float() / largest).bfloat16().float()
    units = rows * _inverse(scales)
    if format == FP6:
        return fp6.encode(units, "e2m3").view(torch.int8), scales
    return units.round_().clamp_(-largest, largest), scales


@torch.inference_mode()
def round_matrix(
    weight: Tensor, format: Format, moments: Moments | None = None, centre: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The int8 codes and bfloat16 scales of a finite matrix, which has a row for each output.

    `centre` is first taken from each row.
    """
    count, depth = weight.shape
    codes = torch.empty(count, depth, dtype=torch.int8)
    scales = torch.empty(count, format.groups(depth), dtype=torch.bfloat16)
    step = max(_ROUNDED_AT_ONCE // depth, 1)
    for start in range(0, count, step):
        at = slice(start, start + step)
        rows = weight[at].float() if centre is None else weight[at] - centre
        codes[at], scales[at] = (
            _round_groups(rows, format, moments) if format.group else _round_rows(rows, format)
        )
    return codes, scales
