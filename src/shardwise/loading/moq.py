"""A MoQ run's checkpoint holds the masters. The model is what training made of them: their values on the grids."""

from dataclasses import replace
from typing import Any

import torch

from shardwise.checkpoint.contents import Checkpoint, CheckpointView, DamageError, Key
from shardwise.errors import ModelError
from shardwise.layout import Box, Shape
from shardwise.quant.moq.grid import MoqGrid
from shardwise.quant.moq.groups import Groups
from shardwise.quant.moq.packing import rounded_whole


def as_computed(checkpoint: Checkpoint) -> Checkpoint:
    """With the weights that training computed with. It takes `checkpoint` over."""
    moq = checkpoint.run.moq
    if not (isinstance(moq, dict) and moq.get("grids")):
        return checkpoint
    if moq.get("folds_adapters"):
        checkpoint.close()
        raise ModelError(
            f"{checkpoint.path} is from MoQ with LoRA, whose model is the base and the adapter rounded together. Use "
            "the model that the run wrote, or load this into its engine and call engine.export."
        )
    return _Rounded(checkpoint, moq["grids"])


class _Rounded(CheckpointView):
    def __init__(self, masters: Checkpoint, grids: dict[str, Any]) -> None:
        super().__init__(masters)
        self.run, self._grids, self._last = replace(masters.run, moq=None), grids, dict[Key, torch.Tensor]()

    def read_box(self, key: Key, shape: Shape, box: Box, out: torch.Tensor) -> None:
        if key.kind != "weight" or key.name not in self._grids:
            self.source.read_box(key, shape, box, out)
            return
        if key not in self._last:  # a group may reach across any box
            self._last.clear()
            self._last[key] = self._round(key)
        out.copy_(self._last[key][box.slices])

    def close(self) -> None:
        self._last.clear()
        super().close()

    def _round(self, key: Key) -> torch.Tensor:
        master = self.source.read(key)
        try:
            fields = dict(self._grids[key.name])
            groups, float_share = Groups(**fields.pop("groups")), fields.pop("float_share")
            return rounded_whole(MoqGrid(groups, **fields), master, float_share)
        except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise DamageError.of(self.path, f"the grid of {key.name} cannot be read ({error!r})") from error
