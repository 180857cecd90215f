"""Sorts every key of a config: it takes effect, it is a hint, or it is an error."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from shardwise.config.catalog import HINT_STARTS, HINTS, MOQ_BLOCKS, OLD_SPELLINGS, REFUSALS, is_on
from shardwise.config.reader import Document
from shardwise.config.schema import Reporting, effective_keys
from shardwise.config.spelling import nearest

_Model = TypeVar("_Model", bound=BaseModel)
_EFFECTIVE = frozenset(effective_keys())
_LEAVES = _EFFECTIVE | HINTS | REFUSALS.keys()
_BLOCKS = frozenset(key[:end] for key in _LEAVES for end, letter in enumerate(key) if letter == ".")
_KNOWN = sorted(_LEAVES | _BLOCKS | MOQ_BLOCKS | OLD_SPELLINGS.keys())
_NO_SAY_IN_RESULTS = ("zero_optimization.offload_", *Reporting.model_fields)
_COMMENT_STARTS = ("_", "#", "//", "$", "comment")  # how people annotate JSON


@dataclass
class Sifted:
    values: dict[str, Any] = field(default_factory=dict)  # nested, under today's spellings
    written: dict[str, str] = field(default_factory=dict)  # dotted key -> how the user spelt it
    hints: list[str] = field(default_factory=list)


def sift(document: Document) -> Sifted:
    sifted = Sifted()
    values = dict(document.values)
    if "expert_parallel" in values and not is_on(_switch_of(values["expert_parallel"])):
        del values["expert_parallel"]
        sifted.hints.append("expert_parallel")
    for key, written, value in leaves(values, _BLOCKS, OLD_SPELLINGS):
        if key == "zero_optimization" and isinstance(value, bool):
            key, value = f"{key}.stage", int(value)
        if key in _BLOCKS:
            if value is not None and not is_auto(value):
                inner = next(leaf for leaf in (*effective_keys(), *REFUSALS) if leaf.startswith(f"{key}."))
                example = f'{{"{inner[len(key) + 1 :]}": ...}}'
                raise document.error(written, f"'{written}' must be a block such as {example}, not {value!r}.")
        elif key in _EFFECTIVE:
            # A null clipping limit could mean "off" or "the default", so it goes on to be rejected.
            if not (is_auto(value) or (value is None and key != "gradient_clipping")):
                _store(document, sifted, key, written, value)
        elif key in REFUSALS and REFUSALS[key].is_on(value):
            raise document.error(written, REFUSALS[key].message(written))
        elif key in _LEAVES or key.startswith(HINT_STARTS) or is_comment(key.rpartition(".")[2]):
            sifted.hints.append(written)
        elif key not in MOQ_BLOCKS:
            meant = _meant(key)
            # DeepSpeed passes over an unknown key at the top, where scripts keep settings of their own.
            if "." in key or (meant and not meant.startswith(_NO_SAY_IN_RESULTS) and meant not in HINTS):
                raise document.error(written, f"unknown key '{written}'. {_suggestion(key, meant)}")
            sifted.hints.append(f"{written} (unknown{f', but like {meant}' if meant else ''})")
    return sifted


def takes_effect(key: str) -> bool:
    """Of a dotted key, as it was written. Only such keys are recorded or sent anywhere: others may hold secrets."""
    block, dot, rest = key.partition(".")
    key = OLD_SPELLINGS.get(key, OLD_SPELLINGS.get(block, block) + dot + rest)
    return not is_comment(key.rpartition(".")[2]) and (
        key in _EFFECTIVE or block in MOQ_BLOCKS or key.startswith(("optimizer.params.", "scheduler.params."))
    )


def effective_values(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """By their dotted keys."""
    values: dict[str, Any] = {}
    for name, value in config.items():
        if isinstance(value, Mapping):
            values |= effective_values(value, f"{prefix}{name}.")
        elif takes_effect(f"{prefix}{name}"):
            values[f"{prefix}{name}"] = value
    return values


def _switch_of(block: Any) -> Any:
    return block.get("enabled") if isinstance(block, Mapping) else block


def validate(document: Document, kind: type[_Model], values: Any, as_written: Callable[[str], str]) -> _Model:
    """Raises the first of pydantic's errors, in our words."""
    try:
        return kind.model_validate(values)
    except ValidationError as errors:
        error = errors.errors()[0]
    key = as_written(".".join(map(str, error["loc"])))
    if error["type"] == "missing":
        raise document.error(key, f"'{key}' is missing. Add it, or remove the block.")
    rule = error["msg"].removeprefix("Value error, ").replace("Input should", "It should")
    raise document.error(key, f"'{key}' is {error['input']!r}. {rule}.")


def is_comment(name: str) -> bool:
    return name.startswith(_COMMENT_STARTS)


def is_auto(value: Any) -> bool:
    return isinstance(value, str) and value == "auto"


def leaves(
    block: Mapping[str, Any], blocks: Container[str], spellings: Mapping[str, str], prefix: str = "", spelt: str = ""
) -> Iterator[tuple[str, str, Any]]:
    """Each key but those of `blocks` that hold one, as (today's dotted name, the name as written, the value)."""
    for name, value in block.items():
        key, written = spellings.get(f"{prefix}{name}", f"{prefix}{name}"), f"{spelt}{name}"
        if key in blocks and isinstance(value, Mapping):
            yield from leaves(value, blocks, spellings, f"{key}.", f"{written}.")
        else:
            yield key, written, value


def _store(document: Document, sifted: Sifted, key: str, written: str, value: Any) -> None:
    *path, name = key.split(".")
    block = sifted.values
    for step in path:
        block = block.setdefault(step, {})
    if name in block and block[name] != value:
        raise document.error(written, f"'{written}' contradicts '{sifted.written[key]}', the same setting. Keep one.")
    block[name], sifted.written[key] = value, written


def _meant(key: str) -> str | None:
    """Looks for the same name in another block, then for a near name in this block, then for a near name anywhere."""
    block, _, name = key.rpartition(".")
    anywhere = {known.rpartition(".")[2]: known for known in _KNOWN}
    siblings = {known.rpartition(".")[2]: known for known in _KNOWN if known.rpartition(".")[0] == block}
    places = [known for known in _KNOWN if known.rpartition(".")[2] == name]
    if len(places) == 1:
        return places[0]
    if match := nearest(name, siblings) or _begun_by(name, siblings):
        return siblings[match]
    if block in ("optimizer", "scheduler"):
        return None
    return anywhere[match] if (match := nearest(name, anywhere)) else None


def _begun_by(name: str, names: Iterable[str]) -> str | None:
    return min((each for each in names if each.startswith(f"{name}_")), key=len, default=None)


def _suggestion(key: str, meant: str | None) -> str:
    if (block := key.rpartition(".")[0]) in ("optimizer", "scheduler") and not meant:
        return f"Arguments go under '{block}.params'."
    note = "start its name with '_' to keep it as a note."
    return f"Did you mean '{meant}'? If not, {note}" if meant else f"Remove it, or {note}"
