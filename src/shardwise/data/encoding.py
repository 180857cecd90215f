"""Documents into tokens, each marked with what the packer and the loss need to know."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwise.data.documents import Chat, Text
from shardwise.errors import DataError

# A marked token is its id plus these bits.
START = np.uint32(1 << 31)  # first of its document: it attends to nothing earlier
TARGET = np.uint32(1 << 30)  # the loss asks the model to predict it
ID_MASK = np.uint32((1 << 30) - 1)
Marked = NDArray[np.uint32]

PIECE_CHARS = 1 << 15
_CONTEXT_CHARS = 256


class Encoder:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        bos, eos = tokenizer.bos_token_id, tokenizer.eos_token_id
        self.opening = [bos] if tokenizer.encode("a")[:1] == [bos] != self._ids("a")[:1] else []
        self._closing = [] if eos is None else [eos]

    def encode(self, documents: Iterable[Text | Chat], advance: Callable[[int], None]) -> Iterator[Marked]:
        """Yield runs of marked tokens, each within one document. `advance` counts in the units of `check_data`."""
        for document in documents:
            if isinstance(document, Chat):
                yield from self._encode_chat(document)
                advance(1)
            else:
                yield from self._encode_text(document, advance)

    def _ids(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _encode_text(self, document: Text, advance: Callable[[int], None]) -> Iterator[Marked]:
        opened = False
        for ids in self._pieces(document.fragments, advance):
            marked = np.array(ids if opened else self.opening + ids, np.uint32) | TARGET
            if len(marked):
                yield marked if opened else as_start(marked)
                opened = True

    def _pieces(self, fragments: Iterable[str], advance: Callable[[int], None]) -> Iterator[list[int]]:
        """The ids of the joined fragments, as if tokenized whole: each piece is read after the end of the last."""
        context, text = "", ""
        for fragment in fragments:
            advance(len(fragment))
            text += fragment
            while len(text) >= PIECE_CHARS + _CONTEXT_CHARS:
                cut = self._find_cut(text)
                yield self._ids_after(context, text[:cut])
                context, text = text[cut - _CONTEXT_CHARS : cut], text[cut:]
        yield self._ids_after(context, text) + self._closing

    def _ids_after(self, context: str, text: str) -> list[int]:
        if not context:
            return self._ids(text)
        known, ids = self._ids(context), self._ids(context + text)
        return ids[len(known) :] if ids[: len(known)] == known else self._ids(text)

    def _find_cut(self, text: str) -> int:
        """A place near `PIECE_CHARS` that no token straddles."""
        places = range(PIECE_CHARS, PIECE_CHARS // 2, -1)
        word_ends = (i for i in places if text[i] == " " and not text[i - 1].isspace())
        for cut in (*islice(word_ends, 8), *places[:64]):
            before = self._ids(text[cut - _CONTEXT_CHARS : cut])
            if self._ids(text[cut - _CONTEXT_CHARS : cut + _CONTEXT_CHARS])[: len(before)] == before:
                return cut
        return PIECE_CHARS

    def _encode_chat(self, chat: Chat) -> Iterator[Marked]:
        text, spans = "", list[tuple[int, int]]()
        for reply in chat.replies:
            prompt, answered = self._render(chat, reply, prompt=True), self._render(chat, reply + 1, prompt=False)
            if not answered.startswith(text):
                # The template rewrote an earlier turn (some drop old reasoning), so that turn is learnt on its own.
                yield self._mark_spans(text, spans)
                spans = []
            text = answered.rstrip()
            spans.append((_shared_length(prompt, text), len(text)))
        yield self._mark_spans(text, spans)

    def _render(self, chat: Chat, turns: int, prompt: bool) -> str:
        if not self._tokenizer.chat_template or not self._tokenizer.is_fast:
            lacks = "tokenizer.json" if self._tokenizer.chat_template else "chat template"
            raise DataError(
                f"{chat.place}: this is a conversation, but the model has no {lacks}. "
                'Use a chat ("Instruct") model, or give "text" lines.'
            )
        try:
            return self._tokenizer.apply_chat_template(
                chat.messages[:turns], tools=chat.tools, tokenize=False, add_generation_prompt=prompt
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise DataError(
                f"{chat.place}: the model's chat template refuses this conversation ({error}). Mend or remove the line."
            ) from error

    def _mark_spans(self, text: str, spans: list[tuple[int, int]]) -> Marked:
        encoded = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        marked = np.array(encoded["input_ids"], np.uint32)
        starts, ends = np.array(encoded["offset_mapping"]).reshape(-1, 2).T
        for start, end in spans:
            marked[(ends > start) & (starts < end)] |= TARGET
        return as_start(marked)


def _shared_length(prompt: str, text: str) -> int:
    if text.startswith(prompt):
        return len(prompt)
    return next((i for i, (a, b) in enumerate(zip(prompt, text, strict=False)) if a != b), len(text))


def as_start(marked: Marked) -> Marked:
    """A copy that opens a document. Nothing comes before its first token, so that is no target."""
    marked = marked.copy()
    marked[:1] = marked[:1] & ID_MASK | START
    return marked
