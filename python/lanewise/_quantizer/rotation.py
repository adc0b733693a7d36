"""A change of variables before rounding, which leaves a layer's product as it was.

Each input is multiplied by a factor, and each block of inputs by a Hadamard matrix. The weights get
the inverse. That makes them nearly normal, so that many can share a scale, and spreads a large
input over its block.
"""

import functools
import math

import torch
from torch import Tensor

BLOCK = 64  # that of the graph's `hadamard`

# A large input's weights are enlarged, so that they are rounded more finely. This power of its mean
# square gave the least error: more costs the other weights too much.
_EMPHASIS = 1 / 8


def transform(rows: Tensor) -> Tensor:
    """Each block of a row times Sylvester's matrix. Done twice, it multiplies by BLOCK."""
    matrix = functools.reduce(torch.kron, [rows.new_tensor([[1, 1], [1, -1]])] * 6)
    return (rows.reshape(-1, BLOCK) @ matrix).view(rows.shape)


def choose_factors(power: Tensor) -> Tensor:
    """For inputs of those mean squares. Random signs keep a block's mean out of one element."""
    signs = torch.randint(2, power.shape, generator=torch.Generator().manual_seed(0)) * 2 - 1
    return signs * (power.median() / power).pow(_EMPHASIS) / math.sqrt(BLOCK)


def rotate(weight: Tensor, factors: Tensor) -> Tensor:
    """The weight whose input is `transform(x * factors)`."""
    return transform(weight / (factors * BLOCK))


def restore(rotated: Tensor, factors: Tensor) -> Tensor:
    return transform(rotated).mul_(factors)
