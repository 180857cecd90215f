"""The same training run twice: in plain PyTorch, which is the oracle, and through an engine."""

from dataclasses import dataclass, field
from functools import partial

import torch

import shardwise as sw
from tests.support.models import loss_of, seeded
from tests.support.ranks import run_ranks

# Adam's default eps turns the rounding noise of a gradient that should be zero into steps of full size.
ADAMW = partial(torch.optim.AdamW, lr=0.01, eps=1e-3, weight_decay=0.1)
SGD = partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.1)


def call_model(model, batch, step, rank):
    return loss_of(model(**batch))


def rows_of(batch, index, count):
    return {key: value.chunk(count)[index] for key, value in batch.items()}


@dataclass
class Run:
    make_model: object
    batches: list
    make_optimizer: object = ADAMW
    group_parameters: object = torch.nn.Module.parameters
    compute_loss: object = call_model
    accumulation: int = 1
    clipping: float = 0.0
    config: dict = field(default_factory=dict)
    in_turn: bool = False  # the reference takes each rank's micro-batch in turn, not the whole batch at once
    tensor_size: int = 1
    sequence_size: int = 1
    expert_size: int = 1

    def reference(self, world=1):
        model = seeded(self.make_model)
        optimizer, norms = self.make_optimizer(self.group_parameters(model)), []
        parts = world * self.accumulation if self.in_turn else 1
        for step, batch in enumerate(self.batches):
            for index in range(parts):
                (self.compute_loss(model, rows_of(batch, index, parts), step, index % world) / parts).backward()
            grads = [param.grad.double() for param in model.parameters() if param.grad is not None]
            norms.append(torch.nn.utils.get_total_norm(grads).item())  # in fp32, torch's norm drifts by over 1e-5
            torch.nn.utils.clip_grads_with_norm_(
                model.parameters(), self.clipping or torch.inf, torch.tensor(norms[-1])
            )
            optimizer.step()
            optimizer.zero_grad()
        return describe(model, optimizer, norms, torch.Tensor.detach, lambda p, key: optimizer.state[p][key])

    def engine(self, stage, model=None, **options):
        model = seeded(self.make_model) if model is None else model
        config = {
            "train_batch_size": len(next(iter(self.batches[0].values()))),
            "gradient_accumulation_steps": self.accumulation,
            "gradient_clipping": self.clipping,
            "zero_optimization": {"stage": stage},
            "tensor_parallel": {"autotp_size": self.tensor_size},
            "sequence_parallel_size": self.sequence_size,
            **({"expert_parallel": {"enabled": True, "autoep_size": self.expert_size}} if self.expert_size > 1 else {}),
            **self.config,
        }
        optimizer = self.make_optimizer(self.group_parameters(model))
        return sw.initialize(model=model, optimizer=optimizer, config=config, **options)[0]

    def step(self, engine, step):
        rank, world = engine.data_rank, engine.data_size
        for micro_step in range(self.accumulation):
            rows = rows_of(self.batches[step], micro_step * world + rank, world * self.accumulation)
            rows = {key: value.to(engine.device) for key, value in rows.items()}
            engine.backward(self.compute_loss(engine, rows, step, rank))
            engine.step()
        return engine.get_global_grad_norm()

    def train(self, stage):
        engine = self.engine(stage)
        return describe_engine(engine, [self.step(engine, step) for step in range(len(self.batches))])

    def check(self, world, stage, transport="shm", device="cpu"):
        expected = self.reference(world // (self.tensor_size * self.sequence_size))
        for result in run_ranks(world, self.train, stage, transport=transport, device=device):
            assert_equal(result, expected)


def describe(model, optimizer, norms, read_weight, read_state):
    named = dict(model.named_parameters())
    state = {
        f"{key} of {name}": read_state(param, key).cpu()
        for name, param in named.items()
        for key in sorted(optimizer.state.get(param, ()))
    }
    weights = {name: read_weight(param).cpu() for name, param in named.items()}
    return {"norms": torch.tensor(norms), "weights": weights, "state": state}


def describe_engine(engine, norms=()):
    readers = sw.utils.safe_get_full_fp32_param, sw.utils.safe_get_full_optimizer_state
    return describe(engine.module, engine.optimizer, norms, *readers)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
