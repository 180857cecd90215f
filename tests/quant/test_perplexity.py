"""`quantize` and `eval` mean the same by perplexity: that of the tokens which `train` learns."""

import math

import pytest
import torch

import shardwise as sw
from tests.cli.test_commands import invoke, result_of
from tests.export.test_other_programs import folder  # noqa: F401
from tests.recipes.tiny import prose, save_tiny_model, tiny_model, tiny_tokenizer, write_records

SIZES = {"intermediate_size": 64}


def chats(count, same=False):
    pairs = [
        (prose(5, 0), prose(3, 1)) if same else (prose(2 + i % 5, i), prose(1 + i % 3, 99 + i)) for i in range(count)
    ]
    return [[{"role": "user", "content": asked}, {"role": "assistant", "content": said}] for asked, said in pairs]


def labelled(chat):
    tokenizer = tiny_tokenizer()
    prompt = tokenizer.encode(tokenizer.apply_chat_template(chat[:1], tokenize=False, add_generation_prompt=True))
    ids = torch.tensor([tokenizer.encode(tokenizer.apply_chat_template(chat, tokenize=False).rstrip())])
    return {"input_ids": ids, "labels": ids.masked_fill(torch.arange(ids.shape[1]) < len(prompt), -100)}


@torch.no_grad()
def of_replies(model, conversations):
    """The perplexity, and the numbers of the replies' tokens and of the prompts' after the first."""
    batches = list(map(labelled, conversations))
    counts = [int((each["labels"] >= 0).sum()) for each in batches]
    loss = sum(float(model(**each).loss) * count for each, count in zip(batches, counts, strict=True)) / sum(counts)
    return math.exp(loss), sum(counts), sum(each["labels"].numel() - 1 for each in batches) - sum(counts)


def test_both_commands_score_the_replies(folder):  # noqa: F811
    save_tiny_model("base", **SIZES)
    write_records(folder / "a.jsonl", [{"messages": each} for each in chats(9)])
    expected, replies, prompts = of_replies(tiny_model(**SIZES), chats(9))
    rounded = result_of("quantize", "base", "--method", "rtn", "--bits", "4.5", "--data", "a.jsonl", "--out", "out")
    assert (rounded["perplexity_before"], rounded["scored_tokens"]) == (pytest.approx(expected, rel=1e-5), replies)
    scored = result_of("eval", "out", "--against", "base", "--data", "a.jsonl")
    assert (scored["perplexity_against"], scored["tokens"]) == (pytest.approx(expected, rel=1e-5), replies)
    assert scored["context_tokens"] == prompts
    assert [scored["perplexity"], scored["kl"]] == pytest.approx([rounded["perplexity_after"], rounded["kl"]], rel=2e-3)
    shown = " ".join(invoke("eval", "out", "--against", "base", "--data", "a.jsonl").output.split())
    assert all(
        text in shown for text in (f"{replies} predicted", f"{prompts} more", f"{scored['perplexity_against']:,.3f}")
    )


def test_the_held_out_part_of_the_data_is_scored_by_its_replies_too(folder):  # noqa: F811
    save_tiny_model("base", **SIZES, max_position_embeddings=512)
    write_records(folder / "a.jsonl", [{"messages": each} for each in chats(20, same=True)])
    result = result_of("quantize", "base", "--bits", "4.5", "--data", "a.jsonl", "--out", "out", "--seq-len", "512")
    assert result["perplexity_before"] == pytest.approx(
        of_replies(tiny_model(**SIZES), chats(1, same=True))[0], rel=1e-5
    )


def test_labels_say_what_is_scored_in_python():
    expected, replies, _ = of_replies(model := tiny_model(**SIZES), chats(3))
    report = sw.quantize(model, method="rtn", evaluation=map(labelled, chats(3)))
    assert (report.perplexity_before, report.scored_tokens) == (pytest.approx(expected, rel=1e-5), replies)
