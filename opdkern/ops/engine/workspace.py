"""Sizes of chunks and tiles: what the back end prefers, within `max_workspace`."""

import math

from opdkern.kernels.interface import Backend
from opdkern.ops.engine.problem import Needs, Operands, Spec
from opdkern.ops.engine.rows import spans
from opdkern.ops.engine.sources import Projection, padded

# Left out of a budget, up to a quarter of it, for the kernels' own scratch and the allocator's slack.
_RESERVE = 16 << 20
# A row's candidates, log-probs and their temporaries, for each of its top k.
_TOP_K_BYTES = 512


def allows_single_pass(operands: Operands, spec: Spec, needs: Needs) -> bool:
    """Whether the sum of the head's gradient would leave enough of the workspace for chunks of a useful size."""
    if spec.max_workspace is None or not needs.weight:
        return True
    return spec.max_workspace >= 3 * spec.vocab * operands.hidden.shape[-1] * spec.sum_dtype.itemsize


class Workspace:
    """Hands out one pass's budget."""

    def __init__(self, backend: Backend, spec: Spec, projections: list[Projection], held_bytes: int = 0) -> None:
        self._backend, self._spec, self._projections = backend, spec, projections
        budget = spec.max_workspace
        self._free = math.inf if budget is None else budget - min(budget // 4, _RESERVE) - held_bytes
        # Converting a row of hidden states or of the head may take two copies of it.
        self._copy_bytes = 2 * backend.sum_dtype.itemsize

    def _logit_bytes(self, gradient: bool) -> int:
        tiles = (len(self._projections) + self._backend.scratch_tiles) * self._backend.sum_dtype.itemsize
        return tiles + (self._projections[0].operand_dtype.itemsize if gradient else 0)

    def _row_bytes(self, projections: list[Projection]) -> int:
        return self._copy_bytes * sum(projection.width for projection in projections)

    def _converting(self) -> list[Projection]:
        return [projection for projection in self._projections if projection.converts_weight]

    def plan_panels(self) -> list[slice]:
        """The runs of the vocabulary that one product takes: all of it, unless a head is converted on the way."""
        vocab = self._spec.vocab
        for projection in self._converting():
            size = 2 * vocab * projection.width
            if projection.weight_dtype.itemsize == 2 and size <= self._free / 3:
                projection.convert_weight()
                self._free -= size
        if not self._converting():
            return [slice(0, vocab)]
        panel_bytes = min(self._backend.walk_bytes() / 2, self._free / 4)
        self._free -= panel_bytes
        return list(spans(vocab, _aligned(panel_bytes / max(self._row_bytes([p]) for p in self._converting()))))

    def chunk_rows(self, gradient: bool, at_least: int = 1) -> int:
        """How many whole rows of logits to hold at once, within the budget. `gradient` counts a tile for that too."""
        spec = self._spec
        # Logits that the caller holds may need gathering and widening: two tiles and a gradient, each copied twice.
        logit_bytes = self._logit_bytes(gradient) if self._projections else (2 + gradient) * self._copy_bytes
        row_bytes = padded(spec.vocab) * logit_bytes + self._row_bytes(self._projections)
        if spec.top_k is not None:
            row_bytes += spec.vocab + spec.top_k * _TOP_K_BYTES
        if self._free < row_bytes:
            enough = 2 * (row_bytes + padded(spec.vocab) * self._copy_bytes)
            raise ValueError(
                f"max_workspace={spec.max_workspace} is too small for one token's logits over a vocabulary of "
                f"{spec.vocab}; allow at least {enough} bytes"
            )
        fewest, most = self._backend.chunk_rows()
        if self._projections:
            # Tiles smaller than the head's gradient are gone before it exists, so they add nothing to the peak.
            tile_bytes = 0.85 * spec.vocab * self._projections[0].width * spec.dtype.itemsize
            most = min(most, max(fewest, int(tile_bytes) // (padded(spec.vocab) * logit_bytes)))
        return int(min(max(most, at_least), self._free / row_bytes))

    def tile_shape(self, rows: int) -> tuple[int, int]:
        """Rows and columns for a walk along the vocabulary, which also sums a tile of the head's gradient."""
        free = min(self._free, self._backend.walk_bytes())
        logit_bytes = self._logit_bytes(gradient=True)
        row_bytes = self._row_bytes(self._projections) + padded(1) * logit_bytes
        rows = max(1, int(min(rows, math.sqrt(free / logit_bytes / 2), free / 2 / row_bytes)))
        weight_sum_bytes = self._projections[0].width * self._backend.sum_dtype.itemsize
        column_bytes = rows * logit_bytes + weight_sum_bytes + self._row_bytes(self._converting())
        return rows, min(self._spec.vocab, _aligned((free - rows * row_bytes) / column_bytes))

    def rounding_rows(self) -> int:
        """How many rows of a wide gradient to scale and round at once."""
        return _aligned(min(self._free / 2, self._backend.walk_bytes() / 3) / self._row_bytes(self._projections[:1]))


def _aligned(columns: float) -> int:
    return int(columns) // 128 * 128 or max(1, int(columns))
