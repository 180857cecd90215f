"""`shardwise quantize` on one rank and on several, each of one thread: the time of the whole command, and the quality.

python -m benchmarks.quantization.ranks --calibration VALID --data TEST --folder DIR
"""

import argparse
import os
import time
from unittest.mock import patch

from benchmarks.harness import describe_machine
from benchmarks.quantization.quantized_scoring import Bench, add_options

ARMS = {"one": "1 rank", "several": "--ranks"}


class Ranks(Bench):
    def measure(self, arm):
        ranks, began = 1 if arm == "one" else self.options.ranks, time.perf_counter()
        with patch.dict(os.environ, OMP_NUM_THREADS="1"):
            path = self.by_the_command(self.options.bits, ranks)
        return {"seconds": time.perf_counter() - began} | self.score_folder(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_options(parser, ARMS)
    parser.add_argument("--bits", type=float, default=3)
    parser.add_argument("--ranks", type=int, default=2)
    bench = Ranks(options := parser.parse_args())
    bench.folder /= f"timed-{options.bits:g}-{options.ranks}"  # no other benchmark's files may pass for a quick run
    bench.folder.mkdir(exist_ok=True)
    print(describe_machine())
    bench.show(results := bench.results(), ARMS)
    if results.keys() == ARMS.keys():
        one, several = results["one"], results["several"]
        bench.show_ratios("Against 1 rank", {f"{options.ranks} ranks": (several, one)})
        print(f"\n{one['seconds']:.0f} s and {several['seconds']:.0f} s: {one['seconds'] / several['seconds']:.2f}x")


if __name__ == "__main__":
    main()
