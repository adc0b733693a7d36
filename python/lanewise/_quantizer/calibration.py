"""One pass over the calibration text, in which each layer is rounded as its inputs arrive.

The pass goes on with the rounded weights, so later layers are fitted to their real inputs.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from lanewise._quantizer.moments import Moments, linear, measure, measure_rotated
from lanewise._quantizer.recipes import Matrix
from lanewise._quantizer.rounding import round_matrix
from lanewise._quantizer.stand_ins import Progress, Read, StandInModel, read_stacked
from lanewise._quantizer.weights import QuantizedWeight, pack, values_of
from lanewise._quantizer.writing import longest_text

_MOST_TEXTS, _LENGTH = 32, 256  # of the user's text
_SAMPLED_ROWS, _FEW_TOKENS = 256, 32


class _ReachedLogits(Exception):
    """Nothing needs them, and they would be the largest tensor of all."""


def as_batch(model: Any, tokens: Tensor) -> Tensor:
    """Pieces of one length, spread evenly over the text."""
    config = model.config.get_text_config()
    if tokens.ndim != 1 or len(tokens) == 0:
        raise ValueError("the calibration text must be one sequence of tokens, and not empty")
    if tokens.min() < 0 or tokens.max() >= config.vocab_size:
        raise ValueError(f"the calibration text has tokens outside 0 to {config.vocab_size - 1}")
    length = min(longest_text(config, _LENGTH), len(tokens))
    count = min(-(-len(tokens) // length), _MOST_TEXTS)
    starts = torch.arange(count) * (len(tokens) - length) // max(count - 1, 1)
    batch = tokens[starts[:, None] + torch.arange(length)]
    # A first token has activations like no other, so each piece needs the right one.
    if tokens[0] == getattr(config, "bos_token_id", None):
        batch[:, 0] = tokens[0]
    return batch


class _Unfinished:
    """A parameter of which some experts may still be floats."""

    def __init__(self, matrix: Matrix, read: Read) -> None:
        self.matrix, self.weights = matrix, read_stacked(read, matrix)
        self.rounded: dict[int, tuple[Tensor, Tensor]] = {}
        self.format = matrix.format
        self.factors: Tensor | None = None
        self.centre: Tensor | None = None

    def centre_on(self, tokens: Tensor) -> None:
        """The rows of an output layer may be mostly alike, which would waste their few bits.

        Rare tokens' rows lie apart from the others and matter less, so the mean is over a text.
        That of a few tokens would be mostly their own, so it leans on a sample of all the rows.
        """
        (rows,) = self.weights
        seen = tokens.flatten().clamp(max=len(rows) - 1)
        distinct = len(seen.unique())
        sample = rows[:: max(len(rows) // _SAMPLED_ROWS, 1)].float().mean(0)
        self.centre = sample.lerp(rows[seen].float().mean(0), distinct / (distinct + _FEW_TOKENS))

    def round(self, expert: int, moments: Moments | None) -> tuple[Tensor, Tensor]:
        if expert not in self.rounded:
            if moments and self.matrix.rotated_format:
                self.format, self.factors = self.matrix.rotated_format, moments.factors
            self.rounded[expert] = round_matrix(
                self.weights[expert], self.format, moments, self.centre
            )
        return self.rounded[expert]

    def finish(self) -> QuantizedWeight:
        matrix = self.matrix
        parts = zip(*(self.round(expert, None) for expert in range(matrix.experts)), strict=True)
        codes, scales = (torch.cat(part) if len(part) > 1 else part[0] for part in parts)
        packed = pack(codes, self.format.bits)
        return QuantizedWeight(
            self.format, packed, scales, matrix.shape, matrix.transposed, self.factors, self.centre
        )


class Calibration:
    def __init__(self, matrices: Sequence[Matrix], read: Read, progress: Progress) -> None:
        self._matrices, self._read, self._progress = matrices, read, progress
        self._finished: dict[Matrix, QuantizedWeight] = {}
        self._unfinished: dict[Matrix, _Unfinished] = {}
        self._measured: tuple[Tensor, bool, Moments] | None = None

    def run(self, runner: StandInModel, texts: Tensor) -> None:
        self._texts = texts
        with runner.using(self) as forward, suppress(_ReachedLogits):
            forward(input_ids=texts, use_cache=False)
        self._measured = None

    def finish(self) -> dict[str, QuantizedWeight]:
        """What the text did not reach is rounded with no knowledge of its inputs."""
        for matrix in self._matrices:
            if matrix not in self._finished:
                self._finish(matrix)
        return {name: self._finished[matrix] for matrix in self._matrices for name in matrix.names}

    def look_up(self, matrix: Matrix, tokens: Tensor) -> Tensor:
        return self._read(matrix.names[0]).detach()[tokens].float()

    def multiply(self, matrix: Matrix, expert: int, x: Tensor) -> Tensor:
        if matrix in self._finished:  # layers share it
            return linear(x, matrix.stacked(self._finished[matrix].dequantize())[expert])
        if matrix not in self._unfinished:
            # An ordinary layer shows that the experts before it are done, used or not.
            for done in list(self._unfinished) if matrix.experts == 1 else []:
                self._finish(done)
            self._unfinished[matrix] = _Unfinished(matrix, self._read)
        unfinished = self._unfinished[matrix]
        if matrix.is_output and matrix.rotated_format:
            unfinished.centre_on(self._texts)
        rounded = unfinished.round(expert, self._moments_of(matrix, x))
        if matrix.is_output:
            raise _ReachedLogits
        return linear(x, values_of(unfinished.format, *rounded, unfinished.factors))

    def _moments_of(self, matrix: Matrix, x: Tensor) -> Moments:
        """Layers with one input, such as Q, K and V, come one after another and share them."""
        rotates = matrix.rotated_format is not None
        if not self._measured or self._measured[0] is not x or self._measured[1] != rotates:
            self._measured = None
            if not torch.linalg.vector_norm(x).square().isfinite():
                raise ValueError(f"the input of {matrix.names[0]} is not finite in calibration")
            rows = x.reshape(-1, x.shape[-1])
            self._measured = x, rotates, measure_rotated(rows) if rotates else measure(rows)
        return self._measured[2]

    def _finish(self, matrix: Matrix) -> None:
        unfinished = self._unfinished.pop(matrix, None) or _Unfinished(matrix, self._read)
        self._finished[matrix] = unfinished.finish()
        self._progress("Quantizing", len(self._finished), len(self._matrices))
