"""A conversation's turns, from OpenAI's and ShareGPT's spellings into the one that chat templates take."""

from typing import Any

from shardwise.data.readers.rows import column_key, parse_json
from shardwise.errors import DataError

Message = dict[str, Any]

THINK, END_THINK = "<think>", "</think>"
_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "ai", "bing", "bard"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool"),
}
_CALLS = ("function_call", "tool_call")  # ShareGPT's roles for a reply that is a call
_WEIGHTS = ("weight", "loss_weight", "train", "loss")
_REASONING = ("reasoning_content", "reasoning", "thinking")
_SHAPE = 'A message is one such as {"role": "user", "content": "..."}.'


def parse_messages(turns: list[Any], place: str) -> tuple[list[Message], list[bool]]:
    """Also whether each is to be learnt."""
    parsed = [_message(turn, f"{place}, message {number}") for number, turn in enumerate(turns, 1)]
    return [message for message, _ in parsed], [wanted for _, wanted in parsed]


def parse_tools(tools: list[Any], place: str) -> list[Any]:
    tools = [parse_json(tool, place) if isinstance(tool, str) else tool for tool in tools]
    if not all(isinstance(tool, dict) for tool in tools):
        raise DataError(f'{place}: "tools" must be a list of JSON schemas. Mend it or leave it out.')
    return [{"type": "function", "function": tool} if "name" in tool and "type" not in tool else tool for tool in tools]


def parts_of(message: Message) -> tuple[str, str]:
    """Its reasoning, in a field or in tags, and the rest of its text."""
    thought, tag, answer = message["content"].rpartition(END_THINK)
    if message["role"] != "assistant" or "reasoning_content" in message or not tag:
        return message.get("reasoning_content", ""), message["content"]
    return thought.strip().removeprefix(THINK).strip(), answer


def _message(turn: Any, place: str) -> tuple[Message, bool]:
    if not isinstance(turn, dict):
        raise DataError(f"{place}: this is not a JSON object. {_SHAPE}")
    rest = {column_key(key): value for key, value in turn.items() if value is not None}
    role, content = rest.pop("role", rest.pop("from", None)), rest.pop("content", rest.pop("value", None))
    if not isinstance(role, str):
        raise DataError(f'{place}: there is no "role". {_SHAPE}')
    role = column_key(role)  # a reply under "Assistant" would silently be left out of the loss
    calls = rest.pop("tool_calls", None) or rest.pop("function_call", None)
    if role in _CALLS:
        role, calls, content = "assistant", content, ""
    thoughts = [rest.pop(key) for key in _REASONING if key in rest]
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        parts = [(str(part.get("type", "text")), part) for part in content]
        values = [(kind, part.get(kind, part.get("text", part.get("value")))) for kind, part in parts]
        thoughts += [value for kind, value in values if kind in _REASONING]
        calls = calls or [value for kind, value in values if kind in _CALLS]
        texts = [value if "text" in kind else None for kind, value in values if kind not in (*_REASONING, *_CALLS)]
        content = "".join(texts) if all(isinstance(text, str) for text in texts) else content  # type: ignore[arg-type]
    if content is None and (calls or thoughts):
        content = ""
    if not all(isinstance(text, str) for text in (content, *thoughts)):
        raise DataError(f'{place}: "content" and reasoning must be text, with no image or sound. {_SHAPE}')
    weights = [rest.pop(key) for key in _WEIGHTS if key in rest]
    if odd := [weight for weight in weights if weight not in (0, 1)]:
        raise DataError(
            f"{place}: a turn's weight is 0 or 1, and not {odd[0]!r:.40}. To stress a turn, repeat the row."
        )
    message = {"role": _ROLES.get(role, role), "content": content, **rest}
    if thought := next(filter(str.strip, thoughts), None):
        message["reasoning_content"] = thought
    if calls:
        calls = parse_json(calls, place) if isinstance(calls, str) else calls
        message["tool_calls"] = [_call(call, place) for call in (calls if isinstance(calls, list) else [calls])]
    return message, all(weights)


def _call(call: Any, place: str) -> dict[str, Any]:
    """With its arguments as an object, as servers hand them to a template: most would quote a string of JSON again."""
    call = parse_json(call, place) if isinstance(call, str) else call
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise DataError(f'{place}: a tool call needs a "name" and "arguments". Mend or remove the row.')
    arguments = function.get("arguments", function.get("parameters")) or {}
    if isinstance(arguments, str):
        arguments = parse_json(arguments, f"{place}, arguments")
    identity = {"id": call["id"]} if "id" in call else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}
