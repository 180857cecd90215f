"""Perplexity and KL at equal or smaller size: against llama.cpp's Q4_K_M and llm-compressor's GPTQ.

    python -m benchmarks.quantization.quantized_peers --calibration wikitext-2-valid.txt --data wikitext-2-test.txt \\
        --folder arms --llama-bin llama.cpp/bin --peer-python peers/bin/python --compressor-python compressor/bin/python

Every arm that calibrates gets the same rows, and every arm has its embeddings at 8 bits in groups of 32. The second
text is the Python reference. Files and scores are kept in --folder, so a second run does only what is missing.
"""

import argparse
import json
import math
from functools import cache
from pathlib import Path

import gguf
from safetensors.torch import load_file

from benchmarks.harness import describe_machine, made
from benchmarks.inference.llama_cpp_files import write_floats
from benchmarks.quantization.quantized_quality import ask_llama_cpp
from benchmarks.quantization.quantized_scoring import Bench, add_options, run
from shardwise.formats import Format

ARMS = {
    "floats": "transformers, fp32",
    "gptq": "llm-compressor's GPTQ",
    "ours": "shardwise, at GPTQ's size",
    "q4km": "llama.cpp's Q4_K_M",
    "q4km-imatrix": "llama.cpp's Q4_K_M, importance matrix",
    "ours-q4km": "shardwise, at Q4_K_M's size",
}
RIVALS = {"ours": ["gptq"], "ours-q4km": ["q4km", "q4km-imatrix"]}


class Comparison(Bench):
    def gguf(self, with_importance):
        programs, options = self.options.llama_bin, self.options
        floats = made(self.base / "floats.gguf", lambda path: write_floats(options.model, path))
        extra = ["--imatrix", importance_matrix(self, floats)] if with_importance else []
        command = [programs / "llama-quantize", *extra, "--token-embedding-type", "q8_0", floats]
        path = (self.folder if with_importance else self.base) / "Q4_K_M.gguf"
        return made(path, lambda draft: run(*command, draft, "Q4_K_M", options.threads))

    def gptq(self):
        (rows := self.folder / "rows.json").write_text(json.dumps(self.calibration))
        command = self.options.compressor_python, Path(__file__).with_name("quantized_in_llm_compressor.py")
        return made(self.folder / "gptq.safetensors", lambda path: run(*command, self.options.model, rows, path))

    def measure(self, arm):
        if arm == "floats":
            return self.score_floats()
        if arm == "gptq":
            return self.score(self.in_transformers(load_file(self.gptq()))) | {"bits": Format(4).bits_per_weight}
        if arm in RIVALS:
            bits = 4.5 if arm == "ours" else math.floor(100 * gguf_bits(self.gguf(False))) / 100
            return self.score_folder(self.by_the_command(bits))
        path = self.gguf(with_importance=arm != "q4km")
        job = {"rows": self.rows.tolist(), "text": "", "files": {arm: str(path)}, "threads": self.options.threads}
        job["reference"] = str(self.reference())
        return ask_llama_cpp(self.options.peer_python, job)[arm] | {"bits": gguf_bits(path)}


def importance_matrix(bench, floats):
    options, text = bench.options, bench.folder / "rows.txt"
    text.write_text("".join(map(bench.tokenizer.decode, bench.calibration)), "utf-8")
    measure = [options.llama_bin / "llama-imatrix", "-m", floats, "-f", text, "-c", options.seq_len, "--no-ppl"]
    return made(bench.folder / "importance.gguf", lambda path: run(*measure, "-t", options.threads, "-o", path))


@cache
def gguf_bits(path):
    """The real size of the blocks' matrices: llama.cpp takes wider types for rows that are no multiple of 256."""
    matrices = [each for each in gguf.GGUFReader(path).tensors if each.name.startswith("blk.") and len(each.shape) == 2]
    return 8 * sum(int(each.n_bytes) for each in matrices) / sum(int(each.n_elements) for each in matrices)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_options(parser, ARMS)
    parser.add_argument("--llama-bin", type=Path, required=True, help="has llama-quantize and llama-imatrix")
    parser.add_argument("--peer-python", required=True, help="a Python that has llama-cpp-python")
    parser.add_argument("--compressor-python", required=True, help="a Python that has llmcompressor")
    comparison = Comparison(parser.parse_args())
    results = comparison.results()
    print(describe_machine())
    comparison.show(results, ARMS)
    pairs = [(arm, rival) for arm in RIVALS for rival in RIVALS[arm] if {arm, rival} <= results.keys()]
    comparison.show_ratios("Ours against", {ARMS[rival]: (results[arm], results[rival]) for arm, rival in pairs})


if __name__ == "__main__":
    main()
