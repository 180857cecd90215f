"""What a row means: a text, a conversation, a prompt with its completion, or token ids."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from shardwise.data.census import Census
from shardwise.data.chats.messages import Message, parse_messages, parse_tools
from shardwise.data.columns import Columns
from shardwise.data.readers.rows import MAX_ROW_CHARS, Row, column_key, parse_json, too_long
from shardwise.data.readers.textfile import FRAGMENT_CHARS
from shardwise.errors import DataError

MAX_CHAT_CHARS = 1 << 22
MAX_TURNS = 1 << 14
IGNORED_LABEL = -100
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Text:
    """Running text, in fragments of bounded size that can be read once."""

    fragments: Iterable[str]


@dataclass(frozen=True)
class Chat:
    place: str  # file and line, for faults that only the template or the tokenizer finds
    messages: list[Message]
    replies: list[int]  # the turns to learn
    tools: list[Any] | None = None
    options: dict[str, Any] = field(default_factory=dict)  # for the template


@dataclass(frozen=True)
class Completion:
    place: str
    prompt: str
    completion: str


@dataclass(frozen=True)
class TokenIds:
    place: str
    ids: list[int]
    is_target: list[bool]


Document = Text | Chat | Completion | TokenIds


def document_of(row: Row, columns: Columns, census: Census) -> Document | None:
    """None for a row with nothing to learn, which `census` counts."""
    place, record = row.place, row.value()
    if not isinstance(record, dict):
        raise DataError(f'{place}: this is not a JSON object. A row is one such as {{"text": "..."}}.')
    may_be_broken = row.is_parsed or "\\u" in row.content
    if may_be_broken and _SURROGATE.search(json.dumps(record, ensure_ascii=False, default=str)):
        raise DataError(f"{place}: a \\u escape gives half of a surrogate pair. Complete it or remove it.")
    record = {column_key(key): value for key, value in record.items()}
    # A table that mixes forms has all their columns, and leaves most of a row's cells empty.
    filled = {key: value for key, value in record.items() if value is not None and value != ""}
    if not (form := columns.form_of(filled) or columns.form_of(record)):
        raise columns.unknown(place, record)
    keys = columns.fields(form, record)
    keys |= columns.fields(form, filled)
    census.unread.update(list(record.keys() - keys.values() - {""})[:16] if len(census.unread) < 16 else ())
    document = _FORMS[form](place, {name: record[key] for name, key in keys.items()}, census)
    if document is None:
        census.note("empty", place)
    return document


def size_of(document: Chat | Completion | TokenIds) -> int:
    """In characters, roughly."""
    if isinstance(document, Chat):
        return sum(1 + len(message["content"]) for message in document.messages)
    return len(document.prompt + document.completion) if isinstance(document, Completion) else 4 * len(document.ids)


def _text(place: str, fields: dict[str, Any], census: Census) -> Text | None:
    if not isinstance(text := fields["text"], str):
        shown = json.dumps(text, default=str)[:40]
        raise DataError(f'{place}: "text" must be a string, not {shown}. Mend or remove the row.')
    if len(text) > MAX_ROW_CHARS:
        raise too_long(place)
    if not text.strip():
        return None
    return Text([text[start : start + FRAGMENT_CHARS] for start in range(0, len(text), FRAGMENT_CHARS)])


def _messages(place: str, fields: dict[str, Any], census: Census) -> Chat | None:
    return _chat(place, _list(place, fields, "messages"), fields, census)


def _prompt(place: str, fields: dict[str, Any], census: Census) -> Chat | Completion | None:
    prompt, completion = (_as_turns(fields[name]) for name in ("prompt", "completion"))
    if isinstance(prompt, list) or isinstance(completion, list) or fields.get("system") or fields.get("tools"):
        asked, answered = (
            turns if isinstance(turns, list) else [{"role": role, "content": _string(place, fields, name)}]
            for turns, role, name in ((prompt, "user", "prompt"), (completion, "assistant", "completion"))
        )
        context = [turn | {"weight": 0} if isinstance(turn, dict) else turn for turn in asked]
        return _chat(place, context + answered, fields, census)
    prompt, completion = (_string(place, fields, name) for name in ("prompt", "completion"))
    _check_size(place, len(prompt) + len(completion))
    return Completion(place, prompt, completion) if completion.strip() else None


def _instruction(place: str, fields: dict[str, Any], census: Census) -> Chat | None:
    """Alpaca's form."""
    instruction, given, output = (_string(place, fields, name) for name in ("instruction", "input", "output"))
    pairs = _list(place, fields, "history") if fields.get("history") else []
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise DataError(f'{place}: "history" must be a list of [question, answer] pairs. Mend or remove the row.')
    pairs = [*pairs, ["\n\n".join(filter(str.strip, (instruction, given))), output]]
    turns = [{"role": role, "content": text} for pair in pairs for role, text in zip(_PAIR, pair, strict=True)]
    return _chat(place, turns, fields, census)


def _chat(place: str, turns: list[Any], fields: dict[str, Any], census: Census) -> Chat | None:
    if len(turns) > MAX_TURNS:
        raise DataError(
            f"{place}: this conversation has {len(turns):,} turns, and the limit is {MAX_TURNS:,}. Split it."
        )
    messages, wanted = parse_messages(turns, place)
    if (system := _string(place, fields, "system")).strip() and messages:
        if messages[0]["role"] != "system":
            messages, wanted = [{"role": "system", "content": system}, *messages], [False, *wanted]
        elif messages[0]["content"] != system:
            raise DataError(f'{place}: there are two system prompts, in "system" and in the messages. Remove one.')
    tools = parse_tools(_list(place, fields, "tools"), place) if fields.get("tools") else None
    _check_size(place, len(json.dumps([messages, tools], ensure_ascii=False, default=str)))
    # A greeting that opens the conversation answers nothing, so it is only context.
    replies = [index for index, message in enumerate(messages) if index and message["role"] == "assistant"]
    if not replies:
        raise DataError(f'{place}: no message is a reply with the role "assistant". Add one or remove the row.')
    replies = [index for index in replies if wanted[index]]
    filled = [index for index in replies if _says_something(messages[index])]
    if filled and len(filled) < len(replies):
        census.note("blank reply", place)
    options = fields.get("chat_template_kwargs") or {}
    if not isinstance(options := parse_json(options, place) if isinstance(options, str) else options, dict):
        raise DataError(f'{place}: "chat_template_kwargs" must be a JSON object. Mend it or leave it out.')
    return Chat(place, messages, filled, tools or None, options) if filled else None


def _token_ids(place: str, fields: dict[str, Any], census: Census) -> TokenIds | None:
    lists = {name: _list(place, fields, name) for name in fields if name == "input_ids" or fields[name]}
    ids = lists["input_ids"]
    for name, values in lists.items():
        if len(values) != len(ids) or not all(isinstance(value, int) for value in values):
            raise DataError(f'{place}: "{name}" must be a flat list of whole numbers, one a token. Mend the row.')
    labels = lists.get("labels", ids)
    if any(label not in (token, IGNORED_LABEL) for token, label in zip(ids, labels, strict=True)):
        raise DataError(f'{place}: each of "labels" must be its own token, or {IGNORED_LABEL}. Do not shift them.')
    masks = [values for name, values in lists.items() if name not in ("input_ids", "labels")]
    is_target = [label != IGNORED_LABEL and all(bits) for label, *bits in zip(labels, *masks, strict=True)]
    kept = [index for index, bit in enumerate(lists.get("attention_mask", [1] * len(ids))) if bit]
    ids, is_target = [ids[index] for index in kept], [is_target[index] for index in kept]
    return TokenIds(place, ids, is_target) if any(is_target[1:]) else None


def _says_something(message: Message) -> bool:
    return bool(message["content"].strip() or message.get("tool_calls") or message.get("reasoning_content"))


def _check_size(place: str, chars: int) -> None:
    if chars > MAX_CHAT_CHARS:
        raise DataError(
            f"{place}: this conversation has {chars:,} characters, and the limit is {MAX_CHAT_CHARS:,}. Split it."
        )


def _as_turns(value: Any) -> Any:
    """A table's cell holds a list as JSON."""
    if isinstance(value, str) and re.match(r'\s*\[\s*\{\s*"(role|content)"', value):
        try:
            return json.loads(value, strict=False)
        except (ValueError, RecursionError):
            pass
    return value


def _string(place: str, fields: dict[str, Any], name: str) -> str:
    if isinstance(value := fields.get(name), list | dict | bytes):
        raise DataError(f'{place}: "{name}" must be text. Mend or remove the row.')
    return "" if value is None else str(value)


def _list(place: str, fields: dict[str, Any], name: str) -> list[Any]:
    value = fields[name]
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = parse_json(value, f'{place}, "{name}"')
    if not isinstance(value, list):
        raise DataError(f'{place}: "{name}" must be a list. Mend or remove the row.')
    return value


_PAIR = ("user", "assistant")
_FORMS = {"messages": _messages, "text": _text, "input_ids": _token_ids, "prompt": _prompt, "instruction": _instruction}
