"""The bytes that one update of stage 3 sends between two hosts of two ranks, with and without hybrid sharding.

    sudo python -m benchmarks.training.link

The hosts are network namespaces, which need root and iproute2. The bytes are the kernel's count on the cable between
them, both ways and with the headers. FSDP2 runs over gloo in the same processes, and the arms' losses must agree.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import print_table

RANKS_A_HOST, ACCUMULATIONS, UPDATES = 2, (1, 4), 3
SIZES = {"vocab_size": 512, "hidden_size": 192, "intermediate_size": 512, "num_hidden_layers": 6}


def bytes_crossed():
    return sum(int(Path(f"/sys/class/net/cable/statistics/{way}_bytes").read_text()) for way in ("rx", "tx"))


def make_model():
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    return LlamaForCausalLM(LlamaConfig(num_attention_heads=4, use_cache=False, **SIZES))


def ours(turns, hybrid, transport="auto"):
    import shardwise as sw

    os.environ["SHARDWISE_TRANSPORT"] = transport
    config = {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": turns, "gradient_clipping": 0}
    config["zero_optimization"] = {"stage": 3, "mics_shard_size": RANKS_A_HOST if hybrid else -1}
    config["optimizer"] = {"type": "SGD", "params": {"lr": 0.1}}
    engine, *_ = sw.initialize(model=make_model(), config=config)

    def update(batches):
        for ids in batches:
            engine.backward(loss := engine(input_ids=ids, labels=ids).loss)
            engine.step()
        return loss.item()

    return update


def fsdp2(turns, hybrid):
    import torch
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    shape, names = ((2, RANKS_A_HOST), ("replicate", "shard")) if hybrid else ((2 * RANKS_A_HOST,), None)
    model, mesh = make_model(), init_device_mesh("cpu", shape, mesh_dim_names=names)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def update(batches):
        for turn, ids in enumerate(batches):
            model.set_requires_all_reduce(turn == turns - 1 or not hybrid)
            ((loss := model(input_ids=ids, labels=ids).loss) / turns).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return update


ARMS = {
    "shardwise": lambda turns: ours(turns, hybrid=False),
    "shardwise, hybrid": lambda turns: ours(turns, hybrid=True),
    "shardwise, shared memory off": lambda turns: ours(turns, hybrid=False, transport="torch"),
    "FSDP2": lambda turns: fsdp2(turns, hybrid=False),
    "FSDP2, hybrid": lambda turns: fsdp2(turns, hybrid=True),
}


def measure(update, turns):
    """Bytes an update, after the first, and the last loss."""
    import torch
    import torch.distributed as dist

    generator, counts = torch.Generator().manual_seed(dist.get_rank()), []
    for _ in range(UPDATES):
        loss = update(torch.randint(SIZES["vocab_size"], (turns, 1, 8), generator=generator))
        for _ in range(2):  # no rank goes on while another is reading the counter
            counts.append(bytes_crossed())
            dist.barrier()
    return (counts[-1] - counts[1]) / (UPDATES - 1), loss


def be_rank():
    import torch.distributed as dist

    import shardwise as sw

    sw.init_distributed()
    weights, rows, losses = sum(param.nbytes for param in make_model().parameters()), [], {}
    for name, make in ARMS.items():
        rows.append([name])
        for turns in ACCUMULATIONS:
            crossed, loss = measure(make(turns), turns)
            if abs(losses.setdefault(turns, loss) - loss) > 1e-4:
                raise SystemExit(f"{name} ends at a loss of {loss}, and the first arm at {losses[turns]}.")
            rows[-1].append(f"{crossed / 1e6:.1f} ({crossed / weights:.2f}x)")
    if dist.get_rank() == 0:
        print(f"MB an update, and as a multiple of the {weights / 1e6:.1f} MB of weights:")
        print_table(["", *(f"{turns} micro-batch(es)" for turns in ACCUMULATIONS)], rows)


def main():
    from tests.launch.namespaces import NoNamespaces, two_hosts

    try:
        with two_hosts() as hosts, tempfile.TemporaryDirectory() as folder:
            Path(folder, "hosts").write_text("".join(f"{each} slots={RANKS_A_HOST}\n" for each in hosts.addresses))
            launch = sys.executable, "-m", "shardwise", "launch", "-H", "hosts", "-q", Path(__file__).resolve()
            variables = os.environ | {"PATH": hosts.ssh_path(folder), "CUDA_VISIBLE_DEVICES": ""}
            return subprocess.run([*hosts.enter(0), *launch], cwd=folder, env=variables).returncode
    except NoNamespaces as error:
        return str(error)


if __name__ == "__main__":
    sys.exit(be_rank() if "RANK" in os.environ else main())
