"""Folders in DeepSpeed's formats, made from a plain PyTorch run and the formats' description alone."""

import copy
import os
import sys
from collections import OrderedDict
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import ModuleType
from unittest import mock

import torch
from torch import nn

TAG = "global_step3"
MODEL_FILE = "mp_rank_00_model_states.pt"


def _theirs(path, base=object):
    module, _, name = path.rpartition(".")
    return type(name, (base,), {"__module__": module})


Scaler = _theirs("deepspeed.runtime.fp16.loss_scaler.DynamicLossScaler")
Stage = _theirs("deepspeed.runtime.zero.config.ZeroStageEnum", int)
Stage.__reduce_ex__ = lambda self, _: (Stage, (int(self),))
SubparamShape = _theirs("deepspeed.checkpoint.universal_checkpoint.SubparamShape")


def instance(cls, **attributes):
    made = cls()
    vars(made).update(attributes)
    return made


@contextmanager
def _importable():
    """Pickle writes only classes that it can import. A reader never finds them."""
    modules = {"deepspeed": ModuleType("deepspeed")}
    for cls in (Scaler, Stage, SubparamShape):
        modules[cls.__module__] = ModuleType(cls.__module__)
        setattr(modules[cls.__module__], cls.__name__, cls)
    sys.modules.update(modules)
    try:
        yield
    finally:
        for name in modules:
            del sys.modules[name]


def save(content, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with _importable():
        torch.save(content, path, **options)


@contextmanager
def editing(path):
    with _importable():
        content = torch.load(path, weights_only=False)
    yield content
    save(content, path)


class Net(nn.Module):
    """Odd sizes, a tie, a scalar, three dimensions, a frozen layer and buffers."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(1.5))
        self.embed, self.mix = nn.Embedding(11, 7), nn.Conv1d(7, 5, 3, padding=1)
        self.frozen, self.back = nn.Linear(5, 13).requires_grad_(False), nn.Linear(13, 7)
        self.head = nn.Linear(7, 11, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("shift", torch.randn(7))
        self.register_buffer("seen", torch.randint(100, ()))

    def forward(self, input_ids, labels):
        x = self.embed(input_ids) + self.shift.to(self.scale.dtype)
        logits = self.head(self.back(self.frozen(self.mix(x.mT).mT.tanh()))) * self.scale
        return nn.functional.cross_entropy(logits.float().flatten(0, 1), labels.flatten())


def two_groups(model):
    trained = [param for param in model.parameters() if param.requires_grad]
    matrices, rest = [p for p in trained if p.ndim > 1], [p for p in trained if p.ndim <= 1]
    return torch.optim.AdamW(
        [{"params": matrices}, {"params": rest, "lr": 0.02, "weight_decay": 0.0}], lr=0.01, eps=1e-3
    )


def batch(step):
    tokens = torch.randint(3, 11, (6, 4), generator=torch.Generator().manual_seed(step))
    return {"input_ids": tokens, "labels": tokens}


@dataclass
class Trained:
    """Three steps of plain PyTorch, and the ways in which DeepSpeed would have saved them."""

    make_model: object = Net
    make_optimizer: object = two_groups
    make_scheduler: object = None
    dtype: torch.dtype = torch.float32  # of the model's own copy of the weights
    entries: dict = field(default_factory=dict)  # for the model file
    scaler: dict = field(default_factory=lambda: {"cur_scale": 1.0})

    def __post_init__(self):
        torch.manual_seed(0)
        self.model = self.make_model()
        self.optimizer = self.make_optimizer(self.model)
        self.scheduler = self.make_scheduler and self.make_scheduler(self.optimizer)
        self.params = dict(self.model.named_parameters())
        self.names = {param: name for name, param in self.params.items()}
        for step in range(3):
            self.step(step)

    def step(self, step):
        output = self.model(**batch(step))
        getattr(output, "loss", output).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self.scheduler:
            self.scheduler.step()

    @property
    def groups(self):
        return [[self.names[p] for p in group["params"] if p.requires_grad] for group in self.optimizer.param_groups]

    @property
    def kinds(self):
        return [key for key in self.optimizer.state[self.params[self.groups[0][0]]] if key != "step"]

    def value(self, name, kind="fp32"):
        param = self.params[name]
        return (param if kind == "fp32" else self.optimizer.state[param][kind]).detach().clone()

    def expected(self):
        """By the text of a checkpoint's key."""
        values = {name: p.detach() if p.requires_grad else p.detach().to(self.dtype) for name, p in self.params.items()}
        values |= {name: buffer for name, buffer in self.model.named_buffers() if name in self.model.state_dict()}
        states = ((name, kind) for group in self.groups for name in group for kind in self.kinds)
        return copy.deepcopy(values) | {f"{kind} of {name}": self.value(name, kind) for name, kind in states}

    def zero2(self, folder, ranks, stage=2, order=list, align=1, keep_padding=False, elastic=False):
        groups = [order(group) for group in self.groups]
        gaps = [[-self.params[name].numel() % align for name in group] for group in groups]

        def piece(index, kind, rank, padded):
            gapped = zip(groups[index], gaps[index], strict=True)
            flat = torch.cat([_pad(self.value(name, kind), self.params[name].numel() + gap) for name, gap in gapped])
            size = -(-len(flat) // (2 * ranks)) * 2
            return (_pad(flat, size * ranks) if padded else flat)[rank * size : (rank + 1) * size].clone()

        for rank in range(ranks):
            numbers = range(len(groups))
            states = [self._step() | {k: piece(i, k, rank, not elastic) for k in self.kinds} for i in numbers]
            inner = {"state": dict(enumerate(states)), "param_groups": self._options([[i] for i in numbers])}
            entries = {
                "single_partition_of_fp32_groups": [piece(i, "fp32", rank, keep_padding) for i in numbers],
                "base_optimizer_state": states if elastic else inner,
                "partition_count": [ranks] * len(groups),
            }
            if not keep_padding:  # the optimizer for bf16 with fp32 accumulation writes none of these
                entries |= self._unsharded(stage) | {"param_alignment_paddings": gaps}
            save({"optimizer_state_dict": entries}, self.optimizer_file(folder, rank))
        save(self._model_states(ranks, groups), folder / TAG / MODEL_FILE)
        (folder / "latest").write_text(TAG)
        return folder

    def zero3(self, folder, ranks, sub_group=99):
        cut = [[group[i : i + sub_group] for i in range(0, len(group), sub_group)] for group in self.groups]
        flats = [names for group in cut for names in group]

        def piece(tensor, rank):
            return _pad(tensor, -(-tensor.numel() // ranks) * ranks).view(ranks, -1)[rank].clone()

        for rank in range(ranks):
            own = [
                {kind: torch.cat([piece(self.value(n, kind), rank) for n in names]) for kind in ("fp32", *self.kinds)}
                for names in flats
            ]
            weights = [each.pop("fp32").requires_grad_() for each in own]
            for weight in weights:
                weight.ds_id = "0"  # an attribute changes how a tensor is pickled
            options = self._options([[flats.index(names) for names in group] for group in cut])
            inner = {"state": {i: self._step() | each for i, each in enumerate(own)}, "param_groups": options}
            entries = {"fp32_flat_groups": weights, "optimizer_state_dict": inner, "partition_count": ranks}
            save({"optimizer_state_dict": entries | self._unsharded(3)}, self.optimizer_file(folder, rank))
            states = self._model_states(ranks, flats)
            frozen = {name: p.detach().to(self.dtype) for name, p in self.params.items() if not p.requires_grad}
            states["frozen_param_shapes"] = {name: tensor.shape for name, tensor in frozen.items()}
            states["frozen_param_fragments"] = {name: piece(tensor, rank) for name, tensor in frozen.items()}
            for name in states["module"].keys() - states["buffer_names"]:
                states["module"][name] = torch.empty(0, dtype=self.dtype)
            save(states, folder / TAG / f"zero_pp_rank_{rank}_{MODEL_FILE}")
        (folder / "latest").write_text(TAG)
        return folder

    def stage0(self, folder, flat=False):
        optimizer = self.optimizer.state_dict()
        if flat:
            joined = [
                {
                    kind: torch.cat([self.value(name, kind).flatten() for name in group])
                    for kind in ("fp32", *self.kinds)
                }
                for group in self.groups
            ]
            masters = {"fp32_groups_flat": [each.pop("fp32") for each in joined]}
            state = {index: self._step() | each for index, each in enumerate(joined)}
            optimizer = {"state": state, "param_groups": self._options([[index] for index in state])}
        else:
            masters = {"fp32_groups": [[self.value(name) for name in group] for group in self.groups]}
        if self.dtype != torch.float32:
            optimizer = {"optimizer_state_dict": optimizer, **masters, **self.scaler}
        absent = dict.fromkeys(("param_shapes", "shared_params"))
        save(self._model_states(2, []) | absent | {"optimizer": optimizer}, folder / TAG / MODEL_FILE)
        (folder / "latest").write_text(TAG)
        return folder

    def universal(self, folder, stage=2):
        (self.zero2 if stage == 2 else self.zero3)(folder, 2)
        with editing(self.optimizer_file(folder, 0)) as content:
            entries = dict(content["optimizer_state_dict"])
        inner = entries["optimizer_state_dict"] if stage == 3 else entries.pop("base_optimizer_state")
        root = folder / TAG / "zero"
        save(entries | {"param_groups": inner["param_groups"]}, root / "optimizer_state.pt")
        for name in (name for group in self.groups for name in group):
            for kind in ("fp32", *self.kinds):
                value = self.value(name, kind)
                save({"param": value, "cat_dim": 0} if stage == 2 else value.flatten(), root / name / f"{kind}.pt")
            if stage == 2 and self._step():
                save(self._step()["step"], root / name / "step.pt")
        for name, param in self.model.state_dict().items() if stage == 2 else ():
            if not (root / name).exists():  # an alias, a buffer or a frozen weight, from the model's rounded copy
                save({"param": param.detach().to(self.dtype).float()}, root / name / "fp32.pt")
        for rank in range(2):
            self.optimizer_file(folder, rank).unlink()
        (folder / "latest").rename(folder / "latest_universal")
        return folder

    def optimizer_file(self, folder, rank):
        prefix = "bf16_" if self.dtype == torch.bfloat16 else ""
        return folder / TAG / f"{prefix}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"

    def _step(self):
        state = self.optimizer.state[self.params[self.groups[0][0]]]
        return {"step": state["step"].clone()} if "step" in state else {}

    def _options(self, numbers):
        return [group | {"params": own} for group, own in zip(self.optimizer.param_groups, numbers, strict=True)]

    def _unsharded(self, stage):
        return {"zero_stage": Stage(stage), "loss_scaler": instance(Scaler, **self.scaler)}

    def _model_states(self, ranks, flats):
        rounded = {name: param.detach().to(self.dtype) for name, param in self.params.items()}
        firsts = {name: self.names[p] for name, p in self.model.named_parameters(remove_duplicate=False)}
        module = self.model.state_dict()
        return {
            "module": OrderedDict((name, rounded[firsts[name]] if name in firsts else v) for name, v in module.items()),
            "buffer_names": [name for name in module if name not in firsts],
            "param_shapes": [OrderedDict((name, self.params[name].shape) for name in names) for names in flats],
            "shared_params": {alias: name for alias, name in firsts.items() if alias != name},
            "optimizer": None,
            "lr_scheduler": self.scheduler and self.scheduler.state_dict(),
            **{"global_steps": 4, "skipped_steps": 1, "global_samples": 24},
            **{"dp_world_size": ranks, "mp_world_size": 1, "ds_config": {}, "ds_version": "0.20.3"},
            **self.entries,
        }


def _pad(tensor, length):
    return nn.functional.pad(tensor.flatten(), (0, length - tensor.numel()))


def contents(checkpoint):
    return {str(key): checkpoint.read(key) for key in checkpoint.tensors}


def flip_a_bit_of(tensor, path):
    """In the file's copy of the tensor's first values."""
    data = bytearray(path.read_bytes())
    data[data.index(tensor.detach().flatten()[:2].numpy().tobytes())] ^= 1
    path.write_bytes(data)


@contextmanager
def counting_reads():
    """Yields a list that gets the length of each read of tensor values."""
    counts, real = [], os.preadv
    with mock.patch("os.preadv", lambda *arguments: counts.append(real(*arguments)) or counts[-1]):
        yield counts
