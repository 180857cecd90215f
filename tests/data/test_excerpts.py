import re
from itertools import pairwise

import pytest

from shardwise.data.corpus import Corpus
from shardwise.data.excerpts import ids_of, sample_marked
from tests.recipes.tiny import documents, encode_all, prose, tiny_tokenizer, write_records


def numbered(path, kind, count=4000):
    """A file whose every few words say where in it they are."""
    texts = [f"the rank holds #{index}; " for index in range(count)]
    if kind == "chats":
        turns = [[{"role": "user", "content": "a"}, {"role": "assistant", "content": text}] for text in texts]
        return write_records(path, [{"messages": each} for each in turns])
    if kind == "records":
        return write_records(path, texts)
    path.write_text(("\n" if kind == "lines" else "").join(texts))
    return path


@pytest.mark.parametrize("kind", ["one line", "lines", "records", "chats"])
def test_rows_come_from_all_over_a_file_of_which_little_is_tokenized(tmp_path, monkeypatch, kind):
    tokenizer, lengths = tiny_tokenizer(), []
    encode = type(tokenizer)._encode_plus

    def counted(self, text, *others, **options):
        lengths.append(len(text))
        return encode(self, text, *others, **options)

    monkeypatch.setattr(type(tokenizer), "_encode_plus", counted)
    rows = ids_of(sample_marked(Corpus.find(path := numbered(tmp_path / "a", kind)), tokenizer, 310, 64))
    assert list(map(len, rows)) == [64] * 4 + [54]
    places = [int(re.search(r"#(\d+);", tokenizer.decode(row))[1]) for row in rows]
    assert places[0] < 50
    assert all(700 < later - earlier < 900 for earlier, later in pairwise(places))
    assert 310 < sum(lengths) < path.stat().st_size / 15


def test_a_small_file_gives_all_that_it_has_once(tmp_path):
    rows = ids_of(
        sample_marked(Corpus.find(write_records(tmp_path / "a.jsonl", documents(12))), tiny_tokenizer(), 4096, 16)
    )
    assert [token for row in rows for token in row] == [token for ids in encode_all(documents(12)) for token in ids]


def test_every_row_opens_as_the_tokenizer_opens_a_text(tmp_path):
    (path := tmp_path / "a.txt").write_text(prose(300))
    rows = ids_of(sample_marked(Corpus.find(path), tiny_tokenizer("pieces"), 80, 16))
    assert [(len(row), row[0], row.count(0)) for row in rows] == [(16, 0, 1)] * 5


def test_a_byte_order_mark_and_line_ends_change_nothing(tmp_path):
    clean = numbered(tmp_path / "clean", "lines", 500)
    (tmp_path / "odd").write_bytes(clean.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    odd, plain = (sample_marked(Corpus.find(path), tiny_tokenizer(), 64, 16) for path in (tmp_path / "odd", clean))
    assert odd == plain
