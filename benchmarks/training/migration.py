"""Runs one user's script, with several configs, under DeepSpeed and under shardwise, and compares the curves.

python -m benchmarks.training.migration --peer-python peers/bin/python
"""

import argparse
import shlex
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import run_job

SCRIPT = str(Path(__file__).with_name("migration_script.py"))


def cases(steps):
    def case(stage, optimizer, scheduler, zero=None, more=None, **options):
        config = {"train_batch_size": 24, "gradient_accumulation_steps": 3, **(more or {})}
        config["zero_optimization"] = {"stage": stage, **(zero or {})}
        for block, given in (("optimizer", optimizer), ("scheduler", scheduler)):
            if given is not None:
                config[block] = {"type": given[0], "params": given[1]}
        return {"config": config, "steps": steps, **options}

    adamw = "AdamW", {"lr": 3e-3, "weight_decay": 0.1}
    warm, whole = {"warmup_num_steps": steps // 4}, {"total_num_steps": steps}
    cycle = {"cycle_min_lr": 5e-4, "cycle_max_lr": 4e-3, "cycle_first_step_size": steps // 3}
    small = {"reduce_bucket_size": 1e5, "allgather_bucket_size": 1e5}
    return {
        "Stage 0, Adam's defaults with decay, WarmupLR": case(
            0, ("Adam", {"weight_decay": 0.1}), ("WarmupLR", warm | {"warmup_max_lr": 3e-3})
        ),
        "Stage 1, Adam with L2 decay, OneCycle, no clipping": case(
            1,
            ("Adam", {"adam_w_mode": False, "weight_decay": 0.01}),
            ("OneCycle", cycle),
            small,
            {"gradient_clipping": 0},
        ),
        "Stage 2, AdamW, WarmupDecayLR, clipping at 0.3": case(
            2, adamw, ("WarmupDecayLR", warm | whole | {"warmup_max_lr": 1e-3}), small, {"gradient_clipping": 0.3}
        ),
        "Stage 2, SGD with momentum, LRRangeTest, checkpointing": case(
            2,
            ("SGD", {"lr": 0.1, "momentum": 0.9}),
            ("LRRangeTest", {"lr_range_test_min_lr": 0.02, "lr_range_test_step_size": 10}),
            small,
            {"zero_allow_untested_optimizer": True},
            recompute=True,
        ),
        "Stage 3, zero.Init, AdamW, WarmupCosineLR": case(3, adamw, ("WarmupCosineLR", warm | whole), small),
        "Stage 3, zero.Init, offload, DeepSpeedCPUAdam": case(
            3, None, None, small | {"offload_optimizer": {"device": "cpu", "pin_memory": False}}, own_optimizer=True
        ),
        "Stage 3, zero.Init, bf16, AdamW, linear WarmupLR": case(
            3, adamw, ("WarmupLR", warm | {"warmup_type": "linear"}), small, {"bf16": {"enabled": True}}
        ),
    }


def run_as_deepspeed(settings, ranks):
    with tempfile.TemporaryDirectory() as folder:
        python = Path(folder, "python-as-deepspeed")
        python.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m shardwise.compat.run "$@"\n')
        python.chmod(0o755)
        return run_job(str(python), SCRIPT, settings, ranks)["runs"]


def largest_difference(ours, theirs):
    return max(abs(a - b) / (abs(b) or 1) for a, b in zip(ours, theirs, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--peer-python", required=True, help="an interpreter that has DeepSpeed")
    parser.add_argument("--ranks", type=int, default=2, help="a divisor of 8")
    parser.add_argument("--steps", type=int, default=40)
    options = parser.parse_args()
    settings = cases(options.steps)
    ours = run_as_deepspeed(settings, options.ranks)
    theirs = run_job(options.peer_python, SCRIPT, settings, options.ranks)["runs"]
    print("| Config | DeepSpeed's loss, first and last | Ours, last | Loss differs by | Rate differs by |")
    print("|---|---|---|---|---|")
    agree = True
    for name, case in settings.items():
        our, their = ours[name], theirs[name]
        assert our["engine"].startswith("shardwise.")
        assert their["engine"].startswith("deepspeed.")
        loss, rate = (largest_difference(our[key], their[key]) for key in ("loss", "rate"))
        agree &= rate < 1e-9 and loss < (1e-2 if "bf16" in case["config"] else 1e-4)
        ends = f"{their['loss'][0]:.4f}, {their['loss'][-1]:.4f} | {our['loss'][-1]:.4f}"
        print(f"| {name} | {ends} | {loss:.0e} | {rate:.0e} |")
    sys.exit(None if agree else "The curves differ by more than rounding.")


if __name__ == "__main__":
    main()
