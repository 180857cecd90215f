"""A real fine-tune with Adam's moments in 8 bits, beside fp32: validation loss, bytes and the update's time.

python -m benchmarks.training.optimizer_state --data wikitext-2-valid.txt --validation wikitext-2-test.txt
"""

import argparse
import statistics
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardwise as sw
from benchmarks.harness import describe_machine, print_table
from shardwise.train.optim.packed_state import PackedMoment


def rows_of(path, options, count, length):
    text = Path(path).read_text(encoding="utf-8")[: 10 * count * length]
    tokens = AutoTokenizer.from_pretrained(options.model)(text, return_tensors="pt").input_ids[0]
    return tokens[: count * length].view(count, 1, length)


def validation_loss(model, rows):
    with torch.no_grad():
        return statistics.fmean(model(input_ids=row, labels=row).loss.item() for row in rows)


def fine_tune(kind, rows, held_out, options):
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).train()
    warm_up = {"total_num_steps": len(rows), "warmup_num_steps": len(rows) // 10, "warmup_type": "linear"}
    config = {"train_batch_size": 1, "shardwise": {"optimizer_state": kind, "fused_loss": True}}
    config["optimizer"] = {"type": "AdamW", "params": {"lr": options.lr}}
    config["scheduler"] = {"type": "WarmupCosineLR", "params": warm_up}
    engine, seconds = sw.initialize(model=model, config=config)[0], []
    before = validation_loss(engine, held_out)
    for row in rows:
        engine.backward(engine(input_ids=row, labels=row, use_cache=False).loss)
        start = time.perf_counter()
        engine.step()
        seconds.append(time.perf_counter() - start)
    with engine.zero.state_as_shards():
        kept = [each for state in engine.optimizer.state.values() for each in state.values()]
    size = sum(each.codes.nbytes + each.scales.nbytes if type(each) is PackedMoment else each.nbytes for each in kept)
    return before, validation_loss(engine, held_out), size / 1e6, statistics.median(seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True, help="a text file")
    parser.add_argument("--validation", required=True, help="another")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--tokens", type=int, default=128, help="in a step")
    parser.add_argument("--lr", type=float, default=1e-4)
    options = parser.parse_args()
    print(f"{options.model}, {options.steps} steps of {options.tokens} tokens, {describe_machine()}")
    rows = rows_of(options.data, options, options.steps, options.tokens)
    rows = rows[torch.randperm(len(rows), generator=torch.manual_seed(0))]
    held_out = rows_of(options.validation, options, 16, 256)
    results = {kind: fine_tune(kind, rows, held_out, options) for kind in ("fp32", "int8")}
    results["Ratio"] = [packed / wide for wide, packed in zip(*results.values(), strict=True)]
    header = "State", "Validation loss before", "After", "MB of state", "Update, s"
    print_table(header, [(name, *(f"{value:,.4f}" for value in values)) for name, values in results.items()])


if __name__ == "__main__":
    main()
