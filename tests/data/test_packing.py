import random
import tracemalloc

import numpy as np
import pytest
from transformers import AutoTokenizer

from shardwise.data import cache, encoding, workers
from shardwise.data.batches import batch_rows
from shardwise.data.marks import ID_MASK, SAME_ROW, START, TARGET
from shardwise.data.tokenfile import RowLayout, write_token_file
from shardwise.errors import DataError
from shardwise.launch.events import Note
from tests.recipes.tiny import (
    CHAT_TEMPLATE,
    documents,
    encode_all,
    pack,
    prose,
    row_documents,
    tiny_tokenizer,
    write_records,
)

CHAT = [
    {"role": role, "content": content}
    for role, content in [
        ("system", "a box"),
        ("user", "the rank"),
        ("assistant", "holds a shard"),
        ("user", "holds a shard"),
        ("assistant", "café"),
        ("user", "of 42"),
    ]
]


def targets(tokens):
    rows = tokens.open()
    return (rows[rows & TARGET > 0] & ID_MASK).tolist()


def segments(tokens):
    return row_documents(tokens.open())


@pytest.mark.parametrize("style", ["bytes", "pieces"])
@pytest.mark.parametrize("separator", [" ", "", " \n  "])
def test_text_read_in_pieces_gives_the_tokens_of_the_whole(tmp_path, monkeypatch, style, separator):
    monkeypatch.setattr(encoding, "PIECE_CHARS", 600)
    text, tokenizer = prose(3000).replace(" ", separator) + "\n", tiny_tokenizer(style)
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    whole = [*tokenizer.encode(text), tokenizer.eos_token_id]
    windows = [whole[start : start + 17] for start in range(0, len(whole) - 1, 16)]
    assert segments(pack(tmp_path / "a.txt", 16, tokenizer)) == windows


def test_memory_does_not_grow_with_a_line(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_TOKENS_A_READ", 1 << 12)  # these files are smaller than the buffers
    monkeypatch.setattr(workers, "TASK_CHARS", 1)

    def peak(repeats):
        (tmp_path / "a.txt").write_text(prose(10_000) * repeats, encoding="utf-8")
        tracemalloc.start()
        try:
            pack(tmp_path / "a.txt", 1024, tokenizer)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    tokenizer = tiny_tokenizer()
    assert peak(30) < 1.3 * peak(6)


def test_documents_that_fit_stay_whole_and_fill_the_rows(tmp_path):
    texts = documents(400)
    tokens = pack(write_records(tmp_path / "a.jsonl", texts), 32)
    assert sorted(segments(tokens)) == sorted(encode_all(texts))
    assert tokens.targets == sum(len(ids) - 1 for ids in encode_all(texts))
    assert (tokens.targets + len(texts)) / (tokens.rows * 33) > 0.95


@pytest.mark.parametrize("limit", [1, 16, 17, 40])
def test_a_limit_keeps_the_first_targets(tmp_path, limit):
    texts = documents(30)
    tokens = pack(write_records(tmp_path / "a.jsonl", texts), 8, max_targets=limit)
    assert sorted(targets(tokens)) == sorted([i for ids in encode_all(texts) for i in ids[1:]][:limit])


def test_only_replies_and_their_ends_are_targets(tmp_path):
    tokenizer = tiny_tokenizer()
    tokens = pack(write_records(tmp_path / "a.jsonl", [{"messages": CHAT}]), 128)
    assert tokenizer.decode(targets(tokens)) == "holds a shard<end>café<end>"
    assert [tokenizer.decode(ids) + "\n" for ids in segments(tokens)] == [
        tokenizer.apply_chat_template(CHAT[:5], tokenize=False)
    ]


def test_a_template_that_rewrites_earlier_turns_teaches_each_reply_as_it_is_generated(tmp_path):
    thinking = "{% if loop.last and m.role == 'assistant' %}hmm {% endif %}{{ m.content }}"
    tokenizer = tiny_tokenizer(chat_template=CHAT_TEMPLATE.replace("{{ m.content }}", thinking))
    tokens = pack(write_records(tmp_path / "a.jsonl", [{"messages": CHAT}]), 256, tokenizer)
    assert tokenizer.decode(targets(tokens)) == "hmm café<end>hmm holds a shard<end>"  # the longer comes first
    assert [tokenizer.decode(ids).count("hmm") for ids in segments(tokens)] == [1, 1]


def test_a_cut_conversation_is_reported_and_leaves_no_row_without_targets(tmp_path):
    events = []
    tokens = pack(write_records(tmp_path / "a.jsonl", [{"messages": CHAT}]), 4, report=events.append)
    assert (tokens.open() & TARGET).any(axis=1).all()
    assert tiny_tokenizer().decode(targets(tokens)) == "holds a shard<end>café<end>"
    assert ["--seq-len" in event.text for event in events if isinstance(event, Note)] == [True]


@pytest.mark.parametrize(
    ("template", "message"),
    [("{{ messages[0].content }}", "no place for"), ("{{ raise_exception('no system') }}", "no system")],
)
def test_a_conversation_that_the_model_cannot_take_is_named(tmp_path, template, message):
    path = write_records(tmp_path / "a.jsonl", ["fine", {"messages": CHAT}])
    with pytest.raises(DataError, match=f"line 2: .*{message}"):
        pack(path, 16, tiny_tokenizer(chat_template=template))


@pytest.mark.hub
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-70m"])
def test_real_tokenizers(tmp_path, name):
    tokenizer, text = AutoTokenizer.from_pretrained(name), prose(30_000).replace(" a ", "\n    ").strip() + "\n"
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    assert targets(pack(tmp_path / "a.txt", 64, tokenizer)) == [*tokenizer.encode(text)[1:], tokenizer.eos_token_id]
    if tokenizer.chat_template:
        tokens = pack(write_records(tmp_path / "a.jsonl", [{"messages": CHAT}]), 128, tokenizer)
        assert tokenizer.decode(targets(tokens)) == "holds a shard<|im_end|>café<|im_end|>"


@pytest.mark.parametrize("rows", [1, 2, 5, 64, 65])
def test_each_pass_takes_every_row_once_whatever_the_batch_size(rows):
    order = [row for step in range(rows) for row in batch_rows(step, 3, rows, seed=0)]
    assert all(sorted(order[start : start + rows]) == list(range(rows)) for start in (0, rows, 2 * rows))
    assert order == batch_rows(0, 3 * rows, rows, seed=0)


def test_order_changes_with_the_pass_and_the_seed_and_with_nothing_else():
    orders = [batch_rows(0, 50, 50, seed=0), batch_rows(1, 50, 50, seed=0), batch_rows(0, 50, 50, seed=1)]
    assert len({tuple(order) for order in (*orders, range(50))}) == 4
    # Pinned: a run that is resumed by another release must go on with the same batches.
    assert batch_rows(10**9, 4, 10**6, seed=7) == [495353, 951337, 914333, 914451]


def numbered(lengths):
    """Each document repeats its own number."""
    return [np.array([START | n, *[TARGET | n] * (size - 1)], np.uint32) for n, size in enumerate(lengths, 1)]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("count", [300, 5000])
def test_conversations_of_usual_lengths_leave_under_2_percent_padding(tmp_path, count, seed):
    draw = random.Random(seed)
    lengths = [max(20, min(1025, round(draw.lognormvariate(5.4, 0.7)))) for _ in range(count)]
    tokens = write_token_file(numbered(lengths), RowLayout(1024), tmp_path / "rows")
    assert sorted(segments(tokens)) == [[number] * size for number, size in enumerate(lengths, 1)]
    assert tokens.padding == 1 - sum(lengths) / (tokens.rows * 1025) < 0.02


def test_a_share_parts_the_data_and_keeps_a_conversation_on_one_side(tmp_path):
    parts = numbered([5] * 600)
    for second in parts[1::2]:
        second[0] |= SAME_ROW
    sides = (write_token_file(parts, RowLayout(16, 0.1, side), tmp_path / str(side)) for side in (False, True))
    trained, held = ({ids[0] for ids in segments(side)} for side in sides)
    assert (trained | held, trained & held) == (set(range(1, 601)), set())
    assert len(held) == pytest.approx(60, abs=2)
    assert all(number + 1 in held for number in held if number % 2)
    assert min(held) < 60 < 540 < max(held)


def test_a_share_of_one_long_text_goes_by_the_row(tmp_path):
    text = np.arange(1601, dtype=np.uint32) | TARGET
    text[0] = START
    sides = (write_token_file([text], RowLayout(16, 0.1, side), tmp_path / str(side)) for side in (False, True))
    trained, held = map(targets, sides)
    assert sorted(trained + held) == list(range(1, 1601))
    assert len(held) == pytest.approx(160, abs=16)


@pytest.mark.parametrize("text", ["<s>a box</s>", "<s>a box", "a box</s>\n"])
def test_a_text_that_brings_its_own_start_or_end_token_gets_one_of_each(tmp_path, text):
    records = [text, {"prompt": text[:4], "completion": text[4:]}]
    found = segments(pack(write_records(tmp_path / "a.jsonl", records), 32, tiny_tokenizer("pieces")))
    assert [(ids[0], ids.count(0), ids[-1], ids.count(1)) for ids in found] == [(0, 1, 1, 1)] * 2
