"""The second moments of a layer's inputs, factored as rounding needs them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lanewise._compat import onednn_linear
from lanewise._quantizer import rotation

_BAND = 256  # columns of the moments that are found and factored together

# A few thousand tokens overstate the correlations, so at least this share of each is dropped.
_LEAST_SHRINKAGE = 0.3
# A huge input makes those of its rotated block too alike for float32 to factor, without this noise.
_DAMPING = 1e-4
_LEAST_POWER = 1e-30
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
        squares = band[:_BAND].view(-1, side, band.shape[1] // side, side)
        squares.diagonal(0, 0, 2).add_(blocks[start // side : end // side].movedim(0, -1))
        band -= linear(factor[start:, :start], factor[start:end, :start])
        factor[start:end, start:end] = corner = torch.linalg.cholesky(band[:_BAND])
        factor[end:, start:end] = torch.linalg.solve_triangular(
            corner.T, band[_BAND:], upper=True, left=False
        )
    return factor


def _feedback(factor: Tensor) -> Tensor:
    return factor.div_(factor.diagonal().clone()).T


def _shrink(x: Tensor) -> tuple[Tensor, float, Tensor]:
    """Each input's power, the share of the text's moments to keep, and the power that it lacks."""
    count, depth = x.shape
    seen = x.square().sum(0)
    # An input that was quiet in this text may not be in another, least of all if the text is short.
    power = seen + (seen.median() * (0.01 + 8 / count) + seen.mean() * 1e-6 + _LEAST_POWER)
    kept = 1 - max(_LEAST_SHRINKAGE, depth / (depth + count))
    return power, kept, power - kept * seen


def measure(x: Tensor) -> Moments:
    """Of the rows of `x`, which must be finite."""
    power, kept, lacking = _shrink(x)
    order = power.argsort(stable=True)
    factor = _factor_moments(x.T.contiguous()[order], kept, lacking[order].view(-1, 1, 1))
    return Moments(power / power.max(), order, _feedback(factor))


def measure_rotated(x: Tensor) -> Moments:
    """The same after a rotation, which it chooses. The rows must be whole blocks."""
    power, kept, lacking = _shrink(x)
    factors, side = rotation.choose_factors(power), rotation.BLOCK
    block_power, blocks = (power * factors**2).view(-1, side).sum(1).sort(stable=True)
    order = (blocks[:, None] * side + torch.arange(side)).flatten()
    turns = rotation.transform(factors[order].view(-1, side).diag_embed()).mT
    columns = x.T.contiguous()[order]
    for turn, block in zip(turns, columns.split(side), strict=True):
        block.copy_(turn @ block)
    added = turns * lacking[order].view(-1, 1, side) @ turns.mT
    added.diagonal(0, 1, 2).add_(_DAMPING * block_power[:, None])
    factor = _factor_moments(columns, kept, added)
    # Feedback cancels most of a large input, so a block counts by what that leaves.
    left = factor.diagonal().square().view(-1, side).mean(1)[blocks.argsort()]
    return Moments((left / left.max()).repeat_interleave(side), order, _feedback(factor), factors)
