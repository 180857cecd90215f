"""`train --lora-rank`, and `eval` of an adapter, against PEFT."""

import json
from dataclasses import replace
from functools import partial

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from shardwise.errors import ConfigError, ModelError
from shardwise.launch.events import ignore
from shardwise.recipes import checkpoint as offline
from shardwise.recipes.evaluate.request import EvalRequest
from shardwise.recipes.lora import LoraFlags
from tests.recipes.finetune.test_job import SGD, prepare, train_plainly
from tests.recipes.finetune.test_resume import make_request, run, unbroken, with_flags
from tests.recipes.runs import logged
from tests.recipes.tiny import documents, encode_all, plain_loss, save_tiny_model, tiny_model, write_records
from tests.support.adapters import adapted
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
LORA = LoraFlags(3, dropout=0.2)


def untrained(job):
    engine = job.model.engine({"train_batch_size": 1}, lora=job.lora)
    return engine.module.state_dict()


@pytest.mark.parametrize(
    ("architecture", "ranks", "options", "targets"),
    [
        ("llama", 4, {"tp": 2, "stage": 3, "recompute": True}, None),
        ("gpt2", 2, {"stage": 2}, None),
        ("llama", 2, {"tp": 2, "stage": 1}, "embed_tokens,layers.1.mlp.up_proj"),
        ("mixtral", 2, {"ep": 2, "stage": 3}, "experts"),
    ],
    ids=str,
)
def test_training_follows_peft_and_peft_loads_the_result(tmp_path, architecture, ranks, options, targets):
    job = prepare(tmp_path, ranks, architecture, SGD, batch_size=3, lora=LoraFlags(3, targets=targets), **options)
    result = run_ranks(ranks, job, ignore)[0]
    wanted = targets.split(",") if targets else "all-linear"
    stacks = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    options = stacks if targets == "experts" else {"target_modules": wanted}
    model = adapted(partial(tiny_model, architecture), lora_alpha=16, **options)
    model.load_state_dict(untrained(job))
    _, losses, norms = train_plainly(job, partial(torch.optim.SGD, lr=0.05, momentum=0.5), model=model)
    assert result["losses"] == pytest.approx(losses, rel=1e-5)
    assert logged(job.out, "grad_norm") == pytest.approx(norms, rel=1e-5)
    tuned = peft.PeftModel.from_pretrained(tiny_model(architecture), job.out / "model")
    torch.testing.assert_close(tuned.state_dict(), model.state_dict())
    assert AutoTokenizer.from_pretrained(job.out / "model").chat_template
    assert all("lora_" in tensor["name"] for tensor in offline.inspect(job.out / "checkpoints")["tensors"])


def test_a_run_resumes_exactly_and_its_model_can_be_merged_afterwards(tmp_path):
    request, folder = make_request(tmp_path, lora=LORA, tp=2, lr=None), tmp_path / "run/model"
    run(request, 2, stop_at=3)
    assert run(request, 2)["losses"] == unbroken(request, 2)["losses"]
    assert max(logged(request.out, "lr")) == 1e-3
    weights = (folder / "adapter_model.safetensors").read_bytes()
    assert weights == (tmp_path / "unbroken/model/adapter_model.safetensors").read_bytes()
    expected = peft.AutoPeftModelForCausalLM.from_pretrained(folder).merge_and_unload().state_dict()
    assert not run(with_flags(request, lora=replace(LORA, merge=True), tp=None))["adapter"]
    assert not list(folder.glob("adapter*"))
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(folder).state_dict(), expected)
    assert run(with_flags(request, tp=None))["adapter"]
    assert [path.read_bytes() for path in folder.glob("*.safetensors")] == [weights]


def test_another_adapter_is_another_run(tmp_path):
    request = make_request(tmp_path, lora=LORA)
    run(request, stop_at=2)
    for lora, words in [
        (replace(LORA, rank=4), "has --lora-rank 3, and this command has 4"),
        (replace(LORA, alpha=2.5), "Give --lora-alpha 16,"),
        (replace(LORA, targets="c_fc"), "Give --lora-targets c_attn,c_fc,c_proj,"),
        (LoraFlags(), "Give --lora-rank 3"),
    ]:
        with pytest.raises(ConfigError, match=words):
            run(with_flags(request, lora=lora))
    assert run(replace(request, steps=2))["resumed_from"] == 2  # how a stopped run gives its adapter
    same_layers = replace(LORA, targets="mlp.c_proj,c_fc,attn.c_proj,c_attn", dropout=0)
    assert "--lora-dropout from 0.2 to 0." in run(with_flags(request, lora=same_layers))["notes"]
    path = request.out / "model/adapter_model.safetensors"
    save_file({name: 2 * tensor for name, tensor in load_file(path).items()}, path)
    with pytest.raises(ConfigError, match="not the file that this run wrote"):
        run(replace(request, steps=9))


def save_adapter(folder, **options):
    base = partial(AutoModelForCausalLM.from_pretrained, save_tiny_model(folder / "base"))
    model = adapted(base, **options)
    model.save_pretrained(folder / "adapter")
    return model, EvalRequest(str(folder / "adapter"), write_records(folder / "a.jsonl", documents(9)))


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (1, {"use_dora": True}),
        (2, {"modules_to_save": ["lm_head"], "use_rslora": True}),
        (2, {"target_modules": ["embed_tokens"]}),
    ],
    ids=str,
)
def test_eval_of_an_adapter_is_pefts(tmp_path, ranks, options):
    model, request = save_adapter(tmp_path, **options)
    result = run_ranks(ranks, request.prepare(ranks, tmp_path, ignore), ignore)[0]
    assert result["loss"] == pytest.approx(plain_loss(model, encode_all(documents(9))).item(), rel=1e-5)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"r": 4}, "Of another shape: .*lora_A"),
        ({"target_modules": ["q_proj"]}, "Not in the model: .*down_proj"),
        ({"modules_to_save": ["norm"]}, r"Missing: .*norm\.weight"),
        ({"target_modules": ["absent"]}, "does not fit its base"),
        ({"base_model_name_or_path": None}, "names no base"),
        ({"base_model_name_or_path": "./absent"}, "cannot use the base model.*absent"),
        ({"peft_type": "IA3"}, "not 'LORA'"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"megatron_config": {"a": 1}}, "megatron_config"),
    ],
    ids=str,
)
def test_an_adapter_that_does_not_fit_is_refused(tmp_path, change, words):
    _, request = save_adapter(tmp_path)
    path = tmp_path / "adapter/adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ModelError, match=words):
        request.prepare(1, tmp_path, ignore)(ignore)
