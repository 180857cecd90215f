"""The names of a model's weights in checkpoint files."""

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass

from shardwise.policy.checks import freeze_mapping, freeze_names, is_name, require


@dataclass(frozen=True, kw_only=True)
class FileNames:
    """How a file's keys may differ from the model's names.

    Each of the `prefixes`, outermost first, may be there or not, in the file and in the model. `renames` maps whole
    dotted parts of a key to what the model calls them.
    """

    prefixes: Sequence[str] = ()
    renames: Mapping[str, str] | Iterable[tuple[str, str]] = ()

    def __post_init__(self) -> None:
        freeze_names(self, "prefixes")
        freeze_mapping(self, "renames")
        require(all(map(is_name, dict(self.renames).values())), self, "renames", "a dict of dotted names")

    def name_in_model(self, key: str, known_names: Container[str]) -> str:
        spellings = [key]
        for old, new in dict(self.renames).items():
            spellings += [f".{name}.".replace(f".{old}.", f".{new}.")[1:-1] for name in spellings if old in name]
        for prefix in self.prefixes:
            spellings += [name.removeprefix(f"{prefix}.") for name in spellings if name.startswith(f"{prefix}.")]
        for prefix in reversed(self.prefixes):
            spellings += [f"{prefix}.{name}" for name in spellings]
        return next((name for name in spellings if name in known_names), key)
