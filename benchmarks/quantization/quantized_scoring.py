"""What the benchmarks of calibrated quantization share: the texts, the fp32 model's predictions, and kept results."""

import json
import math
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.harness import made, print_table, remembered
from benchmarks.quantization.quantized_quality import in_fused_decoder, log_softmax, score
from shardwise.data.corpus import Corpus
from shardwise.data.excerpts import hold_out, ids_of, sample_marked
from shardwise.formats import Format, dequantize, quantize
from shardwise.quant.folder import QuantizedFolder
from shardwise.recipes.quantize.flags import SEQ_LEN, TOKENS

ROW = 512  # tokens, where a model is scored


def add_options(parser, arms):
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--calibration", type=Path, required=True)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--folder", type=Path, required=True, help="keeps files and scores for a later run")
    parser.add_argument("--arms", nargs="+", choices=arms, default=list(arms))
    parser.add_argument("--tokens", type=int, default=TOKENS, help="as in `shardwise quantize`")
    parser.add_argument("--seq-len", type=int, default=SEQ_LEN, help="as in `shardwise quantize`")
    parser.add_argument("--test-tokens", type=int, default=8192, help=f"a multiple of {ROW}")
    parser.add_argument("--other-tokens", type=int, default=4096, help=f"a multiple of {ROW}")
    parser.add_argument("--threads", type=int, default=2)


class Bench:
    """A subclass has `measure(arm)`. `calibration` is the rows that the command calibrates on."""

    def __init__(self, options):
        torch.set_num_threads(options.threads)
        self.options, self.tokenizer = options, AutoTokenizer.from_pretrained(options.model)
        self.base = options.folder / Path(options.model).name
        self.folder = self.base / f"calibrated-{options.calibration.stem}-{options.tokens}-{options.seq_len}"
        self.folder.mkdir(parents=True, exist_ok=True)
        python = made(self.base / "python.txt", lambda path: path.write_text("\n".join(topics.values()), "utf-8"))
        texts = (options.data, options.test_tokens), (python, options.other_tokens)
        first, second = (
            ids_of(sample_marked(Corpus.find(path), self.tokenizer, tokens, ROW)) for path, tokens in texts
        )
        self.rows = np.array(first + second)
        self.parts = {options.data.stem: slice(len(first)), "Python": slice(len(first), None)}
        self.tag = f"{options.data.stem}-{options.test_tokens}-{options.other_tokens}"
        sampled = ids_of(
            sample_marked(Corpus.find(options.calibration), self.tokenizer, options.tokens, options.seq_len)
        )
        self.calibration = hold_out(sampled)[0]

    def load(self):
        return AutoModelForCausalLM.from_pretrained(self.options.model, dtype=torch.float32).requires_grad_(False)

    def in_transformers(self, values=None):
        """With `values`, the matrices that it does not name get 8 bits."""
        model = self.load()
        if values is not None:
            assert not model.load_state_dict(values, strict=False).unexpected_keys
            for name, param in model.named_parameters():
                if param.dim() == 2 and name not in values:
                    param.copy_(dequantize(quantize(param, Format(8))))
        return lambda row: model(torch.tensor(row[None])).logits[0].numpy()

    def reference(self):
        def write(path):
            logits_of = self.in_transformers()
            shape = len(self.rows), ROW - 1, logits_of(self.rows[0, :1]).shape[1]
            expected = np.lib.format.open_memmap(path, "w+", np.float32, shape)
            for index, row in enumerate(self.rows):
                expected[index] = log_softmax(logits_of(row[:-1]))
            expected.flush()

        return made(self.base / f"reference-{self.tag}.npy", write)

    def score(self, logits_of):
        return score(logits_of, self.rows, np.load(self.reference(), mmap_mode="r"))

    def score_floats(self):
        expected = np.load(self.reference(), mmap_mode="r")
        losses = -np.take_along_axis(expected, self.rows[:, 1:, None], 2).mean((1, 2))
        return {"losses": losses.tolist(), "kls": [0.0] * len(losses), "bits": 32}

    def score_folder(self, path):
        with QuantizedFolder(path) as folder:
            inside = {name: each for name, each in folder.entries.items() if any(map(str.isdigit, name.split(".")))}
        size = sum(spec.nbytes for name, each in inside.items() for spec in each.specs(name).values())
        bits = 8 * size / sum(math.prod(each.shape) for each in inside.values())
        return self.score(in_fused_decoder(path)) | {"bits": bits}

    def by_the_command(self, bits, ranks=1):
        options = self.options
        command = [sys.executable, "-m", "shardwise", "quantize", options.model, "--data", options.calibration]
        command += ["--bits", bits, "--tokens", options.tokens, "--seq-len", options.seq_len, "--ranks", ranks]
        return made(self.folder / f"shardwise-{bits:g}-on-{ranks}", lambda path: run(*command, "--out", path))

    def results(self):
        return {
            arm: remembered(self.folder / f"{arm}-{self.tag}.json", lambda arm=arm: self.measure(arm))
            for arm in self.options.arms
        }

    def show(self, results, labels):
        rows = []
        for arm, result in results.items():
            rows.append([labels[arm], f"{result['bits']:.2f}"])
            for part in self.parts.values():
                rows[-1] += [f"{np.exp(np.mean(result['losses'][part])):.2f}", f"{np.mean(result['kls'][part]):.4f}"]
        columns = (f"{name}: {what}" for name in self.parts for what in ("perplexity", "KL"))
        print_table(["Weights", "Bits", *columns], rows)

    def ratios(self, ours, theirs):
        """For each text, with the standard error over its rows."""
        cells = []
        for part in self.parts.values():
            gaps = np.subtract(ours["losses"], theirs["losses"])[part]
            above, below = (np.array(each["kls"][part]) for each in (ours, theirs))
            ratio, root = above.mean() / below.mean(), math.sqrt(len(gaps))
            cells += [f"{np.exp(gaps.mean()):.3f} ± {gaps.std(ddof=1) / root:.3f}"]
            cells += [f"{ratio:.2f} ± {(above - ratio * below).std(ddof=1) / root / below.mean():.2f}"]
        return cells

    def show_ratios(self, title, pairs):
        columns = (f"{name}: {what}" for name in self.parts for what in ("perplexity", "KL"))
        print_table([title, *columns], [[label, *self.ratios(*pair)] for label, pair in pairs.items()])


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise RuntimeError(f"{json.dumps(done.args)} failed:\n{done.stdout[-1500:]}{done.stderr[-3000:]}")
    return done.stdout
