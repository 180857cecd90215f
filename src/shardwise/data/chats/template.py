"""A chat template is a program. What it takes and how it ends a turn are found by running it on made-up turns."""

import json
import os
import re
from datetime import date
from functools import cache, cached_property
from typing import Any, Literal, NamedTuple

from shardwise.data.chats.messages import END_THINK, THINK, Message, parts_of

MARK = "Zq7mark"
_ASKING: list[Message] = [{"role": "user", "content": "Ask"}]
_CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": MARK, "arguments": {"key": "value"}}}
_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "tool",
            "description": "A tool.",
            "parameters": {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}},
        },
    }
]
_RESULT = {"role": "tool", "name": "tool", "tool_call_id": _CALL["id"], "content": "Result"}


class Ending(NamedTuple):
    """How to make a rendering end with the token at which a server stops."""

    trailer: str  # what follows that token, and is taken off
    closer: str | None = ""  # what is added, where that token opens the next turn. None: there is no such token


class Template:
    def __init__(self, tokenizer: Any, source: str | None, day: date) -> None:
        """`source` takes the place of the tokenizer's own. A template that prints today's date is told `day`."""
        self._tokenizer, self._source, self._day = tokenizer, source, day
        names = sorted((token.content for token in tokenizer.added_tokens_decoder.values()), key=len, reverse=True)
        self._token = re.compile("|".join(re.escape(name) for name in names if name.strip()) or "(?!)")

    def render(self, messages: list[Message], prompt: bool = False, **options: Any) -> str:
        return self._apply([self._in_dialect(each) for each in messages], options | {"add_generation_prompt": prompt})

    def ending(self, of_call: bool) -> Ending:
        return self._call_ending if of_call else self._text_ending

    def _apply(self, messages: list[Message], options: dict[str, Any]) -> str:
        source = _dated(self._tokenizer.get_chat_template(self._source, options.get("tools")), self._day)
        return self._tokenizer.apply_chat_template(messages, **options | {"chat_template": source, "tokenize": False})

    def _in_dialect(self, message: Message, calls_as: tuple[bool, bool] | None = None) -> Message:
        if message["role"] == "assistant" and (parts := parts_of(message))[0]:
            thought, answer = parts
            if "reasoning_content" in message and self._reasoning_as == "tags":
                message = {key: value for key, value in message.items() if key != "reasoning_content"}
                message["content"] = f"{THINK}\n{thought.strip()}\n{END_THINK}\n\n{answer}"
            elif "reasoning_content" not in message and self._reasoning_as == "field":
                message = message | {"reasoning_content": thought, "content": answer.lstrip()}
        if calls := message.get("tool_calls"):
            as_json, without_content = calls_as or self._calls_as
            if as_json:
                message = message | {"tool_calls": [_with_json_arguments(call) for call in calls]}
            if without_content and not message["content"]:
                return message | {"content": None}
        if self._wants_parts:
            return message | {"content": [{"type": "text", "text": message["content"]}]}
        return message

    @cached_property
    def _wants_parts(self) -> bool:
        """As some of models that see images do."""
        forms = (MARK, [{"type": "text", "text": MARK}])
        plain, parts = (MARK in self._raw([{"role": "user", "content": content}]) for content in forms)
        return parts and not plain

    @cached_property
    def _reasoning_as(self) -> Literal["field", "tags", None]:
        """Where it takes reasoning in only one of the two ways."""
        forms = ({"reasoning_content": MARK, "content": "A"}, {"content": f"{THINK}{MARK}{END_THINK}A"})
        field, tags = (self._raw([*_ASKING, {"role": "assistant", **form}]) for form in forms)
        if MARK in field:
            return "field" if MARK not in tags or tags.count(END_THINK) > field.count(END_THINK) else None
        return "tags" if MARK in tags and THINK in str(self._source or self._tokenizer.chat_template) else None

    @cached_property
    def _calls_as(self) -> tuple[bool, bool]:
        """Whether it must be given arguments as JSON, and None in place of an empty text."""
        call = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
        for form in ((False, False), (True, False), (False, True), (True, True)):
            text = self._raw([self._in_dialect(each, form) for each in (*_ASKING, call)], _TOOLS)
            if MARK in text and "{'key'" not in text:
                return form
        return False, False

    @cached_property
    def _text_ending(self) -> Ending:
        answered = [*_ASKING, {"role": "assistant", "content": MARK}]
        last, followed = (self._probe(each).partition(MARK)[2] for each in (answered, answered + _ASKING))
        followed = followed.partition(_ASKING[0]["content"])[0]
        if not (ends := self._run_of_tokens(last)):
            opening = self._token.search(followed)
            return Ending(last, followed[: opening.end()] if opening else None)
        # A whole conversation may get an end token, or the next reply's header, after its last turn.
        ends = [end for end in ends if followed.startswith(last[:end])] or ends
        if len(ends) > 1 and last[ends[-1] : ends[-1] + 1].isalpha():
            ends.pop()
        eos = self._tokenizer.eos_token or "\0"
        return Ending(last[next((end for end in ends if last[:end].endswith(eos)), ends[-1]) :])

    @cached_property
    def _call_ending(self) -> Ending:
        if (usual := self._text_ending).closer == "":
            return usual
        called = [*_ASKING, {"role": "assistant", "content": "", "tool_calls": [_CALL]}]
        last, followed = (self._probe(each, _TOOLS) for each in (called, [*called, _RESULT]))
        rest = followed[len(shared_start(last.removesuffix(usual.trailer), followed)) :]
        opening = self._token.search(rest.partition(_RESULT["content"])[0])  # type: ignore[arg-type]
        return Ending(usual.trailer, rest[: opening.end()]) if opening else usual

    def _run_of_tokens(self, text: str) -> list[int]:
        """Where the first special token ends, and each that directly follows it."""
        ends, token = [], self._token.search(text)
        while token:
            ends.append(token.end())
            token = self._token.match(text, token.end())
        return ends

    def _probe(self, messages: list[Message], tools: list[Any] | None = None) -> str:
        return self._raw([self._in_dialect(message) for message in messages], tools)

    def _raw(self, messages: list[Message], tools: list[Any] | None = None) -> str:
        try:
            return self._apply(messages, {"tools": tools})
        except Exception:  # it may raise anything, and then does not take these turns
            return ""


def shared_start(first: str, second: str) -> str:
    return os.path.commonprefix([first, second])  # noqa: RUF071


@cache
def _dated(source: str, day: date) -> str:
    """Or the tokens would change overnight, and a run could not go on."""
    return re.sub(r"""strftime_now\((["'])(.*?)\1\)""", lambda call: json.dumps(day.strftime(call[2])), source)


def _with_json_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}
