"""Every format and every form of a row gives the tokens of plain JSON Lines."""

import bz2
import csv
import gzip
import io
import json
import lzma

import datasets
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwise.data.census import Census
from shardwise.data.corpus import Corpus
from shardwise.data.marks import ID_MASK, TARGET
from shardwise.errors import ConfigError
from shardwise.launch.events import Note
from shardwise.models.templates import PLAIN_TEMPLATE
from tests.recipes.tiny import pack, row_documents, tiny_tokenizer, write_records

PAIRS = [("the rank, a box", 'holds "a" shard; 42'), ("naïve\n\ncafé", "NA"), (" of\tevery", "007")]
ALPACA = [{"instruction": question, "output": answer} for question, answer in PAIRS]
CHATS = [{"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]} for q, a in PAIRS]


def digest(path, columns=None):
    return pack(path, 200, tiny_tokenizer(chat_template=PLAIN_TEMPLATE), columns=columns).digest


@pytest.fixture
def clean(tmp_path):
    return digest(write_records(tmp_path / "clean.jsonl", CHATS))


def table(rows=(("instruction", "output"), *PAIRS), **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def zstd(content):
    with pa.CompressedOutputStream(sink := pa.BufferOutputStream(), "zstd") as stream:
        stream.write(content)
    return sink.getvalue().to_pybytes()


SAVED = {
    "a.csv": table(),
    "semicolons.csv": table(delimiter=";"),
    "A.TSV": table(delimiter="\t"),
    "bom.csv": table(quoting=csv.QUOTE_ALL).encode("utf-8-sig"),
    "excel.tsv": table(delimiter="\t").encode("utf-16"),
    "title.csv": 'sep=;\r\nOur "data, 2026;\r\n;\r\n' + table(delimiter=";"),
    "spaced.csv": table([["", "Output ", "INSTRUCTION ", ""], [], *(["", a, q, ""] for q, a in PAIRS), [""] * 4]),
    "typed.csv": table(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "joined.csv": table([("instruction", "output"), PAIRS[0], ("instruction", "output"), *PAIRS[1:]]),
    "chats.csv": table([["messages"], *([json.dumps(chat["messages"])] for chat in CHATS)]),
    "list.json": json.dumps(ALPACA),
    "indented.json": json.dumps(CHATS, indent=2),
    "wrapped.json": json.dumps({"data": CHATS}, indent=1),
    "objects.jsonl": "\n".join(json.dumps(chat, indent=2) for chat in CHATS),
    "capitals.jsonl": lines({"Instruction": q, "Input": "", "Output": a, "id": 1} for q, a in PAIRS),
    "sharegpt.jsonl": lines(
        {"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]} for q, a in PAIRS
    ),
    "parts.jsonl": lines(
        {"messages": [each | {"content": [{"type": "text", "value": each["content"]}]} for each in chat["messages"]]}
        for chat in CHATS
    ),
    "turns.jsonl": lines({"prompt": chat["messages"][:1], "completion": chat["messages"][1:]} for chat in CHATS),
    "a.jsonl.gz": gzip.compress(lines(CHATS).encode()),
    "a.csv.bz2": bz2.compress(table().encode("utf-16")),
    "a.json.xz": lzma.compress(json.dumps(CHATS).encode()),
    "a.JSONL.ZST": zstd(lines(CHATS).encode()),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_text_format(tmp_path, clean, name):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content := SAVED[name], str) else content)
    assert digest(tmp_path / name) == clean


@pytest.mark.parametrize("records", [CHATS, ALPACA], ids=["chats", "alpaca"])
def test_a_table(tmp_path, clean, records):
    pyarrow.parquet.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet", row_group_size=2)
    pyarrow.feather.write_feather(pa.Table.from_pylist(records), tmp_path / "a.arrow")
    (tmp_path / "b.parquet.gz").write_bytes(gzip.compress((tmp_path / "a.parquet").read_bytes()))
    datasets.Dataset.from_list(records).save_to_disk(tmp_path / "saved")
    assert [digest(tmp_path / name) for name in ("a.parquet", "a.arrow", "b.parquet.gz", "saved")] == [clean] * 4


def call(**arguments):
    calls = [{"type": "function", "function": {"name": "look", "arguments": arguments}}]
    return {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "", "tool_calls": calls}]}


def test_a_schema_adds_no_null_to_a_tools_arguments(tmp_path):
    records = [call(city="Oslo"), call(rank=2, box={"of": "a"}), CHATS[0]]
    pyarrow.parquet.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet")
    assert digest(tmp_path / "a.parquet") == digest(write_records(tmp_path / "a.jsonl", records))


def test_a_column_of_json_keeps_its_own_nulls(tmp_path):
    records = [call(city=None), call(rank=2)]
    features = datasets.Features({"messages": datasets.List(datasets.Json())})
    datasets.Dataset.from_list(records, features).to_parquet(tmp_path / "a.parquet")
    assert digest(tmp_path / "a.parquet") == digest(write_records(tmp_path / "a.jsonl", records))


def test_calls_in_sharegpts_and_openais_spellings(tmp_path):
    turns = [("human", "a"), ("function_call", json.dumps({"name": "look", "arguments": {"city": "Oslo"}}))]
    sharegpt = {"conversations": [{"from": who, "value": text} for who, text in turns]}
    openai = call()
    openai["messages"][1] |= {
        "content": None,
        "tool_calls": [{"function": {"name": "look", "arguments": '{"city":"Oslo"}'}}],
    }
    assert (
        len({digest(write_records(tmp_path / "a.jsonl", [each])) for each in (sharegpt, openai, call(city="Oslo"))})
        == 1
    )


def test_columns_name_others_and_those_not_read_are_told(tmp_path, clean):
    (tmp_path / "a.csv").write_text(table([("Question", "Answer", "text"), *((q, a, "a box") for q, a in PAIRS)]))
    assert digest(tmp_path / "a.csv", "instruction=question, output=Answer") == clean
    pack(tmp_path / "a.csv", 16, report=(events := []).append)
    assert any("not read: answer, question" in event.text for event in events if isinstance(event, Note))
    with pytest.raises(ConfigError, match=r"'question=instruction'.*FIELD=COLUMN"):
        digest(tmp_path / "a.csv", "question=instruction")


def test_alpacas_input_history_and_system(tmp_path):
    row = {"system": "s", "history": [["q", "a"]], "instruction": "i", "input": "x", "output": "o"}
    (chat,) = Corpus.find(write_records(tmp_path / "a.jsonl", [row])).documents(Census())
    assert [message["content"] for message in chat.messages] == ["s", "q", "a", "i\n\nx", "o"]
    assert chat.replies == [2, 4]


def test_a_completion_follows_its_prompt_with_no_template(tmp_path):
    tokens = pack(write_records(tmp_path / "a.jsonl", [{"prompt": "the rank", "completion": " holds a box"}]), 32)
    (row,), tokenizer = tokens.open(), tiny_tokenizer()
    assert row_documents([row]) == [tokenizer.encode("the rank holds a box</s>")]
    assert tokenizer.decode(row[row & TARGET > 0] & ID_MASK) == " holds a box</s>"


@pytest.mark.parametrize("mask", [{"labels": [-100, -100, 7, 8, 0]}, {"completion_mask": [0, 0, 1, 1, 1]}], ids=str)
def test_token_ids_are_taken_as_they_are(tmp_path, mask):
    record = {"input_ids": [5, 6, 7, 8, 0], "attention_mask": [1, 1, 1, 1, 0], **mask}
    (row,) = pack(write_records(tmp_path / "a.jsonl", [record]), 8).open()
    assert (row_documents([row]), (row[row & TARGET > 0] & ID_MASK).tolist()) == ([[5, 6, 7, 8]], [7, 8])


TEXTS = st.text('ab ,;|"\t\n[]{}\\é', min_size=1, max_size=12).filter(str.strip)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.tuples(TEXTS, TEXTS), min_size=1, max_size=4), st.sampled_from(",;\t|"), st.integers(1, 40))
def test_any_cells_come_back_whatever_the_separator_and_the_size_of_a_read(tmp_path_factory, pairs, separator, size):
    folder, records = tmp_path_factory.mktemp("rows"), [{"prompt": q, "completion": a} for q, a in pairs]
    (folder / "a.csv").write_text(table([("prompt", "completion"), *pairs], delimiter=separator), "utf-8")
    (folder / "b.json").write_text(json.dumps(records * 40, indent=size % 3 or None))
    with pytest.MonkeyPatch.context() as patch:
        for module in ("textfile", "jsonfile"):
            patch.setattr(f"shardwise.data.readers.{module}.FRAGMENT_CHARS", size)
        assert [(each.prompt, each.completion) for each in Corpus.find(folder).documents(Census())] == pairs * 41
