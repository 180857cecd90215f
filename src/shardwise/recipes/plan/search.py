"""Estimates each way to run a model."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from typing import Any

import torch

from shardwise.config.schema import Recompute, StepSettings
from shardwise.errors import ConfigError, ModelError, ShardwiseError
from shardwise.launch.events import Progress, Report
from shardwise.layout import MeshShape
from shardwise.models import build_language_model
from shardwise.recipes.lora import Lora
from shardwise.recipes.plan.choices import Batching, Choice, Splits, batching, choices
from shardwise.recipes.plan.fake_model import FakeModel
from shardwise.recipes.plan.hardware import Hardware
from shardwise.recipes.plan.memory import Memory, memory_of
from shardwise.recipes.plan.rehearsal import rehearse
from shardwise.recipes.plan.traffic import Traffic, nominal_seconds, traffic_of
from shardwise.recipes.plan.transient import transient_of
from shardwise.torch_internals import FakeTensorMode

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Estimate:
    choice: Choice
    memory: Memory
    traffic: Traffic
    seconds: float  # nominal ones, of a step
    host_memory: int  # of all a host's ranks
    excess: float  # the greatest ratio of what it needs to what there is

    @property
    def fits(self) -> bool:
        return self.excess <= 1


@dataclass(frozen=True)
class Search:
    name: str
    config: Any  # the model's
    hardware: Hardware
    seq_len: int
    batch_size: int
    precision: str
    lora: Lora | None
    stages: list[int]
    splits: list[Splits]
    recomputations: list[Recompute]
    micro_batch_size: int | None
    step: StepSettings

    def run(self, report: Report) -> tuple[int, list[Estimate], list[str]]:
        """The model's parameter count, the estimates, and why any way to split it was left out."""
        models, left_out, hopeless = {}, [], set[int]()
        estimates: list[Estimate] = []
        for done, splits in enumerate(self.splits):
            axes = {axis for axis, size in enumerate(astuple(splits)) if size != astuple(self.splits[0])[axis]}
            if axes & hopeless:
                continue
            report(Progress("Tracing the model", done, len(self.splits)))
            try:
                with self._tracing():
                    batch = self._batching(splits, self.micro_batch_size)
                    shape = MeshShape.of(shard=batch.data_size, sequence=batch.sequence_size, tensor=batch.tensor_size)
                    dtype = _DTYPES[self.precision]
                    model = FakeModel(self.build(), shape, batch.expert_size, self.hardware, dtype, self.step)
                    estimates += self._estimates(model, batch)
                models[splits] = model
            except (ConfigError, ModelError) as error:
                if not done:
                    raise
                left_out.append(f"{str(splits).capitalize()} is left out. {error}")
                if isinstance(error, ModelError):  # no other size would do better
                    hopeless |= axes
        if self.micro_batch_size is None and not min(estimates, key=lambda each: each.seconds).fits:
            with self._tracing():
                for splits, model in models.items():
                    if (single := self._batching(splits, 1)) != self._batching(splits, None):
                        estimates += self._estimates(model, single)
        return models[self.splits[0]].parameter_count, estimates, left_out

    def _batching(self, splits: Splits, micro_batch_size: int | None) -> Batching:
        return batching(self.hardware.ranks, splits, self.batch_size, micro_batch_size, self.seq_len)

    def build(self) -> Any:
        with torch.device("meta"):
            model = build_language_model(self.config, self.name)
            return model if self.lora is None else self.lora.resolved(model).wrap(model, self.name)

    def _estimates(self, model: FakeModel, batch: Batching) -> Iterator[Estimate]:
        hardware = self.hardware
        for recompute in self.recomputations:
            rehearsal = rehearse(model, batch.micro_batch_size, self.seq_len, recompute)
            transient = transient_of(rehearsal, hardware.on_gpu, model.table_size)
            if self.step.offload_activations and hardware.on_gpu:
                transient = transient.offloaded(rehearsal)
            for choice in choices(batch, recompute, self.stages, hardware):
                memory = memory_of(model, transient, choice)
                traffic = traffic_of(model, rehearsal, choice)
                seconds = nominal_seconds(model, rehearsal, traffic, choice, hardware)
                on_host = hardware.ranks_per_host * (memory.host if hardware.on_gpu else memory.needed)
                excess = max(memory.needed / hardware.memory, on_host / (hardware.host_memory or torch.inf))
                yield Estimate(choice, memory, traffic, seconds, on_host, excess)

    @contextmanager
    def _tracing(self) -> Iterator[None]:
        logger = logging.getLogger(FakeTensorMode.__module__)  # it logs each error that it raises
        was_disabled, logger.disabled = logger.disabled, True
        try:
            yield
        except ShardwiseError:
            raise
        except Exception as error:  # a model's own code raises many kinds
            cause = " ".join(f"{type(error).__name__}: {error}".split())[:300]
            raise ModelError(
                f"cannot build and run {self.name} without its weights ({cause}). Check its config.json. If that is "
                "sound, read the peak from a few steps of `shardwise train`."
            ) from error
        finally:
            logger.disabled = was_disabled
