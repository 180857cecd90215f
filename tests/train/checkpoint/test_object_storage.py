"""Saving to and loading from a real S3 server."""

import os
import sys
import threading
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from shardwise import CheckpointError, ConfigError
from shardwise.checkpoint.claim import claim
from shardwise.checkpoint.native.publication import remove_checkpoints
from shardwise.checkpoint.opening import candidates, open_checkpoint, open_tag
from shardwise.storage.location import as_location
from shardwise.storage.remote import path as remote
from tests.checkpoint.deepspeed.synthetic import Trained
from tests.checkpoint.support import MLP, listing, logged, state_of, trained
from tests.support.ranks import run_ranks
from tests.support.s3 import SECRET, with_variables
from tests.support.training import assert_identical


class Wide(torch.nn.Module):
    """Two large weights, and many small ones."""

    def __init__(self):
        super().__init__()
        self.large = torch.nn.ParameterList(torch.randn(1536, 1024) for _ in range(2))
        self.small = torch.nn.ParameterList(torch.randn(33, 7) for _ in range(100))


WIDE = replace(MLP, make_model=Wide)


def save(url, run=MLP, steps=2, asynchronous=False):
    engine = trained(3, steps, run)
    engine.save_checkpoint(url, client_state={"rank": engine.global_rank}, asynchronous=asynchronous)
    engine.wait_for_checkpoint()
    return state_of(engine)


def load(url, run=MLP, tag=None):
    engine = run.engine(3)
    engine.load_checkpoint(url, tag)
    return state_of(engine)


def on_ranks(bucket, world, function, *args):
    return run_ranks(world, with_variables, bucket.variables, function, *args)


def tags_in(bucket):
    return sorted({name.partition("/")[0] for name in bucket.listing()})


@pytest.mark.parametrize("asynchronous", [False, True])
def test_ranks_save_to_a_bucket_and_another_mesh_loads(asynchronous, bucket):
    url = f"{bucket.url}/some run/"
    expected = on_ranks(bucket, 2, save, url, MLP, 2, asynchronous)[0]
    assert [name[:23] for name in bucket.listing("some run")] == [
        *("global_step2/manifest.j", "global_step2/rank-00000", "global_step2/rank-00001", "latest")
    ]
    writes = [request.path.rpartition("/")[2][:5] for request, _ in bucket.proxy.log if request.method == "PUT"]
    assert writes == [".savi", "rank-", "rank-", "manif", "lates"]
    assert_identical(on_ranks(bucket, 3, load, url), [expected] * 3)
    path, client_state = MLP.engine(1).load_checkpoint(url)
    assert (path, client_state) == (f"{url}global_step2", {"rank": 0})
    assert_identical(load(path), expected)


def test_a_folder_opens_when_it_is_copied_up_or_down(bucket, tmp_path):
    expected = save(tmp_path / "local")
    bucket.files.put(str(tmp_path / "local"), f"{bucket.name}/up", recursive=True)
    assert_identical(load(f"{bucket.url}/up"), expected)
    save(f"{bucket.url}/run")
    bucket.files.get(f"{bucket.name}/run", str(tmp_path / "down"), recursive=True)
    assert_identical(load(tmp_path / "down"), expected)
    ours, theirs = (load_file(next(tmp_path.glob(f"{name}/*/rank-*"))) for name in ("local", "down"))
    assert_identical(*({name: box for name, box in file.items() if "@" in name} for file in (ours, theirs)))


def test_each_rank_fetches_about_its_own_bytes_in_few_requests(bucket, monkeypatch):
    monkeypatch.setattr(remote, "PART_BYTES", 5 << 20)
    expected = save(bucket.url, WIDE, 0)
    assert sum("partNumber" in request.path for request, _ in bucket.proxy.log) == 3
    bucket.proxy.log.clear()
    assert_identical(on_ranks(bucket, 3, load, bucket.url, WIDE), [expected] * 3)
    fetched = [size for request, size in bucket.proxy.log if "rank-" in request.path]
    assert 1 < sum(fetched) / (2 * 1536 * 1024 * 4) < 1.25
    assert len(fetched) < 3 * 40


def test_a_save_in_the_background_waits_for_no_request(bucket):
    engine, gate = trained(steps=1), threading.Event()
    expected = state_of(engine)
    bucket.proxy.fault = lambda request: None if gate.wait(20) else 403
    engine.save_checkpoint(bucket.url, asynchronous=True)
    MLP.step(engine, 1)
    assert bucket.proxy.log == []
    gate.set()
    engine.wait_for_checkpoint()
    assert_identical(load(bucket.url), expected)


@pytest.mark.parametrize("in_bucket", [False, True])
def test_keep_last_spares_the_named_tags(in_bucket, bucket, tmp_path):
    engine, kept = MLP.engine(2), []
    for step, best in enumerate([1, 1, 3, 3]):
        MLP.step(engine, step)
        engine.checkpointer.spared = [f"global_step{best}"]
        engine.save_checkpoint(bucket.url if in_bucket else tmp_path, keep_last=1)
        kept.append([name[-1] for name in (tags_in(bucket) if in_bucket else sorted(os.listdir(tmp_path)))][:-1])
    assert kept == [["1"], ["1", "2"], ["3"], ["3", "4"]]


def test_a_damaged_checkpoint_is_passed_over(bucket):
    engine = trained(steps=1)
    engine.save_checkpoint(bucket.url)
    expected = state_of(engine)
    MLP.step(engine, 1)
    engine.save_checkpoint(bucket.url)
    (name,) = bucket.files.glob(f"{bucket.name}/global_step2/rank-*")
    content = bucket.files.cat_file(name)
    flipped = [content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :] for at in (1, 8, 90, len(content) // 2)]
    for damaged in (*flipped, content[:-1], b"", None):
        bucket.files.rm_file(name) if damaged is None else bucket.files.pipe_file(name, damaged)
        with logged() as warnings:
            assert_identical(load(bucket.url), expected)
        assert f"s3://{name} is damaged" in warnings[0]


@pytest.mark.parametrize("asynchronous", [False, True])
def test_another_run_is_not_replaced(asynchronous, bucket):
    expected, before = save(bucket.url), bucket.listing()
    with pytest.raises(CheckpointError, match="checkpoint of another run"):
        save(bucket.url, asynchronous=asynchronous)
    assert bucket.listing() == before
    assert_identical(load(bucket.url), expected)


@pytest.mark.parametrize("conditions", [True, False])
def test_of_two_jobs_that_save_one_tag_at_once_the_first_to_commit_stays(conditions, bucket, tmp_path):
    trained(steps=1).save_checkpoint(tmp_path, "tag")
    mine = trained()

    def overtake(request):
        if request.method == "PUT" and "rank-" in request.path:
            for path in (tmp_path / "tag").iterdir():
                bucket.files.pipe_file(f"{bucket.name}/tag/{path.name}", path.read_bytes())
        return None if conditions or not {"If-Match", "If-None-Match"} & request.headers.keys() else 501

    bucket.proxy.fault = overtake
    with pytest.raises(CheckpointError, match="Another job has just written"):
        mine.save_checkpoint(bucket.url, "tag")
    bucket.proxy.fault = lambda request: None
    assert_identical(load(bucket.url, tag="tag"), state_of(trained(steps=1)))


def test_a_job_whose_place_was_claimed_saves_no_more(bucket):
    engine, root = trained(), as_location(bucket.url)
    engine.checkpointer.guard = claim(root)
    engine.save_checkpoint(root, "first")
    before = bucket.listing()

    def claim_meanwhile(request):
        if request.method == "PUT" and "rank-" in request.path:
            claim(root)

    bucket.proxy.fault = claim_meanwhile
    for _ in range(2):
        with pytest.raises(CheckpointError, match="Another job has taken over"):
            engine.save_checkpoint(root, "second")
        assert bucket.listing() == before


def test_removing_all_checkpoints_leaves_other_files(bucket, tmp_path):
    for root in (as_location(bucket.url), tmp_path):
        for tag in ("a", "b"):
            trained(steps=0).save_checkpoint(root, tag)
        (root / "notes.txt").write_text("mine", encoding="utf-8")
        with open_tag(str(root), next(candidates(str(root), None)).tag) as checkpoint:
            assert checkpoint.path == root / "b"
        remove_checkpoints(root)
    assert bucket.listing() == listing(tmp_path) == ["notes.txt"]


def test_an_empty_place_has_nothing_to_load_and_a_missing_bucket_is_named(bucket):
    engine = MLP.engine(1)
    assert engine.load_checkpoint(bucket.url) == engine.load_checkpoint(f"{bucket.url}/run") == (None, None)
    if "SHARDWISE_TEST_S3_PORT" not in os.environ:  # some servers make a bucket at the first write
        with pytest.raises(CheckpointError, match="create the bucket"):
            engine.save_checkpoint(f"{bucket.url}-not/run")


def test_deepspeeds_checkpoint_in_a_bucket_is_refused_and_not_taken_for_nothing(bucket, tmp_path):
    Trained().zero3(tmp_path / "run", 2)
    bucket.files.put(str(tmp_path / "run"), f"{bucket.name}/run", recursive=True)
    with pytest.raises(CheckpointError, match="read only from a disk"):
        load(f"{bucket.url}/run")
    bucket.files.rm_file(f"{bucket.name}/run/latest")
    with pytest.raises(CheckpointError, match="checkpoints of DeepSpeed's"):
        open_checkpoint(f"{bucket.url}/run")


@pytest.mark.parametrize("form", ["id:{}@{}/run", "id:a/{}@{}/run", "{}@{}", "{1}/run?secret={0}"])
def test_credentials_in_a_url_are_refused_and_not_repeated(form, bucket):
    engine, url = MLP.engine(0), "s3://" + form.format(SECRET, bucket.name)
    for call in (engine.save_checkpoint, engine.load_checkpoint, open_checkpoint, partial(open_tag, tag="a")):
        with pytest.raises(ConfigError, match="AWS_SECRET_ACCESS_KEY") as caught:
            call(url)
        assert SECRET not in str(caught.value)
    assert bucket.proxy.log == []


def test_an_export_to_a_url_is_refused_and_makes_no_local_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    engine = MLP.engine(0)
    for call in (engine.export, engine.save_16bit_model):
        with pytest.raises(ConfigError, match="Give a local path"):
            call("memory://bucket/model")
    assert listing(tmp_path) == []


def test_what_a_name_means(monkeypatch):
    assert str(as_location(Path("s3://bucket/run")) / "tag") == "s3://bucket/run/tag"
    assert [as_location(name) for name in ("file:///a/b", "a:b", "run:/1")] == [*map(Path, ("/a/b", "a:b", "run:/1"))]
    for name in ("s3://", "s3://bucket/../other", "s4://bucket", "simplecache::s3://bucket"):
        with pytest.raises(ConfigError, match=r"Give .*://"):
            as_location(name)
    monkeypatch.setitem(sys.modules, "s3fs", None)
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, "s3")
    with pytest.raises(ConfigError, match=r"pip install 'shardwise\[s3\]'"):
        as_location("s3://bucket")


def test_a_store_other_than_s3():
    url = "memory://test-object-storage/run"
    assert_identical(save(url), load(url))
    remove_checkpoints(as_location(url))
    assert MLP.engine(1).load_checkpoint(url) == (None, None)
