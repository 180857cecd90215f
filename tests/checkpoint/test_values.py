"""Values come back as they were, type and all, or are refused by name."""

import enum
import json
import math
import re
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch

from shardwise import CheckpointError
from shardwise.checkpoint.native.values import ValueEncoder, decode

VALUES = [
    *(None, True, 2**70, -0.0, 0.1, 5e-324, math.inf, -math.inf, math.nan, "é\ud800", b"", b"\x00\xff", 1 - 2j),
    *((), (1, [2, (3,)]), {1: "a", "1": "b", (2, None): {}}, {"$": "tuple", "items": []}, {"b": 1, "a": 2}),
    *(Counter([3, 3, 7]), OrderedDict(b=1, a=2), defaultdict(list, a=[1]), defaultdict(None), deque([1], maxlen=4)),
    *({1, 2}, frozenset([b"a"]), range(1, 9, 2), bytearray(b"ab"), Path("torch.d/x"), Namespace(lr=0.1, betas=(1, 2))),
    *(torch.bfloat16, torch.device("cuda:1"), torch.Size([2, 3]), np.float32(0.1), np.float64(0.1), np.bool_(True)),
    *(np.arange(6, dtype=">i2").reshape(2, 3).T, np.array(["ab", "c"]), np.zeros((0, 2)), np.array(3), np.str_("")),
    np.datetime64("2020-02-29"),
]
TENSORS = [
    torch.tensor(0.1),
    torch.tensor([math.nan, -math.inf], dtype=torch.float64),
    torch.tensor(True),
    torch.zeros(0, 3, dtype=torch.float16),
    torch.arange(40.0).view(5, 8).T[::2],
    torch.tensor([1 + 2j], dtype=torch.complex128).conj(),
    torch.nn.Parameter(torch.full((3,), 0.3, dtype=torch.bfloat16)),
]


def round_trip(value):
    encoder = ValueEncoder("x")
    text = json.dumps(encoder.encode(value, "client_state"), allow_nan=False)
    return decode(json.loads(text), encoder.attachments.__getitem__)


@pytest.mark.parametrize("value", VALUES, ids=ascii)
def test_a_value_comes_back(value):
    again = round_trip(value)
    assert (type(again), repr(again)) == (type(value), repr(value))


@pytest.mark.parametrize("tensor", TENSORS)
def test_a_tensor_comes_back(tensor):
    torch.testing.assert_close(round_trip(tensor), tensor.detach(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "value",
    [
        object(),
        math.sin,
        enum.IntEnum("Colour", "red").red,
        namedtuple("Pair", "a b")(1, 2),
        defaultdict(lambda: 1),
        np.array([None]),
        np.ma.array([1]),
        torch.eye(2).to_sparse(),
        torch.empty(1, device="meta"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_would_not_come_back_is_refused_by_name(value):
    with pytest.raises(CheckpointError, match=re.escape("client_state['a'][1], which is a")):
        round_trip({"a": (0, value)})


def test_a_cycle_is_refused():
    cycle = []
    cycle.append(cycle)
    with pytest.raises(CheckpointError, match="contains itself"):
        round_trip(cycle)
