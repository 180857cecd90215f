"""What was found in the data as it was tokenized. Parts of the data are counted apart, and added up."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Literal

Finding = Literal["empty", "blank reply", "reasoning", "tools", "message", "beside call", "rewritten", "no end"]

_WORDS: dict[Finding, str] = {
    "empty": "Left out, with nothing to learn: {rows}",
    "blank reply": "A blank reply is only context in {rows}",
    "reasoning": "Warning: the chat template drops reasoning, which is not trained on, in {rows}",
    "tools": "Warning: the chat template drops the list of tools in {rows}",
    "message": "Warning: the chat template drops a message, such as the system prompt, in {rows}",
    "beside call": "Warning: the chat template drops the text beside a tool call in {rows}",
    "rewritten": "The template rewrites earlier turns, so later replies get their own copy of them, in {rows}",
    "no end": "The template ends a reply with no token of its own, so the end token is added, in {rows}",
}


@dataclass
class Census:
    documents: Counter[str] = field(default_factory=Counter)  # by their kind
    findings: dict[Finding, tuple[int, str]] = field(default_factory=dict)  # the rows, and the place of the first
    unread: set[str] = field(default_factory=set)  # columns
    stops: set[int] = field(default_factory=set)  # the tokens that end a reply
    longest: tuple[int, str] = (0, "")  # the tokens and the place of the longest document that has a prompt

    def note(self, finding: Finding, place: str, rows: int = 1) -> None:
        count, first = self.findings.get(finding, (0, place))
        self.findings[finding] = count + rows, first

    def add(self, later: "Census") -> None:
        self.documents.update(later.documents)
        for finding, (rows, place) in later.findings.items():
            self.note(finding, place, rows)
        self.unread |= later.unread
        self.stops |= later.stops
        self.longest = max(self.longest, later.longest, key=lambda longest: longest[0])

    def notes(self) -> list[str]:
        notes = [
            _WORDS[finding].format(rows=f"{rows:,} row{'s' * (rows > 1)}") + f" (first: {place})."
            for finding, (rows, place) in self.findings.items()
        ]
        unread = ", ".join(name[:40] for name in sorted(self.unread)[:16])
        return notes + [f"Columns that are not read: {unread}. --columns names those to read."] * bool(unread)

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"unread": sorted(self.unread), "stops": sorted(self.stops)}

    @staticmethod
    def from_json(content: dict[str, Any]) -> "Census":
        findings = {finding: (rows, place) for finding, (rows, place) in content["findings"].items()}
        (tokens, place), sets = content["longest"], (set(content[name]) for name in ("unread", "stops"))
        return Census(Counter(content["documents"]), findings, *sets, (tokens, place))  # type: ignore[call-arg, arg-type]
