"""Files that are already split, against the whole model that they were cut from."""

from dataclasses import replace

import pytest
import torch
import transformers
from torch import nn

from shardwise.errors import ConfigError, ModelError
from shardwise.loading import open_weights
from shardwise.policy import FileNames, policy_for
from tests.loading.megatron_files import rank_state, write
from tests.loading.support import load, on_meta
from tests.materialize.support import assert_identical, materialize, scrambled, tiny
from tests.support.tiny.megatron import MegatronConfig, MegatronGPT

pytestmark = pytest.mark.filterwarnings("error:.*records no checkpoint version")
CONFIG = MegatronConfig(hidden_size=24, num_attention_heads=6)


@pytest.fixture(scope="module")
def reference():
    return scrambled(lambda: MegatronGPT(CONFIG))


def empty(**changes):
    return on_meta(MegatronGPT, replace(CONFIG, **changes))


def transformer_of(content):
    return content["model"]["language_model"]["transformer"]


@pytest.mark.parametrize("version", [0, 1, 2, 3])
@pytest.mark.parametrize(("saved", "ranks"), [(1, 2), (2, 1), (2, 3), (3, 2), (6, 4)])
def test_any_size_and_version_loads_at_any_size_by_cuts(tmp_path, reference, saved, ranks, version):
    assert_identical(load(empty(), write(reference, tmp_path, saved, version), ranks, exact_reads=True), reference)


@pytest.mark.parametrize("version", [0, 1, 2])
def test_gpt2_takes_them_concatenated_and_transposed(tmp_path, version):
    config = replace(CONFIG, ffn_hidden_size=96)
    reference = scrambled(lambda: MegatronGPT(config))
    model = on_meta(tiny, "gpt2", n_embd=24, n_head=6, n_positions=31)
    renames = {
        "language_model.transformer.layers": "h",
        "language_model.transformer.final_layernorm": "ln_f",
        "language_model.embedding.word_embeddings": "wte",
        "language_model.embedding.position_embeddings": "wpe",
        "attention.query_key_value": "attn.c_attn",
        "attention.dense": "attn.c_proj",
        "dense_h_to_4h": "c_fc",
        "dense_4h_to_h": "c_proj",
        "input_layernorm": "ln_1",
        "post_attention_layernorm": "ln_2",
    }
    policy = replace(policy_for(model), file_names=FileNames(prefixes=["transformer"], renames=renames))
    load(model, write(reference, tmp_path, 3, version), 2, exact_reads=True, policy=policy)
    tokens = torch.randint(67, (2, 9))
    torch.testing.assert_close(model(tokens).logits, reference(tokens).logits)


@pytest.mark.parametrize("version", [0, 2])
def test_grouped_queries_and_a_fused_gate(tmp_path, version):
    sizes = {"hidden_size": 24, "intermediate_size": 10, "num_attention_heads": 8, "num_key_value_heads": 4}
    config = transformers.Phi3Config(vocab_size=66, num_hidden_layers=1, pad_token_id=0, eos_token_id=1, **sizes)
    reference = scrambled(lambda: transformers.Phi3ForCausalLM(config))
    for rank in range(2):
        state = {}
        for name, value in reference.state_dict().items():
            if "qkv" in name:
                parts = [part.chunk(2)[rank] for part in value.split([24, 12, 12])]
                by_group = torch.cat([part.unflatten(0, (2, -1)) for part in parts], 1).flatten(0, 1)
                value = by_group if version else torch.cat(parts)
            elif "gate_up" in name:
                value = torch.cat([half.chunk(2)[rank] for half in value.chunk(2)])
            elif value.ndim == 2:
                value = value.chunk(2, int("_proj" in name))[rank]
            state[name] = value.clone()
        torch.save({"module": state}, tmp_path / f"{rank}.pt")
    listed = {"type": "Megatron", "version": version, "checkpoints": ["0.pt", "1.pt"]}
    model = on_meta(transformers.Phi3ForCausalLM, config)
    assert_identical(load(model, listed, 3, exact_reads=True, base_dir=tmp_path), reference)
    with pytest.warns(UserWarning, match="records no"), pytest.raises(ConfigError, match="version 1 has no order"):
        open_weights(reference, listed | {"version": 1.0}, base_dir=tmp_path)


def test_the_files_own_version_counts_and_a_doubtful_one_is_reported(tmp_path, reference):
    assert_identical(load(empty(), write(reference, tmp_path, 2, 3) | {"version": 1.0}), reference)
    listed = write(reference, tmp_path, 2, 1, lambda content, _: content.pop("checkpoint_version"))
    with pytest.warns(UserWarning, match="order of version 1"):
        assert_identical(load(empty(), listed), reference)


def test_one_file_alone_and_a_folder_that_deepspeed_saved(tmp_path, reference):
    assert_identical(load(empty(), tmp_path / write(reference, tmp_path, 1, 1)["checkpoints"][0]), reference)
    with pytest.raises(ModelError, match="one of 2 tensor-parallel slices"):
        open_weights(empty(), tmp_path / write(reference, tmp_path, 2, 1)["checkpoints"][0])
    (tmp_path / "latest").write_text("step")
    (tmp_path / "step").mkdir()
    for rank in range(2):
        content = {"module": rank_state(reference, 2, rank, 1), "checkpoint_version": 1.0, "mp_world_size": 2}
        torch.save(content, tmp_path / f"step/mp_rank_{rank:02}_model_states.pt")
    assert_identical(load(empty(), tmp_path, 3), reference)


BIAS, NORM = "layers.1.mlp.dense_h_to_4h.bias", "layers.0.input_layernorm.weight"


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda c, r: transformer_of(c).pop(BIAS), rf"Missing from the weights: \S+{BIAS}"),
        (lambda c, r: r and transformer_of(c).pop(BIAS), f"{BIAS} is in only one of"),
        (lambda c, r: transformer_of(c).update(extra=torch.ones(r + 1)), r"Not in the model: \S+\.extra"),
        (lambda c, r: r and transformer_of(c).update({BIAS: torch.ones(17)}), rf"{BIAS} .* \[19\], \[17\]\. Joined"),
        (lambda c, r: r and transformer_of(c).update({BIAS: torch.ones(18).char()}), f"{BIAS} .*not floating"),
        (lambda c, r: r and transformer_of(c).update({NORM: torch.ones(5)}), rf"{NORM} .* \[24\], \[5\]\. The policy"),
        (lambda c, r: transformer_of(c).update({NORM: torch.ones(12)}), rf"Of another shape: \S+{NORM}"),
        (lambda c, r: c.update(iteration=r), "iteration is 0 in .* and 1 in"),
        (lambda c, r: c.update(mp_world_size=4), "one of 4 tensor-parallel slices"),
        (lambda c, r: c.update(checkpoint_version=2.5), "Known are"),
        (lambda c, r: vars(c["args"]).update(pipeline_model_parallel_size=2), "2 pipeline stages"),
        (lambda c, r: vars(c["args"]).update(num_attention_heads=12), "12 heads in .* the model 6"),
    ],
)
def test_wrong_files_are_refused(tmp_path, reference, edit, message):
    with pytest.raises(ModelError, match=message):
        open_weights(reference, write(reference, tmp_path, 2, 2, edit))


def test_a_wrong_list_or_model_is_refused(tmp_path, reference):
    listed = write(reference, tmp_path, 2, 1)
    no_attention = replace(policy_for(reference), attention=None)
    for model, changes, policy, message in [
        (reference, {"checkpoints": listed["checkpoints"][::-1]}, None, r"ranks \[1, 0\]"),
        (reference, {"mp_size": 4}, None, '"mp_size": 4, but 2'),
        (reference, {"version": 0}, None, "version 1, but its list says 0"),
        (reference, {"version": "new"}, None, "Give a number"),
        (reference, {}, no_attention, "does not say which the model has"),
        (nn.Linear(2, 2), {}, None, "no policy"),
        (empty(vocab_size=97), {}, None, r"word_embeddings\.weight .* model's \[97, 24\]"),
        (empty(vocab_size=64), {}, None, r"word_embeddings\.weight .* model's \[64, 24\]"),
    ]:
        with pytest.raises((ConfigError, ModelError), match=message):
            open_weights(model, listed | changes, policy=policy)


def test_training_takes_the_policys_names_too(tmp_path, reference):
    renamed = {
        name.removeprefix("language_model.").replace("encoder", "transformer"): value
        for name, value in reference.state_dict().items()
    }
    torch.save(renamed, tmp_path / "weights.pt")
    assert_identical(materialize(empty(), tmp_path / "weights.pt", ranks=2), reference)
