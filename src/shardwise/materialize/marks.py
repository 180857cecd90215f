"""The attributes by which other libraries know a parameter that DeepSpeed has sharded."""

from enum import Enum
from typing import Any

import torch


class ZeroParamStatus(Enum):
    AVAILABLE = 1
    NOT_AVAILABLE = 2
    INFLIGHT = 3


class MarkedAsSharded:
    """For a subclass of `nn.Parameter`. Unlike DeepSpeed's, such a parameter keeps its shape."""

    def _is_pinned(self) -> bool:
        raise NotImplementedError

    @property
    def ds_id(self) -> int:
        """The same on all ranks."""
        raise NotImplementedError

    @property
    def ds_tensor(self) -> torch.Tensor:
        """This rank's shard, flat."""
        raise NotImplementedError

    @property
    def ds_status(self) -> ZeroParamStatus:
        return ZeroParamStatus.AVAILABLE if self._is_pinned() else ZeroParamStatus.NOT_AVAILABLE

    @property
    def ds_shape(self: Any) -> torch.Size:
        return self.shape

    @property
    def ds_numel(self: Any) -> int:
        return self.numel()

    def partition_numel(self) -> int:
        return self.ds_tensor.numel()

    @property
    def ds_active_sub_modules(self) -> set[int]:
        """None has a claim on it between calls."""
        return set()
