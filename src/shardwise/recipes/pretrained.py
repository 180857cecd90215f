"""The language model that a command is given, and an engine filled from its weights."""

import warnings
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from shardwise.data.tokenfile import TokenFile
from shardwise.errors import ConfigError
from shardwise.export.origin import Origin
from shardwise.loading import find_model, open_source
from shardwise.loading.adapters import check_adapter, with_layers_of
from shardwise.loading.derived import vocabulary_parameters
from shardwise.loading.digest import digest_of
from shardwise.loading.stored import open_stored
from shardwise.materialize import OnDevice
from shardwise.models import ModelSource, build_language_model, language_model_class
from shardwise.models.adapters import record_base_rounding
from shardwise.models.companions import Tuning
from shardwise.recipes.lora import Lora
from shardwise.recipes.tokenizing import check_ids, row_length
from shardwise.train import Engine, initialize


@dataclass(frozen=True)
class Pretrained:
    source: ModelSource
    is_fresh: bool = False  # its weights are not read, but initialized

    @staticmethod
    def find(name: str, merged: bool = False, fresh: bool = False) -> "Pretrained":
        """Download the model if need be, and check that it is one that predicts the next token.

        If `merged`, an adapter becomes a part of its base's weights, as a model to train further.
        """
        source = find_model(name, weights=not fresh)
        language_model_class(source.config(), name)
        if fresh:
            return Pretrained(source, is_fresh=True)
        open_stored(source).close()
        if source.adapter is not None:
            check_adapter(source.adapter)
        return Pretrained(source.merged() if merged else source)

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def is_quantized(self) -> bool:
        """Itself, or its base."""
        return self.source.base.kind == "quantized"

    def config(self) -> Any:
        return self.source.config()

    def tokenizer(self) -> Any:
        return self.source.tokenizer()

    def digest(self) -> str:
        return digest_of(self.source, weights=not self.is_fresh)

    def tuned(self, tuning: Tuning, new_ids: range) -> "Pretrained":
        source = replace(self.source, companions=replace(self.source.companions, tuning=tuning), new_ids=new_ids)
        return replace(self, source=source)

    def count_parameters(self) -> int:
        with OnDevice(dtype=torch.float32):
            return sum(param.numel() for param in build_language_model(self.config(), self.name).parameters())

    def seq_len(self, asked: int | None, default: int) -> int:
        return row_length(self.config(), self.name, asked, default)

    def check_tokens(self, tokens: TokenFile) -> None:
        remedy = "Save the model with its own tokenizer, or resize its embeddings."
        check_ids(self.config(), self.name, tokens.largest_id, remedy)

    def check_lora(self, lora: Lora) -> Lora:
        """`lora` with its targets resolved, once PEFT has accepted it."""
        if self.source.new_ids and not lora.merge:
            raise ConfigError(
                "New tokens need their embeddings trained, which an adapter alone would not carry. Add --merge, or use "
                "a template that needs no new token."
            )
        if self.source.kind in ("adapter", "training", "file") and not lora.merge:
            what = {"adapter": "an adapter", "training": "a checkpoint", "file": "a file"}[self.source.kind]
            raise ConfigError(
                f"{self.name} is {what}, which PEFT cannot load as the base of a new adapter. Add --merge, or make it "
                "a model's folder first with `shardwise checkpoint export`."
            )
        with OnDevice(dtype=torch.float32):
            return lora.tried_on(build_language_model(self.config(), self.name), self.name)

    def engine(
        self,
        config: dict[str, Any],
        blank: bool = False,
        lora: Lora | None = None,
        **options: Any,
    ) -> Engine:
        """Build on the meta device and stream the weights into this rank's shards. Collective.

        If `blank`, the weights are left unread and start as zeros, for a checkpoint to fill.
        """
        adapter = None if self.source.adapter is None or self.source.adapter.merged else self.source.adapter
        model, origin = self._build(self.source if adapter is None else adapter.base, blank)
        if lora is not None:
            with OnDevice(dtype=torch.float32):
                model = lora.wrap(model, self.source.repo or self.source.origin)
            model.peft_config["default"].revision = self.source.revision
            for param in vocabulary_parameters(model) if self.source.new_ids else ():
                param.requires_grad_(True)
            options["model_parameters"] = [param for param in model.parameters() if param.requires_grad]
        elif adapter is not None:
            model = with_layers_of(adapter, model)
        engine = initialize(
            model, config, weights=None if blank or self.is_fresh else self.source, blank=blank, **options
        )[0]
        if engine.device.type == "cuda":  # cuDNN's attention plans anew for each length of a row
            torch.backends.cuda.enable_cudnn_sdp(False)
        if blank:  # the checkpoint names the place that the model had then, and it may have moved
            engine.checkpointer.history.origin = origin
        return engine

    def write_companions(self, folder: Path, lora: Lora | None = None) -> None:
        """What goes beside the weights of a fine-tune."""
        self.source.companions.copy_to(folder)
        if lora is not None and lora.base_rounding is not None and not lora.merge:
            record_base_rounding(folder, lora.base_rounding)

    def _build(self, weights: ModelSource, blank: bool) -> tuple[Any, Origin]:
        """As the weights want it: they bring the generation config, and may part the head from the embedding."""
        with OnDevice(dtype=torch.float32):
            model = build_language_model(self.config(), self.name)
        origin = Origin()
        if not self.is_fresh:
            with warnings.catch_warnings(action="ignore"), closing(open_source(model, weights, 0)) as source:
                model._weight_conversions = source.transforms  # as from_pretrained does: exports keep the files' names
                origin = Origin.of(source)
        with OnDevice(dtype=torch.float32):
            for parameter in model.parameters() if blank else ():
                torch.nn.init.zeros_(parameter)
        return model, origin
