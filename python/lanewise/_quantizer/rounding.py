"""Chooses the scales and codes of one matrix, so as to change its products as little as possible.

With E the error of a row of weights and H the second moments of the layer's inputs, the mean square
error of that output is E H E'. The scales are searched for with H's diagonal alone. The weights are
then rounded one input at a time, and each makes up for the errors so far, as in GPTQ.
Before all that, the inputs and weights may be rotated.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from lanewise import fp6
from lanewise._compat import onednn_linear
from lanewise._quantizer import rotation
from lanewise._quantizer.weights import FP6, Format

_ROUNDED_AT_ONCE = 1 << 23  # weights, which bounds the float32 copies of a large table
_SEARCHED_AT_ONCE = 1 << 17  # so that the search stays in the second-level cache
_BLOCK = 64  # inputs whose feedback from all earlier ones is one GEMM
_BAND = 256  # columns of the moments that are found and factored together

# Where a group's extreme weight may land, in steps from the least code. Past it, it is clipped.
_OFFSETS = (0.0, -0.2, 0.2, -0.4, 0.4, -0.6, 0.6, -0.8, 0.8, -1.0)
_OFFSETS_IN_LARGE_GROUPS = (0.0, -0.4, 0.4, 0.8, 1.2, 1.6, 2.0, 2.4, 3.0, 3.6)
# A few thousand tokens overstate the correlations, so at least this share of each is dropped.
_LEAST_SHRINKAGE = 0.3
# A huge input makes those of its rotated block too alike for float32 to factor, without this noise.
_DAMPING = 1e-4
_TINY = 1e-30
_PREFERS_ONEDNN = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()


@dataclass(frozen=True)
class Moments:
    """What rounding needs to know of a layer's inputs."""

    importance: Tensor  # each input's mean square, over the greatest
    order: Tensor  # of the inputs, from the least important
    feedback: Tensor  # in that order, [k, j] is how much of a later input j's error k makes up for
    factors: Tensor | None = None  # of the rotation, if these are the moments of rotated inputs


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T` in float32. PyTorch would use MKL, which has under half the speed on Zen 5."""
    return onednn_linear(x, weight) if _PREFERS_ONEDNN and x.numel() else x @ weight.T


def _factor_moments(columns: Tensor, kept: float, blocks: Tensor) -> Tensor:
    """Cholesky's factor of `kept * columns @ columns.T`, plus square blocks along the diagonal."""
    factor, side = torch.zeros(len(columns), len(columns)), blocks.shape[-1]
    for start in range(0, len(columns), _BAND):
        end = start + _BAND
        band = linear(columns[start:], columns[start:end]).mul_(kept)
        corner = band[:_BAND].view(-1, side, band.shape[1] // side, side)
        corner.diagonal(0, 0, 2).add_(blocks[start // side : end // side].movedim(0, -1))
        band -= linear(factor[start:, :start], factor[start:end, :start])
        factor[start:end, start:end] = corner = torch.linalg.cholesky(band[:_BAND])
        factor[end:, start:end] = torch.linalg.solve_triangular(
            corner.T, band[_BAND:], upper=True, left=False
        )
    return factor


def measure(x: Tensor, rotates: bool = False) -> Moments:
    """Of the rows of `x`, which must be finite. To be rotated, they must be whole blocks."""
    count, depth = x.shape
    columns = x.T.contiguous()
    seen = torch.linalg.vector_norm(columns, dim=1).square_()
    # An input that was quiet in this text may not be in another, least of all if the text is short.
    power = seen + (seen.median() * (0.01 + 8 / count) + seen.mean() * 1e-6 + _TINY)
    kept = 1 - max(_LEAST_SHRINKAGE, depth / (depth + count))
    uncorrelated, factors = power - kept * seen, None
    if rotates:
        factors = rotation.choose_factors(power)
        power = (power * factors**2).view(-1, rotation.BLOCK).sum(1)
        power = power.repeat_interleave(rotation.BLOCK)
    order = power.argsort(stable=True)  # which keeps a block's inputs together
    columns, blocks = columns[order], uncorrelated[order].view(-1, 1, 1)
    if factors is not None:
        turns = rotation.transform(factors[order].view(-1, rotation.BLOCK).diag_embed())
        for turn, block in zip(turns, columns.split(rotation.BLOCK), strict=True):
            block.copy_(turn.T @ block)
        blocks = turns.mT @ (blocks.view(-1, rotation.BLOCK, 1) * turns)
        blocks += _DAMPING * power[order].view(-1, rotation.BLOCK).diag_embed()
    factor = _factor_moments(columns, kept, blocks)
    deviations = factor.diagonal().clone()  # of what the earlier inputs leave unexplained
    if rotates:  # feedback then cancels most of a large input, so that would overstate its block
        power[order] = (
            deviations.square().view(-1, rotation.BLOCK).mean(1).repeat_interleave(rotation.BLOCK)
        )
    return Moments(power / power.max(), order, factor.div_(deviations).T, factors)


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
    weight: Tensor, format: Format, moments: Moments | None = None
) -> tuple[Tensor, Tensor]:
    """The int8 codes and bfloat16 scales of a finite matrix, which has a row for each output."""
    count, depth = weight.shape
    codes = torch.empty(count, depth, dtype=torch.int8)
    scales = torch.empty(count, format.groups(depth), dtype=torch.bfloat16)
    step = max(_ROUNDED_AT_ONCE // depth, 1)
    for start in range(0, count, step):
        at = slice(start, start + step)
        rows = weight[at].float()
        codes[at], scales[at] = (
            _round_groups(rows, format, moments) if format.group else _round_rows(rows, format)
        )
    return codes, scales
