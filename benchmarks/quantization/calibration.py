"""What each step of `shardwise quantize` buys at 4.5 bits a weight, and what the command takes.

    python -m benchmarks.quantization.calibration --calibration wikitext-2-valid.txt --data wikitext-2-test.txt \\
        --folder arms

Every arm has the same calibration rows and its embeddings at 8 bits, and is scored through the fused decoder. The
second text is the Python reference. The last arm is the command itself, which is timed.
"""

import argparse
import resource
import time
from dataclasses import replace
from functools import cached_property

import torch

from benchmarks.harness import describe_machine, made, remembered
from benchmarks.quantization.quantized_scoring import Bench, add_options
from shardwise.export.output import QuantizedOutput
from shardwise.export.sources.packed import from_packed
from shardwise.models import companions_of
from shardwise.quant.calibrated import Quantizer, QuantizeSettings
from shardwise.quant.calibrated.batches import read_batches
from shardwise.quant.calibrated.damage.measuring import measure
from shardwise.quant.calibrated.fitting import round_blocks, round_plainly
from shardwise.quant.calibrated.streaming import RoundedMatrices
from shardwise.quant.targets import install

BITS, CPU = 4.5, torch.device("cpu")
ARMS = {
    "floats": "fp32",
    "plain": "Plain rounding",
    "allocated": "Allocation alone",
    "compensated": "Compensation alone",
    "both": "Allocation and compensation",
    "aimed": "And aiming at the float outputs",
    "ours": "And rows together: the command",
}


def no_steps(*_):
    return lambda: None


def without_aiming(stages):
    """Each matrix then keeps its own outputs, as in GPTQ, whatever error its inputs have."""
    return [[replace(each, is_aligned=False, is_added=False) for each in stage] for stage in stages]


class Ablation(Bench):
    def prepare(self):
        quantizer = Quantizer(model := self.load(), QuantizeSettings(BITS))
        return quantizer, read_batches(model, [torch.tensor([row]) for row in self.calibration], "calibration", CPU)

    @cached_property
    def allocation(self):
        quantizer, batches = self.prepare()
        options = quantizer.budget.options
        with quantizer.running():
            measured = measure(quantizer.plan(batches), batches, options, {}, no_steps)
        alone = {target: own["damages"] / own.get("remaining", 1) for target, own in measured.items()}
        damages = {target: dict(zip(options[target], alone[target].tolist(), strict=True)) for target in alone}
        return {target.name: format for target, format in quantizer.budget.spend(damages).items()}

    def write(self, arm, path):
        quantizer, batches = self.prepare()
        model, budget, formats = quantizer.model, quantizer.budget, quantizer.budget.plain()
        if arm not in ("plain", "compensated"):
            formats = {target: self.allocation[target.name] for target in formats}
        rounded = RoundedMatrices(budget.outer | formats)
        rounded.add(round_plainly(list(budget.outer), budget.outer))
        if arm in ("plain", "allocated"):
            rounded.add(round_plainly(list(formats), formats))
        else:
            with quantizer.running():
                plan = quantizer.plan(batches)
                if arm != "aimed":
                    plan.stages = {block: without_aiming(stages) for block, stages in plan.stages.items()}
                round_blocks(plan, batches, rounded, {}, no_steps)
        for target, packed in rounded.items():
            install(target, target.weight_of(packed).matrix, target.param.dtype)
        QuantizedOutput(path, overwrite=True).write(from_packed(model), companions_of(model))

    def measure(self, arm):
        if arm == "floats":
            return self.score_floats()
        if arm == "ours":
            return self.score_folder(self.by_the_command(BITS))
        return self.score_folder(made(self.folder / arm, lambda path: self.write(arm, path)))

    def cost(self):
        began = time.perf_counter()
        self.by_the_command(BITS)
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
        return {"seconds": time.perf_counter() - began, "megabytes": peak * 1024 / 1e6}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_options(parser, ARMS)
    parser.add_argument("--time-only", action="store_true", help="run the command, and score nothing")
    bench = Ablation(options := parser.parse_args())
    print(describe_machine())
    can_time = (bench.folder / "cost.json").exists() or not (bench.folder / f"shardwise-{BITS:g}-on-1").exists()
    if can_time and "ours" in options.arms:
        cost = remembered(bench.folder / "cost.json", bench.cost)
        print(f"The command takes {cost['seconds']:.0f} s, with a peak of {cost['megabytes']:,.0f} MB resident")
    if not options.time_only:
        bench.show(results := bench.results(), ARMS)
        if "plain" in results:
            others = [arm for arm in results if arm not in ("floats", "plain")]
            bench.show_ratios("Against plain", {ARMS[arm]: (results[arm], results["plain"]) for arm in others})


if __name__ == "__main__":
    main()
