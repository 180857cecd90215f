"""`--recover`: trains a rounded model toward the original's predictions, with both on the sharded engine.

The scales of the blocks' matrices train, with the norms and the biases. The codes stay: they were chosen together so
that their errors cancel, and changing single ones on the evidence of a few batches does more harm than good.
"""

import json
import math
import statistics
import time
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR

from shardwise.comm import get_mesh
from shardwise.formats import Packed, dequantize
from shardwise.launch.events import Note, Progress, Report
from shardwise.loading import build_model, open_weights
from shardwise.materialize import materialize_buffers, replace_data
from shardwise.models import ModelSource
from shardwise.policy.stacks import routers_of
from shardwise.policy.tree import is_norm
from shardwise.quant.calibrated.streaming import Journal
from shardwise.quant.contents import bits_per_weight, in_blocks
from shardwise.quant.moq.rescaling import rescaled, train_scales
from shardwise.quant.targets import Target, find_targets, with_fixed_weights
from shardwise.recipes.plan.hardware import usual_precision
from shardwise.recipes.quantize.recover_text import JUDGED_STEPS, Batches, RecoveryText
from shardwise.train import Engine
from shardwise.train.setup import initialize
from shardwise.train.zero.whole import locate, read_weight

SAVE_EVERY = 120.0  # seconds
_SCALE_RATE, _VECTOR_RATE = 4e-3, 1e-3  # shares of a value, by which a step of Adam may change it at 3 bits
_MOST_FASTER, _WARM_UP = 2.0, 5


class Recovered(NamedTuple):
    gains: dict[str, Tensor]  # by the matrix's name
    floats: dict[str, Tensor]


class RescaledMatrices(Mapping[Target, Packed]):
    """Like the rounded matrices, it holds none in memory."""

    def __init__(self, rounded: Mapping[Target, Packed], gains: Mapping[str, Tensor]) -> None:
        self._rounded, self._gains = rounded, gains

    def __getitem__(self, target: Target) -> Packed:
        packed, gains = self._rounded[target], self._gains.get(target.name)
        return packed if gains is None else rescaled(packed, gains)

    def __iter__(self) -> Iterator[Target]:
        return iter(self._rounded)

    def __len__(self) -> int:
        return len(self._rounded)


@dataclass(frozen=True)
class Recovery:
    source: ModelSource
    steps: int
    text: RecoveryText
    journal: Journal
    report: Report

    def run(self, rounded: Mapping[Target, Packed], curvatures: Mapping[str, float]) -> Recovered:
        """Collective. `curvatures` are the matrices' mean Fisher eigenvalues. Empty if the training has not helped."""
        mesh, dtype = get_mesh(), torch.bfloat16 if usual_precision() == "bf16" else torch.float32
        self.report(Progress("Loading the models for recovery"))
        original = initialize(self._blank(dtype), self._config(), weights=self.source)[0].eval()
        student = _Student(self._blank(dtype), self.source, rounded, mesh.device)
        optimizer = torch.optim.Adam(student.groups(curvatures), betas=(0.9, 0.99), eps=1e-12)
        schedule = LambdaLR(optimizer, lambda step: min((step + 1) / _WARM_UP, 1 - step / self.steps))
        config = self._config() | {"gradient_clipping": 1.0, "shardwise": {"recompute": "selective"}}
        engine = initialize(student.model, config, optimizer, lr_scheduler=schedule)[0]
        batches = Batches(self.text, self.steps, original)
        judged = [rows for batch in range(JUDGED_STEPS) for rows in batches.own(batch)]
        before = _mean_kl(engine, original, judged)
        self._train(engine, original, batches)
        after, result = _mean_kl(engine, original, judged), student.result()
        for each in (engine, original):
            each.destroy()
        change = f"from {before:.4f} to {after:.4f} on text that it did not train on"
        if not after < before:
            self.report(Note(f"Warning: recovery took the KL {change}, so the model is written without it."))
            return Recovered({}, {})
        self.report(Note(f"Recovery lowered the KL {change}."))
        return result

    def _blank(self, dtype: torch.dtype) -> Any:
        return with_fixed_weights(build_model(self.source, dtype)).requires_grad_(False).eval()

    def _config(self) -> dict[str, Any]:
        mesh = get_mesh()
        share = self.text.batch_size // mesh.world_size
        most = max(1, (512 if mesh.device.type == "cpu" else 2048) // len(self.text.rows[0]))  # for the logits' sake
        micro = max(rows for rows in range(1, most + 1) if share % rows == 0)
        batch = {"train_batch_size": self.text.batch_size, "train_micro_batch_size_per_gpu": micro}
        return batch | {"zero_optimization": {"stage": 3 if mesh.world_size > 1 else 0}}

    def _train(self, engine: Engine, original: Engine, batches: Batches) -> None:
        mesh, folder, saved_at = get_mesh(), self._folder(), time.monotonic()
        if mesh.share(folder.exists())[0] and engine.load_checkpoint(folder)[0] is not None:
            self.report(Note(f"Going on with the recovery after step {engine.global_steps:,}."))
        self.report(Progress("Recovering", engine.global_steps, self.steps))
        for step in range(engine.global_steps, self.steps):
            total = torch.zeros((), device=engine.device)
            for rows in batches.own(JUDGED_STEPS + step):
                engine.backward(loss := _kl(engine, original, rows))
                engine.step()
                total += loss.detach()
            if mesh.share(time.monotonic() - saved_at > SAVE_EVERY)[0]:
                engine.save_checkpoint(folder, exclude_frozen_parameters=True, keep_last=1)
                saved_at = time.monotonic()
            mean = float(mesh.all_reduce(total)) / (mesh.world_size * engine.gradient_accumulation_steps())
            self.report(Progress("Recovering", step + 1, self.steps, mean))

    def _folder(self) -> Path:
        """Named after all that the training depends on."""
        key = xxhash.xxh3_64_hexdigest(json.dumps([self.journal.entries, self.steps, self.text]).encode())
        return self.journal.folder / f"recovery-{key}"


class _Student:
    """The rounded model. Every rank holds the blocks' matrices, packed; the engine shards all else."""

    def __init__(self, model: Any, source: ModelSource, rounded: Mapping[Target, Packed], device: torch.device) -> None:
        self.model, theirs = model, {target.name: target for target in rounded}
        self.gains: dict[str, nn.Parameter] = {}
        self._energies: dict[str, float] = {}  # each matrix's mean squared weight
        with closing(open_weights(model, source)) as weights:
            materialize_buffers(model, weights, device)
            targets = [target for target in find_targets(model) if target.name in theirs]
            self._stored = {name: weights.stored_dtype(name) for name, _ in model.named_parameters()}
            for name, param in model.named_parameters():
                if name not in theirs:
                    replace_data(param, weights.read(name, param.shape, param.dtype, device))
        inner, formats = set(in_blocks(model, targets)), {}
        for target in targets:
            values = dequantize(packed := rounded[theirs[target.name]].map(lambda each: each.to(device)))
            if target in inner:
                self._energies[target.name], formats[target] = float(values.square_().mean()), packed.format
                self.gains[target.name] = train_scales(target, packed, target.param.dtype)
            else:
                replace_data(target.param, target.as_stored(values).to(target.param.dtype).contiguous())
        self._pace = 2 ** (3 - bits_per_weight(formats))  # each bit halves the errors that there are to mend
        exact = {module for router in routers_of(model) for module in router.modules()}
        holders = {*filter(is_norm, model.modules()), *(layer for target in inner for layer in target.layers)} - exact
        own = {id(param) for holder in holders for param in holder.parameters(recurse=False)}
        self.vectors = {
            name: param.requires_grad_()
            for name, param in model.named_parameters()
            if id(param) in own and param.is_floating_point() and self._stored.get(name) is not None
        }

    def groups(self, curvatures: Mapping[str, float]) -> list[dict[str, Any]]:
        """Noise in a matrix's scales costs its Fisher curvature times its energy, so a sharp one goes slower."""
        costs = {name: cost for name, energy in self._energies.items() if (cost := curvatures.get(name, 0) * energy)}
        usual = statistics.median(costs.values() or [1.0])
        rates = {name: min(_MOST_FASTER, math.sqrt(usual / cost)) for name, cost in costs.items()}
        groups = [
            {"params": [each], "lr": self._pace * _SCALE_RATE * rates.get(name, 1.0)}
            for name, each in self.gains.items()
        ]
        sizes = (float(each.detach().float().square().mean().sqrt()) for each in self.vectors.values())
        return groups + [
            {"params": [each], "lr": self._pace * _VECTOR_RATE * size}
            for each, size in zip(self.vectors.values(), sizes, strict=True)
        ]

    def result(self) -> Recovered:
        """Collective. The floats are rounded as the file will hold them, so that the report is of that."""
        gains = {name: read_weight(*locate(each)).cpu() for name, each in self.gains.items()}
        floats = {name: read_weight(*locate(each)).to("cpu", self._stored[name]) for name, each in self.vectors.items()}
        return Recovered(gains, floats)


def _kl(student: Engine, original: Engine, ids: Tensor) -> Tensor:
    with torch.no_grad():
        chances = original(input_ids=ids, use_cache=False).logits.flatten(0, 1).softmax(1, dtype=torch.float32)
        entropy = torch.special.entr(chances).sum(1).mean()
    logits = student(input_ids=ids, use_cache=False).logits.flatten(0, 1)
    return nn.functional.cross_entropy(logits.float(), chances) - entropy


@torch.no_grad()
def _mean_kl(student: Engine, original: Engine, batches: list[Tensor]) -> float:
    mesh, total = get_mesh(), torch.stack([_kl(student, original, rows) for rows in batches]).mean()
    return float(mesh.all_reduce(total)) / mesh.world_size
