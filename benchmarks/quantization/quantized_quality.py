"""Perplexity, and KL from the fp32 model: our fused decoder, our GGUF in llama.cpp, and llama.cpp's own quantization.

    python -m benchmarks.quantization.quantized_quality --data wikitext-2-test.txt --peer-python peers/bin/python \\
        --folder gguf-files

It fails unless llama.cpp tokenizes as transformers does, runs our GGUF within 1% of our perplexity, and has no lower KL
than we have at 8 bits.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

AWKWARD = "  1 a\n\n 1990's\tnaïve  café, 日本語 🙂 (x+y)==42.5%\r\n"


def log_softmax(logits):
    shifted = logits - logits.max(1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))


def score(logits_of, rows, reference):
    """`reference` has the fp32 model's log-probabilities after every token of the rows but their last."""
    losses, divergences = [], []
    for row, expected in zip(rows, reference, strict=True):
        ours = log_softmax(logits_of(row[:-1]))
        losses.append(-ours[np.arange(len(ours)), row[1:]])
        divergences.append((np.exp(expected) * (expected - ours)).sum(1))
    by_row = {"losses": np.mean(losses, 1).tolist(), "kls": np.mean(divergences, 1).tolist()}
    return {"perplexity": float(np.exp(np.mean(losses))), "kl": float(np.mean(divergences))} | by_row


def in_llama_cpp(job):
    """Runs in the peer's Python."""
    from llama_cpp import Llama

    rows, results = np.array(job["rows"]), {}
    for label, path in job["files"].items():
        threads = {"n_threads": job["threads"], "n_threads_batch": job["threads"]}
        model = Llama(path, n_ctx=rows.shape[1], logits_all=True, verbose=False, **threads)

        def logits_of(tokens, model=model):
            model.reset()
            model.eval(tokens.tolist())
            return model.scores[: len(tokens)]

        results[label] = score(logits_of, rows, np.load(job["reference"], mmap_mode="r"))
        results[label]["tokens"] = model.tokenize(job["text"].encode(), add_bos=True, special=True)
        model.close()
    return results


def ask_llama_cpp(peer_python, job):
    peer = [peer_python, __file__, "--in-llama-cpp"]
    return json.loads(subprocess.run(peer, input=json.dumps(job), stdout=subprocess.PIPE, text=True, check=True).stdout)


def in_fused_decoder(folder):
    """A row's logits, from the kernels that generate text."""
    import shardwise as sw
    from shardwise.infer.cpu_decoder import FusedDecoder

    decoder = FusedDecoder.build(sw.init_inference(folder).module)
    assert isinstance(decoder, FusedDecoder), decoder
    return lambda row: decoder.step(decoder.new_cache(1, len(row)), [0], [row.tolist()], all_logits=True).numpy()


def measure(options, scratch):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from benchmarks.inference.llama_cpp_files import llama_cpp_files
    from shardwise.launch.events import ignore
    from shardwise.recipes.quantize.request import QuantizeRequest

    torch.set_num_threads(options.threads)
    text = options.data.read_text(encoding="utf-8-sig")[: 100 * options.tokens] + AWKWARD
    tokens = AutoTokenizer.from_pretrained(options.model).encode(text, verbose=False)
    rows = np.array(tokens[: options.tokens // options.seq_len * options.seq_len]).reshape(-1, options.seq_len)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).requires_grad_(False)
    reference = np.stack([log_softmax(model(torch.tensor(row[None, :-1])).logits[0].numpy()) for row in rows])
    np.save(scratch / "reference.npy", reference)
    losses = -np.take_along_axis(reference, rows[:, 1:, None], 2)
    results = {"transformers, fp32": {"perplexity": float(np.exp(losses.mean())), "kl": 0.0}}
    own = llama_cpp_files(options.model, options.folder, options.peer_python)
    files = {f"llama.cpp's {kind}": str(path) for kind, path in own.items()}
    for label, bits, outer in ("8 bits", 8.5, 8), ("4 bits", 4.5, 4), ("4 bits, embedding at 8", 4.5, 8):
        for format in ("shardwise", "gguf"):
            asked = {"method": "rtn", "format": format, "embedding_bits": outer}
            request = QuantizeRequest(options.model, bits, scratch / format / label, **asked)
            written = request.prepare(1, scratch, ignore)(ignore)
        files[f"{label}, in llama.cpp"] = written["path"]
        logits_of = in_fused_decoder(scratch / "shardwise" / label)
        results[label] = score(logits_of, rows, reference) | {"bytes": written["bytes"]}
    job = {"rows": rows.tolist(), "text": text, "files": files, "threads": options.threads}
    job["reference"] = str(scratch / "reference.npy")
    for label, result in ask_llama_cpp(options.peer_python, job).items():
        results[label] = result | {"bytes": Path(files[label]).stat().st_size}
    return results, tokens


def main():
    from benchmarks.harness import print_table

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--peer-python", required=True, help="a Python that has llama-cpp-python")
    parser.add_argument("--folder", type=Path, required=True, help="where llama.cpp's own files are kept")
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--seq-len", type=int, default=512)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        results, tokens = measure(options, Path(scratch))
    print_table(
        ["Weights", "GGUF, MB", "Perplexity", "KL from fp32"],
        [
            [
                label,
                f"{each['bytes'] / 1e6:.1f}" if "bytes" in each else "",
                f"{each['perplexity']:.3f}",
                f"{each['kl']:.5f}",
            ]
            for label, each in sorted(results.items())
        ],
    )
    checks = {
        f"llama.cpp gives the same {len(tokens):,} tokens": all(
            r.get("tokens", tokens) == tokens for r in results.values()
        ),
        "KL at 8 bits is no worse than Q8_0's": results["8 bits"]["kl"] <= results["llama.cpp's Q8_0"]["kl"],
    }
    for label, ours in results.items():
        if (theirs := results.get(f"{label}, in llama.cpp")) is not None:
            gap = theirs["perplexity"] / ours["perplexity"] - 1
            checks[f"{label}: llama.cpp's perplexity is within 1% ({gap:+.2%})"] = abs(gap) <= 0.01
    print(*(f"\n{'ok' if holds else 'FAILED'}: {claim}" for claim, holds in checks.items()), sep="")
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    if sys.argv[1:] == ["--in-llama-cpp"]:
        print(json.dumps(in_llama_cpp(json.load(sys.stdin))))
    else:
        main()
