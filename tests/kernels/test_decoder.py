"""The native decoder with each instruction set, and its own checks. tests/infer/decoder has the rest."""

from array import array
from dataclasses import replace

import pytest
import torch

from shardwise import UsageError
from shardwise.kernels.decoder.program import CHUNK, Program, TokenRun, Workspace
from shardwise.kernels.decoder.specs import ACTIVATIONS, LinearSpec
from tests.infer.cpu_decoder.support import assert_decodes_like, built, inject, make
from tests.quant.mixtures import mixture


def test_attention_norms_and_rotary(kernels):
    changes = {"head_dim": 34, "sliding_window": 140}
    current = inject(make("qwen3", **changes))[1]
    if kernels == "torch":
        assert current.get() == "the native kernels are not in use"
        return
    for dtype, tolerance in [(torch.float32, 1e-4), (torch.float16, 1e-2)]:
        assert_decodes_like(built(current), make("qwen3", **changes), (9, 4, 200), tolerance, dtype)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_far_from_zero(kernels, activation):
    models = [make("gpt2", activation_function=activation, n_layer=1) for _ in range(2)]
    for model in models:
        mlp = model.transformer.h[0].mlp
        mlp.c_fc.bias.data[:8] = torch.tensor([-1e4, -100, -20, -6, 6, 20, 100, 1e4])
        mlp.c_proj.weight.data[4:8] *= torch.tensor([[1e-1], [1e-2], [1e-4], [1e-8]])
    if kernels != "torch":
        assert_decodes_like(built(inject(models[0])[1]), models[1], tolerance=2e-5)


def test_experts_and_sinks(kernels):
    changes = {"intermediate_size": 36, "swiglu_limit": 1.5}
    if kernels != "torch":
        decoder = built(inject(mixture("gpt_oss", **changes))[1])
        assert_decodes_like(decoder, mixture("gpt_oss", **changes), tolerance=2e-4)


def test_the_sizes_of_experts_are_checked():
    network = built(inject(mixture("mixtral"))[1])._program.network
    block = network.blocks[0]
    own, routing = block.mixture, block.mixture.routing
    routings = [{"chosen": 6}, {"groups": 2}, {"groups": 5, "chosen_groups": 2}, {"preferences": torch.ones(4)}]
    changes = [{"own": range(1, 6)}, {"own": range(4)}, {"up": own.down}]
    for change in [*changes, *({"routing": routing._replace(**each)} for each in routings)]:
        with pytest.raises(UsageError, match="its experts do not fit"):
            Program(replace(network, blocks=(replace(block, mixture=replace(own, **change)),)))


def test_sizes_are_checked_before_pointers_are_passed():
    network = built(inject(make("llama"))[1])._program.network
    block = network.blocks[0]
    for wrong in [
        replace(network, blocks=(replace(block, qkv=block.qkv[:2]),)),
        replace(network, blocks=(replace(block, down=LinearSpec(block.down.weight[:, 1:])),)),
        replace(network, blocks=(replace(block, mlp_norm=block.mlp_norm._replace(weight=torch.ones(3))),)),
        replace(network, logits=network.logits + 1),
    ]:
        with pytest.raises(UsageError, match="do not fit"):
            Program(wrong)
    program, one = Program(network), array("q", [1])
    pages, logits = torch.zeros(1, 2, program.page_size), torch.zeros(1, network.logits)
    for arguments in [
        (pages, [TokenRun(1, 0, one, 1)], logits, 0),
        (pages, [TokenRun(0, 256, one, 1)], logits, 0),
        (pages, [TokenRun(0, 0, one * (CHUNK + 1), 1)], logits, 0),
        (pages, [TokenRun(0, 0, one, 1)], logits, 1),
        (pages.bfloat16(), [TokenRun(0, 0, one, 1)], logits, 0),
    ]:
        with pytest.raises(UsageError):
            program.run(Workspace(), *arguments)
