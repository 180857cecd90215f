"""Every mesh gives plain one-process training."""

import itertools
from functools import partial

import pytest

import shardwise as sw
from tests.parallel.support import (
    DENSE,
    FAMILIES,
    MIXTURES,
    Layout,
    named,
    packed_rows,
    padded_rows,
    plain_rows,
    run_on,
)
from tests.support.ranks import run_ranks
from tests.support.turns import extra, in_turns
from tests.train.passes.support import check

BY_SEQUENCE = [
    Layout(2, 3, sequence=2),
    Layout(3, 1, sequence=3),
    Layout(4, 2, sequence=4),
    Layout(4, 3, sequence=2),
    Layout(4, 0, sequence=2),
    Layout(4, 3, sequence=2, tensor=2),
    Layout(4, 2, sequence=2, shards=2),
    Layout(3, 3, sequence=3),
]
BY_EXPERT = [
    Layout(2, 3, expert=2),
    Layout(3, 2, expert=3),
    Layout(4, 3, expert=2),
    Layout(4, 1, expert=4),
    Layout(4, 0, expert=2),
    Layout(4, 3, expert=2, tensor=2),
    Layout(4, 3, expert=2, shards=2),
    Layout(4, 3, expert=4, shards=2),
    Layout(2, 3, expert=2, sequence=2),
    Layout(4, 3, expert=4, sequence=2),
    Layout(4, 2, expert=2, sequence=4),
    Layout(4, 1, expert=2, sequence=2, tensor=2),
]
ROWS = [padded_rows, packed_rows, plain_rows]


def cases(names, layouts):
    return list(in_turns(names, [(layout,) for layout in layouts], ROWS))


def unexpected(said):
    return [line for line in said if "global_balance_loss (the model has no balance loss)" not in line]


@pytest.mark.parametrize(
    ("name", "layout", "rows"), cases(FAMILIES, BY_SEQUENCE) + cases(MIXTURES, BY_EXPERT), ids=named
)
def test_a_mesh_trains_as_one_process_does(name, layout, rows):
    said, _ = check(run_on(layout, name, rows), layout.ranks, layout.stage, "deferred")
    assert unexpected(said) == []


@pytest.mark.parametrize(
    ("transport", "layout"),
    list(in_turns(["shm", "gloo", "packed"], [(Layout(3, 3, sequence=3, expert=3),), (Layout(4, 3, 2, 2),)])),
    ids=named,
)
def test_on_each_transport(transport, layout):
    check(run_on(layout, "qwen3_moe", padded_rows), layout.ranks, layout.stage, transport)


@pytest.mark.parametrize(("heads", "kv_heads"), [(10, 5), (6, 2), (2, 1)])
def test_sinks_follow_their_heads_over_tensor_ranks(heads, kv_heads):
    model = partial(MIXTURES["gpt_oss"], num_attention_heads=heads, num_key_value_heads=kv_heads)
    if heads < 3:
        run_ranks(3, too_few_heads, run_on(Layout(3, 1, tensor=3), model))
    else:
        check(run_on(Layout(3, 1, tensor=3), model), 3, 1)


def too_few_heads(run):
    with pytest.raises(sw.ConfigError, match="heads"):
        run.engine(1)


@pytest.mark.parametrize(("sequence", "expert"), [extra(2, 3), extra(3, 2)])
def test_groups_that_only_overlap(sequence, expert):
    check(run_on(Layout(6, 3, sequence, expert), "mixtral"), 6, 3, "deferred")


@pytest.mark.parametrize(
    ("name", "layout", "recompute"),
    list(in_turns(["gpt_oss", "deepseek_v3"], [(each,) for each in BY_EXPERT[-4:]], ["selective", "full"])),
    ids=named,
)
def test_recomputed_and_fused(name, layout, recompute):
    run = run_on(layout, name, packed_rows, recompute=recompute, fused_loss=True)
    assert unexpected(check(run, layout.ranks, layout.stage, "deferred")[0]) == []


@pytest.mark.parametrize(
    ("layout", "recompute"),
    [(BY_SEQUENCE[0], "selective"), extra(BY_SEQUENCE[1], "none"), extra(BY_SEQUENCE[5], "full")],
    ids=named,
)
def test_a_block_compiles_whole_with_its_exchanges(layout, recompute):
    said, graphs = check(run_on(layout, "llama", compile=True, recompute=recompute), layout.ranks, layout.stage)
    assert (unexpected(said), graphs) == ([], 1)


@pytest.mark.parametrize(
    ("layout", "recompute"),
    [(BY_EXPERT[0], "full"), extra(BY_EXPERT[8], "none"), extra(BY_EXPERT[5], "selective")],
    ids=named,
)
def test_a_block_compiles_around_its_experts(layout, recompute):
    said, graphs = check(run_on(layout, "mixtral", compile=True, recompute=recompute), layout.ranks, layout.stage)
    assert said == []
    assert graphs > 0


@pytest.mark.parametrize(("device", "stage"), list(itertools.product(["cpu", "nvme"], [2, 3])))
def test_offloaded(device, stage, tmp_path):
    place = {"device": device, "nvme_path": str(tmp_path)}
    zero = {"offload_optimizer": place} | ({"offload_param": place} if stage == 3 else {})
    check(run_on(Layout(2, stage, 2, 2), "granitemoe", zero=zero), 2, stage, "deferred")


@pytest.mark.parametrize("name", DENSE)
def test_long_packed_rows_need_no_dense_mask(name):
    run = run_on(Layout(3, 3, sequence=3), name, lambda rows: packed_rows(2, 301), steps=1)
    assert unexpected(check(run, 3, 3)[0]) == []
