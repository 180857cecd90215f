"""`models/` resolves a name, and is handed here what it needs to know of checkpoints, which lie above it."""

from pathlib import Path
from typing import Any

from shardwise.checkpoint.contents import Checkpoint
from shardwise.checkpoint.deepspeed import DeepSpeedCheckpoint
from shardwise.checkpoint.folder import as_folder
from shardwise.checkpoint.matching import logical_name
from shardwise.checkpoint.opening import candidates
from shardwise.errors import ConfigError, ModelError
from shardwise.loading.digest import digest_of
from shardwise.loading.megatron.files import saved_by_megatron
from shardwise.loading.trained import TrainedWeights
from shardwise.models.companions import Tuning
from shardwise.models.resolving import Name, Resolver, SavedRun
from shardwise.models.source import AdapterFiles, BaseRounding, ModelSource


def find_model(
    name: Name | ModelSource, weights: bool = True, *, adapter: Name | None = None, companions: bool = True
) -> ModelSource:
    """Downloads what is on the hub. With `adapter`, that one on this model, whichever base it names."""
    if isinstance(name, ModelSource):
        return name
    resolver = Resolver(weights, companions, _read_run)
    source = resolver.model(name)
    if adapter is not None:
        if source.adapter is not None:
            raise ConfigError(f"{source.name} is an adapter itself. With another adapter, give the base model.")
        return resolver.adapter_on(adapter, source)
    if weights and (own := source.adapter) and own.base_digest and own.base_digest != digest_of(own.base):
        raise ModelError(
            f"{source.name} was trained on {own.base.name}, which now has other weights or another config. Give the "
            "model that it was trained on, and this as --adapter."
        )
    return source


def find_adapter(name: Name | AdapterFiles) -> AdapterFiles:
    """Without its base, which need not be at hand."""
    return name if isinstance(name, AdapterFiles) else Resolver(companions=False, read_run=_read_run).adapter(name)


def _read_run(folder: Path) -> SavedRun | None:
    if next(candidates(folder, None), None) is None:
        return None
    if saved_by_megatron(folder):
        return SavedRun(folder)
    with TrainedWeights(folder) as weights:
        checkpoint, config = weights.checkpoint, weights.companion("config.json")
        if isinstance(checkpoint, DeepSpeedCheckpoint):
            return SavedRun(folder, checkpoint.run.global_steps, config)
        terms = _terms_of(checkpoint)
        began_from = terms.get("model_origin") or terms.get("model") or checkpoint.run.origin
        adapter = _adapter_of(checkpoint, terms, began_from) if terms.get("lora") else _scripts_adapter(checkpoint)
        return SavedRun(weights.path, checkpoint.run.global_steps, config, began_from, adapter, _tuning_of(terms))


def _tuning_of(terms: dict[str, Any]) -> Tuning:
    match terms.get("tuning"):
        case {"chat_template": str() | None as template, "added_tokens": list(tokens), "stop_ids": list(stops)}:
            visible = tuple(
                token for token in map(str, tokens) if token in (terms["tuning"].get("visible_tokens") or ())
            )
            return Tuning(template, tuple(map(str, tokens)), tuple(n for n in stops if isinstance(n, int)), visible)
    return Tuning()


def _terms_of(checkpoint: Checkpoint) -> dict[str, Any]:
    """What `shardwise train` recorded of its command."""
    match checkpoint.run.client_state:
        case {"shardwise_train": {"terms": {"model": str()} as terms}}:
            return dict(terms)
    return {}


def _scripts_adapter(checkpoint: Checkpoint) -> AdapterFiles | None:
    """Where it was saved without its base. A checkpoint that has the base is a whole PEFT model's."""
    run = checkpoint.run
    if len(run.adapters) != 1 or not run.excluded:
        return None
    (saved,) = run.adapters.values()
    if not saved.config.get("base_model_name_or_path"):
        return None
    frozen = set(map(logical_name, run.excluded))  # PEFT saves embeddings beside their adapter, changed or not
    names = {key: run.ties.get(name, name) for key, name in saved.tensors.items()}
    keys = {key: name for key, name in names.items() if name not in frozen}
    path = as_folder(checkpoint.path)
    return AdapterFiles(path, saved.config, path, None, keys=keys)


def _adapter_of(checkpoint: Checkpoint, terms: dict[str, Any], base: str | None) -> AdapterFiles:
    try:
        flags = terms["lora"]
        options = {
            "peft_type": "LORA",
            "base_model_name_or_path": base,
            "r": int(flags["--lora-rank"]),
            "lora_alpha": float(flags["--lora-alpha"]),
            "target_modules": flags["--lora-targets"].split(","),
        }
        experts = terms.get("packs_experts") is True
        rounding = BaseRounding(int(flags["--base-bits"]), experts) if "--base-bits" in flags else None
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ModelError(f"{checkpoint.path} has a damaged record of its adapter ({error!r}). Give another.") from error
    path = as_folder(checkpoint.path)
    return AdapterFiles(path, options, path, rounding, terms.get("model_digest"))
