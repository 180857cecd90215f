"""What each step of `shardwise quantize` buys at 4.5 bits a weight, and what the command takes.

    python -m benchmarks.quantization.calibration --calibration wikitext-2-valid.txt --data wikitext-2-test.txt \\
        --folder arms

Every arm has the same calibration rows and its embeddings at 8 bits, and is scored through the fused decoder. The
second text is the Python reference. The last arm is the command itself, which is timed.
"""

import argparse
import resource
import time
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from unittest import mock

import torch

from benchmarks.harness import describe_machine, made, remembered
from benchmarks.quantization.quantized_scoring import Bench, add_options
from shardwise.export.output import QuantizedOutput
from shardwise.export.sources.packed import from_packed
from shardwise.models import companions_of
from shardwise.quant.calibrated import QuantizeSettings, check, dataflow, fitting, pipeline
from shardwise.quant.calibrated.batches import read_batches
from shardwise.quant.calibrated.patching import undisturbed
from shardwise.quant.calibrated.stream import Route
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


def without_aiming(stream, targets):
    """Each matrix then keeps its own outputs, as in GPTQ, whatever error its inputs have."""
    for block, stages in dataflow.walk(stream, targets):
        yield block, [[replace(each, is_aligned=False, is_added=False) for each in stage] for stage in stages]


class Ablation(Bench):
    def prepare(self):
        budget = check(model := self.load(), QuantizeSettings(BITS))
        batches = read_batches(model, [torch.tensor([row]) for row in self.calibration], "calibration", CPU)
        return model, budget, pipeline.blocks_of(model, budget), batches

    @cached_property
    def allocation(self):
        model, budget, blocks, batches = self.prepare()
        with undisturbed(model, CPU):
            damages = {}
            for target, found in pipeline.measure(model, blocks, budget, batches, lambda *_: lambda: None).items():
                options = budget.options[target]
                damages[target] = dict(
                    zip(options, replace(found, coupling=None).damages(target, options), strict=True)
                )
        return {target.name: format for target, format in budget.spend(damages).items()}

    def write(self, arm, path):
        model, budget, blocks, batches = self.prepare()
        formats, weights = budget.plain(), pipeline.round_plainly(budget.outer)
        if arm not in ("plain", "compensated"):
            formats = {target: self.allocation[target.name] for target in formats}
        if arm in ("plain", "allocated"):
            weights |= pipeline.round_plainly(formats)
        else:
            aiming = nullcontext() if arm == "aimed" else mock.patch.object(fitting, "walk", without_aiming)
            with undisturbed(model, CPU), aiming:
                route = Route(model, blocks, batches[0])
                fitting.round_blocks(model, route, batches, formats, {}, weights, lambda: None)
        for target, weight in weights.items():
            install(target, weight.matrix, weight.dtype)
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
    can_time = (bench.folder / "cost.json").exists() or not (bench.folder / f"shardwise-{BITS:g}").exists()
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
