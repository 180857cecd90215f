"""Documents into marked tokens."""

from collections.abc import Iterable, Iterator
from datetime import date
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from shardwise.data.census import Census
from shardwise.data.chats.conversation import Conversation
from shardwise.data.chats.template import Template
from shardwise.data.documents import Chat, Completion, Document, Text, TokenIds
from shardwise.data.marks import ID_MASK, SAME_ROW, TARGET, Marked, as_start
from shardwise.errors import DataError
from shardwise.models.templates import PLAIN_TEMPLATE

PIECE_CHARS = 1 << 15
_CONTEXT_CHARS = 256


class TextPiece(NamedTuple):
    """Of a text. It gives the tokens that it has within the whole."""

    before: str  # the end of the last piece; empty for the first
    text: str
    is_last: bool


class Encoder:
    def __init__(self, tokenizer: Any, day: date | None = None) -> None:
        """`day` is today's date to a chat template."""
        self.tokenizer, self.day = tokenizer, day or date.today()
        bos, eos = tokenizer.bos_token_id, tokenizer.eos_token_id
        self.opening = [bos] if tokenizer.encode("a")[:1] == [bos] != self._ids("a")[:1] else []
        self._closing = [] if eos is None else [eos]
        self._template = Template(tokenizer, None if tokenizer.chat_template else PLAIN_TEMPLATE, self.day)
        self._special = set(tokenizer.added_tokens_decoder)

    def encode(self, document: Document, census: Census) -> Iterator[Marked]:
        """Yield runs of marked tokens, each within one document."""
        if isinstance(document, Text):
            yield from (self.encode_piece(piece, census) for piece in self.pieces(document.fragments))
            return
        if isinstance(document, Chat):
            kind, parts = "conversation", self._chat(document, census)
        elif isinstance(document, Completion):
            kind, parts = "completion", [self._completion(document)]
        else:
            kind, parts = "tokenized row", [_given(document)]
        census.documents[kind] += 1
        for number, marked in enumerate(map(as_start, parts)):
            if len(marked) > census.longest[0]:
                census.longest = len(marked), document.place
            marked[0] |= SAME_ROW if number else 0
            yield marked

    def pieces(self, fragments: Iterable[str]) -> Iterator[TextPiece]:
        before, text = "", ""
        for fragment in fragments:
            text += fragment
            while len(text) >= PIECE_CHARS + _CONTEXT_CHARS:
                cut = self._find_cut(text)
                yield TextPiece(before, text[:cut], False)
                before, text = text[cut - _CONTEXT_CHARS : cut], text[cut:]
        yield TextPiece(before, text, True)

    def encode_piece(self, piece: TextPiece, census: Census) -> Marked:
        before, text, is_last = piece
        ids = self._ids_after(before, self._without_end(text) if is_last else text) + self._closing * is_last
        if before:
            return np.array(ids, np.uint32) | TARGET
        census.documents["text"] += 1
        return as_start(np.array(self._opening_for(ids) + ids, np.uint32) | TARGET)

    def _opening_for(self, ids: list[int]) -> list[int]:
        """A text may bring its own start token."""
        return [] if ids[:1] == self.opening else self.opening

    def _without_end(self, text: str) -> str:
        """Or its own end token."""
        end = self.tokenizer.eos_token
        return text.rstrip().removesuffix(end) if end and text.rstrip().endswith(end) else text

    def _ids(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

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

    def _chat(self, chat: Chat, census: Census) -> list[Marked]:
        conversation, parts = Conversation(chat, self._template, self.tokenizer.eos_token), []
        for transcript in conversation.transcripts():
            marked, ends = self._mark_spans(transcript.text, transcript.spans, chat.place)
            census.stops |= self._special.intersection((marked[ends - 1] & ID_MASK).tolist())
            parts.append(marked)
        for finding in sorted(conversation.findings):
            census.note(finding, chat.place)
        return parts

    def _completion(self, pair: Completion) -> Marked:
        text = pair.prompt + self._without_end(pair.completion)
        marked = self._mark_spans(text, [(len(pair.prompt), len(text))], pair.place)[0]
        opening = np.array(self._opening_for((marked[:1] & ID_MASK).tolist()), np.uint32)
        return np.concatenate([opening, marked, np.array(self._closing, np.uint32) | TARGET])

    def _mark_spans(self, text: str, spans: list[tuple[int, int]], place: str) -> tuple[Marked, np.ndarray]:
        """The tokens, of which those that overlap a span are targets, and the index at which each span ends."""
        if not self.tokenizer.is_fast:
            raise DataError(f'{place}: to tell a reply from its prompt, the model needs a tokenizer.json. Give "text".')
        encoded = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        marked = np.array(encoded["input_ids"], np.uint32)
        starts, ends = np.array(encoded["offset_mapping"]).reshape(-1, 2).T
        firsts, lasts = np.array(spans)[:, 0], np.array(spans)[:, 1]
        stops = np.searchsorted(starts, lasts)
        for first, stop in zip(np.searchsorted(ends, firsts, "right"), stops, strict=True):
            marked[first:stop] |= TARGET
        return marked, stops


def _given(tokens: TokenIds) -> Marked:
    if bad := [token for token in (min(tokens.ids), max(tokens.ids)) if not 0 <= token <= int(ID_MASK)]:
        raise DataError(f'{tokens.place}: "input_ids" holds {bad[0]}, which is no token. Mend or remove the row.')
    return np.array(tokens.ids, np.uint32) | np.where(tokens.is_target, TARGET, np.uint32(0))
