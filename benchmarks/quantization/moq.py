"""What MoQ buys at 3 and 4 bits, with and without eigenvalues, against rounding after training on the same grid.

    python -m benchmarks.quantization.moq --train wikitext-2-valid.txt --test wikitext-2-test.txt --work moq-runs

A small Llama learns bytes in floats. Every arm then goes on from that checkpoint, on the same batches with the same
learning rates, is exported, and is scored through `init_inference`. Arms that are in --work are not run again.
"""

import argparse
import json
import logging
import math
import statistics
import time
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import shardwise as sw
from benchmarks.harness import describe_machine, print_table

ROWS, LENGTH = 8, 64
DROPS = 3
# By arm, the period. At 2 all blocks drop at steps 2, 4 and 8, and with eigenvalues the sharpest at 2, 20 and 200.
# At 50 all end at step 200 too, which tells what the eigenvalues add from what a slower schedule does.
ARMS = {"Rounding after training": 0, "MoQ, period 2": 2, "MoQ, period 50": 50, "MoQ, period 2, eigenvalues": 2}


def moq(start, target, offset, period, eigenvalues):
    params = {"start_bits": start, "target_bits": target, "quantization_period": period, "group_size": 32}
    block = {
        "shared_parameters": {"enabled": True, "schedule_offset": offset},
        "different_groups": {"blocks": {"params": params, "modules": [r"\.layers\."]}},
    }
    return {"compression_training": {"weight_quantization": block}, "eigenvalue": {"enabled": eigenvalues}}


class Experiment:
    def __init__(self, arguments, seed):
        self.folder, self.seed = arguments.work / f"seed{seed}", seed
        self.fork, self.end = arguments.steps, arguments.steps + arguments.more_steps
        self.text, test = (torch.tensor(list(path.read_bytes())) for path in (arguments.train, arguments.test))
        self.test = test[: min(len(test), arguments.test_bytes) // LENGTH * LENGTH].view(-1, LENGTH)
        generator = torch.Generator().manual_seed(seed)
        self.starts = torch.randint(len(self.text) - LENGTH, (self.end, ROWS, 1), generator=generator)

    def rate(self, step):
        """A short warm-up, a plateau until the arms part, and then a line down to zero."""
        return min((step + 1) / 30, 1, (self.end - step) / (self.end - self.fork))

    def engine(self, config):
        sizes = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 4, "num_attention_heads": 4}
        with sw.OnDevice(dtype=torch.float32, device="meta"):
            model = LlamaForCausalLM(LlamaConfig(vocab_size=256, use_cache=False, **sizes))
        optimizer = {"type": "AdamW", "params": {"lr": 3e-3, "betas": [0.9, 0.95], "weight_decay": 0.1}}
        return sw.initialize(
            model=model,
            config={"train_batch_size": ROWS, "optimizer": optimizer, **config},
            seed=self.seed,
            lr_scheduler=lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, self.rate),
        )[0]

    def train(self, engine, until):
        while engine.global_steps < until:
            ids = self.text[self.starts[engine.global_steps] + torch.arange(LENGTH)]
            engine.backward(engine(input_ids=ids, labels=ids).loss)
            engine.step()

    def in_floats(self, steps):
        """The folder in which the run in floats has a checkpoint of this step."""
        folder = self.folder / "floats"
        if not (folder / str(steps)).exists():
            engine = self.engine({})
            if steps > self.fork:
                engine.load_checkpoint(self.in_floats(self.fork), self.fork)
            began = time.process_time()
            self.train(engine, steps)
            self.folder.mkdir(parents=True, exist_ok=True)
            (self.folder / f"seconds-{steps}").write_text(str(time.process_time() - began))
            engine.save_checkpoint(folder, steps)
        return folder

    def result(self, arm, bits=None):
        name = f"{arm} {bits}".replace(",", "").replace(" ", "-")
        if not (record := self.folder / f"{name}.json").exists():
            trains = arm.startswith("MoQ")
            step = self.fork if trains else self.end
            config = moq(bits + DROPS * trains, bits, step, ARMS[arm], arm.endswith("eigenvalues")) if bits else {}
            engine = self.engine(config)
            engine.load_checkpoint(self.in_floats(step), step)
            began = time.process_time()
            self.train(engine, self.end)
            seconds = time.process_time() - began
            if bits and set(engine.quantization_bits().values()) != {bits}:
                raise SystemExit(f"{arm} has not come down to {bits} bits. Raise --more-steps.")
            engine.export(self.folder / name)
            record.write_text(json.dumps({"perplexity": self.perplexity(self.folder / name), "seconds": seconds}))
        return json.loads(record.read_text())

    @torch.no_grad()
    def perplexity(self, folder):
        model = sw.init_inference(folder)
        total = sum(model(input_ids=ids, labels=ids).loss.item() * len(ids) for ids in self.test.split(32))
        return math.exp(total / len(self.test))


def mean_and_spread(values, sign=""):
    deviation = f" ± {statistics.stdev(values):.3f}" if len(values) > 1 else ""
    return f"{statistics.mean(values):{sign}.3f}{deviation}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("--train", "--test", "--work"):
        parser.add_argument(name, type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=1000, help="in floats, before the arms part")
    parser.add_argument("--more-steps", type=int, default=400)
    parser.add_argument("--test-bytes", type=int, default=65536)
    arguments = parser.parse_args()
    logging.getLogger("shardwise").setLevel(logging.ERROR)  # each arm would tell that its checkpoint is in floats
    experiments = [Experiment(arguments, seed) for seed in range(arguments.seeds)]
    floats = [each.result("Floats")["perplexity"] for each in experiments]
    seconds = statistics.mean(float((each.folder / f"seconds-{each.end}").read_text()) for each in experiments)
    rows = [["fp32", "Floats", mean_and_spread(floats), "", "", f"{seconds:.1f}"]]
    for bits in (4, 3):
        results = {arm: [each.result(arm, bits) for each in experiments] for arm in ARMS}
        scores = {arm: [result["perplexity"] for result in results[arm]] for arm in ARMS}
        for arm, ours in scores.items():
            changes = [
                "" if theirs is ours else mean_and_spread([a - b for a, b in zip(ours, theirs, strict=True)], "+")
                for theirs in (floats, scores["MoQ, period 2"])
            ]
            seconds = f"{statistics.mean(result['seconds'] for result in results[arm]):.1f}" if ARMS[arm] else ""
            rows.append([bits, arm, mean_and_spread(ours), *changes, seconds])
    print(f"{describe_machine()}, {torch.get_num_threads()} thread(s). Mean ± standard deviation over the seeds.")
    print_table(["Bits", "Arm", "Perplexity a byte", "Less floats'", "Less period 2's", "CPU seconds"], rows)


if __name__ == "__main__":
    main()
