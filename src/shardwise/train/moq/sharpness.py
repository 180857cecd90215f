"""Measures the blocks' curvature on the steps that set a period, from the losses that the user's loop computes."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import nn

from shardwise.errors import UsageError
from shardwise.quant.eigenvalue import relative
from shardwise.train.moq.control import MoQ, logger
from shardwise.train.moq.curvature import LossRecorder
from shardwise.train.zero.state import Zero

_THROUGH_THE_ENGINE = "call engine(...), not the model: for MoQ's eigenvalues, that selects plain attention."


class Sharpness:
    """Does nothing on other steps, or without MoQ's `eigenvalue`."""

    def __init__(self, moq: MoQ | None, zero: Zero, model: nn.Module) -> None:
        self._moq, self._rank = moq, zero.mesh.rank
        self._recorder, self._saw_forward = None, False
        if moq is not None and moq.settings.eigenvalue is not None:
            self._recorder = LossRecorder(zero, model)

    @property
    def is_due(self) -> bool:
        """Whether the coming update measures."""
        return self._moq is not None and self._moq.schedule.wants_curvature()

    def recording(self) -> AbstractContextManager[None]:
        if self._recorder is None or not torch.is_grad_enabled() or not self.is_due:
            return nullcontext()
        self._saw_forward = True
        return self._recorder.recording()

    def keep(self, loss: torch.Tensor) -> bool:
        """Returns whether the loss's graph must outlive its backward pass."""
        if self._recorder is None or not self.is_due:
            return False
        self._recorder.add(loss, 1.0)
        return True

    def forget(self) -> None:
        self._saw_forward = False
        if self._recorder is not None:
            self._recorder.clear()

    def measure(self) -> None:
        """Collective, before the weights change."""
        moq = self._moq
        if self._recorder is None or moq is None or (settings := moq.settings.eigenvalue) is None or not self.is_due:
            return
        update = moq.schedule.updates + 1
        try:
            eigenvalues = self._recorder.top_eigenvalues(moq.blocks, settings.tol, settings.max_iter)
        except UsageError as error:  # the same object goes on, since it knows that all ranks have raised it
            advice = "switch MoQ's eigenvalue off." if self._saw_forward else _THROUGH_THE_ENGINE
            error.args = (f"{error} Or {advice}",)
            raise
        if any(eigenvalues.values()):
            sharpness = relative(eigenvalues.values(), settings.stability)
            moq.schedule.set_sharpness(dict(zip(eigenvalues, sharpness, strict=True)))
            listed = ", ".join(f"{name} {value:.3g}" for name, value in eigenvalues.items())
            moq.tell(settings.verbose, f"MoQ, update {update}: the top eigenvalues are {listed}.")
        elif self._rank == 0:
            logger.warning(
                "MoQ found no curvature in any block at update %d, so it has no new eigenvalues to go by. They are "
                "measured on the loss that is given to engine.backward, for weights that are not frozen.",
                update,
            )
