"""KL of our GGUF files against llama.cpp's own types with an importance matrix, both measured by llama-perplexity.

    python -m benchmarks.quantization.gguf_peers --model openai-community/gpt2 --calibration wikitext-2-valid.txt \\
        --data wikitext-2-test.txt --folder arms --llama-bin llama.cpp/bin

Both get the same calibration rows. We get the bits that llama.cpp spent on the blocks, less whatever makes our file the
larger. The second text is the Python reference. Files and scores are kept in --folder.
"""

import argparse
import math
import re
import sys
from pathlib import Path

from benchmarks.harness import describe_machine, made, print_table, remembered
from benchmarks.inference.llama_cpp_files import write_floats
from benchmarks.quantization.quantized_peers import gguf_blocks, importance_matrix
from benchmarks.quantization.quantized_scoring import ROW, Bench, add_options, run

KINDS = ("Q2_K", "Q3_K_M", "IQ4_XS", "Q4_K_M")


class Comparison(Bench):
    def floats(self):
        return made(self.base / "floats.gguf", lambda path: write_floats(self.options.model, path))

    def theirs(self, kind):
        command = [self.options.llama_bin / "llama-quantize", "--imatrix", importance_matrix(self, self.floats())]
        return made(self.folder / f"own-{kind}.gguf", lambda path: run(*command, self.floats(), path, kind))

    def ours(self, rival):
        options, (size, count) = self.options, gguf_blocks(rival)
        command = [sys.executable, "-m", "shardwise", "quantize", options.model, "--data", options.calibration]
        command += ["--tokens", options.tokens, "--seq-len", options.seq_len, "--format", "gguf", "--bits"]
        while True:
            bits = math.floor(800 * size / count) / 100
            path = made(self.folder / f"shardwise-{bits:g}.gguf", lambda path, b=bits: run(*command, b, "--out", path))
            if (excess := path.stat().st_size - rival.stat().st_size) <= 0:
                return path, bits
            size = min(size, gguf_blocks(path)[0]) - excess

    def divergences(self, path):
        """llama-perplexity scores the second half of each row."""
        options, found = self.options, []
        for name, part in self.parts.items():
            rows, text = self.rows[part], self.base / f"{name}-{self.tag}.txt"
            text.write_text("".join(map(self.tokenizer.decode, [*rows, rows[0]])), "utf-8")
            command = [options.llama_bin / "llama-perplexity", "-t", options.threads, "-c", ROW, "-b", ROW]
            reference = [*command, "-m", self.floats(), "-f", text, "--chunks", len(rows), "--kl-divergence-base"]
            base = made(text.with_suffix(".logits"), lambda draft, reference=reference: run(*reference, draft))
            output = run(*command, "-m", path, "--kl-divergence-base", base, "--kl-divergence")
            found.append(float(re.search(r"Mean\s+KLD:\s+(\S+)", output)[1]))
        return found

    def scored(self, path):
        return path.stat().st_size, remembered(path.with_suffix(f".{self.tag}.json"), lambda: self.divergences(path))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_options(parser, KINDS)
    parser.add_argument("--llama-bin", type=Path, required=True, help="has llama-quantize and its fellows")
    comparison, rows = Comparison(options := parser.parse_args()), []
    for kind in options.arms:
        path, bits = comparison.ours(rival := comparison.theirs(kind))
        (their_size, theirs), (size, ours) = comparison.scored(rival), comparison.scored(path)
        cells = (f"{own:.4f} / {other:.4f} = {own / other:.2f}" for own, other in zip(ours, theirs, strict=True))
        rows.append([kind, bits, f"{size / 1e6:.1f} / {their_size / 1e6:.1f}", *cells])
    print(describe_machine())
    print_table(["Against", "--bits", "MB, ours / theirs", *(f"KL on {name}" for name in comparison.parts)], rows)


if __name__ == "__main__":
    main()
