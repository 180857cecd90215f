"""What a name was found to mean. It holds paths and settings alone, so it can be sent to other processes."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from shardwise.errors import ModelError
from shardwise.models.companions import Companions
from shardwise.models.configs import parse_config
from shardwise.storage import read_json

Kind = Literal["pretrained", "file", "list", "training", "quantized", "adapter"]  # "list": DeepSpeed's checkpoint JSON
BUILD_IT = "Build the model yourself under OnDevice, and give this as checkpoint=."


@dataclass(frozen=True)
class BaseRounding:
    """How the base's matrices were rounded while an adapter trained over them (QLoRA)."""

    bits: int
    experts: bool = True  # stacked ones were, and routers were not. A record that does not say so means the reverse


@dataclass(frozen=True)
class AdapterFiles:
    """A PEFT adapter, whatever model it is put on."""

    path: Path  # the weights' file, or the folder of a checkpoint's tag
    options: dict[str, Any]  # the content of its config
    config_file: Path  # what messages call that
    base_rounding: BaseRounding | None
    base_digest: str | None = None  # of the model that it was trained on, where that was recorded
    keys: dict[str, str] | None = None  # if a checkpoint lists them: the tensor's name for each of PEFT's keys


@dataclass(frozen=True, kw_only=True)
class Adapter(AdapterFiles):
    base: ModelSource
    merged: bool = False  # it counts as a part of the base's weights, even under a model that has PEFT's layers


@dataclass(frozen=True)
class ModelSource:
    name: str  # as the user gave it
    kind: Kind
    path: Path  # a weights file or an index; the folder of a checkpoint or a quantized model, or of one without weights
    companions: Companions
    config_file: Path | None = None
    recorded_config: dict[str, Any] | None = field(default=None, repr=False)  # a checkpoint's, in place of the file's
    repo: str | None = None  # on the hub
    revision: str | None = None  # its commit
    adapter: Adapter | None = None
    rounded_to: BaseRounding | None = None  # the blocks' matrices are to be read as QLoRA saw them
    new_ids: range = range(0)  # of tokens that were added to its tokenizer, and are to be given embeddings

    @property
    def origin(self) -> str:
        """A name that means the same files later, and from any working directory."""
        if self.repo is not None:
            return f"{self.repo}@{self.revision}"
        return str(self.path.parent if self.kind == "pretrained" and self.path.is_file() else self.path)

    @property
    def base(self) -> ModelSource:
        """The model beneath all adapters."""
        return self if self.adapter is None else self.adapter.base.base

    @property
    def folders(self) -> tuple[Path, ...]:
        """Those that the weights are read from."""
        own = self.path if self.path.is_dir() else self.path.parent
        return (own, *(self.adapter.base.folders if self.adapter else ()))

    @property
    def description(self) -> str:
        if self.adapter is not None:
            return f"the adapter {self.name} on {self.adapter.base.description}"
        return self.name + (f", rounded to {self.rounded_to.bits} bits as in training" if self.rounded_to else "")

    def config_content(self) -> dict[str, Any] | None:
        if self.adapter is not None:
            return self.adapter.base.config_content()
        if self.recorded_config is not None or self.config_file is None:
            return self.recorded_config
        return read_json(self.config_file)

    def config(self) -> Any:
        """A new one at each call."""
        if self.new_ids:
            text = (config := replace(self, new_ids=range(0)).config()).get_text_config()
            text.vocab_size = max(text.vocab_size, self.new_ids.stop)
            return config
        if self.adapter is not None:
            return self.adapter.base.config()
        if self.kind == "list":
            raise ModelError(f"{self.path} lists a checkpoint's files, and does not say what the model is. {BUILD_IT}")
        if (content := self.config_content()) is None:
            raise ModelError(f"{self.name} has no config.json, so it does not say what the model is. {BUILD_IT}")
        config = parse_config(content, str(self.config_file or f"The config in {self.path}"))
        config.name_or_path = self.name
        return config

    def tokenizer(self) -> Any:
        return self.companions.tokenizer()

    def merged(self) -> ModelSource:
        return self if self.adapter is None else replace(self, adapter=replace(self.adapter, merged=True))
