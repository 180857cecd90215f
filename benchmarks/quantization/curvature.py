"""Lanczos against power iteration, the time to rank all blocks, and how well each measure foretells real damage.

    python -m benchmarks.quantization.curvature --calibration wikitext-2-valid.txt --data wikitext-2-test.txt \\
        --folder curvature

All measures are of one row's loss, and both iterations have the same operator and start vector. The parts are kept in
--folder, so a second run does only what is missing. Only the part `timed` needs a quiet machine.
"""

import argparse
import math
import time
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardwise as sw
from benchmarks.harness import describe_machine, print_table, remembered
from shardwise.data.corpus import Corpus
from shardwise.data.excerpts import ids_of, sample_marked
from shardwise.formats import Format, dequantize, quantize
from shardwise.policy import find_blocks
from shardwise.quant.calibrated.batches import read_batches
from shardwise.quant.calibrated.damage.gradients import measure_gradients
from shardwise.quant.calibrated.patching import undisturbed, with_weights
from shardwise.quant.curvature.hessian import Hessian
from shardwise.quant.curvature.hutchinson import samples
from shardwise.quant.curvature.lanczos import estimates
from shardwise.quant.curvature.modes import twice_differentiable
from shardwise.quant.curvature.weights import Holder
from shardwise.quant.targets import find_targets

PARTS = ("lanczos", "converged", "damage", "timed", "power")
MOST_PRODUCTS, CPU = 50, torch.device("cpu")


def power_iteration(operator):
    vector = operator.start()
    while True:
        vector /= math.sqrt(operator.dot(vector, vector))
        following = operator(vector)
        yield operator.dot(following, vector)
        vector = following


def until(values, is_done):
    seen = []
    for value in islice(values, MOST_PRODUCTS):
        seen.append(value)
        if is_done(seen):
            break
    return seen


def has_settled(seen):
    """DeepSpeed's rule, at its default tolerance."""
    return len(seen) > 1 and abs(seen[-1] - seen[-2]) < 1e-2 * abs(seen[-1])


def is_near(value, truth):
    return abs(abs(value) - abs(truth)) <= 0.01 * abs(truth)


def rank_correlation(first, second):
    return np.corrcoef(*(np.argsort(np.argsort(each)) for each in (first, second)))[0, 1]


class Study:
    def __init__(self, options):
        self.options, self.tokenizer = options, AutoTokenizer.from_pretrained(options.model)
        self.model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
        self.blocks, targets = find_blocks(self.model), find_targets(self.model)
        self.matrices = [[each for each in targets if each.name.startswith(f"{name}.")] for name in self.blocks]
        self.ids = self.rows(options.calibration, 2, options.tokens)[1:]
        self.folder = options.folder / f"{Path(options.model).name}-{options.tokens}"
        self.folder.mkdir(parents=True, exist_ok=True)

    def part(self, name):
        return remembered(self.folder / f"{name}.json", getattr(self, name))

    def rows(self, path, count, length):
        return torch.tensor(ids_of(sample_marked(Corpus.find(path), self.tokenizer, count * length, length)))

    def loss(self, model):
        return model(self.ids, labels=self.ids).loss

    @contextmanager
    def hessian(self, seed=0):
        holder = Holder(self.model)
        members = {name: holder.weights_of(block) for name, block in self.blocks.items()}
        with twice_differentiable(self.model):
            loss = self.loss(self.model)
        with Hessian(holder, [(loss, 1.0)], members.values(), seed) as hessian:
            yield hessian, members

    def fisher(self, rows):
        """The mean eigenvalue that `quantize` reports. It draws new labels for each row."""
        targets = [target for block in self.matrices for target in block]
        with undisturbed(self.model, CPU):
            batches = read_batches(self.model, list(rows), "calibration", CPU)
            felt, count = measure_gradients(self.model, self.blocks.values(), targets, batches, lambda: lambda: None)
        return [
            sum(float(felt[each].rows.sum()) for each in block) / count / sum(each.param.numel() for each in block)
            for block in self.matrices
        ]

    def lanczos(self):
        def is_done(seen):
            size = abs(seen[-1].value)
            return len(seen) > 3 and seen[-1].residual <= 2e-3 * size and seen[-1].rival <= 1.002 * size

        with self.hessian() as (hessian, members):
            return [[each.value for each in until(estimates(hessian.block(own)), is_done)] for own in members.values()]

    def converged(self):
        """With other probes and labels than the quick runs have."""
        count = self.options.probes
        with self.hessian(seed=1) as (hessian, members):
            probes = [list(sample.values()) for sample in islice(samples(hessian, members), count)]
        first, both = (np.array(self.fisher(self.ids.expand(rows, -1))) for rows in (8, 8 + count))
        wide = self.fisher(self.rows(self.options.calibration, 5, 512))
        return {"probes": probes, "fisher": ((both * (8 + count) - 8 * first) / count).tolist(), "wide": wide}

    @torch.no_grad()
    def damage(self):
        """Each block alone at 4 bits: the KL on other text, and the sum of the squared rounding errors."""
        ids, results = self.rows(self.options.data, 4, 256), []
        expected = self.model(ids).logits.log_softmax(-1).flatten(0, 1)
        for block in self.matrices:
            weights = {}
            for each in block:
                rounded = dequantize(quantize(each.param.T if each.transposed else each.param, Format(4)))
                weights[each] = rounded.T if each.transposed else rounded
            with with_weights(weights):
                ours = self.model(ids).logits.log_softmax(-1).flatten(0, 1)
            kl = torch.nn.functional.kl_div(ours, expected, reduction="batchmean", log_target=True)
            results.append([float(kl), sum(float((new - each.param).square().sum()) for each, new in weights.items())])
        return results

    def timed(self):
        def clocked(function):
            began = time.perf_counter()
            return function(), time.perf_counter() - began

        def by_power():
            with self.hessian() as (hessian, members):
                return [until(power_iteration(hessian.block(own)), has_settled) for own in members.values()]

        def by_probes(count):
            found = sw.curvature(self.model, self.loss, top=False, probes=count)
            return [each.mean_eigenvalue for each in found.values()]

        by_probes(1)
        return {
            "power": clocked(by_power),
            "probes": {count: clocked(lambda count=count: by_probes(count)) for count in (2, 8)},
            "fisher": {count: clocked(lambda count=count: self.fisher(self.ids.expand(count, -1))) for count in (1, 8)},
        }

    def power(self):
        """Up to the first estimate within 1%, which the timed run may have reached already."""
        truths, found = [each[-1] for each in self.part("lanczos")], []
        with self.hessian() as (hessian, members):
            for own, truth, seen in zip(members.values(), truths, self.part("timed")["power"][0], strict=True):
                if not any(is_near(value, truth) for value in seen) and len(seen) < MOST_PRODUCTS:
                    seen = until(power_iteration(hessian.block(own)), lambda seen, to=truth: is_near(seen[-1], to))
                found.append(seen)
        return found


def show(lanczos, converged, damage, timed, power):
    truths = [each[-1] for each in lanczos]
    rows = []
    for label, traces in ("Lanczos", lanczos), ("Power iteration", power):
        hits = [[is_near(value, truth) for value in trace] for trace, truth in zip(traces, truths, strict=True)]
        counts = [each.index(True) + 1 if any(each) else MOST_PRODUCTS for each in hits]
        rows.append([label, sum(counts), f"{np.median(counts):g}", max(counts), sum(not any(each) for each in hits)])
    print_table(["Products to 1%", "All blocks", "Median", "Most", f"Not there after {MOST_PRODUCTS}"], rows)
    print(f"\nRatio: {rows[0][1] / rows[1][1]:.2f}")

    tops, means, (settled, slow) = np.abs(truths), np.mean(converged["probes"], 0), timed["power"]
    settled = [abs(each[-1]) for each in settled]
    quick = {"Top eigenvalue by power iteration": (settled, slow, tops)}
    quick |= {f"Mean eigenvalue, {count} probes": (*each, means) for count, each in timed["probes"].items()}
    quick |= {f"Fisher, draws: {count}": (*each, converged["fisher"]) for count, each in timed["fisher"].items()}
    print_table(
        ["Ranking all blocks", "Seconds", "Against power iteration", "Rank correlation with its converged value"],
        [
            [label, f"{seconds:.1f}", f"{seconds / slow:.3f}", f"{rank_correlation(values, limit):.2f}"]
            for label, (values, seconds, limit) in quick.items()
        ],
    )
    halves = [np.mean(each, 0) for each in np.array_split(np.array(converged["probes"]), 2)]
    print(f"\nThe two halves of the converged mean's probes correlate by {rank_correlation(*halves):.2f}")

    kls, errors = np.array(damage).T
    measures = {"Top eigenvalue": tops, "Mean eigenvalue": means, "Fisher": converged["fisher"]}
    measures["Fisher on 2,560 tokens, as in quantize"] = converged["wide"]
    print_table(
        ["Rank correlation with the damage", "Alone", "Times the squared rounding error"],
        [
            [label, *(f"{rank_correlation(np.multiply(values, factor), kls):.2f}" for factor in (1, errors))]
            for label, values in measures.items()
        ],
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--calibration", type=Path, required=True)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--probes", type=int, default=64, help="and draws, for the converged values")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    study = Study(options)
    parts = {name: study.part(name) for name in options.parts}
    print(describe_machine())
    if len(parts) == len(PARTS):
        show(**parts)


if __name__ == "__main__":
    main()
