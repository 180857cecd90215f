"""Perplexity and KL at equal or smaller size: against llama.cpp's Q4_K_M and llm-compressor's GPTQ.

    python benchmarks/quantized_peers.py --calibration wikitext-2-valid.txt --data wikitext-2-test.txt --folder arms \\
        --llama-bin llama.cpp/bin --peer-python peers/bin/python --compressor-python compressor/bin/python

Every arm that calibrates gets the same rows, and every arm has its embeddings at 8 bits in groups of 32. The second
text is the Python reference. Files and scores are kept in --folder, so a second run does only what is missing.
"""

import argparse
import json
import math
import subprocess
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

import gguf
import numpy as np
import torch
from harness import describe_machine, print_table
from llama_cpp_files import write_floats
from quantized_quality import ask_llama_cpp, in_fused_decoder, log_softmax, score
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from shardwise.formats import Format, dequantize, quantize
from shardwise.quant.folder import QuantizedFolder
from shardwise.recipes.events import ignore
from shardwise.recipes.quantize_request import SEQ_LEN, TOKENS, QuantizeRequest
from shardwise.recipes.quantize_rows import sample_rows

ARMS = {
    "floats": "transformers, fp32",
    "gptq": "llm-compressor's GPTQ",
    "ours": "shardwise, at GPTQ's size",
    "q4km": "llama.cpp's Q4_K_M",
    "q4km-imatrix": "llama.cpp's Q4_K_M, importance matrix",
    "ours-q4km": "shardwise, at Q4_K_M's size",
}
RIVALS = {"ours": ["gptq"], "ours-q4km": ["q4km", "q4km-imatrix"]}


def made(path, make):
    """`make` writes a draft, so that a run that was stopped leaves nothing under the name."""
    if not path.exists():
        make(draft := path.with_name(f"draft-{path.name}"))
        draft.replace(path)
    return path


def remembered(path, compute):
    return json.loads(made(path, lambda draft: draft.write_text(json.dumps(compute()))).read_text())


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{done.stdout[-1500:]}{done.stderr[-3000:]}")


class Comparison:
    def __init__(self, options):
        self.options, self.tokenizer = options, AutoTokenizer.from_pretrained(options.model)
        self.base = options.folder / Path(options.model).name
        self.folder = self.base / f"calibrated-{options.calibration.stem}-{options.tokens}-{options.seq_len}"
        self.folder.mkdir(parents=True, exist_ok=True)
        python = made(self.base / "python.txt", lambda path: path.write_text("\n".join(topics.values()), "utf-8"))
        self.texts = {options.data.stem: (options.data, options.test_tokens), "Python": (python, options.other_tokens)}
        rows = [row for text in self.texts.values() for row in sample_rows(text[0], self.tokenizer, text[1], 512)]
        self.rows, self.tag = np.array(rows), f"{options.data.stem}-{options.test_tokens}-{options.other_tokens}"
        self.calibration = sample_rows(options.calibration, self.tokenizer, options.tokens, options.seq_len)

    def in_transformers(self, values=None):
        model = AutoModelForCausalLM.from_pretrained(self.options.model, dtype=torch.float32).requires_grad_(False)
        if values is not None:
            assert not model.load_state_dict(values, strict=False).unexpected_keys
            for name, param in model.named_parameters():
                if param.dim() == 2 and name not in values:
                    param.copy_(dequantize(quantize(param, Format(8))))
        return lambda row: model(torch.tensor(row[None])).logits[0].numpy()

    def reference(self):
        def write(path):
            logits_of = self.in_transformers()
            np.save(path, np.stack([log_softmax(logits_of(row[:-1])) for row in self.rows]))

        return made(self.base / f"reference-{self.tag}.npy", write)

    def score(self, logits_of):
        return score(logits_of, self.rows, np.load(self.reference(), mmap_mode="r"))

    def gguf(self, with_importance):
        programs, options, extra = self.options.llama_bin, self.options, []
        floats = made(self.base / "floats.gguf", lambda path: write_floats(options.model, path))
        if with_importance:
            text = self.folder / "rows.txt"
            text.write_text("".join(map(self.tokenizer.decode, self.calibration)), "utf-8")
            measure = [programs / "llama-imatrix", "-m", floats, "-f", text, "-c", options.seq_len, "--no-ppl"]
            measure += ["-t", options.threads, "-o"]
            extra = ["--imatrix", made(self.folder / "importance.gguf", lambda path: run(*measure, path))]
        command = [programs / "llama-quantize", *extra, "--token-embedding-type", "q8_0", floats]
        path = (self.folder if with_importance else self.base) / "Q4_K_M.gguf"
        return made(path, lambda draft: run(*command, draft, "Q4_K_M", options.threads))

    def gptq(self):
        (rows := self.folder / "rows.json").write_text(json.dumps(self.calibration))
        command = self.options.compressor_python, Path(__file__).with_name("quantized_in_llm_compressor.py")
        return made(self.folder / "gptq.safetensors", lambda path: run(*command, self.options.model, rows, path))

    def ours(self, arm):
        options = self.options
        bits = 4.5 if arm == "ours" else math.floor(100 * gguf_bits(self.gguf(False))) / 100

        def write(path):
            request = QuantizeRequest(
                options.model, bits, path, options.calibration, tokens=options.tokens, seq_len=options.seq_len
            )
            request.prepare(1, self.folder, ignore)(ignore)

        return made(self.folder / f"shardwise-{bits:g}", write)

    def measure(self, arm):
        if arm == "floats":
            expected = np.load(self.reference(), mmap_mode="r")
            losses = -np.take_along_axis(expected, self.rows[:, 1:, None], 2).mean((1, 2))
            return {"losses": losses.tolist(), "kls": [0.0] * len(losses), "bits": 32}
        if arm == "gptq":
            return self.score(self.in_transformers(load_file(self.gptq()))) | {"bits": Format(4).bits_per_weight}
        if arm in RIVALS:
            return self.score(in_fused_decoder(folder := self.ours(arm))) | {"bits": folder_bits(folder)}
        path = self.gguf(with_importance=arm != "q4km")
        job = {"rows": self.rows.tolist(), "text": "", "files": {arm: str(path)}, "threads": self.options.threads}
        job["reference"] = str(self.reference())
        return ask_llama_cpp(self.options.peer_python, job)[arm] | {"bits": gguf_bits(path)}

    def result(self, arm):
        folder = self.base if arm in ("floats", "q4km") else self.folder
        return remembered(folder / f"{arm}-{self.tag}.json", lambda: self.measure(arm))


@cache
def gguf_bits(path):
    """The real size of the blocks' matrices: llama.cpp takes wider types for rows that are no multiple of 256."""
    matrices = [each for each in gguf.GGUFReader(path).tensors if each.name.startswith("blk.") and len(each.shape) == 2]
    return 8 * sum(int(each.n_bytes) for each in matrices) / sum(int(each.n_elements) for each in matrices)


def folder_bits(path):
    with QuantizedFolder(path) as folder:
        inside = {name: each for name, each in folder.entries.items() if any(map(str.isdigit, name.split(".")))}
    size = sum(spec.nbytes for name, each in inside.items() for spec in each.specs(name).values())
    return 8 * size / sum(math.prod(each.shape) for each in inside.values())


def show(comparison, results):
    first = comparison.options.test_tokens // 512
    parts = dict(zip(comparison.texts, (slice(first), slice(first, None)), strict=True))
    rows = []
    for arm, result in results.items():
        rows.append([ARMS[arm], f"{result['bits']:.2f}"])
        for part in parts.values():
            rows[-1] += [f"{np.exp(np.mean(result['losses'][part])):.2f}", f"{np.mean(result['kls'][part]):.4f}"]
    print_table(["Weights", "Bits", *(f"{name}: {what}" for name in parts for what in ("perplexity", "KL"))], rows)
    print("\nRatios of ours to the peer's, with the standard error over rows")
    for arm, rival in ((arm, rival) for arm in RIVALS for rival in RIVALS[arm] if {arm, rival} <= results.keys()):
        for name, part in parts.items():
            gaps = np.subtract(results[arm]["losses"], results[rival]["losses"])[part]
            ours, theirs = (np.array(results[each]["kls"][part]) for each in (arm, rival))
            ratio, root = ours.mean() / theirs.mean(), math.sqrt(len(gaps))
            print(
                f"{ARMS[rival]}, {name}: perplexity {np.exp(gaps.mean()):.3f} ± {gaps.std(ddof=1) / root:.3f}, "
                f"KL {ratio:.2f} ± {(ours - ratio * theirs).std(ddof=1) / root / theirs.mean():.2f}"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--calibration", type=Path, required=True)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--llama-bin", type=Path, required=True, help="has llama-quantize and llama-imatrix")
    parser.add_argument("--peer-python", required=True, help="a Python that has llama-cpp-python")
    parser.add_argument("--compressor-python", required=True, help="a Python that has llmcompressor")
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    parser.add_argument("--tokens", type=int, default=TOKENS, help="of calibration")
    parser.add_argument("--seq-len", type=int, default=SEQ_LEN, help="of calibration")
    parser.add_argument("--test-tokens", type=int, default=8192, help="a multiple of 512")
    parser.add_argument("--other-tokens", type=int, default=4096, help="a multiple of 512")
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    comparison = Comparison(options)
    results = {arm: comparison.result(arm) for arm in options.arms}
    print(describe_machine())
    show(comparison, results)


if __name__ == "__main__":
    main()
