"""Tokens into text, as they come."""

from collections.abc import Sequence
from typing import Any


class TextStream:
    """The pieces add up to what the tokens add to the text of `before`, and none ends within a character."""

    def __init__(self, tokenizer: Any, before: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._told, self._waiting = list(before), list[int]()  # a token's leading space depends on what precedes it

    def add(self, token: int) -> str:
        self._waiting.append(token)
        piece = self.rest()
        if not piece or piece.endswith("\ufffd"):
            return ""
        self._told, self._waiting = self._waiting, []
        return piece

    def rest(self) -> str:
        """What has been held back."""
        told, whole = self._decode(self._told), self._decode(self._told + self._waiting)
        return whole[len(told) :] if whole.startswith(told) else self._decode(self._waiting)

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
