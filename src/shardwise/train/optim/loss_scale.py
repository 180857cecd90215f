"""The fp16 loss scale, fixed or dynamic."""

from collections.abc import Mapping
from typing import Any

from shardwise.config import Fp16Settings
from shardwise.errors import UsageError


class LossScaler:
    """Halves the scale when gradients keep overflowing, and doubles it after each window of clean steps."""

    def __init__(self, settings: Fp16Settings) -> None:
        self._settings = settings
        self.dynamic = settings.loss_scale == 0
        self.scale: float = 2.0**settings.initial_scale_power if self.dynamic else settings.loss_scale
        self._patience = settings.hysteresis  # an overflow halves the scale once this is down to 1
        self._clean_steps = 0  # since the last overflow

    def update(self, overflow: bool) -> None:
        """Call once for each optimizer step, skipped or not."""
        if not self.dynamic:
            return
        settings = self._settings
        if overflow:
            self._clean_steps = 0
            if self._patience > 1:
                self._patience -= 1
            elif self.scale > settings.min_loss_scale:
                self.scale = max(self.scale / 2, settings.min_loss_scale)
            else:
                raise UsageError(
                    f"Gradients overflow even at the lowest loss scale, {self.scale:g}. "
                    "Train in bf16, lower the learning rate, or look for inf and NaN in the data."
                )
            return
        window_ends = self._clean_steps > 0 and self._clean_steps % settings.loss_scale_window == 0
        if window_ends:
            self.scale *= 2
        if window_ends or settings.consecutive_hysteresis:
            self._patience = settings.hysteresis
        self._clean_steps += 1

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self.scale, "patience": self._patience, "clean_steps": self._clean_steps}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """A fixed scale stays as the config gives it."""
        if self.dynamic:
            self.scale, self._patience = float(state["scale"]), int(state["patience"])
            self._clean_steps = int(state["clean_steps"])
