"""An offloaded tensor against a plain one."""

import random
import re
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from shardwise.errors import UsageError
from shardwise.storage.scratch import ScratchFile
from shardwise.train.offload import host
from shardwise.train.offload.stores import Store
from shardwise.train.offload.swap import Access, Swap
from shardwise.train.offload.swapper import AsyncSwapper
from shardwise.train.offload.tensor import Offloaded, zeros_in
from tests.train.offload.support import assert_same, streaming

SHAPE = (67, 53)


@pytest.fixture(params=["disk", "gpu, disk", "gpu, host"])
def store(request, tmp_path):
    with streaming(request.param):
        yield Store(
            AsyncSwapper(torch.device("cpu"), pin=True), ScratchFile(tmp_path) if "disk" in request.param else None
        )


def random_view(dice):
    start, stop = sorted(dice.sample(range(SHAPE[0] + 1), 2))
    return dice.choice(
        [
            lambda tensor: tensor,
            lambda tensor: tensor[start:stop],
            lambda tensor: tensor[start:start],
            lambda tensor: tensor.T[3::5, start:stop],
            lambda tensor: tensor.reshape(-1)[50 * start : 50 * stop],
            lambda tensor: tensor.view(-1).split(1024)[start % 4],
            lambda tensor: tensor.data[start, 7],
        ]
    )


EDITS = (
    lambda view, number: view.fill_(number),
    lambda view, number: view.copy_(torch.arange(view.numel()).view(view.shape) + number),
    lambda view, number: view.add_(view.detach(), alpha=-0.5),
    lambda view, number: torch.clamp(view, max=number, out=view),
    lambda view, number: torch._foreach_add_([view], number),
)


def test_random_edits_of_random_views(store):
    dice, plain, (stored,) = random.Random(0), torch.zeros(SHAPE), zeros_in(store, [(SHAPE, torch.float32)])
    for number in range(60):
        view, edit = random_view(dice), dice.choice(EDITS)
        with torch.inference_mode() if number % 3 == 0 else nullcontext():
            edit(view(plain), number)
            edit(view(stored), number)
        assert_same(stored.contiguous(), plain)
        assert view(stored).tolist() == view(plain).tolist()


def test_a_read_waits_for_the_write_before_it(store):
    (stored,) = zeros_in(store, [(SHAPE, torch.float32)])
    for _ in range(10):
        swap = Swap(store.swapper, [Access(stored, writes=True)])
        swap.wait()[0].add_(1)
        swap.swap_out()
    assert_same(stored.clone(), torch.full(SHAPE, 10.0))


def test_room_is_reused_and_reads_as_zeros(store):
    for _ in range(3):
        (stored,) = zeros_in(store, [(SHAPE, torch.float32)])
        assert not stored.any()
        stored.fill_(1)
        del stored
    assert store.file is None or store.file.size < 2 * 4 * SHAPE[0] * SHAPE[1]


def test_what_needs_an_address_is_refused(store):
    (stored,) = zeros_in(store, [(SHAPE, torch.float32)])
    assert isinstance(stored.T, Offloaded)
    assert type(torch.zeros_like(stored)) is torch.Tensor
    for misuse in (stored.data_ptr, stored.t_, lambda: stored.resize_(3)):
        with pytest.raises(UsageError, match="offloaded"):
            misuse()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_pinned_memory_is_not_shared_with_a_forked_data_worker():
    with patch.object(host, "_call_cuda", return_value=0):
        memory = host.host_zeros(1 << 16, torch.device("cuda", 0))
        for entry in re.split(r"\n(?=[0-9a-f]+-)", Path("/proc/self/smaps").read_text()):
            start, stop = (int(each, 16) for each in entry.split()[0].split("-"))
            if start <= memory.data_ptr() < stop:
                flags = entry.partition("VmFlags:")[2].split()
        del memory
    assert "dc" in flags
