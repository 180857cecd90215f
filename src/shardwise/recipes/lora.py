"""The LoRA adapter that a fine-tune trains: its flags, and putting it on a model."""

import math
import warnings
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from shardwise.errors import ConfigError

if TYPE_CHECKING:
    from shardwise.models.source import BaseRounding

DEFAULT_ALPHA = 16.0  # not a multiple of the rank, so that one learning rate suits all ranks
# Their kernels read the weight of `out_proj` and never call it, so PEFT refuses to adapt it.
_MAMBAS = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")


@dataclass(frozen=True)
class LoraFlags:
    """None: not given."""

    rank: int | None = None
    alpha: float | None = None
    dropout: float | None = None
    targets: str | None = None
    merge: bool = False
    base_bits: int | None = None

    def checked(self) -> "Lora | None":
        if self.rank is None:
            given = [f"--lora-{name}" for name in ("alpha", "dropout", "targets") if getattr(self, name) is not None]
            if given := given + ["--merge"] * self.merge + ["--base-bits"] * (self.base_bits is not None):
                raise ConfigError(f"{given[0]} is for a LoRA run. Add --lora-rank, such as --lora-rank 16, or drop it.")
            return None
        if self.alpha is not None and not 0 < self.alpha < math.inf:
            raise ConfigError(f"--lora-alpha must be a positive number, not {self.alpha}. Try {DEFAULT_ALPHA:g}.")
        if self.dropout is not None and not 0 <= self.dropout < 1:
            raise ConfigError(f"--lora-dropout must be at least 0 and less than 1, not {self.dropout}. Try 0.05.")
        names = tuple((self.targets or "").replace(",", " ").split())
        if self.targets is not None and not names:
            raise ConfigError("--lora-targets names no layer. Give names such as q_proj,v_proj, or drop the flag.")
        targets = () if names == ("all-linear",) else names
        alpha, dropout = float(self.alpha or DEFAULT_ALPHA), float(self.dropout or 0)
        return Lora(self.rank, alpha, dropout, targets, self.merge, self.base_bits)


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float
    dropout: float
    targets: tuple[str, ...]  # ends of layers' names; none: the text model's blocks' linear layers
    merge: bool
    base_bits: int | None = None  # of the blocks' frozen matrices; None leaves them in floats
    packs_experts: bool = True  # a run goes on as it began

    @property
    def base_rounding(self) -> "BaseRounding | None":
        from shardwise.models.source import BaseRounding

        return None if self.base_bits is None else BaseRounding(self.base_bits, self.packs_experts)

    def resolved(self, model: Any) -> "Lora":
        """With targets that all exist in `model`, spelled the same however the user has named those layers."""
        from torch import nn

        modules, head = dict(model.named_modules()), model.get_output_embeddings()
        linear = [name for name, module in modules.items() if _is_linear(module)]
        embeddings = [name for name, module in modules.items() if isinstance(module, nn.Embedding)]
        allowed = {name for name in (*linear, *embeddings) if modules[name] is not head}
        choices = ", ".join(sorted(_short_names(allowed, modules, exact=False)))
        blocks = tuple(f"{name}." for name in _text_blocks(model))
        chosen = set() if self.targets else {name for name in linear if name.startswith(blocks)}
        if model.config.model_type in _MAMBAS:
            chosen -= _ending_in("out_proj", chosen)
        stacks, of_experts = _expert_matrices(model), set()
        choices += ", experts" * bool(stacks)
        for target in self.targets:
            found = _ending_in(target, modules)
            if stacked := _named_by(target, stacks, found):
                of_experts |= stacked
                continue
            if not found or found - allowed:
                cause = "names no layer of" if not found else "is no linear layer or embedding below the head of"
                raise ConfigError(f"--lora-targets: {target!r} {cause} {type(model).__name__}. Choose from {choices}.")
            chosen |= found
        if not chosen and not of_experts:
            raise ConfigError(f"{type(model).__name__} has no linear layers in blocks. Give --lora-targets: {choices}.")
        if of_experts == stacks:
            of_experts = {".".join(name.split(".")[-2:]) for name in stacks}
        return replace(self, targets=tuple(sorted(_short_names(chosen, modules) | of_experts)))

    def wrap(self, model: Any, base: str) -> Any:
        """`model` as a PEFT model. `base` is how the adapter will name it."""
        import peft
        from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

        # Given no task, PEFT records the class, so that it builds a multimodal wrapper again and not its text model.
        is_causal_lm = type(model) is MODEL_FOR_CAUSAL_LM_MAPPING.get(type(model.config), None)
        stacks = _expert_matrices(model)
        of_experts = [target for target in self.targets if "." in target and _ending_in(target, stacks)]
        config = peft.LoraConfig(
            task_type="CAUSAL_LM" if is_causal_lm else None,
            r=self.rank,
            lora_alpha=int(self.alpha) if self.alpha.is_integer() else self.alpha,  # type: ignore[arg-type]
            lora_dropout=self.dropout,
            target_modules=[target for target in self.targets if target not in of_experts],
            target_parameters=of_experts or None,
        )
        model.name_or_path = base
        try:
            adapted = add_adapter(model, config)
        except ValueError as error:
            cause = " ".join(str(error).split())
            raise ConfigError(
                f"PEFT cannot adapt {type(model).__name__}: {cause} Give other --lora-targets."
            ) from error
        if self.base_bits is not None:
            _pack_base(adapted, self.base_bits, self.packs_experts)
        return adapted

    def tried_on(self, model: Any, base: str) -> "Lora":
        """Resolved, once PEFT has put it on `model`, which is used up, and has read it back."""
        import peft

        lora, names = self.resolved(model), [name for name, _ in model.named_modules()]
        adapted = lora.wrap(model, base)
        # As it loads, PEFT renames an adapter's keys as if they were an old checkpoint's. That can miss their layers.
        saved = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
        loaded: Any = peft.set_peft_model_state_dict(adapted, saved)
        lost = {
            key.removeprefix("base_model.model.").partition(".lora_")[0]
            for key in loaded.missing_keys
            if ".lora_" in key
        }
        kept = {name for target in lora.targets for name in _ending_in(target, names)} - lost
        if lost and kept and not self.targets:
            return replace(lora, targets=tuple(_short_names(kept, names))).tried_on(adapted.unload(), base)
        if lost and not self.merge:
            raise ConfigError(
                f"PEFT cannot load an adapter on {min(lost)} again, and would leave it untrained. "
                f"Add --merge{', or give other --lora-targets' if kept else ''}."
            )
        return lora

    def flags(self) -> dict[str, str]:
        numbers = {"--lora-rank": self.rank, "--lora-alpha": self.alpha, "--lora-dropout": self.dropout}
        texts = {flag: str(value).removesuffix(".0") for flag, value in numbers.items()}
        packed = {} if self.base_bits is None else {"--base-bits": str(self.base_bits)}
        return texts | {"--lora-targets": ",".join(self.targets)} | packed


def _is_linear(module: Any) -> bool:
    """Some subclasses of `nn.Linear` are more, such as a router that returns its choices too."""
    from torch import Tensor, nn
    from transformers.pytorch_utils import Conv1D

    from shardwise.recipes.language_model import attempt

    if not isinstance(module, nn.Linear) or type(module).forward is nn.Linear.forward:
        return isinstance(module, nn.Linear | Conv1D)
    output = attempt(lambda: module.forward(module.weight.new_zeros(3, module.in_features)))
    return isinstance(output, Tensor) and output.shape == (3, module.out_features)


def _expert_matrices(model: Any) -> set[str]:
    from shardwise.policy.stacks import is_stacked

    stacked = ((name, module) for name, module in model.named_modules() if is_stacked(module))
    return {
        name for prefix, each in stacked for name, param in each.named_parameters(prefix, False) if param.dim() == 3
    }


def _named_by(target: str, stacks: set[str], modules: set[str]) -> set[str]:
    """Stacked experts go by their module, or by a matrix if no layer has that name."""
    return {name for name in stacks if name.rpartition(".")[0] in modules} if modules else _ending_in(target, stacks)


def _text_blocks(model: Any) -> list[str]:
    """Without those of towers for images or sound, which text never reaches."""
    from shardwise.policy import find_blocks

    def model_type(name: str) -> str:
        config = getattr(model.get_submodule(name), "config", None)
        return getattr(config, "model_type", None) or model_type(name.rpartition(".")[0])

    blocks, text = list(find_blocks(model)), model.config.get_text_config().model_type
    return [name for name in blocks if model_type(name) == text] or blocks


def _pack_base(model: Any, bits: int, experts: bool) -> None:
    from shardwise.formats import Format
    from shardwise.nn.packed_base import mark_packed
    from shardwise.policy import find_blocks

    if not mark_packed(model, find_blocks(model).values(), Format(bits), experts):
        raise ConfigError("This model's blocks have no plain linear layers to pack. Drop --base-bits.")


def add_adapter(model: Any, config: Any) -> Any:
    import peft

    with warnings.catch_warnings():
        # PEFT mends the first itself, and the second is about its own merging.
        warnings.filterwarnings("ignore", r".*(fan_in_fan_out|tie_word_embeddings|base_model_name_or_path)")
        return peft.get_peft_model(model, config)


def _ending_in(target: str, names: Any) -> set[str]:
    return {name for name in names if f".{name}".endswith(f".{target}")}


def _short_names(chosen: set[str], names: Any, exact: bool = True) -> set[str]:
    """Each layer by its last name, unless that would take in a layer that is not chosen."""
    short = set()
    for last in {name.rpartition(".")[2] for name in chosen}:
        short |= _ending_in(last, chosen) if exact and _ending_in(last, names) - chosen else {last}
    return short
