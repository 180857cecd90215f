"""A model's folder: its config and tokenizer, and an engine filled from its weights."""

import json
import os
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers
import xxhash

from shardwise.checkpoint.staging import ADAPTER_CONFIG
from shardwise.errors import ConfigError, ModelError
from shardwise.layout import Box
from shardwise.materialize import OnDevice, open_source
from shardwise.quant.folder import QuantizedFolder, is_quantized_folder
from shardwise.recipes.adapter_folder import AdapterFolder
from shardwise.recipes.checkpoints import refuse_as_model
from shardwise.recipes.lora import Lora
from shardwise.recipes.packing import TokenFile
from shardwise.storage import WeightFiles, read_json, resolve_folder
from shardwise.storage.folder import find_weights
from shardwise.train import Engine, initialize

_SAMPLE = 1024  # elements at each end of a tensor


def row_length(config: Any, name: str, asked: int | None, default: int) -> int:
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    if not isinstance(limit, int) or limit < 1:
        return asked or default
    if asked and asked > limit:
        raise ConfigError(f"--seq-len {asked} is more than the {limit} positions of {name}. Lower it.")
    return asked or min(default, limit)


@dataclass(frozen=True)
class Pretrained:
    name: str
    folder: Path
    adapter: AdapterFolder | None = None  # if so, `folder` is its base's

    @staticmethod
    def find(name: str, adapters: bool = False) -> "Pretrained":
        """Download the model if need be, and check that it is one that predicts the next token."""
        model = Pretrained(name, resolve_folder(name).resolve())
        if model.is_quantized and not adapters:
            raise ModelError(f"{name} is quantized, and this takes a model in floats. Give the one it was made from.")
        if (model.folder / ADAPTER_CONFIG).exists():
            if not adapters:
                raise ModelError(
                    f"{name} holds an adapter, and not a model to build on. Give its base, or the two merged: the "
                    "command that trained it writes that when run again with --merge."
                )
            model = replace(model, adapter=(adapter := AdapterFolder.open(model.folder)))
            if find_weights(model.folder) is None:  # as in transformers, a model beside the adapter is its base
                try:
                    return replace(model, folder=Pretrained.find(adapter.base).folder)
                except ModelError as error:
                    raise ModelError(
                        f"cannot use the base model that {name}'s {ADAPTER_CONFIG} names: {error}"
                    ) from error
        if not (model.folder / "config.json").exists():
            refuse_as_model(name, model.folder)
        config = model.config()
        if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or getattr(config, "is_encoder_decoder", False):
            raise ModelError(
                f"{name} is a {config.model_type} model, and this command takes causal language models. "
                "Use shardwise.initialize in a script of your own."
            )
        # Opening them finds a missing or truncated file.
        (QuantizedFolder if model.is_quantized else WeightFiles)(model.folder).close()
        return model

    @property
    def is_quantized(self) -> bool:
        return is_quantized_folder(self.folder)

    def config(self) -> Any:
        return self._read("config", transformers.AutoConfig.from_pretrained)

    def tokenizer(self) -> Any:
        holder = self
        if self.adapter and self.adapter.weights.with_name("tokenizer_config.json").is_file():
            holder = replace(self, folder=self.adapter.weights.parent)
        tokenizer = holder._read("tokenizer", transformers.AutoTokenizer.from_pretrained)
        # With no files to read, transformers makes up a tokenizer of special tokens alone.
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
            raise ModelError(f"{self.name} has no tokenizer. Save one there with tokenizer.save_pretrained().")
        return tokenizer

    def digest(self) -> str:
        """Of the config and both ends of every tensor: it tells fine-tunes apart without reading the whole model."""
        config = read_json(self.folder / "config.json")
        for key in ("transformers_version", "_name_or_path"):
            config.pop(key, None)
        digest = xxhash.xxh3_128(json.dumps(config, sort_keys=True).encode())
        with WeightFiles(self.folder) as files:
            for name, (shape, dtype) in sorted(files.specs.items()):
                digest.update(ascii((name, shape)).encode())
                if 0 in shape:
                    continue
                first = Box.whole([*(1 for _ in shape[:-1]), *(min(size, _SAMPLE) for size in shape[-1:])])
                for box in first, Box(tuple(map(int.__sub__, shape, first.stop)), shape):
                    files.read_into(name, box, sample := torch.empty(box.shape, dtype=dtype))
                    digest.update(sample.flatten().view(torch.uint8).numpy().tobytes())
        return digest.hexdigest()

    def seq_len(self, asked: int | None, default: int) -> int:
        return row_length(self.config(), self.name, asked, default)

    def check_tokens(self, tokens: TokenFile) -> None:
        size = self.config().get_text_config().vocab_size
        if tokens.largest_id >= size:
            raise ModelError(
                f"the tokenizer gives id {tokens.largest_id}, but {self.name} has only {size} embeddings. "
                "Save the model with its own tokenizer, or resize its embeddings."
            )

    def check_lora(self, lora: Lora) -> Lora:
        """`lora` with its targets resolved, once PEFT has accepted it."""
        with OnDevice(dtype=torch.float32):
            model = self._build()
            lora = lora.resolved(model)
            lora.wrap(model, self.name)
        return lora

    def engine(
        self,
        config: dict[str, Any],
        activation_checkpointing: bool = False,
        blank: bool = False,
        lora: Lora | None = None,
        **options: Any,
    ) -> Engine:
        """Build on the meta device and stream the weights into this rank's shards. Collective.

        If `blank`, the weights are left unread and start as zeros, for a checkpoint to fill.
        """
        with OnDevice(dtype=torch.float32):
            model = self._build()
            for parameter in model.parameters() if blank else ():
                torch.nn.init.zeros_(parameter)
        if (self.folder / "generation_config.json").is_file():
            model.generation_config = self._read("generation config", transformers.GenerationConfig.from_pretrained)
        if activation_checkpointing:
            if not model.supports_gradient_checkpointing:
                raise ConfigError(f"{type(model).__name__} cannot recompute. Drop --activation-checkpointing.")
            model.activation_checkpointing_enable(activation_checkpointing_kwargs={"use_reentrant": False})
        if blank:
            with closing(open_source(model, self.folder, 0)) as source:
                model._weight_conversions = source.transforms  # as from_pretrained does: exports keep the files' names
        with OnDevice(dtype=torch.float32):
            if lora is not None:
                is_folder = os.path.isdir(os.path.expanduser(self.name))
                model = lora.wrap(model, str(self.folder) if is_folder else self.name)
                options["model_parameters"] = [param for param in model.parameters() if param.requires_grad]
            elif self.adapter is not None:
                model = self.adapter.wrap(model)
        engine = initialize(model=model, config=config, weights=None if blank else self.folder, **options)[0]
        if self.adapter is not None:
            self.adapter.fill(engine)
        return engine

    def _build(self) -> Any:
        config = self.config()
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32, trust_remote_code=False)

    def _read(self, what: str, load: Callable[..., Any]) -> Any:
        try:
            return load(self.folder, trust_remote_code=False)
        except Exception as error:  # transformers and tokenizers raise many kinds, bare Exception among them
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            raise ModelError(
                f"cannot read the {what} of {self.name}: {cause} "
                "Give a complete Hugging Face folder of an architecture that transformers has built in."
            ) from error
