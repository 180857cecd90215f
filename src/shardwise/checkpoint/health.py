"""The signs that a run has diverged, by which a later state is kept from displacing a good one."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

NOT_FINITE = sys.float_info.max  # stands for inf and NaN, which JSON lacks


class Health(NamedTuple):
    """The update that ruins a model has finite gradients itself, so the weights' size must give it away."""

    largest_weight: float = 1e3  # in magnitude, of those in training. Unrecorded, it is taken to be generous
    failed_updates: int = 0  # the last ones, in a row; an overflow of the fp16 scale alone is no failure
    loss: float | None = None  # the mean of the last few

    @classmethod
    def read(cls, content: Any) -> Health:
        values = content.items() if isinstance(content, dict) else ()
        known: Any = {name: value for name, value in values if name in cls._fields and isinstance(value, int | float)}
        return cls(**known)

    def is_doubtful(self, sound: Health | None) -> bool:
        """Quick to doubt, since being wrong only keeps a checkpoint longer."""
        grown = sound is not None and (self._exceeds(sound, 10) or self._has_lost(sound))
        return grown or self.failed_updates > 0 or self.largest_weight == NOT_FINITE

    def divergence_from(self, earlier: Health) -> str | None:
        """The evidence, if it is strong enough to refuse a call for. One bad batch is not."""
        if self.largest_weight == NOT_FINITE != earlier.largest_weight:
            return "its weights hold NaN or inf"
        if self._exceeds(earlier, 100):
            return f"its largest weight has grown to {self.largest_weight:.3g}"
        if self.failed_updates > 1 >= earlier.failed_updates:
            return f"the gradients of its last {self.failed_updates} updates were not finite"
        return None

    def _has_lost(self, earlier: Health) -> bool:
        """A loss may jump because the task has changed, so this is never more than a doubt."""
        return self.loss is not None and earlier.loss is not None and self.loss - earlier.loss > abs(earlier.loss) + 1

    def _exceeds(self, earlier: Health, factor: int) -> bool:
        return self.largest_weight > factor * max(1.0, earlier.largest_weight)
