"""The documents in a data file: plain text is one, and JSON Lines has one on each line."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

from shardwise.data.textfile import FRAGMENT_CHARS, read_fragments
from shardwise.errors import DataError

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_RECORD_START = re.compile(r'\s*\{\s*"[^"]*"\s*:')
_SURROGATE = re.compile("[\ud800-\udfff]")
_SHAPE = 'Each line must be one object, {"text": "..."} or {"messages": [{"role": "...", "content": "..."}, ...]}.'


@dataclass(frozen=True)
class Text:
    """Running text, in fragments of bounded size that can be read once."""

    fragments: Iterable[str]


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, Any]]
    tools: list[Any] | None
    place: str  # file and line, for errors that only the chat template finds

    @property
    def replies(self) -> list[int]:
        """The assistant's turns. A greeting that opens the conversation answers nothing, so it is only context."""
        return [i for i, message in enumerate(self.messages) if i > 0 and message["role"] == "assistant"]


def read_documents(path: Path) -> Iterator[Text | Chat]:
    first = next(_without_blank_lines(path), None)
    if first is None:
        raise DataError(f"{path} is empty. Give a file with some text in it.")
    if path.suffix.lower() in _JSON_SUFFIXES or _RECORD_START.match(first):
        yield from _records(path)
    else:
        yield Text(_without_blank_lines(path))


def check_data(path: Path) -> int:
    """Read the whole file and raise its first fault. Returns the number of characters of running text plus chats."""
    return sum(1 if isinstance(doc, Chat) else sum(map(len, doc.fragments)) for doc in read_documents(path))


def _without_blank_lines(path: Path) -> Iterator[str]:
    for _, line in groupby(read_fragments(path), key=itemgetter(0)):
        indent, blank = "", True
        for _, fragment in line:
            if blank and not fragment.strip():
                indent = (indent + fragment)[-FRAGMENT_CHARS:]
            else:
                yield indent + fragment
                indent, blank = "", False


def _records(path: Path) -> Iterator[Text | Chat]:
    found = False
    for number, fragments in groupby(read_fragments(path), key=itemgetter(0)):
        line = "".join(fragment for _, fragment in fragments).rstrip()
        if line and (document := _parse_record(line, f"{path}, line {number}")):
            found = True
            yield document
    if not found:
        raise DataError(f'{path} is empty: every "text" in it is blank. Give a file with some text in it.')


def _parse_record(line: str, place: str) -> Text | Chat | None:
    if line.lstrip().startswith("["):
        raise DataError(f"{place}: this is a JSON array, not JSON Lines. {_SHAPE}")
    try:
        record = json.loads(line, strict=False)
    except json.JSONDecodeError as error:
        raise DataError(f"{place}, column {error.colno}: not valid JSON ({error.msg}). {_SHAPE}") from error
    except (ValueError, RecursionError) as error:
        raise DataError(f"{place}: cannot read this JSON ({error}). {_SHAPE}") from error
    if not isinstance(record, dict):
        raise DataError(f"{place}: this is not a JSON object. {_SHAPE}")
    if "\\u" in line and _SURROGATE.search(json.dumps(record, ensure_ascii=False)):
        raise DataError(f"{place}: a \\u escape gives half of a surrogate pair. Complete it or remove it.")
    if record.get("messages") is not None:
        return _parse_chat(record, place)
    if "text" not in record:
        keys = ", ".join(json.dumps(key[:40], ensure_ascii=False) for key in list(record)[:8]) or "none"
        raise DataError(f'{place}: there is no "text" or "messages" (its keys: {keys}). {_SHAPE}')
    text = record["text"]
    if not isinstance(text, str):
        raise DataError(f'{place}: "text" must be a string, not {json.dumps(text)[:40]}. Mend or remove the line.')
    if not text.strip():
        return None
    return Text(text[start : start + FRAGMENT_CHARS] for start in range(0, len(text), FRAGMENT_CHARS))


def _parse_chat(record: dict[str, Any], place: str) -> Chat:
    messages, tools = record["messages"], record.get("tools")
    if not isinstance(messages, list):
        raise DataError(f'{place}: "messages" must be a list. {_SHAPE}')
    if not isinstance(tools, list | None):
        raise DataError(f'{place}: "tools" must be a list of JSON schemas. Mend it or leave it out.')
    chat = Chat([_parse_message(m, f"{place}, message {i}") for i, m in enumerate(messages, 1)], tools, place)
    if not chat.replies:
        raise DataError(f'{place}: no message is a reply with the role "assistant". Add one or remove the line.')
    return chat


def _parse_message(message: Any, place: str) -> dict[str, Any]:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise DataError(f'{place}: there is no "role". {_SHAPE}')
    content = message.get("content")
    if content is None and message.get("tool_calls"):
        content = ""
    if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise DataError(f'{place}: "content" must be text. {_SHAPE}')
    # A reply under "Assistant" would silently be left out of the loss.
    return {**message, "role": message["role"].strip().lower(), "content": content}
