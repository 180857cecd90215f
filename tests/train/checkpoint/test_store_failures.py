"""A store that drops, delays and refuses requests, and jobs that are killed while they save to it."""

import json
import os
import random
import subprocess
import sys
import threading
import time
import traceback
from dataclasses import replace

import pytest

from shardwise import CheckpointError
from shardwise.storage.remote import path as remote
from tests.checkpoint.support import MLP, logged, state_of, trained
from tests.support import models
from tests.support.ranks import join_world, run_ranks, started
from tests.support.s3 import KEY, SECRET
from tests.support.training import assert_identical
from tests.train.checkpoint.test_object_storage import WIDE, load, on_ranks, save, tags_in

LONG = replace(MLP, batches=models.batches(models.vector_batch, steps=64, rows=6))


def is_put_of(request, name):
    return request.method == "PUT" and name in request.path


def committed_step(bucket):
    """By the manifests that reached the store."""
    puts = [request for request, _ in list(bucket.proxy.log) if is_put_of(request, "manifest.json")]
    return max((json.loads(request.body)["run"]["global_steps"] for request in puts), default=0)


def uploads_in(bucket):
    return bucket.files.list_multipart_uploads(bucket.name)


def every_state():
    engine, states = LONG.engine(3), []
    for step in range(len(LONG.batches)):
        states.append(state_of(engine))
        LONG.step(engine, step)
    return states


def go_on(url, tag, until):
    engine = LONG.engine(3)
    engine.load_checkpoint(url)
    while engine.global_steps < until:
        LONG.step(engine, engine.global_steps)
        engine.save_checkpoint(url, tag, asynchronous=engine.global_steps % 3 > 0, keep_last=1)
    engine.wait_for_checkpoint()
    return state_of(engine)


def train_until_killed(rank, folder, variables, url, tag):
    os.environ.update(variables)
    sys.stderr = (folder / f"{rank}.log").open("w")
    join_world(rank, 2, folder)
    go_on(url, tag, len(LONG.batches) - 3)


@pytest.mark.parametrize(
    ("kills", "tag"),
    [(4, None), *(pytest.param(20, tag, marks=pytest.mark.exhaustive) for tag in (None, "replaced"))],
)
def test_kills_at_random_moments_lose_no_committed_checkpoint(kills, tag, bucket, tmp_path):
    expected, rng, step = run_ranks(2, every_state)[0], random.Random(kills), 0
    on_ranks(bucket, 2, go_on, bucket.url, tag, 1)
    for kill in range(kills):
        (folder := tmp_path / str(kill)).mkdir()
        due, changes = threading.Event(), iter(range(rng.randrange(12), -1000, -1))

        def count(request, due=due, changes=changes):
            if request.method in ("PUT", "DELETE") and next(changes) == 0:
                due.set()

        bucket.proxy.fault = count
        with started(train_until_killed, [(r, folder, bucket.variables, bucket.url, tag) for r in (0, 1)]) as ranks:
            assert due.wait(60), (folder / "0.log").read_text()
            time.sleep(rng.uniform(0, 0.03))
            rng.choice(ranks).kill()
            time.sleep(rng.choice([0, 0.1]))  # the other rank may go on for a while
        committed, state = committed_step(bucket), load(bucket.url, LONG)
        step = int(state["counters"][0])
        assert step >= committed
        assert_identical(state, expected[step])
    assert step > 1
    assert_identical(on_ranks(bucket, 2, go_on, bucket.url, tag, step + 2), [expected[step + 2]] * 2)
    last = [name for name in bucket.listing() if name.startswith(f"{tag or f'global_step{step + 2}'}/")]
    assert (len(last), bucket.listing()) == (3, sorted([*last, "latest"]))


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(1, 6))])
def test_a_flaky_store_changes_nothing(seed, bucket):
    rng, tag = random.Random(seed), "replaced" if seed % 2 else None

    def flaky(request):
        time.sleep(0.05 * (rng.random() < 0.1))
        return rng.choice(["drop", "mute", "cut", 500, 503]) if rng.random() < 0.2 else None

    bucket.proxy.fault = flaky
    on_ranks(bucket, 2, go_on, bucket.url, tag, 2)
    assert_identical(on_ranks(bucket, 2, go_on, bucket.url, tag, 3)[0], run_ranks(2, every_state)[0][3])
    assert (tags_in(bucket), len(bucket.listing())) == (sorted([tag or "global_step3", "latest"]), 4)


def fail_to_save(url, asynchronous):
    os.environ["SHARDWISE_STORE_TIMEOUT"] = "1"
    engine = MLP.engine(3)
    engine.load_checkpoint(url)
    MLP.step(engine, 2)
    with logged() as lines:
        try:
            engine.save_checkpoint(url, asynchronous=asynchronous, keep_last=1)
            engine.wait_for_checkpoint()
        except CheckpointError as error:
            return "".join([*traceback.format_exception(error), *lines])


@pytest.mark.parametrize(
    ("name", "fault", "asynchronous", "words"),
    [
        (".saving", 403, True, "Check the credentials"),
        ("rank-00001", "hang", True, "does not answer"),
        ("manifest", 500, False, "raise SHARDWISE_STORE_TIMEOUT"),
    ],
)
def test_a_save_that_fails_says_so_on_all_ranks_and_the_next_cleans_up(name, fault, asynchronous, words, bucket):
    expected = on_ranks(bucket, 2, save, bucket.url)[0]
    bucket.proxy.fault = lambda request: fault if is_put_of(request, name) else None
    for message in on_ranks(bucket, 2, fail_to_save, bucket.url, asynchronous):
        assert words in message
        assert f"Cannot write {bucket.url}/" in message
        assert KEY not in message
    bucket.proxy.fault = lambda request: None
    engine = MLP.engine(3)
    engine.load_checkpoint(bucket.url)
    assert_identical(state_of(engine), expected)
    engine.save_checkpoint(bucket.url, "next")
    assert tags_in(bucket) == ["global_step2", "latest", "next"]


@pytest.mark.parametrize("name", ["latest", "list-type", "global_step2/manifest", "global_step2/rank-"])
def test_a_store_that_fails_a_read_sends_no_run_back(name, bucket, monkeypatch):
    engine = trained(steps=1)
    engine.save_checkpoint(bucket.url)
    MLP.step(engine, 1)
    engine.save_checkpoint(bucket.url)
    monkeypatch.setenv("SHARDWISE_STORE_TIMEOUT", "0.5")
    bucket.proxy.fault = lambda request: 500 if name in request.path else None
    with pytest.raises(CheckpointError, match="after trying for"):
        load(bucket.url)


def test_an_outage_in_a_load_changes_nothing_or_says_that_it_has(bucket):
    save(bucket.url)
    bucket.proxy.log.clear()
    trained(steps=1).load_checkpoint(bucket.url)
    reads = sum("Range" in request.headers for request, _ in bucket.proxy.log)
    for good, mixed in ((6, False), (reads - 1, True)):
        engine, left = trained(steps=1), iter(range(good))
        before = state_of(engine)
        bucket.proxy.fault = lambda each, left=left: (
            403 if "Range" in each.headers and next(left, None) is None else None
        )
        with pytest.raises(CheckpointError, match="Cannot read") as caught:
            engine.load_checkpoint(bucket.url)
        assert ("state is mixed" in str(caught.value)) == mixed
        if not mixed:
            assert_identical(state_of(engine), before)


def test_requests_that_arrive_late_undo_nothing(bucket):
    engine, held = trained(steps=1), []
    for tag in ("a", "a", "b"):
        engine.save_checkpoint(bucket.url, tag)
    held += [request for request, _ in bucket.proxy.log if request.method == "PUT" and "rank-" not in request.path]
    MLP.step(engine, 1)
    bucket.proxy.fault = lambda request: held.append(request) or 403 if is_put_of(request, "manifest") else None
    with pytest.raises(CheckpointError):
        engine.save_checkpoint(bucket.url, "a")
    bucket.proxy.fault = lambda request: None
    engine.save_checkpoint(bucket.url, "c")
    for request in held:
        bucket.proxy.forward(request)
    assert_identical(load(bucket.url), state_of(engine))
    assert_identical(load(bucket.url, tag="a"), state_of(trained(steps=1)))


def test_an_upload_in_parts_survives_failures_and_leaves_no_parts(bucket, monkeypatch):
    monkeypatch.setattr(remote, "PART_BYTES", 5 << 20)
    engine, faults = trained(steps=0, run=WIDE), {"partNumber=2": [500], "POST uploadId": ["mute"]}

    def once(request):
        kind = "POST uploadId" if request.method == "POST" and "uploadId" in request.path else None
        waiting = faults.get("partNumber=2" if "partNumber=2" in request.path else kind)
        return waiting.pop() if waiting else None

    killed = f"tag/rank-00000.{'0' * 16}.safetensors"
    bucket.files.call_s3("create_multipart_upload", Bucket=bucket.name, Key=killed)
    bucket.files.call_s3("create_multipart_upload", Bucket=bucket.name, Key="tag/not-ours")
    bucket.proxy.fault = once
    engine.save_checkpoint(bucket.url, "tag")
    assert not any(faults.values())
    assert [upload["Key"] for upload in uploads_in(bucket)] == ["tag/not-ours"]
    assert_identical(load(bucket.url, WIDE), state_of(engine))


def test_a_secret_in_the_endpoint_stays_out_of_messages(bucket, monkeypatch):
    bucket.proxy.fault = lambda request: "drop"
    for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"):
        monkeypatch.setenv(name, bucket.variables[name].replace("//", "//user:hunter2@"))
    monkeypatch.setenv("SHARDWISE_STORE_TIMEOUT", "2")
    with logged() as lines, pytest.raises(CheckpointError, match=f"Cannot read {bucket.url}") as caught:
        load(bucket.url)
    shown = "".join([*traceback.format_exception(caught.value), *lines])
    assert not [secret for secret in ("hunter2@", KEY, SECRET) if secret in shown]


def test_a_script_that_ends_waits_for_its_upload(bucket):
    """By the host's name, since a client looks that up on a pool of threads, which Python closes at exit."""
    bucket.proxy.fault = lambda request: time.sleep(0.1)
    variables = {name: value.replace("127.0.0.1", "localhost") for name, value in bucket.variables.items()}
    script = (
        "import sys, torch, shardwise; config = {'train_batch_size': 1, 'optimizer': {'type': 'Adam'}}; "
        "shardwise.initialize(model=torch.nn.Linear(2, 2), config=config)[0]"
        ".save_checkpoint(sys.argv[1], asynchronous=True)"
    )
    subprocess.run([sys.executable, "-c", script, bucket.url], env=os.environ | variables, check=True, timeout=200)
    assert tags_in(bucket) == ["global_step0", "latest"]
