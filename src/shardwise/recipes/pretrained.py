"""A model's folder: its config and tokenizer, and an engine filled from its weights."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from shardwise.errors import ConfigError, ModelError
from shardwise.materialize import OnDevice
from shardwise.recipes.packing import TokenFile
from shardwise.storage import WeightFiles, resolve_folder
from shardwise.train import Engine, initialize


@dataclass(frozen=True)
class Pretrained:
    name: str
    folder: Path

    @staticmethod
    def find(name: str) -> "Pretrained":
        """Download the model if need be, and check that it is one that predicts the next token."""
        model = Pretrained(name, resolve_folder(name).resolve())
        config = model.config()
        if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or getattr(config, "is_encoder_decoder", False):
            raise ModelError(
                f"{name} is a {config.model_type} model, and this command takes causal language models. "
                "Use shardwise.initialize in a script of your own."
            )
        WeightFiles(model.folder).close()  # opening them finds a missing or truncated file
        return model

    def config(self) -> Any:
        return self._read("config", transformers.AutoConfig.from_pretrained)

    def tokenizer(self) -> Any:
        tokenizer = self._read("tokenizer", transformers.AutoTokenizer.from_pretrained)
        # With no files to read, transformers makes up a tokenizer of special tokens alone.
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
            raise ModelError(f"{self.name} has no tokenizer. Save one there with tokenizer.save_pretrained().")
        return tokenizer

    def seq_len(self, asked: int | None, default: int) -> int:
        limit = getattr(self.config().get_text_config(), "max_position_embeddings", None)
        if not isinstance(limit, int) or limit < 1:
            return asked or default
        if asked and asked > limit:
            raise ConfigError(f"--seq-len {asked} is more than the {limit} positions of {self.name}. Lower it.")
        return asked or min(default, limit)

    def check_tokens(self, tokens: TokenFile) -> None:
        size = self.config().get_text_config().vocab_size
        if tokens.largest_id >= size:
            raise ModelError(
                f"the tokenizer gives id {tokens.largest_id}, but {self.name} has only {size} embeddings. "
                "Save the model with its own tokenizer, or resize its embeddings."
            )

    def engine(self, config: dict[str, Any], activation_checkpointing: bool = False, **options: Any) -> Engine:
        """Build on the meta device and stream the weights into this rank's shards. Collective."""
        with OnDevice(dtype=torch.float32):
            model = transformers.AutoModelForCausalLM.from_config(
                self.config(), dtype=torch.float32, trust_remote_code=False
            )
        if (self.folder / "generation_config.json").is_file():
            model.generation_config = self._read("generation config", transformers.GenerationConfig.from_pretrained)
        if activation_checkpointing:
            if not model.supports_gradient_checkpointing:
                raise ConfigError(f"{type(model).__name__} cannot recompute. Drop --activation-checkpointing.")
            model.activation_checkpointing_enable(activation_checkpointing_kwargs={"use_reentrant": False})
        return initialize(model=model, config=config, weights=self.folder, **options)[0]

    def _read(self, what: str, load: Callable[..., Any]) -> Any:
        try:
            return load(self.folder, trust_remote_code=False)
        except Exception as error:  # transformers and tokenizers raise many kinds, bare Exception among them
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            raise ModelError(
                f"cannot read the {what} of {self.name}: {cause} "
                "Give a complete Hugging Face folder of an architecture that transformers has built in."
            ) from error
