"""The declaration of an architecture."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

from shardwise.errors import ConfigError
from shardwise.policy.checks import is_name, require, require_names
from shardwise.policy.facts import Fact, Facts
from shardwise.policy.file_names import FileNames
from shardwise.policy.sublayers import MLP, Attention, Norm

SUBLAYERS = {"attention": Attention, "cross_attention": Attention, "mlp": MLP}


@dataclass(frozen=True)
class Policy:
    """Where a model's blocks are, and what the weights in them do. A block is gathered, freed and reduced as one unit.

    `blocks` is a pattern of module names such as "model.layers.*", or several. Each dotted part is a shell-style
    pattern for one level. A pattern that does not match at the top of the model is looked for further in, so one
    policy serves a backbone, its task heads and any wrapper around them.

    ZeRO needs nothing else. Tensor parallelism splits what the other fields declare, and leaves the rest whole.
    """

    blocks: str | Sequence[str]
    _: KW_ONLY
    hidden_size: Fact[int] = "hidden_size"
    attention: Fact[Attention | None] = None
    cross_attention: Fact[Attention | None] = None
    mlp: Fact[MLP | None] = None
    norm: Norm | None = None
    parallel_residual: Fact[bool] = False
    transposed: bool = False  # the layers are transformers' Conv1D, which stores [in, out]
    embedding: str | Callable[[Any, int], str | None] | None = None  # of the tokens; starts where `blocks` does
    head: str | None = None  # the output layer, where `get_output_embeddings()` does not give it
    file_names: FileNames = field(default_factory=FileNames)

    def __post_init__(self) -> None:
        patterns = self.patterns if isinstance(self.blocks, Sequence) else ()
        if not patterns or not all(map(is_name, patterns)):
            raise ConfigError(
                f"A policy's blocks are patterns of module names, such as 'model.layers.*', not {self.blocks!r}."
            )
        if not isinstance(self.blocks, str):
            object.__setattr__(self, "blocks", patterns)  # a list would leave the policy open to change
        for name, kind in SUBLAYERS.items():
            value = getattr(self, name)
            require(
                isinstance(value, kind | None) or callable(value), self, name, f"a shardwise.policy.{kind.__name__}"
            )
        require(isinstance(self.norm, Norm | None), self, "norm", "a shardwise.policy.Norm")
        require(isinstance(self.file_names, FileNames), self, "file_names", "a shardwise.policy.FileNames")
        require(isinstance(self.transposed, bool), self, "transposed", "True or False")
        require_names(self, "head", optional=True)
        if not callable(self.embedding):
            require_names(self, "embedding", optional=True)

    @property
    def patterns(self) -> tuple[str, ...]:
        return (self.blocks,) if isinstance(self.blocks, str) else tuple(self.blocks)

    @property
    def splits(self) -> bool:
        """Whether it declares anything that tensor parallelism can cut."""
        return any(getattr(self, name) is not None for name in (*SUBLAYERS, "embedding", "head"))

    def name_in_model(self, key: str, known_names: Container[str]) -> str:
        """The one of `known_names` that a checkpoint file's key stands for, or the key itself if there is none."""
        return self.file_names.name_in_model(key, known_names)

    def resolve(self, config: Any, layer: int = 0) -> Policy:
        """This policy for one block of one model: every fact is a plain value, and the scaling is a number."""
        facts = Facts(config, layer)
        hidden_size = facts.size(self.hidden_size, "hidden_size")
        sublayers: dict[str, Any] = {
            name: sublayer and sublayer._resolve(facts, hidden_size)
            for name, sublayer in self._sublayers(facts).items()
        }
        return replace(
            self,
            hidden_size=hidden_size,
            norm=self.norm and self.norm._resolve(facts),
            parallel_residual=facts.value(self.parallel_residual, "parallel_residual"),
            embedding=self._embedding(facts),
            **sublayers,
        )

    def _sublayers(self, facts: Facts) -> dict[str, Attention | MLP | None]:
        sublayers = {name: facts.value(getattr(self, name), name) for name in SUBLAYERS}
        for name, kind in SUBLAYERS.items():
            if not isinstance(sublayers[name], kind | None):
                raise ConfigError(f"The policy's {name} must come to a {kind.__name__}, not {sublayers[name]!r}.")
        return sublayers

    def _embedding(self, facts: Facts) -> str | None:
        return self.embedding(facts.config, facts.layer) if callable(self.embedding) else self.embedding


def require_policy(policy: object) -> None:
    if not isinstance(policy, Policy):
        raise ConfigError(f"The policy must be a shardwise.Policy, such as Policy(blocks='layers.*'), not {policy!r}.")
