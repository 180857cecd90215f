"""Mixtures of experts that run on DeepSpeed as on shardwise. On DeepSpeed 0.20.3, this writes the fixtures:

torchrun --nproc-per-node RANKS tests/compat/moe_runs.py NAME tests/fixtures/deepspeed-experts
"""

import importlib
import itertools
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

RUNS = {"zero2": (4, 2, "layer"), "zero0": (2, 0, "layer"), "autoep": (2, 1, "mixtral")}  # ranks, stage, model
GATES = [
    {"k": k, "drop_tokens": drops, **more}
    for (k, more), drops in itertools.product(
        [
            (1, {"use_rts": False, "capacity_factor": 0.7}),
            (1, {"noisy_gate_policy": "RSample", "use_residual": True}),
            (1, {"noisy_gate_policy": "Jitter"}),
            (2, {"capacity_factor": 0.6}),
            (2, {"top2_2nd_expert_sampling": False, "eval_capacity_factor": 2}),
            (3, {"capacity_factor": 0.5}),
        ],
        [True, False],
    )
]


def layer(library, experts=4, ep_size=1, **options):
    expert = nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 4))
    return importlib.import_module(f"{library}.moe.layer").MoE(4, expert, experts, ep_size, min_capacity=1, **options)


class Net(nn.Module):
    def __init__(self, library):
        super().__init__()
        self.first = nn.Linear(3, 4)
        self.layers = nn.ModuleList(layer(library, 4, 2, k=k, top2_2nd_expert_sampling=False) for k in (2, 3))

    def forward(self, x):
        x, loss = self.first(x), 0
        for each in self.layers:
            update, balance, _ = each(x)
            x, loss = x + update, loss + 0.1 * balance
        return x.square().mean() + loss


def mixtral():
    from transformers import MixtralConfig, MixtralForCausalLM

    sizes = {"hidden_size": 8, "intermediate_size": 4, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = MixtralConfig(vocab_size=11, num_hidden_layers=1, num_local_experts=4, initializer_range=0.5, **sizes)
    return MixtralForCausalLM(config)


def engine_of(library, name, stage, ranks):
    adam = {"type": "AdamW", "params": {"lr": 0.05, "eps": 1e-3, "torch_adam": True}}
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": stage}, "optimizer": adam}
    config |= {"gradient_accumulation_steps": RUNS[name][0] // ranks, "gradient_clipping": 0}
    torch.manual_seed(0)
    if RUNS[name][2] == "mixtral":
        model, groups = mixtral(), None
        config["expert_parallel"] = {"enabled": True, "autoep_size": min(2, ranks), "use_grouped_mm": False}
    else:
        model, utils = Net(library), importlib.import_module(f"{library}.moe.utils")
        groups = utils.split_params_into_different_moe_groups_for_optimizer(
            {"params": list(model.parameters()), "name": "all"}
        )
    return importlib.import_module(library).initialize(model=model, model_parameters=groups, config=config)[0]


def step(engine, name, rank, ranks):
    """Returns the losses of this rank's micro-batches."""
    losses = []
    for turn in range(rank, RUNS[name][0], ranks):
        generator = torch.Generator().manual_seed(10 * engine.global_steps + turn)
        if RUNS[name][2] == "mixtral":
            tokens = torch.randint(11, (1, 9), generator=generator)
            loss = engine(input_ids=tokens, labels=tokens).loss
        else:
            loss = engine(torch.randn(9, 3, generator=generator))
        engine.backward(loss)
        engine.step()
        losses.append(loss.detach())
    return losses


def gate_results(library):
    results = {}
    for (number, options), training in itertools.product(enumerate(GATES), [True, False]):
        torch.manual_seed(number)
        moe, tokens = layer(library, 5, **options).train(training), torch.randn(2, 11, 4, requires_grad=True)
        for param in moe.parameters():
            nn.init.normal_(param)
        used = (torch.arange(22) % 5 > 0).long() if number % 4 == 0 else None
        output, balance, counts = moe(tokens, used)
        grads = torch.autograd.grad(output.sin().sum() + balance, [tokens, *moe.parameters()])
        values = output, balance, counts.float(), *grads
        results[f"{options} {training}"] = torch.cat([each.detach().flatten() for each in values])
    return results


if __name__ == "__main__":
    import deepspeed

    deepspeed.init_distributed("gloo")
    name, folder, rank = sys.argv[1], Path(sys.argv[2]), torch.distributed.get_rank()
    if name == "gates":
        save_file(gate_results("deepspeed"), folder / "gates.safetensors")
        sys.exit()
    ranks, stage, _ = RUNS[name]
    engine, losses = engine_of("deepspeed", name, stage, ranks), []
    for number in range(5):
        losses += step(engine, name, rank, ranks)
        if number == 1:
            engine.save_checkpoint(folder / name)
    if not rank:
        for script in (folder / name).glob("*.py"):  # DeepSpeed copies its own there
            script.unlink()
        save_file({"losses": torch.stack(losses)}, folder / name / "losses.safetensors")
