"""A fine-tune on conversations, from a base model to one that is ready to use."""

import shutil
from dataclasses import replace

import pytest
import torch
from huggingface_hub import ModelCard
from transformers import AutoModelForCausalLM, AutoTokenizer

from shardwise.data.batches import batch_rows
from shardwise.errors import ConfigError
from shardwise.launch.events import ignore
from shardwise.loading import find_model
from shardwise.models.templates import CHATML_TEMPLATE
from shardwise.recipes.checkpoint.exporting import export
from shardwise.recipes.finetune.chat_flags import ChatFlags
from shardwise.recipes.finetune.request import TrainRequest
from shardwise.recipes.finetune.schedule import RateCurve
from shardwise.recipes.finetune.settings import Flags
from shardwise.recipes.finetune.training_data import DataFlags
from shardwise.recipes.lora import LoraFlags
from tests.recipes.runs import run, with_flags
from tests.recipes.tiny import (
    CHAT_TEMPLATE,
    VOCABULARY,
    prose,
    row_documents,
    save_tiny_model,
    tiny_model,
    tiny_tokenizer,
    write_records,
)

KNOWN = len(tiny_tokenizer())
ASK = [{"role": "user", "content": "the rank"}]


def chat(number, answer=None):
    turns = [prose(1 + number % 3, number), answer or prose(1 + number % 4, -number)] * (1 + number % 2)
    return {"messages": [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(turns)]}


def make_request(folder, template=None, tokens=(), own=None, architecture="llama", **changes):
    save_tiny_model(folder / "base", architecture, max_position_embeddings=128, **changes)
    (folder / "base/chat_template.jinja").unlink()
    tiny_tokenizer(chat_template=own).save_pretrained(folder / "base")
    data = write_records(folder / "a.jsonl", [chat(number, "a box") for number in range(20)])
    reading = DataFlags(chat=ChatFlags(template, tokens))
    return TrainRequest(str(folder / "base"), data, folder / "run", Flags(batch_size=2, lr=0.02), 40, reading=reading)


def answer(folder):
    """By transformers alone, with nothing but the folder."""
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(ASK, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    return tokenizer.decode(model.generate(prompt, max_new_tokens=30, do_sample=False)[0, prompt.shape[1] :])


@pytest.mark.parametrize(
    ("options", "ranks", "end"),
    [({}, 1, "</s>"), ({"template": "chatml"}, 2, "<|im_end|>"), ({"own": CHAT_TEMPLATE}, 1, "<end>")],
    ids=["no template", "chatml", "its own"],
)
def test_a_tuned_base_model_answers_and_stops(tmp_path, options, ranks, end):
    request = make_request(tmp_path, vocab_size=KNOWN, **options)
    run(request, ranks)
    assert answer(request.out / "model") == "a box" + end
    shutil.rmtree(request.out / "model")  # a checkpoint knows the template and the tokens too
    export(request.out, tmp_path / "exported")
    assert answer(tmp_path / "exported") == "a box" + end


@pytest.mark.parametrize(("architecture", "rows"), [("llama", KNOWN), ("phi", KNOWN + 1), ("gpt2", 384)])
def test_new_tokens_begin_as_the_mean_of_the_others(tmp_path, architecture, rows):
    request = make_request(tmp_path, tokens=("<a>, <b>", "<end>"), architecture=architecture, vocab_size=rows)
    run(replace(with_flags(request, lr=1e-30, tp=2), steps=1), 2)
    before, after = (AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in ("base", "run/model"))
    assert AutoTokenizer.from_pretrained(tmp_path / "run/model").encode("<b><a>") == [KNOWN + 1, KNOWN]
    for name, old in before.state_dict().items():
        if len(old) == rows:
            means = old[:KNOWN].mean(0, keepdim=True).expand(2, *old.shape[1:])
            old = torch.cat([old[:KNOWN], means, old[KNOWN + 2 :]])
        torch.testing.assert_close(after.state_dict()[name], old)


def test_lora_trains_the_embeddings_of_new_tokens_and_resumes(tmp_path):
    request = make_request(tmp_path, "chatml", vocab_size=KNOWN)
    with pytest.raises(ConfigError, match="Add --merge"):
        run(with_flags(request, lora=LoraFlags(4)))
    run(request := with_flags(request, lora=LoraFlags(4, merge=True)), stop_at=5)
    run(request)
    assert answer(request.out / "model") == "a box<|im_end|>"


def test_a_template_from_a_file_or_another_model(tmp_path):
    request = make_request(tmp_path, str(path := tmp_path / "t.jinja"))
    path.write_bytes(CHATML_TEMPLATE.replace("\n", "\r\n").encode("utf-8-sig"))
    with pytest.raises(ConfigError, match=r"could not stop there. Add --add-tokens '<\|im_start\|>,<\|im_end\|>'"):
        request.prepare(1, tmp_path, ignore)
    other = tiny_tokenizer(chat_template=CHATML_TEMPLATE.replace("'<|im_end|>'", "eos_token"))
    other.add_special_tokens({"eos_token": "<|im_end|>", "extra_special_tokens": ["<|im_start|>", "<|unused|>"]})
    other.save_pretrained(save_tiny_model(tmp_path / "other"))
    ways = [ChatFlags("chatml"), ChatFlags(str(path), ("<|im_end|>,<|im_start|>",)), ChatFlags(str(tmp_path / "other"))]
    jobs = [replace(request, reading=DataFlags(chat=each)).prepare(1, tmp_path, ignore) for each in ways]
    texts = [job.model.tokenizer().batch_decode(row_documents(job.tokens.open())) for job in jobs]
    assert texts[0] == texts[1] == texts[2]
    assert {len(job.model.tokenizer()) for job in jobs} == {KNOWN + 2}


def test_another_models_tags_for_reasoning_are_still_decoded(tmp_path):
    other = tiny_tokenizer(chat_template=CHATML_TEMPLATE)
    other.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    other.add_tokens(["<think>"])
    other.save_pretrained(save_tiny_model(tmp_path / "other"))
    run(request := replace(make_request(tmp_path, str(tmp_path / "other")), steps=1))
    for name in ("model", "checkpoints"):
        tokenizer = find_model(request.out / name).tokenizer()
        ids = tokenizer.encode("<think><|im_end|>")
        assert (len(ids), tokenizer.decode(ids, skip_special_tokens=True)) == (2, "<think>")


def test_the_card_has_the_settings_and_no_local_path_and_the_users_own_stays(tmp_path):
    request = make_request(tmp_path)
    data = request.data.rename(tmp_path / "`[x](y)|<b>.jsonl")
    result = run(request := replace(request, data=data, steps=3, reading=DataFlags(eval_data=["20%"])))
    card = ModelCard.load(request.out / "model/README.md")
    assert (card.data.library_name, str(tmp_path) in str(card)) == ("transformers", False)
    assert "from `?[x](y)?<b>.jsonl`." in card.text
    assert "| lr | `0.02` |" in card.text
    assert f"| 3 | {result['losses'][2]:.4f} | {result['eval_losses'][-1][1]:.4f} |" in card.text
    (request.out / "model/README.md").write_text("Mine")
    run(replace(request, steps=4))
    assert (request.out / "model/README.md").read_text() == "Mine"


def test_from_scratch_needs_no_weights_and_starts_alike_on_any_ranks(tmp_path):
    request = replace(make_request(tmp_path), from_scratch=True, steps=4)
    (tmp_path / "base/model.safetensors").unlink()
    alone = run(replace(request, out=tmp_path / "alone"))
    run(request, 2, stop_at=2)
    assert run(request)["losses"] == pytest.approx(alone["losses"], rel=1e-5)
    assert alone["losses"][0] == pytest.approx(torch.tensor(VOCABULARY).log().item(), abs=0.1)  # as a new model guesses
    assert find_model(request.out).tokenizer().chat_template
    tiny_model(max_position_embeddings=128).save_pretrained(tmp_path / "base")
    with pytest.raises(ConfigError, match=r"began from scratch. Add --from-scratch"):
        run(replace(request, from_scratch=False))


def test_the_losses_are_those_of_trls_trainer(tmp_path):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    marked = CHAT_TEMPLATE.replace(
        "{{ m.content }}<end>",
        "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<end>{% endgeneration %}"
        "{% else %}{{ m.content }}<end>{% endif %}",
    )
    request, chats = make_request(tmp_path, own=marked), [chat(number) for number in range(24)]
    write_records(request.data, chats)
    flags = Flags(batch_size=2, lr=0.01, weight_decay=0.0, schedule=RateCurve("constant", 0))
    job = (request := replace(request, flags=flags, steps=8)).prepare(1, tmp_path, ignore)
    tokenizer, rows = job.model.tokenizer(), job.tokens.open()
    by_text = {tokenizer.apply_chat_template(each["messages"], tokenize=False).rstrip(): each for each in chats}
    steps = [row_documents(rows[batch_rows(step, 2, len(rows), 0)]) for step in range(8)]
    order = [[chats.index(by_text[tokenizer.decode(ids)]) for ids in step] for step in steps]

    class InOurOrder(SFTTrainer):
        def get_train_dataloader(self):
            return torch.utils.data.DataLoader(self.train_dataset, batch_sampler=order, collate_fn=self.data_collator)

    settings = {"learning_rate": 0.01, "lr_scheduler_type": "constant", "max_steps": 8, "assistant_only_loss": True}
    quiet = {"logging_steps": 1, "save_strategy": "no", "report_to": [], "use_cpu": True, "bf16": False}
    config = SFTConfig(str(tmp_path / "trl"), **settings, **quiet)
    trainer = InOurOrder(
        AutoModelForCausalLM.from_pretrained(tmp_path / "base"), config, None, Dataset.from_list(chats), None, tokenizer
    )
    trainer.train()
    theirs = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert run(request, 2)["losses"] == pytest.approx(theirs, rel=1e-5)
