"""Tokens into text, as they come."""

from collections.abc import Sequence
from typing import Any

from tokenizers.decoders import DecodeStream


class TextStream:
    """The pieces add up to what the tokens add to the text of `before`, and none ends within a character.

    A tokenizer that the tokenizers library does not run gives all of its text as the `rest`.
    """

    def __init__(self, tokenizer: Any, before: Sequence[int] = ()) -> None:
        self._tokenizer, self._backend = tokenizer, getattr(tokenizer, "backend_tokenizer", None)
        self._told, self._waiting = list(before), list[int]()  # a token's leading space depends on what precedes it
        self._stream = self._stream_after(self._told)

    def add(self, token: int) -> str:
        self._waiting.append(token)
        try:
            piece = None if self._backend is None else self._stream.step(self._backend, token)
        except Exception:  # it has no class of its own: a stray byte has spoilt characters that are told already
            piece, self._stream = self.rest(), self._stream_after(self._waiting)
        if piece:
            self._told, self._waiting = self._waiting, []
        return piece or ""

    def rest(self) -> str:
        """What has been held back."""
        told, whole = self._decode(self._told), self._decode(self._told + self._waiting)
        return whole[len(told) :] if whole.startswith(told) else self._decode(self._waiting)

    def _stream_after(self, told: list[int]) -> DecodeStream:
        """It would take text that ends in U+FFFD for unfinished, and tell it again."""
        return DecodeStream([] if self._decode(told).endswith("\ufffd") else told, skip_special_tokens=True)

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
