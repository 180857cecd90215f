import copy
import logging
import pickle

import pytest
import torch
from torch import nn

import shardwise as sw
from shardwise import formats
from shardwise.formats import Format
from shardwise.infer.cpu_decoder import FusedDecoder
from shardwise.infer.current import CurrentDecoder
from shardwise.nn import quantized_weight
from shardwise.quant import window
from tests.infer.serving import assert_unchanged, logits, recorded, snapshot
from tests.quant.support import (
    assert_computes_like,
    assert_same_values,
    assert_steps_like,
    dequantized,
    packed_weights,
    relative_error,
    wide,
)
from tests.support.tiny.architectures import scrambled, text_inputs


@pytest.mark.parametrize(("name", "bits"), [("llama", 8), ("llama", 3), ("gpt2", 4), ("gpt_neox", 6), ("gemma", 5)])
def test_both_paths_compute_with_the_rounded_weights(name, bits):
    model = wide(name)
    reference = dequantized(model, bits)
    engine = sw.init_inference(model, dtype=torch.int8 if bits == 8 else f"int{bits}")
    assert_same_values(model, reference)
    assert packed_weights(model).keys() == {name for name, param in reference.named_parameters() if param.dim() == 2}
    with recorded((quantized_weight, "dequantize")) as calls:
        assert_computes_like(engine, reference, bits)
    assert not calls
    assert_steps_like(engine, reference, bits)


@pytest.mark.parametrize("name", ["bert", "t5"])
def test_models_that_are_no_decoders(name):
    model, inputs = wide(name), text_inputs(left=False)
    reference = dequantized(model, 5)
    engine = sw.init_inference(model, dtype="int5")
    assert_same_values(model, reference)
    assert_computes_like(engine, reference, inputs=inputs)


def test_int8_saves_memory_and_keeps_no_float_copy():
    model = wide(hidden_size=256, num_attention_heads=8, num_key_value_heads=8, head_dim=32, intermediate_size=256)
    matrices = {name: param for name, param in model.named_parameters() if param.dim() == 2}
    before = sum(param.nbytes for param in matrices.values())
    storages = [torch.multiprocessing.reductions.StorageWeakRef(param.untyped_storage()) for param in matrices.values()]
    logits(sw.init_inference(model, dtype=torch.int8))
    assert all(storage.expired() for storage in storages)
    assert all(model.get_parameter(name) is param for name, param in matrices.items())
    assert model.lm_head.weight is model.model.embed_tokens.weight
    held = {t.untyped_storage() for packed in packed_weights(model).values() for t in packed.tensors().values()}
    assert sum(storage.nbytes() for storage in held) <= 0.3 * before


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_folder_is_quantized_a_few_rows_at_a_time(name, tmp_path, monkeypatch):
    monkeypatch.setattr(window, "_BLOCK", 500)
    model = wide(name).bfloat16()
    model.save_pretrained(tmp_path)
    with recorded((window, "quantize")) as calls:
        engine = sw.init_inference(tmp_path, dtype="int4")
    assert 400 < max(block.numel() for block, *_ in calls) <= 500
    assert engine.dtype == torch.float32
    assert_same_values(engine.module, dequantized(model.float(), 4))


def test_widths_by_name_groups_and_zero_points():
    model, widths = wide(), {"k_proj": 8, "gate_proj": 6, "down_proj": None}
    reference = dequantized(model, 5, 64, False, widths | {"embed_tokens": 7})
    by_name = {"layers.*.k_proj": 8, "mlp.gate_proj.weight": 6, "down_proj": None, "lm_head": 7, "gate_*": 2}
    engine = sw.init_inference(model, dtype="int5", quant={"bits": by_name, "group_size": 64, "symmetric": False})
    assert_same_values(model, reference)
    assert_computes_like(engine, reference)
    assert isinstance(FusedDecoder.build(model), FusedDecoder)


def test_deepspeeds_block(caplog):
    model, weight = nn.Linear(40, 3), {"enabled": True, "num_bits": 4, "q_type": "asymmetric", "q_groups": 1}
    with caplog.at_level(logging.WARNING, "shardwise"):
        sw.init_inference(model, {"dtype": "int8", "quant": {"enabled": True, "weight": weight}})
    assert packed_weights(model)["weight"].format == Format(4, 32, False)
    assert caplog.messages[0].endswith("change nothing: quant.weight.q_groups.")


@pytest.mark.parametrize(
    ("dtype", "quant", "message"),
    [
        ("fp16", {"group_size": 64}, "dtype does not"),
        ("int8", {"weight": {"enabled": False}}, "is false"),
        ("int4", {"weight": {"num_bits": 8}}, "contradicts"),
        ("int4", {"symmetric": True, "weight": {"q_type": "asymmetric"}}, "contradicts"),
        ("int1", {}, "int2 to int8"),
        ("int8", {"group_size": 48}, "multiple of 32"),
        ("int8", {"bits": 4}, "dict from names"),
        ("int8", {"bits": {"0": 9}}, "from 2 to 8"),
        ("int8", {"bits": {"head": 4}}, "no quantized layer matches"),
        ("int8", {"groupsize": 64}, "Did you mean 'quant.group_size'"),
        ("int8", {"qkv": {"enabled": False}}, "keeps a matrix in floats"),
    ],
)
def test_bad_settings(dtype, quant, message):
    with pytest.raises(sw.ConfigError, match=message):
        sw.init_inference(nn.Sequential(nn.Linear(40, 3)), dtype=dtype, quant=quant)


def test_weights_that_cannot_be_rounded_leave_the_model_as_it_was():
    model = nn.Sequential(nn.Linear(40, 40), nn.Linear(40, 3))
    model[1].weight.data[2, 5] = torch.inf
    before = snapshot(model)
    with pytest.raises(sw.ModelError, match=r"1\.weight: .*infinity"):
        sw.init_inference(model, dtype="int8")
    assert_unchanged(model, before)
    with pytest.raises(sw.ModelError, match="Nothing in this model"):
        sw.init_inference(nn.Linear(5, 5), dtype="int8")


def test_a_model_that_mostly_stays_in_floats_says_so(caplog):
    with caplog.at_level(logging.WARNING, "shardwise"):
        sw.init_inference(nn.ModuleList([nn.Conv1d(40, 40, 3), nn.Linear(40, 40)]), dtype="int8")
    assert "75% of this model's values stay in floats, such as 0.weight" in caplog.text


class OwnProduct(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T * 2


class ReadsWeights(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(50, 40), nn.Embedding(9, 40)
        self.encoder = nn.TransformerEncoderLayer(40, 2, 45, batch_first=True)
        self.own = OwnProduct(40, 40, bias=False)

    def forward(self, ids):
        x = self.encoder(self.tokens(ids) + self.positions.weight[: ids.shape[1]])
        return nn.functional.linear(self.own(x.to(self.own.weight.dtype)), self.tokens.weight)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_code_that_reads_weights_gets_their_values(mode):
    model, ids = scrambled(ReadsWeights()), torch.arange(14).view(2, 7)
    reference = dequantized(model)
    engine = sw.init_inference(model, dtype="int8")
    with mode():
        assert relative_error(engine(ids), reference(ids).detach()) < 2e-4
        weight, values = model.own.weight, reference.own.weight.detach()
        assert weight.tolist() == values.tolist()
        assert torch.equal(weight.data.T.reshape(-1)[3:9], values.T.reshape(-1)[3:9])
    assert isinstance(weight, nn.Parameter)


def test_gradients_reach_the_input():
    model = scrambled(nn.Sequential(nn.Linear(40, 50), nn.Tanh(), nn.Linear(50, 3)))
    reference, x = dequantized(model), torch.randn(2, 5, 40, requires_grad=True)
    engine = sw.init_inference(model, dtype="int8")
    ours, expected = (torch.autograd.grad(each(x).sum(), x)[0] for each in (engine, reference))
    assert relative_error(ours, expected) < 2e-4


@pytest.mark.parametrize(
    "write",
    [
        lambda weight: weight.mul_(2),
        lambda weight: weight.data.__setitem__(0, 1.0),
        lambda weight: weight[1].zero_(),
        lambda weight: weight.T.copy_(torch.ones(40, 3)),
        lambda weight: torch.add(torch.ones(3, 40), 1, out=weight),
    ],
)
def test_a_write_is_refused_and_never_lost(write):
    layer = sw.init_inference(nn.Linear(40, 3), dtype="int8").module
    with pytest.raises(sw.UsageError, match="cannot be changed"):
        write(layer.weight)


def test_copying_saving_and_casting(tmp_path):
    model = wide("gpt2")
    reference = dequantized(model)
    current = CurrentDecoder(FusedDecoder, sw.init_inference(model, dtype="int8").to("cpu").float().module)
    decoder, twin = current.get(), copy.deepcopy(model)
    assert packed_weights(twin).keys() == packed_weights(model).keys() != set()
    assert torch.equal(logits(twin), logits(model))
    pickled = pickle.loads(pickle.dumps(model.lm_head.weight))
    assert torch.equal(formats.dequantize(pickled.matrix.packed), reference.lm_head.weight)
    assert torch.equal(logits(twin.share_memory()), logits(model))
    with pytest.raises(sw.UsageError, match="no memory in floats"):
        model.lm_head.weight.data_ptr()
    model.save_pretrained(tmp_path)
    assert_same_values(type(reference).from_pretrained(tmp_path), reference)
    torch.testing.assert_close(logits(model.double()), logits(reference.double()))
    assert model.lm_head.weight is model.transformer.wte.weight
    assert current.get() is not decoder
