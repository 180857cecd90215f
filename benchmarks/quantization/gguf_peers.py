"""KL of our GGUF files against llama.cpp's own types with an importance matrix, both measured by llama-perplexity.

    python -m benchmarks.quantization.gguf_peers --model openai-community/gpt2 --calibration wikitext-2-valid.txt \\
        --data wikitext-2-test.txt --folder arms --llama-bin llama.cpp/bin --bits 3.5 4.8

Both get the same calibration rows. Each type meets the largest of our files that is no larger than its own. The second
text is the Python reference. Files and scores are kept in --folder.
"""

import argparse
import re
import sys
from pathlib import Path

from benchmarks.harness import describe_machine, made, print_table, remembered
from benchmarks.inference.llama_cpp_files import write_floats
from benchmarks.quantization.quantized_peers import importance_matrix
from benchmarks.quantization.quantized_scoring import ROW, Bench, add_options, run

KINDS = ("Q2_K", "Q3_K_M", "IQ4_XS", "Q4_K_M")


class Comparison(Bench):
    def floats(self):
        return made(self.base / "floats.gguf", lambda path: write_floats(self.options.model, path))

    def theirs(self, kind):
        command = [self.options.llama_bin / "llama-quantize", "--imatrix", importance_matrix(self, self.floats())]
        return made(self.folder / f"own-{kind}.gguf", lambda path: run(*command, self.floats(), path, kind))

    def ours(self, bits):
        options = self.options
        command = [sys.executable, "-m", "shardwise", "quantize", options.model, "--data", options.calibration]
        command += ["--tokens", options.tokens, "--seq-len", options.seq_len, "--format", "gguf", "--bits", bits]
        return made(self.folder / f"shardwise-{bits:g}.gguf", lambda path: run(*command, "--out", path))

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
    parser.add_argument("--bits", type=float, nargs="+", required=True, help="of our files")
    comparison, rows = Comparison(options := parser.parse_args()), []
    files = {bits: comparison.scored(comparison.ours(bits)) for bits in options.bits}
    for kind in options.arms:
        their_size, theirs = comparison.scored(comparison.theirs(kind))
        if not (fitting := [bits for bits, (size, _) in files.items() if size <= their_size]):
            sys.exit(f"All of our files are larger than {kind}. Give fewer --bits.")
        size, ours = files[bits := max(fitting)]
        cells = (f"{own:.4f} / {other:.4f} = {own / other:.2f}" for own, other in zip(ours, theirs, strict=True))
        rows.append([kind, bits, f"{size / 1e6:.1f} / {their_size / 1e6:.1f}", *cells])
    print(describe_machine())
    print_table(["Against", "--bits", "MB, ours / theirs", *(f"KL on {name}" for name in comparison.parts)], rows)


if __name__ == "__main__":
    main()
