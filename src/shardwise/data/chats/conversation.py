"""A conversation as the texts that a server would show the model, with the spans that the model is to write.

Each reply is learnt after the very prompt that it would be given. So one text holds many replies as long as the
template only ever appends, and where it rewrites earlier turns, as to drop old reasoning, a new text begins.
"""

import json
import re
from dataclasses import dataclass, field

from shardwise.data.census import Finding
from shardwise.data.chats.messages import END_THINK, THINK, Message, parts_of
from shardwise.data.chats.template import MARK, Template, shared_start
from shardwise.data.documents import Chat, size_of
from shardwise.errors import DataError

# Where each reply needs its own copy of all before it, the work grows with the square of the length.
MAX_COPIES, MAX_COPIED_CHARS = 256, 1 << 25
_STRETCH = 8  # replies that are rendered together
_EMPTY_THOUGHT = re.compile(rf"\s*({THINK})?\s*({END_THINK})?\s*")
_OPEN_TAG = re.compile(r"<[^<>\s]{0,32}\Z")
_WORDS = re.compile(r"\w[\w ]{0,60}\w|\w")


@dataclass
class Transcript:
    text: str = ""
    spans: list[tuple[int, int]] = field(default_factory=list)


class Conversation:
    def __init__(self, chat: Chat, template: Template, end_token: str | None) -> None:
        self._chat, self._template, self._end_token = chat, template, end_token
        self.findings: set[Finding] = set()

    def transcripts(self) -> list[Transcript]:
        chat = self._chat
        if len(chat.replies) > 2 * _STRETCH and (whole := self._by_stretches()):
            return [whole]
        if len(chat.replies) > MAX_COPIES or (len(chat.replies) - 1) * size_of(chat) > MAX_COPIED_CHARS:
            raise DataError(
                f"{chat.place}: the chat template rewrites earlier turns, so each of the {len(chat.replies):,} replies "
                f"needs its own copy of them. The limit is {MAX_COPIES} replies, and {MAX_COPIED_CHARS:,} characters "
                "in all copies. Split the conversation."
            )
        found, previous = [Transcript()], -1
        for reply in chat.replies:
            text, start = self._reply(chat.messages[: reply + 1], reply - previous)
            if not text.startswith(found[-1].text):
                found.append(Transcript())
                self.findings.add("rewritten")
            found[-1].spans.append((max(start, len(found[-1].text)), len(text)))
            found[-1].text, previous = text, reply
        return found

    def _by_stretches(self) -> Transcript | None:
        """In linear time: a few turns at once, after the opening ones. None unless that adds up to the whole."""
        messages, replies = self._chat.messages, self._chat.replies
        opening = next(index for index, message in enumerate(messages) if index and message["role"] == "assistant")
        parts, spans, length, known, first, previous = [], [], 0, "", opening, -1
        for number, reply in enumerate(replies):
            if number and not number % _STRETCH:
                known, first = self._reply([*messages[:opening], messages[previous]])[0], previous
            text, start = self._reply(messages[:opening] + messages[first : reply + 1], reply - previous)
            if not text.startswith(known):
                return None
            parts.append(text[len(known) :])
            spans.append((length + max(0, start - len(known)), length := length + len(parts[-1])))
            known, previous = text, reply
        whole = self._reply(messages[: previous + 1])[0]
        return Transcript(whole, spans) if whole == "".join(parts) else None

    def _reply(self, turns: list[Message], new: int = 1) -> tuple[str, int]:
        """The text up to the end of the last turn, and where the model takes over. The last `new` turns are checked."""
        *history, reply = turns
        prompt, text = self._render(history, prompt=True), self._render(turns)
        # They part where the prompt opens the reply for the model, as with a tag for reasoning.
        start = len(prompt) if text.startswith(prompt) else len(_OPEN_TAG.sub("", shared_start(prompt, text)))
        thought, answer = parts_of(reply)
        if start < len(prompt) and start < len(shared_start(prompt, self._render(history)).rstrip()):
            # The history itself is other once it is answered, as where the system prompt joins the last question.
            text, start = prompt + text[self._start_in(text, prompt, history) :], len(prompt)
        if (thought or reply.get("tool_calls")) and not self._keeps_all(history, reply):
            text, start = self._with_thought(prompt, text, start, thought)
        if not reply.get("tool_calls") and not _shows(answer, text[start:]):
            raise self._refusal("this reply's text")
        self._check_context(history[len(history) - new + 1 :], prompt)
        trailer, closer = self._template.ending(bool(reply.get("tool_calls")))
        if closer is None:
            self.findings.add("no end")
            closer = self._end_token or ""
        text = text.removesuffix(trailer)
        return text + closer if closer else text.rstrip(), start

    def _start_in(self, text: str, prompt: str, history: list[Message]) -> int:
        """After the longest end of the prompt that stands before the reply's own words."""
        blank = self._render([*history, {"role": "assistant", "content": MARK}])
        before = shared_start(text, blank.rpartition(MARK)[0])
        for size in range(min(len(prompt), 256), 0, -1):
            if (place := before.rfind(prompt[-size:])) >= 0:
                return place + size
        return len(before)

    def _keeps_all(self, history: list[Message], reply: Message) -> bool:
        """Renders the reply with a mark in place of each part. False if its reasoning is dropped."""
        thought, answer = parts_of(reply)
        calls = [
            call | {"function": call["function"] | {"name": f"{MARK}call{number}x"}}
            for number, call in enumerate(reply.get("tool_calls", ()))
        ]
        marked = reply | {"content": f"{MARK}text" * bool(answer.strip())} | ({"tool_calls": calls} if calls else {})
        if "reasoning_content" in reply:
            marked["reasoning_content"] = f"{MARK}thought"
        elif thought:
            marked["content"] = f"{THINK}{MARK}thought{END_THINK}{marked['content']}"
        text = self._render([*history, marked])
        if any(call["function"]["name"] not in text for call in calls):
            raise self._refusal("a tool call" if len(calls) == 1 else f"{len(calls)} tool calls in one reply")
        if calls and answer.strip() and f"{MARK}text" not in text:
            self.findings.add("beside call")
        return not thought or f"{MARK}thought" in text

    def _with_thought(self, prompt: str, text: str, start: int, thought: str) -> tuple[str, int]:
        """A template for history alone drops reasoning. Where its prompt opens a thought, the model must write one."""
        if not prompt.rstrip().endswith(THINK):
            self.findings.add("reasoning")
            return text, start
        opened = min(start, prompt.rindex(THINK))
        answer = text[_EMPTY_THOUGHT.match(text, opened).end() :]  # type: ignore[union-attr]
        return f"{prompt}{thought.strip()}\n{END_THINK}\n\n{answer}", len(prompt)

    def _check_context(self, turns: list[Message], prompt: str) -> None:
        for turn in turns:
            calls = [call["function"]["name"] for call in turn.get("tool_calls", ())]
            if not all(_shows(part, prompt) for part in calls or [parts_of(turn)[1]]):
                if turn["role"] in ("tool", "user"):
                    raise self._refusal(f'a message of the role "{turn["role"]}"')
                self.findings.add("message")
        names = (tool.get("function", tool).get("name") for tool in self._chat.tools or ())
        if turns and not all(_shows(str(name or ""), prompt) for name in names):
            self.findings.add("tools")

    def _render(self, messages: list[Message], prompt: bool = False) -> str:
        try:
            return self._template.render(messages, prompt, **self._chat.options | {"tools": self._chat.tools})
        except Exception as error:  # a template is a program, and may raise anything
            raise DataError(
                f"{self._chat.place}: the chat template refuses this conversation ({error}). Mend or remove the row."
            ) from error

    def _refusal(self, what: str) -> DataError:
        return DataError(
            f"{self._chat.place}: the chat template has no place for {what}, so the model would learn something else. "
            "Remove the row, or give a template that has one with --chat-template."
        )


def _shows(content: str, text: str) -> bool:
    """By its longest run of words, which a template's trimming and quoting leave alone."""
    words = max(_WORDS.findall(content[:1000]), key=len, default="")
    return text.rfind(words) >= 0 or json.dumps(words)[1:-1] in text
