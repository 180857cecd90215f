"""Models wide enough to quantize, whose widths are no multiples of a group, and their dequantized twins."""

import copy
from contextlib import ExitStack
from functools import partial

import torch
from torch import nn

from shardwise import formats
from shardwise.formats import Format
from shardwise.infer.cpu_decoder import FusedDecoder
from shardwise.kernels.products import round_activations
from shardwise.nn.quantized_weight import QuantizedWeight
from tests.infer.serving import build, logits, prompts

_WIDER = {
    "llama": {"hidden_size": 72, "head_dim": 8, "intermediate_size": 150},
    "gpt2": {"n_embd": 40, "n_inner": 150},
    "gpt_neox": {"intermediate_size": 70},
    "gemma": {"hidden_size": 40, "head_dim": 24},
    "bert": {"hidden_size": 40},
    "t5": {"d_model": 40, "d_kv": 8},
}
_SIDE_TABLES = ("wpe", "position_embeddings", "token_type_embeddings")


def wide(name="llama", **changes):
    return build(name, **{**_WIDER[name], **changes})


@torch.no_grad()
def dequantized(model, bits=8, group_size=32, symmetric=True, widths=None):
    """A copy in floats, each of whose matrices was rounded whole."""
    model, seen = copy.deepcopy(model), set()
    for name, layer in model.named_modules():
        is_conv1d, last = type(layer).__name__ == "Conv1D", name.rpartition(".")[2]
        if (is_conv1d or isinstance(layer, nn.Linear | nn.Embedding)) and layer.weight not in seen:
            seen.add(layer.weight)
            matrix = layer.weight.T if is_conv1d else layer.weight
            width = (widths or {}).get(last, 8 if last in _SIDE_TABLES else bits)
            if width is not None and matrix.shape[1] >= 32:
                matrix.copy_(formats.dequantize(formats.quantize(matrix, Format(width, group_size, symmetric))))
    return model


def packed_weights(model):
    weights = {name: param for name, param in model.named_parameters() if isinstance(param, QuantizedWeight)}
    return {name: weight.matrix.packed for name, weight in weights.items()}


def relative_error(ours, expected):
    return float((ours - expected).norm() / expected.norm())


def _assert_near(ours, run, reference, bits):
    """Within three times what it does to the reference to round its layers' inputs, as the kernels do."""

    def rounded(_, args):
        return round_activations(args[0].flatten(0, -2), bits).view(args[0].shape)

    with ExitStack() as stack, torch.no_grad():
        expected = run(reference)
        for layer in reference.modules():
            if isinstance(layer, nn.Linear) or type(layer).__name__ == "Conv1D":
                stack.enter_context(layer.register_forward_pre_hook(rounded))
        error, bound = relative_error(ours, expected), 3 * relative_error(run(reference), expected)
    assert error < bound, (error, bound)


def assert_computes_like(engine, reference, bits=8, inputs=None):
    _assert_near(logits(engine, inputs), partial(logits, inputs=inputs), reference, bits)


def assert_steps_like(engine, reference, bits=8):
    """The same for the fused decoder."""
    decoder, tokens = FusedDecoder.build(engine.module, None, engine._group), prompts()["input_ids"]
    assert isinstance(decoder, FusedDecoder), decoder
    ours = decoder.step(decoder.new_cache(3, 9, torch.float32), [0, 1, 2], list(tokens), all_logits=True)
    _assert_near(ours, lambda model: model(tokens).logits.flatten(0, 1), reference, bits)


def assert_same_values(model, reference):
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=0)
