"""What a model keeps in fp32 stays so when it trains, is saved, exported and served in 16 bits."""

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn

import shardwise as sw
from tests.support.models import VOCABULARY, seeded, t5, token_batch
from tests.support.ranks import run_ranks

ROUTER = "model.layers.1.mlp.gate"
BIAS, WEIGHT = f"{ROUTER}.e_score_correction_bias", f"{ROUTER}.weight"


def glm():
    sizes = {"hidden_size": 32, "intermediate_size": 24, "moe_intermediate_size": 8, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
    config = transformers.Glm4MoeConfig(vocab_size=VOCABULARY, n_routed_experts=32, **sizes, **heads)
    model = transformers.Glm4MoeForCausalLM(config)
    model.get_buffer(BIAS).uniform_(6.9, 7.0)
    return model


def start(model, stage, precision="bf16", **options):
    config = {"train_micro_batch_size_per_gpu": 2, precision: {"enabled": True}, "zero_optimization": {"stage": stage}}
    return sw.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), 0.1), config=config, **options)[0]


def dtypes_of(model):
    return {name: each.dtype for name, each in (*model.named_parameters(), *model.named_buffers())}


def train_save_and_serve(folder, stage):
    plain = transformers.AutoModelForCausalLM.from_pretrained(folder / "base", dtype=torch.bfloat16)
    batch, engine = seeded(token_batch, 2, 9), start(seeded(glm), stage)
    assert torch.equal(engine.module.get_buffer(BIAS), plain.get_buffer(BIAS))
    assert dtypes_of(engine.module) == dtypes_of(plain)
    output = engine(**batch)
    torch.testing.assert_close(output.logits, plain(**batch).logits)
    engine.backward(output.loss)
    engine.step()
    engine.save_checkpoint(folder / "run")

    resumed = start(seeded(glm, seed=1), 3 - stage)
    resumed.load_checkpoint(folder / "run")
    resumed.export(folder / "out", torch.bfloat16)
    exported, trained = load_file(folder / "out" / "model.safetensors"), engine.module.get_parameter(WEIGHT)
    torch.testing.assert_close(exported[BIAS], plain.get_buffer(BIAS), rtol=0, atol=0)
    torch.testing.assert_close(exported[WEIGHT], sw.utils.safe_get_full_fp32_param(trained), rtol=0, atol=0)
    assert exported["lm_head.weight"].dtype == torch.bfloat16

    for source in (seeded(glm), folder / "base"):
        served = sw.init_inference(source, dtype=torch.bfloat16)
        assert dtypes_of(served.module) == dtypes_of(plain)
        assert torch.equal(served.module.get_buffer(BIAS), plain.get_buffer(BIAS))


@pytest.mark.parametrize("stage", [3, pytest.param(1, marks=pytest.mark.exhaustive)])
def test_a_router_stays_in_fp32_from_training_to_inference(stage, tmp_path):
    seeded(glm).save_pretrained(tmp_path / "base")
    run_ranks(2, train_save_and_serve, tmp_path, stage)


def wide_names(model):
    return {name for name, dtype in dtypes_of(model).items() if dtype == torch.float32}


def cast_wrapped_models():
    unlisted = glm()
    for module in unlisted.modules():
        module._keep_in_fp32_modules_strict = None
    start(unlisted, 2)
    assert wide_names(unlisted) >= {BIAS, WEIGHT}  # its constructor asks for fp32
    wrapped = nn.ModuleDict({"network": t5()})  # T5 lists "wo"
    start(wrapped, 2, "fp16")
    assert wide_names(wrapped) == {name for name, _ in wrapped.named_parameters() if ".wo." in name}
    with sw.zero.Init(dtype=torch.bfloat16):
        sharded = seeded(glm)
    torch.testing.assert_close(sharded.get_parameter(WEIGHT).data, seeded(glm).get_parameter(WEIGHT), rtol=0, atol=0)
    assert sharded.lm_head.weight.dtype == torch.bfloat16


def test_constructors_count_as_lists_do_and_a_list_holds_within_its_model():
    run_ranks(1, cast_wrapped_models)


class Own(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1)
        self.register_buffer("shift", torch.linspace(6.9, 7.0, 4))
        self.register_buffer("rows_seen", torch.tensor(1000.0))
        self.register_buffer("rotation", torch.randn(3, 3))

    def forward(self, x):
        self.rows_seen += len(x)
        return self.last(self.norm(self.first(x @ self.rotation) + self.shift)).sum()


def train_own_model(stage):
    engine = start(model := Own(), stage)
    engine.backward(engine(torch.randn(3, 3).bfloat16()))
    engine.step()
    assert wide_names(model) == {"shift", "rows_seen"}
    assert torch.equal(model.shift, Own().shift)
    assert model.rows_seen == 1003
    model = Own().bfloat16()
    model.rotation = torch.randn(3, 3)
    assert wide_names(start(model, stage).module) == {"rotation"}


def test_the_buffers_of_own_layers_keep_their_precision_and_the_model_runs():
    run_ranks(1, train_own_model, 3)
