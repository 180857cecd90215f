"""Measures what a model's tokens see: not the ones after them, and, in a packed row, only their own document."""

from collections.abc import Callable

import torch
from torch import Tensor

_TOKENS = 7  # of the document
_SHORT_ROW = 3 * _TOKENS
_FP32_ROUNDING = 1e-4


class LeakProbe:
    """`features` takes ids and positions, and gives a vector for each token."""

    def __init__(
        self, features: Callable[[Tensor, Tensor | None], Tensor], words: int, device: torch.device, quantized: bool
    ) -> None:
        self._features, self._device = features, device
        # The lowest and the highest ids are often special: padding, or the place of an image.
        self._ids, self._generator = (words // 16, words // 2 + 1), torch.Generator().manual_seed(0)
        self._document = self._draw(_TOKENS)
        rows = torch.stack([torch.cat([self._document, self._draw(_TOKENS)]) for _ in range(2)])
        self.alone = features(rows, None)[:, :_TOKENS]
        # The kernels round a quantized layer's inputs, which makes more of a difference in the last bit.
        self._rounding = max(0.03 if quantized else _FP32_ROUNDING, 4 * torch.finfo(self.alone.dtype).eps)

    def is_causal(self) -> bool:
        return _distance(self.alone[0], self.alone[1]) <= self._rounding

    def minds_padding(self) -> bool:
        """Only fp32 can tell: in less, a row of another length rounds differently, and may choose other experts."""
        if self._rounding > _FP32_ROUNDING:
            return False
        return _distance(self._features(self._document[None], None), self.alone[0]) > 10 * self._rounding

    def packs(self, seq_len: int) -> bool:
        """Whether a document comes out the same wherever it stands in a row, and whatever stands before it."""
        return self._packs(_SHORT_ROW) and (seq_len <= _SHORT_ROW or self._packs(seq_len))

    def _packs(self, length: int) -> bool:
        # Some attention counts its blocks from the row's start. An edge cuts a copy in one of these rows or both.
        for lead in (0, _TOKENS // 2):
            copies = (length - lead) // _TOKENS
            ids = torch.cat([self._document[:lead], self._document.repeat(copies)])
            positions = torch.cat([torch.arange(lead), torch.arange(_TOKENS).repeat(copies)]).to(self._device)
            packed = self._features(ids[None], positions[None])[0, lead:].unflatten(0, (copies, _TOKENS))
            if not _distance(packed, self.alone[0]) <= self._rounding:
                return False
        ids[:-_TOKENS] = self._draw(len(ids) - _TOKENS)
        # Strict in any precision: a false alarm only costs the padding of unpacked rows.
        return _distance(self._features(ids[None], positions[None])[0, -_TOKENS:], packed[-1]) <= 1e-5

    def _draw(self, count: int) -> Tensor:
        return torch.randint(*self._ids, (count,), generator=self._generator).to(self._device)


def _distance(documents: Tensor, reference: Tensor) -> float:
    """That of the document which is farthest off."""
    norms = (documents.float() - reference.float()).flatten(-2).norm(dim=-1)
    return float(norms.max() / reference.float().norm().clamp(min=1e-30))
