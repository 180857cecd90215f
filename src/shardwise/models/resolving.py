"""From a user's name for a model to what it stands for."""

import logging
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from shardwise.errors import ConfigError, ModelError, ShardwiseError
from shardwise.models.adapters import ADAPTER_CONFIG, ADAPTER_WEIGHTS, BASE_FORMAT, is_merged_into, read_adapter_folder
from shardwise.models.companions import COMPANION_FILES, GENERATION_CONFIG, Companions, Tuning
from shardwise.models.configs import CONFIG
from shardwise.models.hub import HubSnapshot, may_be_hub_id
from shardwise.models.source import Adapter, AdapterFiles, Kind, ModelSource
from shardwise.storage import read_json
from shardwise.storage.folder import QUANTIZED_FILES, find_weights

Name = str | os.PathLike[str]

_DEEPSPEED_LIST = "ds_inference_config.json"
_RUN_MODEL, _RUN_CHECKPOINTS, _RUN_RECORD = "model", "checkpoints", ".model-files.json"  # in the --out of `train`
_MOST_BASES = 8


class SavedRun(NamedTuple):
    """What a checkpoint says of its model."""

    path: Path
    step: int = 0
    config: dict[str, Any] | None = None
    began_from: str | None = None  # the model that `shardwise train` was given
    adapter: AdapterFiles | None = None  # if it holds an adapter, and not the base
    tuning: Tuning = Tuning()


class _Found(NamedTuple):
    source: ModelSource
    adapter: AdapterFiles | None = None  # still without its base
    beside: ModelSource | None = None  # a model in the adapter's own local folder; a repository's is never its base


def resolve(name: Name | ModelSource, weights: bool = True) -> ModelSource:
    """Downloads what is on the hub. It cannot read checkpoints, which `shardwise.loading.find_model` can."""
    return Resolver(weights).model(name)


@dataclass(frozen=True)
class Resolver:
    weights: bool = True  # whether they are needed, and downloaded
    companions: bool = True
    read_run: Callable[[Path], SavedRun | None] = lambda folder: None  # None: the folder holds no checkpoint

    def model(self, name: Name | ModelSource, depth: int = 0) -> ModelSource:
        if isinstance(name, ModelSource):
            return name
        source, adapter, beside = self._find(name, depth)
        if adapter is None:
            return source
        if beside is not None and self._is_base(beside, adapter):
            return _on_base(source, adapter, beside)
        base, revision = (adapter.options.get(key) for key in ("base_model_name_or_path", "revision"))
        if not isinstance(base, str) or not base:
            raise ModelError(
                f"{adapter.config_file} names no base model. Set base_model_name_or_path to its hub id or folder."
            )
        if base == source.repo:
            return _on_base(source, adapter, self._base_in_own_repo(source, revision))
        if depth == _MOST_BASES:
            raise ModelError(f"{source.name} is its own base, or its base's. Correct {adapter.config_file}.")
        if revision and not os.path.exists(os.path.expanduser(base)):
            base = f"{base.partition('@')[0]}@{revision}"
        try:
            return _on_base(source, adapter, self.model(base, depth + 1))
        except ModelError as error:
            if depth:
                raise
            raise ModelError(f"cannot use the base model that {adapter.config_file} names: {error}") from error

    def adapter_on(self, name: Name, base: ModelSource) -> ModelSource:
        """On this base, whichever the adapter names."""
        source, adapter = self._find_adapter(name)
        return _on_base(source, adapter, base)

    def adapter(self, name: Name) -> AdapterFiles:
        return self._find_adapter(name)[1]

    def _is_base(self, beside: ModelSource, adapter: AdapterFiles) -> bool:
        """transformers takes a local folder's model for the base, and so applies a merged adapter twice."""
        merged = self.weights and is_merged_into(beside.path, adapter)
        if merged is None:
            logging.getLogger("shardwise").warning(
                "As in transformers, the adapter in %s goes on the model beside it. If that has it merged in, give %s.",
                *(beside.path.parent, beside.path),
            )
        return not merged

    def _find_adapter(self, name: Name) -> tuple[ModelSource, AdapterFiles]:
        source, adapter, _ = replace(self, weights=False)._find(name, 0)
        if adapter is None:
            raise ModelError(f"{source.name} has no {ADAPTER_CONFIG}. Give the folder or hub id of a LoRA adapter.")
        return source, self._find(source.origin, 0).adapter or adapter

    def _find(self, given: Name, depth: int) -> _Found:
        if not isinstance(given, str | os.PathLike):
            raise ConfigError(f"A model is named by a hub id or a folder, not by a {type(given).__name__}.")
        name = os.fspath(given)
        path = Path(os.path.abspath(os.path.expanduser(name)))
        if name and os.path.isdir(path):
            return self._in_folder(path, name, depth)
        if os.path.isfile(path):
            return self._in_file(path, name)
        if path.suffix.lower() in (".json", ".pt", ".bin", ".safetensors"):
            raise ModelError(f"There is no file {name}. Check the path.")
        if not may_be_hub_id(name):
            raise ModelError(f"There is no model folder {name!r}. Check the path, or give a hub id (owner/name).")
        return self._on_hub(name)

    def _on_hub(self, name: str, adapters: bool = True) -> _Found:
        configs = (CONFIG, GENERATION_CONFIG, ADAPTER_CONFIG, BASE_FORMAT, QUANTIZED_FILES[0])
        snapshot = HubSnapshot(name, configs + (COMPANION_FILES if self.companions else ()))
        folder = snapshot.folder
        if adapters and (folder / ADAPTER_CONFIG).is_file():
            for file in ADAPTER_WEIGHTS if self.weights else ():
                snapshot.fetch(file)
                if (folder / file).is_file():
                    break
            found = _Found(_source(name, "adapter", folder), read_adapter_folder(folder, name, self.weights))
        elif (folder / QUANTIZED_FILES[0]).is_file():
            snapshot.fetch(*QUANTIZED_FILES[: 1 + self.weights])
            found = _Found(_source(name, "quantized", folder))
        elif (path := snapshot.fetch_weights() if self.weights else folder) is not None:
            found = _Found(_source(name, "pretrained", path))
        else:
            raise ModelError(
                f"Found no safetensors or pytorch_model.bin weights for {name}. "
                "Choose a model that has PyTorch weights; if you are offline, connect once to download them."
            )
        return found._replace(source=replace(found.source, repo=snapshot.repo, revision=snapshot.commit))

    def _base_in_own_repo(self, source: ModelSource, revision: str | None) -> ModelSource:
        return self._on_hub(f"{source.repo}@{revision or source.revision}", adapters=False).source

    def _in_file(self, path: Path, name: str) -> _Found:
        if path.name in (ADAPTER_CONFIG, *ADAPTER_WEIGHTS):
            return self._adapter_in(path.parent, name)
        if path.name in QUANTIZED_FILES:
            return _Found(_source(name, "quantized", path.parent))
        if path.suffix.lower() != ".json":
            return _Found(_source(name, "file", path))
        content = read_json(path)
        if "model_type" in content and not self.weights:
            return _Found(replace(_source(name, "pretrained", path), config_file=path))
        if "model_type" in content:
            raise ModelError(f"{name} is a model's config, and has no weights. Give the model's folder.")
        return _Found(_source(name, "pretrained" if "weight_map" in content else "list", path))

    def _in_folder(self, folder: Path, name: str, depth: int) -> _Found:
        if any((folder / file).is_file() for file in QUANTIZED_FILES):
            if (weights := find_weights(folder)) is not None:
                raise ModelError(
                    f"{name} holds both {QUANTIZED_FILES[1]} and {weights.name}. Give the file that you mean."
                )
            return _Found(_source(name, "quantized", folder))
        if (found := self._model_in(folder, name)) is not None:
            return found
        if (found := self._model_in(folder / _RUN_MODEL, name)) is not None:
            self._tell_of_later_checkpoint(folder, name)
            return found
        if (folder / _DEEPSPEED_LIST).is_file():
            return _Found(_source(name, "list", folder / _DEEPSPEED_LIST))
        for place in (folder, folder / _RUN_CHECKPOINTS):
            if place.is_dir() and (run := self.read_run(place)) is not None:
                return self._in_checkpoint(run, place, name, depth)
        if not self.weights:
            return _Found(_source(name, "pretrained", folder))
        raise ModelError(
            f"{name} has no weights: no model.safetensors or pytorch_model.bin, no index of such files, no adapter, "
            "and no finished checkpoint that `latest` could name. Give a model's folder, a checkpoint tag's folder, "
            "or a weights file."
        )

    def _model_in(self, folder: Path, name: str) -> _Found | None:
        if (folder / ADAPTER_CONFIG).is_file():
            return self._adapter_in(folder, name)
        weights = find_weights(folder)
        return None if weights is None else _Found(_source(name, "pretrained", weights))

    def _adapter_in(self, folder: Path, name: str) -> _Found:
        adapter, weights = read_adapter_folder(folder, name, self.weights), find_weights(folder)
        if adapter.base_rounding is None and folder.name == _RUN_MODEL and (run := self._newest_of(folder.parent)):
            # An earlier version recorded --base-bits in the checkpoints alone.
            adapter = replace(adapter, base_rounding=run.adapter.base_rounding if run.adapter else None)
        beside = None if weights is None else _source(str(weights), "pretrained", weights)
        return _Found(_source(name, "adapter", folder), adapter, beside)

    def _in_checkpoint(self, run: SavedRun, place: Path, name: str, depth: int) -> _Found:
        # Hugging Face's Trainer puts the tokenizer beside the tag, and `shardwise train` in model/.
        above = run.path.parent if run.path == place else place
        of_run = [above.parent / _RUN_MODEL] if above.name == _RUN_CHECKPOINTS else []
        companions = Companions(name, (run.path, above, *of_run))
        if self.companions and run.began_from and not run.adapter and not companions.has_tokenizer:
            with suppress(ShardwiseError):  # that model has moved, and --tokenizer is the remedy
                if depth < _MOST_BASES:
                    first = replace(self, weights=False).model(run.began_from, depth + 1).companions
                    companions = first if first.has_tokenizer else companions
        kind: Kind = "training" if run.adapter is None else "adapter"
        companions = replace(companions, tuning=run.tuning)
        return _Found(ModelSource(name, kind, run.path, companions, recorded_config=run.config), run.adapter)

    def _newest_of(self, out: Path) -> SavedRun | None:
        """The checkpoint of a run that has written its model. It only adds to what is known, so it may be damaged."""
        with suppress(ShardwiseError):
            if (out / _RUN_RECORD).is_file() and (out / _RUN_CHECKPOINTS).is_dir():
                return self.read_run(out / _RUN_CHECKPOINTS)
        return None

    def _tell_of_later_checkpoint(self, out: Path, name: str) -> None:
        with suppress(ModelError):
            if (run := self._newest_of(out)) is not None:
                match read_json(out / _RUN_RECORD).get("origin"):
                    case [int(step), *_] if step < run.step:
                        logging.getLogger("shardwise").warning(
                            "Taking the model that %s wrote at step %d. For its checkpoint of step %d, give %s.",
                            *(name, step, run.step, Path(name, _RUN_CHECKPOINTS)),
                        )


def _source(name: str, kind: Kind, path: Path) -> ModelSource:
    folder = path if path.is_dir() else path.parent
    config = folder / CONFIG if (folder / CONFIG).is_file() else None
    return ModelSource(name, kind, path, Companions(name, (folder,)), config)


def _on_base(source: ModelSource, files: AdapterFiles, base: ModelSource) -> ModelSource:
    adapter = Adapter(**vars(files), base=replace(base.merged(), rounded_to=files.base_rounding))
    companions = replace(
        source.companions, name=source.name, folders=(*source.companions.folders, *base.companions.folders)
    )
    return replace(source, companions=companions, adapter=adapter)
