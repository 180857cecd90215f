"""Runs with keys of the `shardwise` block, beside plain PyTorch."""

import logging
import sys
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import peft
import torch

from shardwise.train.passes import compiling
from tests.support import models
from tests.support.ranks import run_ranks
from tests.support.training import SGD, Run, assert_equal

SIZES = {**models._LLAMA, "num_hidden_layers": 2, "head_dim": 8}


def gemma2():
    caps = {"final_logit_softcapping": 0.5, "attn_logit_softcapping": None, "sliding_window": 4}
    return models._transformer("Gemma2ForCausalLM", "Gemma2Config", **SIZES, **caps)


def granite():
    return models._transformer("GraniteForCausalLM", "GraniteConfig", **SIZES, logits_scaling=0.25)


def balanced_mixtral():
    model = models.mixtral()
    model.config.output_router_logits, model.router_aux_loss_coef = True, 0.5
    return model


def lora(**options):
    config = peft.LoraConfig(r=3, target_modules="all-linear", init_lora_weights=False, **options)
    return peft.get_peft_model(models.llama(), config)


MODELS = {
    "llama": models.large_vocabulary,
    "gemma2": gemma2,
    "granite": granite,
    "mixtral": balanced_mixtral,
    "lora": lora,
    "bert": models.bert,
    "t5": models.t5,
}


def masked_batch(rows):
    """The first two rows, which are one rank's micro-batch, have no target."""
    tokens = torch.randint(3, models.VOCABULARY, (rows, 7))
    labels = tokens.masked_fill(torch.rand(tokens.shape) < 0.3, -100)
    labels[:, -1], labels[:2] = tokens[:, -1], -100
    return {"input_ids": tokens, "labels": labels}


def trained(model):
    return [param for param in model.parameters() if param.requires_grad]


def make_run(name, steps=3, tensor_size=1, **keys):
    batches, optimizer = models.batches(masked_batch, steps, rows=8), partial(SGD, lr=0.005)
    options = {"accumulation": 2, "clipping": 0.5, "in_turn": True, "tensor_size": tensor_size}
    return Run(MODELS.get(name, name), batches, optimizer, trained, config={"shardwise": keys}, **options)


class Said(logging.Handler):
    def __init__(self):
        super().__init__()
        self.lines = []

    def emit(self, record):
        self.lines.append(record.getMessage())


@contextmanager
def watching(backend="aot_eager"):
    """Gives the warnings, and the graphs that are compiled. Only inductor needs a C++ compiler, and seconds."""
    said, graphs, logger = Said(), [], logging.getLogger("shardwise")

    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    if "torch._dynamo" in sys.modules:  # or it remembers that an earlier test's rows had another length
        torch.compiler.reset()
    logger.addHandler(said)
    try:
        with patch.object(compiling, "BACKEND", backend if backend == "inductor" else counting):
            yield said.lines, graphs
    finally:
        logger.removeHandler(said)


def train_watched(run, stage, backend):
    with watching(backend) as (said, graphs):
        return run.train(stage), said, len(graphs)


def check(run, world, stage, transport="shm", backend="aot_eager", device="cpu"):
    """Returns rank 0's warnings, and how many graphs it compiled."""
    expected = replace(run, config={}).reference(world // (run.tensor_size * run.sequence_size))
    results = run_ranks(world, train_watched, run, stage, backend, transport=transport, device=device)
    for result, *_ in results:
        assert_equal(result, expected)
    return results[0][1:]
