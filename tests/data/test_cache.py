import os
import time
from datetime import date

import numpy as np
import pytest

from shardwise.data import cache, encoding, workers
from shardwise.data.cache import Tokenized
from shardwise.data.corpus import Corpus
from shardwise.data.encoding import Encoder
from shardwise.data.tokenfile import RowLayout
from shardwise.errors import DataError
from tests.recipes.tiny import CHAT_TEMPLATE, documents, pack, prose, tiny_tokenizer, write_records

CHATS = [{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": t}]} for t in documents(90)]


def prepare(sources, root, seq_len=32, tokenizer=None, day=None):
    """The rows, and the stages that it took."""
    stages = []
    root.mkdir(exist_ok=True)
    begin = lambda name, total: stages.append(name) or (lambda _: None)  # noqa: E731
    tokenized = Tokenized.of(Corpus.find(sources), Encoder(tokenizer or tiny_tokenizer(), day), root, begin)
    return tokenized.packed(RowLayout(seq_len), begin), stages, tokenized.census


def test_only_what_has_changed_is_done_again(tmp_path):
    path, root = write_records(tmp_path / "a.jsonl", [*CHATS, " "]), tmp_path / "cache"
    first, stages, census = prepare(path, root)
    assert stages == ["Tokenizing", "Packing"]
    assert prepare(path, root) == (first, [], census)
    assert prepare(path, root, seq_len=40)[1] == ["Packing"]
    other = tiny_tokenizer(chat_template=CHAT_TEMPLATE.replace("<end>", "</s>"))
    assert prepare(path, root, tokenizer=other)[0].digest != first.digest
    before = path.stat()
    time.sleep(0.02)
    path.write_text(path.read_text().replace("box", "42 "))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))  # as `rsync -t` would
    assert prepare(path, root)[0].digest != first.digest


def test_a_cut_file_is_made_again_and_old_entries_go(tmp_path):
    path, root = write_records(tmp_path / "a.jsonl", CHATS), tmp_path / "cache"
    first = prepare(path, root)[0]
    os.truncate(first.path, 8)
    assert prepare(path, root)[:2] == (first, ["Packing"])
    (root / "not ours").mkdir()
    for folder in root.iterdir():
        os.utime(folder, (0, time.time() - (cache.UNUSED_DAYS + 1) * 86400))
    second = prepare(write_records(tmp_path / "b.jsonl", CHATS), root)[0]
    assert set(root.iterdir()) == {second.path.parent, root / "not ours"}


def test_a_template_that_prints_the_date_is_told_the_day_of_the_run(tmp_path):
    tokenizer = tiny_tokenizer(chat_template="{{ strftime_now('%d %B %Y') }}" + CHAT_TEMPLATE)
    path = write_records(tmp_path / "a.jsonl", CHATS[:1])
    for day in (date(2026, 3, 1), date(2026, 3, 2)):
        rows = prepare(path, tmp_path / "cache", 64, tokenizer, day)[0].open()
        assert tokenizer.decode(rows[0] & 0xFFFF).startswith(f"0{day.day} March 2026<turn>")


@pytest.fixture
def small_tasks(monkeypatch):
    monkeypatch.setattr(workers, "TASK_CHARS", 500)
    monkeypatch.setattr(encoding, "PIECE_CHARS", 600)
    monkeypatch.setattr(cache, "_TOKENS_A_READ", 50)


def test_workers_give_the_tokens_of_one_process(tmp_path, small_tasks):
    write_records(tmp_path / "a.jsonl", [*CHATS, *documents(50)])
    (tmp_path / "b.txt").write_text(prose(2000))
    tokens, _, census = prepare(str(tmp_path / "[ab].*"), tmp_path / "cache", 16)
    alone = pack(tmp_path / "[ab].*", 16, max_targets=10**9)
    assert np.array_equal(tokens.open(), alone.open())
    assert tokens.cut_chats == alone.cut_chats > 0
    assert census.documents == {"conversation": 90, "text": 51}


def test_a_worker_names_a_bad_row_and_nothing_is_cached(tmp_path, small_tasks):
    path = write_records(tmp_path / "a.jsonl", [*CHATS, *CHATS, {"text": 1}, *CHATS])
    for _ in range(2):
        with pytest.raises(DataError, match=r"a\.jsonl, line 181: .*must be a string"):
            prepare(path, tmp_path / "cache")


def test_a_cache_that_cannot_be_made_only_costs_time(tmp_path, monkeypatch):
    path = write_records(tmp_path / "a.jsonl", CHATS)
    monkeypatch.setenv("SHARDWISE_CACHE", str(path))
    assert pack(path, 32).digest == prepare(path, tmp_path / "cache")[0].digest
