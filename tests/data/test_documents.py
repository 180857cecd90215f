import gzip
import json
import os
import random

import pytest

from shardwise.data.census import Census
from shardwise.data.corpus import Corpus
from shardwise.data.documents import Text
from shardwise.data.readers.rows import MAX_ROW_CHARS
from shardwise.data.readers.textfile import FRAGMENT_CHARS
from shardwise.errors import DataError

PLAIN = "A naïve café 🙂\n  indented line\nlast\u2028line\n"
CHAT = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "hello"}]
RECORDS = json.dumps({"text": PLAIN}, ensure_ascii=False) + "\n" + json.dumps({"messages": CHAT, "id": 3}) + "\n"
SAVED_AS = {
    "clean": lambda text: text.encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "joined files with boms": lambda text: ("\ufeff" + text.replace("\n", "\n\ufeff", 1)).encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "no final newline": lambda text: text[:-1].encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "utf-16-le unmarked": lambda text: text.encode("utf-16-le"),
    "utf-16-be unmarked": lambda text: text.encode("utf-16-be"),
    "utf-32-be unmarked": lambda text: text.encode("utf-32-be"),
    "utf-32": lambda text: text.encode("utf-32"),
}


def read_documents(path, columns=None):
    return Corpus.find(path, columns).documents(Census())


def check_data(path):
    return ["".join(doc.fragments) if isinstance(doc, Text) else doc for doc in read_documents(path)]


def read(path, content):
    path.write_bytes(content)
    return ["".join(doc.fragments) if isinstance(doc, Text) else doc.messages for doc in read_documents(path)]


@pytest.mark.parametrize("form", SAVED_AS)
def test_every_way_of_saving_gives_the_same_documents(tmp_path, form):
    assert read(tmp_path / "a.txt", SAVED_AS[form](PLAIN)) == [PLAIN]
    assert read(tmp_path / "a.jsonl", SAVED_AS[form](RECORDS)) == [PLAIN, CHAT]


def test_a_text_keeps_its_blank_lines_and_json_lines_skip_them(tmp_path):
    spaced = lambda text: "\n \n" + text.replace("\n", "\n\n\t\n")  # noqa: E731
    assert read(tmp_path / "a.txt", spaced(PLAIN).encode()) == [spaced(PLAIN)]
    assert read(tmp_path / "a.jsonl", spaced(RECORDS).encode()) == [PLAIN, CHAT]


def test_a_row_may_begin_as_a_wrapped_list_does(tmp_path):
    assert read(tmp_path / "a.jsonl", b'{"examples": [], "text": "a"}\n{"text": "b"}\n') == ["a", "b"]


def test_json_lines_are_known_by_their_content_too(tmp_path):
    assert read(tmp_path / "a.txt", RECORDS.encode()) == [PLAIN, CHAT]
    assert read(tmp_path / "a.txt", b"{ braces } in prose\n") == ["{ braces } in prose\n"]


def test_an_enormous_line_comes_in_bounded_fragments(tmp_path):
    line = "word" + " " * (2 * FRAGMENT_CHARS) + "word " * FRAGMENT_CHARS + "\n"
    assert read(tmp_path / "a.txt", line.encode()) == [line]
    documents = read_documents(tmp_path / "a.txt")
    assert max(map(len, next(documents).fragments)) <= FRAGMENT_CHARS


def test_messages_take_other_common_spellings(tmp_path):
    parts = [{"type": "text", "text": "h"}, {"type": "text", "text": "i"}]
    messages = [{"role": "User", "content": parts}, {"role": "Assistant", "content": "hello"}]
    assert read(tmp_path / "a.jsonl", json.dumps({"messages": messages}).encode()) == [CHAT]


GOOD = b'{"text": "fine"}\n\n'


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "is empty"),
        ("a.txt", b"\xef\xbb\xbf \r\n\r\n", "is empty"),
        ("a.jsonl", b'{"text": ""}\n{"text": " "}\n', "is empty"),
        ("a.txt", random.Random(0).randbytes(5000), "binary"),
        ("a.txt", bytes(100), "binary"),
        ("a.txt", gzip.compress(b"text", mtime=0), "gzip"),
        ("a.txt", b"fine\n" * 3000 + b"cut\0short\n", "line 3001: .*NUL"),
        ("a.txt", b"one stray\nzero\0\nbyte\n", "line 2: .*NUL"),
        ("a.txt", b"fine\r\n\r\ncaf\xe9\r\n", "line 3: .*invalid UTF-8"),
        ("a.txt", "fine\nodd".encode("utf-16")[:-1], "line 2: .*invalid UTF-16"),
        ("a.txt", "Привет, мир\n".encode("utf-16-le"), "line 1: .*another encoding. Save it as UTF-8"),
        ("a.txt", "一个字\n".encode("utf-16-le"), "line 1: .*another encoding. Save it as UTF-8"),
        ("a.jsonl", GOOD + b'{"text": "cut', "line 3, column 10: not valid JSON"),
        ("a.jsonl", GOOD + b'"text"', "line 3: .*not a JSON object"),
        ("a.json", b'[\n{"text": "a"},\n\n{"text": 1}]', r"line 4 \(row 2\): .*must be a string"),
        ("a.json", b'[\n{"text": "a"}\n{"text": "b"}]', "line 3: .*Expecting ','"),
        ("a.json", b'[\n{"text": "a"},\n{"text":\n tru}]', "line 4: not valid JSON"),
        ("a.json", b'[\n{"text": "a"},\n{"text": "cut', "line 3: not valid JSON"),
        ("a.json", b'[\n{"text": "a"}', "not valid JSON"),
        ("a.csv", b"question,answer\na,b\n", 'its keys: "question", "answer".*--columns'),
        ("a.csv", b'prompt,completion\n"a\na",b\nc,d,e\n', "line 4: .*3 cells"),
        ("a.csv", b'prompt,completion\na,b\n"c,d\ne,f\n', "line 3: the quotes"),
        ("a.csv", b"id,type,body\n1,text,Hello\n2,text,Note\n", 'its keys: "id", "type", "body"'),
        ("a.csv", b"text,Text\na,b\n", 'two columns are named "text"'),
        ("a.csv", b"text\n\n", "is empty"),
        ("a.parquet", b"PAR1 and then nothing", "as Parquet"),
        ("a.arrow", b"nothing of the kind", "as Arrow"),
        ("a.jsonl.gz", gzip.compress(GOOD * 99, mtime=0)[:-12], "Fetch or save it again"),
        ("a.txt.zst", b"not compressed", "Fetch or save it again"),
        ("a.jsonl", GOOD + b'{"input_ids": [1, 2], "labels": [2, -100]}', "line 3: .*Do not shift"),
        ("a.jsonl", GOOD + b'{"input_ids": [1, 2.5]}', "line 3: .*whole numbers"),
        ("a.jsonl", GOOD + b'{"messages": [{"role": "user", "content": "", "weight": 0.5}]}', "line 3.*0 or 1"),
        ("a.jsonl", GOOD + b'{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "line 3.*no image"),
        ("a.jsonl", GOOD + b'{"body": "a"}', 'line 3: .*its keys: "body"'),
        ("a.jsonl", GOOD + b'{"text": null}', "line 3: .*must be a string, not null"),
        ("a.jsonl", GOOD + b'{"text": "\\ud83d"}', "line 3: .*surrogate"),
        ("a.jsonl", GOOD + b'{"text": ' + b"[" * 100_000, "line 3: "),
        ("a.jsonl", GOOD + b'{"messages": "hi"}', "line 3: .*must be a list"),
        ("a.jsonl", GOOD + b'{"messages": [{"who": "human"}]}', 'line 3, message 1: .*no "role"'),
        ("a.jsonl", GOOD + b'{"messages": [{"role": "user", "content": 1}]}', "line 3, message 1: .*must be text"),
        ("a.jsonl", GOOD + b'{"messages": [{"role": "user", "content": "a"}]}', 'line 3: .*"assistant"'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_line_and_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=f"{name}.*{message}"):
        check_data(tmp_path / name)


def test_what_is_no_file_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path, message in (
        (tmp_path, "folder .* has no JSON"),
        (tmp_path / "absent", "No such file"),
        (tmp_path / "pipe", "regular"),
    ):
        with pytest.raises(DataError, match=message):
            check_data(path)


@pytest.mark.parametrize(
    ("name", "opening", "closing"),
    [("a.jsonl", '{"text": "', '"}'), ("a.json", '[{"text": "', '"}]'), ("a.csv", 'text\n"', '"')],
)
def test_a_row_past_the_limit_is_refused_before_it_is_read_whole(tmp_path, name, opening, closing):
    (tmp_path / name).write_bytes(opening.encode() + b"word " * (MAX_ROW_CHARS // 4) + b"\xff" + closing.encode())
    with pytest.raises(DataError, match=r"line [12].*more than 16,777,216 characters"):  # and not the byte at its end
        check_data(tmp_path / name)


def test_a_conversation_past_the_limits_is_refused(tmp_path):
    long = [CHAT[0], {"role": "assistant", "content": "word " * 900_000}]
    for messages, words in ((long, "characters, and the limit"), (CHAT * 9000, "18,000 turns")):
        with pytest.raises(DataError, match=f"line 1: .*{words}"):
            read(tmp_path / "a.jsonl", json.dumps({"messages": messages}).encode())
