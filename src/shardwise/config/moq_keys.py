"""Sorts the keys of a MoQ block, whose groups have names of the user's choosing."""

from collections.abc import Mapping
from typing import Any, TypeVar, get_args, get_origin

from pydantic import ValidationError

from shardwise.config.moq_schema import Keys
from shardwise.config.reader import Document
from shardwise.config.sift import explain, is_auto, is_comment
from shardwise.config.spelling import did_you_mean

_OLD_SPELLINGS = {"quantize-algo": "quantize_algo"}
_K = TypeVar("_K", bound=Keys)


def given(document: Document, key: str, block: Any) -> dict[str, Any]:
    """The keys of a block that have a value."""
    if block is None or block is False or is_auto(block):
        return {}
    if not isinstance(block, Mapping):
        raise document.error(key, f"'{key}' must be a block in braces, not {block!r}.")
    return {str(name): value for name, value in block.items() if value is not None and not is_auto(value)}


def read_block(document: Document, key: str, block: Any, kind: type[_K], hints: list[str]) -> _K:
    try:
        return kind.model_validate(_sifted(document, key, block, kind, hints))
    except ValidationError as errors:
        error = errors.errors()[0]
        raise explain(document, ".".join([key, *map(str, error["loc"])]), error) from None


def _sifted(document: Document, prefix: str, block: Any, kind: type[Keys], hints: list[str]) -> dict[str, Any]:
    values = {}
    for written, value in given(document, prefix, block).items():
        name, key = _OLD_SPELLINGS.get(written, written), f"{prefix}.{written}"
        if name in kind.hints or is_comment(name):
            hints.append(key)
            continue
        if name not in kind.model_fields:
            raise document.error(key, f"unknown key '{key}'. {did_you_mean(name, [*kind.model_fields, *kind.hints])}")
        if name in values:
            raise document.error(key, f"'{key}' is given in two spellings. Keep one.")
        inner: Any = kind.model_fields[name].annotation
        if get_origin(inner) is dict:
            named = given(document, key, value)
            notes = [each for each in named if is_comment(each) and not isinstance(named[each], Mapping)]
            hints += (f"{key}.{each}" for each in notes)
            value = {
                each: _sifted(document, f"{key}.{each}", named[each], get_args(inner)[1], hints)
                for each in named
                if each not in notes
            }
        elif isinstance(inner, type) and issubclass(inner, Keys):
            value = _sifted(document, key, value, inner, hints)
        values[name] = value
    return values
