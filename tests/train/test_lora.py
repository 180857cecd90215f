"""PEFT models under every stage and split, against PEFT in one process."""

from dataclasses import replace
from functools import partial

import pytest
import torch

import shardwise as sw
from tests.support import models
from tests.support.adapters import adapted
from tests.support.ranks import run_ranks
from tests.support.training import SGD, Run, assert_equal, assert_identical, call_model, describe_engine
from tests.support.turns import in_turns

BATCHES = models.batches(models.token_batch, steps=2, rows=6)
UNEVEN = partial(models.llama, hidden_size=36, num_attention_heads=9, num_key_value_heads=3, attention_bias=True)


def recomputing(reentrant):
    model = models.llama()
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    return model


def against_the_base(model, batch, step, rank):
    """As in preference tuning, where the base is the reference."""
    with torch.no_grad(), model.disable_adapter():
        reference = model(**batch).logits
    output = model(**batch)
    return output.loss + (output.logits - reference).square().mean()


def run_of(make_base=models.llama, compute_loss=call_model, **options):
    return Run(partial(adapted, make_base, **options), BATCHES, compute_loss=compute_loss, clipping=0.1)


LLAMA = run_of()
RUNS = {
    "all linear": LLAMA,
    "fused Conv1D": run_of(models.gpt2, bias="lora_only", lora_bias=True),
    "one KV head": run_of(partial(models.llama, num_key_value_heads=1)),
    "uneven heads": run_of(UNEVEN),
    "recomputed": run_of(partial(recomputing, False)),
    "recomputed, reentrant": run_of(partial(recomputing, True)),
    "modules to save": run_of(target_modules=["q_proj"], modules_to_save=["lm_head", "norm", "input_layernorm"]),
    "embedding and head": run_of(target_modules=["embed_tokens", "lm_head", "v_proj"]),
    "disabled for a pass": run_of(compute_loss=against_the_base),
}


@pytest.mark.parametrize(("world", "tensor_size", "stage"), list(in_turns([(2, 1), (3, 3), (4, 2)], [0, 1, 3, 2])))
def test_every_stage_and_split_trains_as_peft_does(world, tensor_size, stage):
    replace(LLAMA, tensor_size=tensor_size).check(world, stage)


@pytest.mark.parametrize(
    ("case", "world", "tensor_size", "stage"), list(in_turns(list(RUNS)[1:], [(3, 1, 3), (2, 2, 1), (4, 2, 3)]))
)
def test_every_kind_of_adapter_trains_as_peft_does(case, world, tensor_size, stage):
    replace(RUNS[case], tensor_size=tensor_size).check(world, stage)


def refusal_of(run):
    with pytest.raises(sw.ModelError) as raised:
        run.engine(0)
    return str(raised.value)


@pytest.mark.parametrize("options", [{"use_dora": True}, {"modules_to_save": ["down_proj"]}], ids=str)
def test_what_cannot_be_split_is_refused_by_name_and_trains_under_zero(options):
    run = run_of(target_modules=["up_proj"], **options)
    assert all("layers.0.mlp." in text for text in run_ranks(2, refusal_of, replace(run, tensor_size=2)))
    run.check(2, 3)


def bf16_llama():
    return models.llama().bfloat16()


def train_and_look_inside(run, stage):
    engine = run.engine(stage)
    result = describe_engine(engine, [run.step(engine, 0)])
    frozen = [sharded for sharded in engine.zero.params.values() if "lora_" not in sharded.name]
    assert {sharded.working.dtype for sharded in frozen} == {torch.bfloat16}
    for sharded in frozen:
        assert (sharded.master, getattr(sharded, "grad", None), sharded.param.grad) == (None, None, None)
        assert sharded.param not in engine.optimizer.state
    return result


@pytest.mark.parametrize(("tensor_size", "stage"), [(1, 0), (1, 3), (2, 2)])
def test_a_bf16_base_stays_bare_under_fp32_adapters(tensor_size, stage):
    run = replace(run_of(bf16_llama), batches=BATCHES[:1], make_optimizer=SGD, tensor_size=tensor_size, in_turn=True)
    expected, result = run.reference(2 // tensor_size), run_ranks(2, train_and_look_inside, run, stage)[0]
    if tensor_size == 1:
        assert_equal(result["state"], expected["state"])
        return
    # A row layer's sum is rounded elsewhere, so the yardstick is how far bf16 itself is from fp32.
    exact = replace(run, make_model=lambda: run.make_model().float()).reference()
    ours, theirs, exact = (torch.cat([m.flatten() for m in r["state"].values()]) for r in (result, expected, exact))
    assert (ours - exact).norm() < 1.5 * (theirs - exact).norm()


def replicas_after_dropout(run):
    engine = run.engine(1)
    torch.manual_seed(engine.global_rank)
    for step in range(2):
        run.step(engine, step)
    whole = {name: param.detach() for name, param in engine.module.named_parameters() if "lora_" in name}
    uncut = [name for name in whole if ("lora_B" in name) == ("o_proj" in name or "down_proj" in name)]
    return {name: whole[name] for name in uncut}, engine(**BATCHES[0]).loss.item(), engine(**BATCHES[0]).loss.item()


def test_dropout_keeps_the_replicated_halves_identical():
    (first, *losses), (second, *others) = run_ranks(
        2, replicas_after_dropout, replace(run_of(lora_dropout=0.4), tensor_size=2)
    )
    assert_identical(first, second)
    assert losses == others
    assert losses[0] != losses[1]


def with_peft(model):
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(r=3, target_modules="all-linear", modules_to_save=["norm"]))


def train_from_meta(run, stage, base):
    import transformers

    with sw.OnDevice(torch.float32):
        model = with_peft(transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(base)))
    engine = run.engine(stage, model, weights=base)
    start = describe_engine(engine)["weights"]
    trained = describe_engine(engine, [run.step(engine, step) for step in range(2)])
    engine.export(base.with_name("adapter"))
    return start, trained, engine(**BATCHES[0]).logits.detach().clone()


@pytest.mark.parametrize(("world", "tensor_size", "stage"), [(3, 1, 3), (4, 2, 2)])
def test_a_model_built_on_meta_starts_as_its_base_and_trains_as_peft_does(tmp_path, world, tensor_size, stage):
    import peft

    base = models.seeded(UNEVEN)
    torch.nn.init.uniform_(base.model.norm.weight)
    base.save_pretrained(tmp_path / "base")
    expected, run = base(**BATCHES[0]).logits, replace(LLAMA, tensor_size=tensor_size)
    start, trained, logits = run_ranks(world, train_from_meta, run, stage, tmp_path / "base")[0]
    model = with_peft(base)
    model.load_state_dict(start, strict=False)
    assert_identical(model(**BATCHES[0]).logits, expected)
    assert_equal(trained, replace(run, make_model=lambda: model).reference())
    assert_equal(peft.AutoPeftModel.from_pretrained(tmp_path / "adapter")(**BATCHES[0]).logits, logits)


def save_every_way(run, stage, folder):
    engine, refused = run.engine(stage), []
    run.step(engine, 0)
    own = folder / str(engine.global_rank)
    ways = {
        "adapter": lambda: engine.export(folder / "adapter"),
        "merged": lambda: engine.export(folder / "merged", merge=True),
        "state_dict": lambda: torch.save(engine.module.state_dict(), own.with_suffix(".pt")),
        "save_pretrained": lambda: engine.module.save_pretrained(own),
    }
    for name, way in ways.items():
        try:
            way()
        except sw.UsageError as error:
            refused += [name] * ("engine.export" in str(error))
    return refused, engine(**BATCHES[0]).logits.detach().clone()


@pytest.mark.parametrize(
    ("case", "world", "tensor_size", "stage"),
    [
        ("embedding and head", 2, 1, 3),
        ("fused Conv1D", 2, 2, 0),
        ("one KV head", 3, 3, 1),
        ("modules to save", 4, 2, 3),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_exports_load_with_equal_logits_and_placeholders_are_never_saved(tmp_path, case, world, tensor_size, stage):
    import peft
    import transformers

    run = replace(RUNS[case], tensor_size=tensor_size)
    refused, logits = run_ranks(world, save_every_way, run, stage, tmp_path)[0]
    assert refused == ["state_dict", "save_pretrained"]
    assert {path.parent.name for path in tmp_path.rglob("*.safetensors")} == {"adapter", "merged"}
    apart = peft.PeftModel.from_pretrained(models.seeded(run.make_model.args[0]), tmp_path / "adapter")
    for model in (apart, transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")):
        assert_equal(model(**BATCHES[0]).logits, logits)
