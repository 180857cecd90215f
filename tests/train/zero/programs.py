"""Short scripts that touch weights, gradients and optimizer state, and two ways to run one: plain, and on an engine."""

import copy
import warnings
from contextlib import nullcontext
from dataclasses import dataclass

import torch
import torch.distributed as dist
from hypothesis import strategies as st
from torch import nn

import shardwise as sw
from tests.support import models
from tests.support.models import seeded
from tests.support.training import ADAMW, SGD, rows_of

BATCHES = models.batches(models.token_batch, steps=3, rows=6)
WEIGHTS = [
    "model.embed_tokens.weight",  # a padded cut, and larger than a block
    "model.layers.0.self_attn.k_proj.weight",  # on 3 ranks, two hold one head
    "model.layers.0.mlp.down_proj.weight",  # cut by columns
    "model.layers.0.mlp.up_proj.bias",
    "model.layers.0.input_layernorm.weight",  # whole on each tensor-parallel rank
    "lm_head.weight",
]


@dataclass(frozen=True)
class Program:
    adam: bool
    tied: bool
    accumulation: int
    lines: tuple  # each the name of a method of `Script`, and its arguments
    ranks: int = 1
    tensor_size: int = 1
    stage: int = 0


def _like(tensor, seed):
    return 0.1 * torch.randn(tensor.shape, generator=torch.Generator().manual_seed(seed))


READS = {
    "clone": lambda t: t.detach().clone(),
    "norm": lambda t: t.norm(),
    "largest": lambda t: t.abs().max(),
    "last row": lambda t: t[-1] * 1,
    "size": lambda t: torch.tensor([*t.shape, t.numel()]),
    "constructor": torch.tensor,
    "deep copy": copy.deepcopy,
    "list": lambda t: torch.tensor(t.tolist()),
    "numpy": lambda t: torch.from_numpy(t.detach().numpy().copy()),
}
# These keep second moments positive. Those that autograd does not see may also come between forward and backward.
UNSEEN_WRITES = {
    "data": lambda t: t.data.clamp_(-0.02, 0.02),
    "data of a row": lambda t: t[0].data.zero_(),
    "normalize": lambda t: t.data.div_(1 + t.data.norm()),
    "numpy": lambda t: t.detach().numpy()[-1:].fill(0.03),
}
WRITES = UNSEEN_WRITES | {
    "scale": lambda t: t.mul_(0.5),
    "item": lambda t: t.__setitem__(slice(1, 3), 0.01),
    "copy": lambda t: t.copy_(_like(t, 1).abs()),
    "init": lambda t: nn.init.constant_(t, 0.02),
    "view": lambda t: t.view(-1)[::3].mul_(2),
    "out": lambda t: torch.mul(t, 0.7, out=t.detach()),
    "foreach": lambda t: torch._foreach_mul_([t], 0.9),
}
VIEWS = {
    "itself": lambda t: t,
    "data": lambda t: t.data,
    "transposed": lambda t: t.detach().t(),
    "rows": lambda t: t.detach()[1:],
}


class Script:
    """Runs in plain PyTorch. Each public method is a line of a program, and returns what the script sees."""

    rank, data_rank, data_size = 0, 0, 1

    def __init__(self, program):
        sizes = {"hidden_size": 8, "intermediate_size": 7, "num_hidden_layers": 1, "initializer_range": 0.2}
        self.model = seeded(models.llama, **sizes, mlp_bias=True, tie_word_embeddings=program.tied)
        # At a larger rate the steps amplify rounding, until plain fp32 is as far from fp64 as the tolerance allows.
        self.optimizer = ADAMW(self.model.parameters()) if program.adam else SGD(self.model.parameters(), lr=0.03)
        self.program, self.loss, self.saved, self.kept, self.hooks = program, None, None, {}, []
        self.micro_steps, self.fresh, self.committed = 0, False, False
        self.twin = self.state = self.weights = None

    def run(self):
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            seen = [getattr(self, name)(*arguments) for name, *arguments in self.program.lines]
        ends = [self.read(kind, name, "clone", False) for kind in ("weight", "grad", "state") for name in WEIGHTS]
        return {"seen": seen, "ends": ends, "loss": self.evaluate()}

    # What an engine does in its own way.

    def _backward(self, loss, through_engine):
        (loss / self.program.accumulation).backward()

    def _step(self, updates):
        if updates:
            self.optimizer.step()
            self.model.zero_grad()

    def _zero_grad(self, owner, set_to_none):
        if self.fresh or not self.committed:  # between micro-batches it is taken for habit
            self.model.zero_grad(set_to_none)

    def _gathered(self, param, modifier_rank):
        return nullcontext()

    def _save(self):
        return copy.deepcopy((self.model.state_dict(), self.optimizer.state_dict()))

    def _load(self, saved):
        self.model.load_state_dict(saved[0])
        self.optimizer.load_state_dict(copy.deepcopy(saved[1]))
        self.model.zero_grad()

    def _wait(self):
        pass

    # The loop.

    def forward(self, number, penalty):
        self.loss = self.model(**rows_of(BATCHES[number], self.data_rank, self.data_size)).loss
        if penalty is not None:
            self.loss = self.loss + 0.1 * self._tensor("weight", penalty).sin().sum()

    def backward(self, through_engine):
        if self.loss is not None:
            self._backward(self.loss, through_engine)
            self.loss, self.fresh = None, True

    def step(self):
        self.micro_steps += 1
        updates = self.micro_steps % self.program.accumulation == 0
        self._step(updates)
        self.loss, self.fresh, self.committed = None, False, not updates and (self.committed or self.fresh)

    def zero_grad(self, owner, set_to_none):
        self._zero_grad(owner, set_to_none)
        if set_to_none and (self.fresh or not self.committed):
            self.fresh = self.committed = False

    def evaluate(self):
        with torch.no_grad():
            return self.model(**BATCHES[0]).loss

    def save(self):
        if self.micro_steps % self.program.accumulation == 0 and not self.fresh:
            self.saved = self._save()

    def load(self):
        if self.saved is not None:
            self._load(self.saved)
            self.loss, self.micro_steps, self.fresh, self.committed = None, 0, False, False
            self.kept.pop("state", None)  # torch makes new tensors, and an engine fills the old ones

    # What a script does in between.

    def _tensor(self, kind, name):
        param = self.model.get_parameter(name)
        if kind == "state":
            return self.optimizer.state.get(param, {}).get("exp_avg" if self.program.adam else "momentum_buffer")
        return param if kind == "weight" else param.grad

    def read(self, kind, name, how, alone):
        tensor = self._tensor(kind, name) if self.rank == 0 or not alone else None
        seen = None if tensor is None else READS[how](tensor).detach()
        # Where edits cannot be seen as they happen, a rank that runs ahead has made them already.
        if alone and any(line[0] == "clamp_as_it_runs" or "numpy" in line for line in self.program.lines):
            self._wait()
        return Alone(seen) if alone else seen

    def _write(self, kind, tensor, how):
        if tensor is not None and (kind != "weight" or self.loss is None or how in UNSEEN_WRITES):
            with torch.no_grad():
                WRITES[how](tensor)

    def write(self, kind, name, how):
        self._write(kind, self._tensor(kind, name), how)

    def keep(self, kind, name, how):
        if (tensor := self._tensor(kind, name)) is not None:
            self.kept[kind] = VIEWS[how](tensor)

    def read_kept(self, kind):
        return self.kept[kind].detach().clone() if kind in self.kept else None

    def write_kept(self, kind, how):
        self._write(kind, self.kept.get(kind), how)

    def write_gathered(self, name, how, modifier):
        if self.loss is None:
            param, modifier_rank = self._tensor("weight", name), self.program.ranks - 1 if modifier else None
            with self._gathered(param, modifier_rank):
                if type(self) is Script or modifier_rank in (None, self.rank):
                    self._write("weight", param, how)

    def replace(self, kind, name):
        param = self._tensor("weight", name)
        if kind == "grad":
            param.grad = _like(param, 2) if param.grad is None else param.grad * 0.5 + _like(param, 2)
        elif kind == "state" and param in self.optimizer.state:
            state = self.optimizer.state[param]
            state.update({key: torch.zeros_like(param) for key in state if key != "step"})
        elif kind == "weight" and self.loss is None:
            param.data = _like(param, 3)

    def replace_parameter(self):
        if self.loss is None:
            self.model.model.layers[0].mlp.gate_proj.bias = nn.Parameter(torch.ones(7))

    def drop(self, kind, name):
        param = self._tensor("weight", name)
        if kind == "state":
            self.optimizer.state.pop(param, None)
        elif self.fresh or not self.committed:
            param.grad = None

    def clip(self, by_norm):
        clip = nn.utils.clip_grad_norm_ if by_norm else nn.utils.clip_grad_value_
        return clip(self.model.parameters(), 0.1) if self._tensor("grad", "model.norm.weight") is not None else None

    def freeze(self, name, frozen):
        self._tensor("weight", name).requires_grad_(not frozen)

    def hook(self, name, after_accumulating):
        param = self._tensor("weight", name)
        mask = (_like(param, 4) > 0) * 0.5
        if param.requires_grad and after_accumulating:
            self.hooks.append(param.register_post_accumulate_grad_hook(lambda p: (p.grad.mul_(mask), None)[1]))
        elif param.requires_grad:
            self.hooks.append(param.register_hook(lambda grad: None if grad is None else grad * mask))

    def clamp_as_it_runs(self, name):
        def clamp(module, _):
            getattr(module, attribute).data.clamp_(-0.1, 0.1)

        owner, _, attribute = name.rpartition(".")
        self.hooks.append(self.model.get_submodule(owner).register_forward_pre_hook(clamp))

    def unhook(self):
        if self.hooks:
            self.hooks.pop().remove()

    def copy_model(self):
        self.twin = copy.deepcopy(self.model)

    def evaluate_copy(self):
        with torch.no_grad():
            return None if self.twin is None else self.twin(**BATCHES[1]).loss

    def take_state_dicts(self, cloned):
        self.weights = copy.deepcopy(self.model.state_dict()) if cloned else self.model.state_dict()
        self.state = copy.deepcopy(self.optimizer.state_dict())

    def load_state_dicts(self):
        if self.weights is not None and self.loss is None:
            self.model.load_state_dict(self.weights)
            self.optimizer.load_state_dict(copy.deepcopy(self.state))


@dataclass
class Alone:
    """What only rank 0 has read."""

    seen: object


class EngineScript(Script):
    def __init__(self, program, folder):
        super().__init__(program)
        config = {
            "train_batch_size": 6 * program.accumulation,
            "gradient_accumulation_steps": program.accumulation,
            "gradient_clipping": 0,
            "zero_optimization": {"stage": program.stage},
            "tensor_parallel": {"autotp_size": program.tensor_size},
        }
        self.engine = engine = sw.initialize(model=self.model, optimizer=self.optimizer, config=config)[0]
        self.rank, self.data_rank, self.data_size = dist.get_rank(), engine.data_rank, engine.data_size
        self.folder, self.saves = folder, 0

    def _backward(self, loss, through_engine):
        self.engine.backward(loss) if through_engine else loss.backward()

    def _step(self, updates):
        self.engine.step()

    def _zero_grad(self, owner, set_to_none):
        getattr(self, owner).zero_grad(set_to_none)

    def _gathered(self, param, modifier_rank):
        return sw.zero.GatheredParameters(param, modifier_rank)

    def _save(self):
        self.saves += 1
        self.engine.save_checkpoint(self.folder, f"save{self.saves}")
        return f"save{self.saves}"

    def _load(self, saved):
        self.engine.load_checkpoint(self.folder, saved)

    def _wait(self):
        self.engine.barrier()


def on_an_engine(program, folder):
    """What the script saw, or the message that refused it."""
    script = EngineScript(program, folder)
    try:
        result = script.run()
        script.engine.barrier()
    except sw.ShardwiseError as error:
        return str(error)
    return result


def _line(name, *arguments):
    return st.tuples(st.just(name), *(each if isinstance(each, st.SearchStrategy) else one(each) for each in arguments))


def one(choices):
    return st.sampled_from(list(choices))


def programs():
    kind, name, flag = one(("weight", "grad", "state")), one(WEIGHTS), st.booleans()
    between = st.one_of(
        _line("read", kind, name, READS, flag),
        _line("write", kind, name, WRITES),
        _line("keep", kind, name, VIEWS),
        _line("read_kept", kind),
        _line("write_kept", kind, WRITES),
        _line("write_gathered", name, WRITES, flag),
        _line("replace", kind, name),
        _line("drop", ("grad", "state"), name),
        _line("clip", flag),
        _line("freeze", name, flag),
        _line("hook", name, flag),
        _line("zero_grad", ("engine", "model", "optimizer"), flag),
        _line("take_state_dicts", flag),
        _line("clamp_as_it_runs", name),
        one([(each,) for each in ("save", "load", "load_state_dicts", "copy_model", "evaluate_copy", "unhook")]),
        one([("evaluate",)] * 3 + [("backward", True), ("step",)] * 2 + [("replace_parameter",)]),
    )
    some = st.lists(between, min_size=0, max_size=3)
    forward, backward = _line("forward", range(3), st.none() | name), _line("backward", flag)
    micro_step = st.tuples(some, forward, st.lists(between, max_size=1), backward, some).map(
        lambda parts: [*parts[0], parts[1], *parts[2], parts[3], *parts[4], ("step",)]
    )
    lines = st.tuples(st.lists(micro_step, min_size=2, max_size=4), some).map(
        lambda parts: (
            *(line for step in parts[0] for line in step),
            *parts[1],
            *(("read_kept", k) for k in ("weight", "state")),
        )
    )
    return st.builds(Program, flag, flag, one((1, 1, 2)), lines)
