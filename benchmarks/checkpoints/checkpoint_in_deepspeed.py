"""Checks that real DeepSpeed goes on from what `shardwise checkpoint convert` writes.

    python -m benchmarks.checkpoints.checkpoint_in_deepspeed --peer-python peers/bin/python

Shardwise trains a small Llama on 2 ranks, saves, and goes on. DeepSpeed loads the converted checkpoint on 3 ranks, at
stages 2 and 3. It must hold the saved weights and moments bit for bit, and then follow the same curve.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import print_table, report, run_job

SAVED_STEP, STEPS, ROWS = 3, 6, 6
CASES = {
    "one group, torch's AdamW, warm-up": {"groups": 1, "own_optimizer": False},
    "two groups, the config's AdamW": {"groups": 2, "own_optimizer": True},
}
ADAMW = {"lr": 0.01, "eps": 1e-6, "weight_decay": 0.1}
TOLERANCE = 1e-5


def build(library, case, stage):
    import torch
    import transformers

    sizes = {"vocab_size": 67, "hidden_size": 20, "intermediate_size": 37, "num_hidden_layers": 2}
    settings = transformers.LlamaConfig(num_attention_heads=2, tie_word_embeddings=True, use_cache=False, **sizes)
    model = transformers.LlamaForCausalLM(settings)
    model.register_buffer("noise", torch.randn(3))
    groups = [{"params": list(model.parameters())}]
    config = {"train_batch_size": ROWS, "gradient_clipping": 1.0, "zero_optimization": {"stage": stage}}
    if case["groups"] == 2:
        matrices, norms = ([p for p in model.parameters() if p.ndim == ndim] for ndim in (2, 1))
        groups = [{"params": matrices}, {"params": norms, "lr": 0.02, "weight_decay": 0.0}]
    else:
        config["scheduler"] = {"type": "WarmupLR", "params": {"warmup_num_steps": 10, "warmup_max_lr": 0.01}}
    if library.__name__ == "deepspeed":
        config["checkpoint"] = {"load_universal": True}
        config["zero_optimization"]["reduce_bucket_size"] = 10_000
    if case["own_optimizer"]:
        config["optimizer"] = {"type": "AdamW", "params": ADAMW}
        return library.initialize(model=model, model_parameters=groups, config=config)[0]
    return library.initialize(model=model, optimizer=torch.optim.AdamW(groups, **ADAMW), config=config)[0]


def train(engine, steps):
    import torch
    import torch.distributed as dist

    losses = []
    for step in steps:
        tokens = torch.randint(67, (ROWS, 8), generator=torch.Generator().manual_seed(step))
        tokens = tokens.chunk(dist.get_world_size())[dist.get_rank()]
        loss = engine(input_ids=tokens, labels=tokens).loss
        engine.backward(loss)
        engine.step()
        dist.all_reduce(total := loss.detach().clone())
        losses.append(total.item() / dist.get_world_size())
    return losses


def state_of(library, engine):
    state = {"steps": engine.global_steps, "noise": engine.module.noise.tolist()}
    for name, param in engine.module.named_parameters():
        state[name] = library.utils.safe_get_full_fp32_param(param).tolist()
        for key in ("exp_avg", "exp_avg_sq"):
            state[f"{key} of {name}"] = library.utils.safe_get_full_optimizer_state(param, key).tolist()
    return state


def run_rank(job):
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    library, results = __import__(job["library"]), {}
    for index, (name, case) in enumerate(CASES.items()):
        torch.manual_seed(0 if job["library"] == "shardwise" else 1)  # so that only a load gives the same weights
        engine, folder = build(library, case, job["stage"]), f"{job['folder']}/{index}"
        if job["library"] == "shardwise":
            train(engine, range(SAVED_STEP))
            engine.save_checkpoint(f"{folder}/ours", client_state={"epoch": 7})
        else:
            assert engine.load_checkpoint(f"{folder}/universal")[1]["epoch"] == 7
        results[name] = {"state": state_of(library, engine), "losses": train(engine, range(SAVED_STEP, STEPS))}
    report(results=results)
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peer-python", default=sys.executable, help="an interpreter that has deepspeed")
    options, rows, failed = parser.parse_args(), [], False
    with tempfile.TemporaryDirectory() as folder:
        ours = run_job(sys.executable, __file__, {"library": "shardwise", "stage": 3, "folder": folder}, 2)["results"]
        for case in Path(folder).iterdir():
            command = ["-m", "shardwise", "checkpoint", "convert", case / "ours", "--out", case / "universal"]
            subprocess.run([sys.executable, *command], check=True)
        for stage in (2, 3):
            job = {"library": "deepspeed", "stage": stage, "folder": folder}
            for name, theirs in run_job(options.peer_python, __file__, job, 3)["results"].items():
                identical = theirs["state"] == ours[name]["state"]
                apart = max(abs(a - b) for a, b in zip(theirs["losses"], ours[name]["losses"], strict=True))
                failed |= not (identical and apart < TOLERANCE)
                rows.append((name, stage, "identical" if identical else "DIFFERENT", f"{apart:.1g}"))
    print_table(("Optimizer", "DeepSpeed's stage", "Loaded state", "Next three losses differ by"), rows)
    sys.exit("DeepSpeed did not go on as shardwise does." if failed else 0)


if __name__ == "__main__":
    run_rank(json.loads(sys.argv[1])) if "BENCHMARK_REPORT" in os.environ else main()
