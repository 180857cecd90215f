"""One contender of `generate.py`, with one model. It answers a line of JSON on standard input with another."""

import json
import os
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np


class Clock:
    """A streamer that notes when each step's tokens came."""

    def __init__(self):
        self.times = [time.perf_counter()]

    def put(self, tokens):
        if tokens.ndim == 1:
            self.times.append(time.perf_counter())

    def end(self):
        pass


class Shardwise:
    """Through the public `generate`."""

    def __init__(self, job):
        import torch
        from transformers import AutoConfig, AutoModelForCausalLM, LlamaForCausalLM  # noqa: F401

        from benchmarks.inference.infer_rank import resident_bytes
        from shardwise import init_inference
        from shardwise.infer.generate import PrefixCache

        torch.set_num_threads(job["threads"])
        self.resident, self.bare, self.bare_code = resident_bytes, resident_bytes("VmRSS"), resident_bytes("RssFile")
        Path("/proc/self/clear_refs").write_text("5")
        widths = {"dtype": f"int{job['bits']}", "quant": {"bits": {"lm_head": job["head_bits"]}}}
        self.engine, self.kept = init_inference(job["model"], **widths), PrefixCache()

    def run(self, prompts, steps, resumes, setting):
        import torch

        tokens, clock = torch.tensor(prompts), Clock()
        options = {"max_new_tokens": steps + 1, "do_sample": False, "eos_token_id": None, "streamer": clock}
        options |= {"cache": self.kept} if resumes else {}
        self.engine.generate(tokens, attention_mask=torch.ones_like(tokens), **options)
        if self.engine.last_path.name != "fused":
            sys.exit(f"The fused decoder did not run: {self.engine.last_path.reason}")
        return clock.times

    def logits(self, **case):
        from shardwise.infer.generate.sampling import Sampler

        with mock.patch.object(Sampler, "choose", autospec=True, side_effect=Sampler.choose) as choose:
            self.run(**case)
        return choose.call_args_list[0].args[1].tolist()

    def memory(self):
        """With the cache of the last sequence that resumes."""
        params = self.engine.parameters()
        parts = (param.matrix.packed.tensors().values() if hasattr(param, "matrix") else [param] for param in params)
        sizes = {"weights": sum(each.nbytes for part in parts for each in part), "cache": self.kept._cache.used_bytes}
        stacks = [param.matrix for param in self.engine.parameters() if param.dim() == 3]
        sizes["experts"] = sum(stack.packed.nbytes for stack in stacks)
        sizes["chosen_share"] = self.engine.module.config.num_experts_per_tok / stacks[0].experts if stacks else 1
        used = {"now": self.resident("VmRSS") - self.bare, "peak": self.resident("VmHWM") - self.bare}
        used["code"] = self.resident("RssFile") - self.bare_code
        used["data"] = used["now"] - used["code"]
        return {**sizes, **used, "bare": self.bare, "cached_tokens": self.kept._cache.lengths[0]}

    def bandwidth(self):
        """Bytes a second, by the quickest of torch's passes over 512 MB."""
        import torch

        matrix, vector, best = torch.ones(1 << 16, 1 << 11), torch.ones(1 << 11), float("inf")
        for read in 5 * [matrix.sum, lambda: matrix @ vector, lambda: matrix.view(-1) @ matrix.view(-1)]:
            start = time.perf_counter()
            read()
            best = min(best, time.perf_counter() - start)
        return matrix.nbytes / best


class LlamaCpp:
    """Through its C interface. Batches are filled by NumPy, so Python costs microseconds a step."""

    def __init__(self, job):
        import llama_cpp
        from llama_cpp._logger import set_verbose

        set_verbose(False)
        llama_cpp.llama_backend_init()
        self.api, self.threads, self.contexts = llama_cpp, job["threads"], {}
        self.model = llama_cpp.llama_model_load_from_file(job["file"].encode(), llama_cpp.llama_model_default_params())
        if not self.model:
            sys.exit(f"llama.cpp cannot load {job['file']}")
        self.vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self.model))
        self.batch = llama_cpp.llama_batch_init(room := 4096, 0, 1)
        fields = ("token", "pos", "n_seq_id", "logits")
        self.fields = {name: np.ctypeslib.as_array(getattr(self.batch, name), (room,)) for name in fields}
        self.fields["n_seq_id"][:] = 1

    def run(self, prompts, steps, resumes, setting):
        rows, length = np.shape(prompts)
        key = (rows, length, json.dumps(setting))
        held = length - 1 if resumes and key in self.contexts else 0
        if key not in self.contexts:
            self.contexts[key] = self._context(rows, (length // 256 + 2) * 256, setting)
        context = self.contexts[key]
        self.api.llama_memory_seq_rm(self.api.llama_get_memory(context), -1, held, -1)
        tokens, clock = np.array(prompts)[:, held:], Clock()
        for step in range(steps + 1):
            scores = self._step(context, tokens, held)
            held, tokens = held + tokens.shape[1], np.array([[row.argmax()] for row in scores])
            clock.put(tokens[:, 0])
            if not step:
                self.first_scores = np.array(scores)
        return clock.times

    def logits(self, **case):
        self.run(**case)
        return self.first_scores.tolist()

    def _context(self, rows, length, setting):
        params = self.api.llama_context_default_params()
        params.n_ctx, params.n_seq_max, params.n_batch = rows * length, rows, rows * length
        params.n_threads = params.n_threads_batch = self.threads
        params.flash_attn_type, params.kv_unified, params.no_perf = setting["flash"], setting["unified"], True
        return self.api.llama_init_from_model(self.model, params) or sys.exit(f"llama.cpp refuses {setting}")

    def _step(self, context, tokens, start):
        (rows, width), count, fields = tokens.shape, tokens.size, self.fields
        self.batch.n_tokens, fields["token"][:count], fields["logits"][:count] = count, tokens.ravel(), 0
        fields["pos"][:count].reshape(rows, width)[:] = np.arange(start, start + width)
        fields["logits"][width - 1 : count : width] = 1
        for place in range(count):
            self.batch.seq_id[place][0] = place // width
        if status := self.api.llama_decode(context, self.batch):
            sys.exit(f"llama_decode gave {status}")
        found = (self.api.llama_get_logits_ith(context, place) for place in range(width - 1, count, width))
        return [np.ctypeslib.as_array(row, (self.vocabulary,)) for row in found]


def main(job):
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a library prints stays out of the answers
    contender = (LlamaCpp if "file" in job else Shardwise)(job)
    for line in sys.stdin:
        method, arguments = json.loads(line)
        print(json.dumps(getattr(contender, method)(**arguments)), file=answers, flush=True)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
