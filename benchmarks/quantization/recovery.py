"""What `shardwise quantize --recover` gains, on held-out text like the calibration's and on text of another kind.

python -m benchmarks.quantization.recovery --calibration VALID --data TEST --folder DIR

The model is rounded once: the run with recovery goes on from the work of the one without.
"""

import argparse
import shutil
from unittest.mock import patch

from benchmarks.harness import describe_machine, remembered
from benchmarks.quantization.quantized_scoring import Bench, add_options
from shardwise.export.output import QuantizedOutput
from shardwise.launch.events import Note
from shardwise.quant.calibrated.streaming import Journal
from shardwise.recipes.quantize.request import QuantizeRequest

ARMS = {"rounded": "Rounded", "recovered": "With --recover"}


def tell(event):
    print(event.text if isinstance(event, Note) else f"{event.stage} {event.done}", flush=True)


class Recovery(Bench):
    def path(self, arm):
        options = self.options
        steps = f"-{options.steps}x{options.step_tokens}" if arm == "recovered" else ""
        return self.folder / f"{arm}-{options.bits:g}{steps}"

    def written(self, arm):
        options, path, flags = self.options, self.path(arm), {}
        if (path / "quantization-report.json").exists():
            return path
        if arm == "recovered":
            flags = {"recover": options.steps, "recover_tokens": options.step_tokens}
            theirs, ours = (QuantizedOutput(each).unfinished for each in (self.written("rounded"), path))
            if not ours.exists():
                shutil.copytree(theirs, ours)
        data = [str(options.calibration)]
        request = QuantizeRequest(
            options.model, options.bits, path, data, tokens=options.tokens, seq_len=options.seq_len, **flags
        )
        with patch.object(Journal, "remove"):
            request.prepare(1, self.folder, tell)(tell)
        return path

    def results(self):
        def measure(arm):
            kept = self.folder / f"{self.path(arm).name}-{self.tag}.json"
            return remembered(kept, lambda: self.score_folder(self.written(arm)))

        return {arm: measure(arm) for arm in self.options.arms}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_options(parser, ARMS)
    parser.add_argument("--bits", type=float, default=3)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--step-tokens", type=int, help="--recover-tokens")
    bench = Recovery(parser.parse_args())
    print(describe_machine())
    bench.show(results := bench.results(), ARMS)
    if results.keys() == ARMS.keys():
        bench.show_ratios("Against rounding", {ARMS["recovered"]: (results["recovered"], results["rounded"])})


if __name__ == "__main__":
    main()
