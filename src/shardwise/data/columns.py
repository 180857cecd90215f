"""Which columns make which form of row, under their usual names or those of `--columns`."""

import json
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from shardwise.data.readers.rows import column_key
from shardwise.errors import ConfigError, DataError

_OF_CHATS = ("system", "tools", "chat_template_kwargs")
# Each form's required and optional fields. A row that has several forms is read as the first.
FORMS = {
    "messages": (("messages",), _OF_CHATS),
    "text": (("text",), ()),
    "input_ids": (("input_ids",), ("labels", "attention_mask", "completion_mask", "assistant_masks")),
    "prompt": (("prompt", "completion"), _OF_CHATS),
    "instruction": (("instruction", "output"), ("input", "history", *_OF_CHATS)),
}
_FIELDS = tuple(dict.fromkeys(name for required, optional in FORMS.values() for name in (*required, *optional)))
_ALSO_NAMED = {"messages": ("conversations", "conversation")}


@dataclass(frozen=True)
class Columns:
    named: dict[str, str] = field(default_factory=dict)  # the column for a field

    @staticmethod
    def parse(flag: str | None) -> "Columns":
        named = {}
        for pair in filter(str.strip, (flag or "").split(",")):
            name, _, column = map(column_key, pair.partition("="))
            if name not in _FIELDS or not column or name in named:
                raise ConfigError(
                    f"--columns: cannot use {pair.strip()!r}. Give FIELD=COLUMN, such as instruction=question,"
                    f"output=answer. The fields, each once, are {', '.join(_FIELDS)}."
                )
            named[name] = column
        return Columns(named)

    def reads(self, key: str) -> bool:
        return any(key in self._keys(name) for name in _FIELDS)

    def form_of(self, keys: Collection[str]) -> str | None:
        """One that `--columns` speaks of comes first. Other files may still have the usual names."""
        chosen = {name for name, column in self.named.items() if column in keys}
        fitting = [
            form
            for form, (required, optional) in FORMS.items()
            if all(any(key in keys for key in self._keys(name)) for name in required)
            and chosen <= {*required, *optional}
        ]
        return next(iter(fitting), None)

    def fields(self, form: str, row: dict[str, Any]) -> dict[str, str]:
        """For each field of the form that the row has, its key."""
        found = ((name, [key for key in self._keys(name) if key in row]) for part in FORMS[form] for name in part)
        return {name: keys[0] for name, keys in found if keys}

    def unknown(self, place: str, keys: Iterable[str]) -> DataError:
        shown = ", ".join(json.dumps(key[:40], ensure_ascii=False) for key in list(keys)[:8]) or "none"
        return DataError(
            f'{place}: there is no "text" or "messages", no "prompt" with a "completion", no "instruction" with an '
            f'"output", and no "input_ids" (its keys: {shown}). Name yours, as in --columns '
            "instruction=question,output=answer."
        )

    def _keys(self, name: str) -> list[str]:
        usual = [key for key in (name, *_ALSO_NAMED.get(name, ())) if key not in self.named.values()]
        return [self.named[name], *usual] if name in self.named else usual
