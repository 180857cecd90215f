"""On packed weights the decoder agrees with the injected model, which goes through the same products."""

import warnings

import pytest
import torch

from shardwise.formats import Packed
from tests.infer.cpu_decoder.support import assert_decodes_like, built, inject, make
from tests.infer.test_adapters import CASES, adapted
from tests.support.ranks import run_ranks

# Up to 4 bits, activations are rounded to 8 bits, and a difference in the last place can tip one of them.
FINE, COARSE = 1e-3, 3e-2
MIXED = {"bits": {"*k_proj": 6, "*v_proj": None, "*up_proj": 5}, "symmetric": False, "group_size": 64}
SETTINGS = [
    ("llama", {"dtype": "int8", "quant": MIXED}, FINE),
    ("gpt2", {"dtype": "int8"}, FINE),
    ("codegen", {"dtype": "int5"}, FINE),
    ("gemma", {"dtype": "int4"}, COARSE),
    ("gpt_neox", {"dtype": "int3"}, COARSE),
]


def agree(folder):
    for name, settings, tolerance in SETTINGS:
        engine, current = inject(make(name), **settings)
        decoder = built(current)
        assert isinstance(decoder._program.network.blocks[0].down.weight, Packed)
        assert decoder.cache_dtype == torch.float16
        assert_decodes_like(decoder, engine, tolerance=tolerance, dtype=torch.float32)
        if (folder / name).exists():
            engine.load_adapter(folder / name)
            assert_decodes_like(built(current), engine, tolerance=tolerance, dtype=torch.float32)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    for name, options in (CASES[case] for case in ("fused and row", "Conv1D", "tied and scaled")):
        with warnings.catch_warnings(action="ignore"):
            adapted(name, options).save_pretrained(folder / name)
    return folder


def test_on_one_rank(folder):
    agree(folder)


def test_with_cuts_inside_groups(folder):
    run_ranks(3, agree, folder)
