"""Whatever a script does to a weight, a gradient or optimizer state gives PyTorch's result, or a listed refusal."""

import itertools
import re
import tempfile
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import HealthCheck, Phase, given, note, seed, settings

from tests.support.ranks import run_ranks
from tests.support.training import assert_equal
from tests.support.turns import extra
from tests.train.zero.programs import Alone, Program, Script, on_an_engine, programs

MESHES = [(1, 1), (2, 1), (3, 1), (2, 2), (3, 3), (4, 2)]  # ranks, and the tensor-parallel size
SETUPS = list(itertools.product(MESHES, range(4)))
# As docs/training.md lists them.
REFUSALS = {
    "a gradient kept past its step": r"before the last step or zero_grad",
    "zero_grad in the middle of an accumulation": r"zero_grad cannot separate",
    "a new parameter": r"joined the model after initialize",
    "one rank reads what has yet to be summed, or is gone": r"different calls: rank 0 is in reading",
}


def outcome(program):
    expected = Script(program).run()
    with tempfile.TemporaryDirectory() as folder:
        results = run_ranks(program.ranks, on_an_engine, program, folder, timeout=60)
    if any(isinstance(result, str) for result in results):
        reasons = [[name for name, text in REFUSALS.items() if re.search(text, str(result))] for result in results]
        assert reasons == [reasons[0]] * program.ranks, results
        assert len(reasons[0]) == 1, results
        return reasons[0][0]
    for rank, result in enumerate(results):
        assert_equal(as_seen_by(rank, result), as_seen_by(rank, expected))
    return "equal"


def as_seen_by(rank, result):
    seen = [(None if rank else each.seen) if isinstance(each, Alone) else each for each in result["seen"]]
    return result | {"seen": seen}


@pytest.mark.parametrize(("first", "count"), [(0, 72), *(extra(number, 500) for number in range(1, 5))])
def test_a_program_gives_the_plain_result_or_is_refused(first, count, record_property):
    outcomes = []

    @seed(first)
    @settings(
        max_examples=count,
        deadline=None,
        database=None,
        phases=[Phase.generate],  # a failing program is short already, and each try of it starts new ranks
        suppress_health_check=list(HealthCheck),
    )
    @given(programs())
    def check(program):
        # In turn, since hypothesis favours some choices over others.
        (ranks, tensor_size), stage = SETUPS[len(outcomes) % len(SETUPS)]
        program = replace(program, ranks=ranks, tensor_size=tensor_size, stage=stage)
        note(program)
        outcomes.append(outcome(program))

    check()
    counts = Counter(outcomes)
    record_property("outcomes", dict(counts))
    assert counts.total() >= count
    assert counts["equal"] >= 0.8 * counts.total(), counts


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_a_new_hook_on_the_first_gradient_of_a_plain_backward_pass_sees_it(stage):
    lines = ("hook", "lm_head.weight", True), ("forward", 2, None), ("backward", False), ("step",)
    assert outcome(Program(False, False, 1, lines, ranks=2, tensor_size=1, stage=stage)) == "equal"


@pytest.mark.parametrize("through_engine", [True, False])
@pytest.mark.parametrize("stage", [0, 3])
def test_a_backward_pass_sees_what_numpy_wrote_to_a_split_weight(stage, through_engine):
    write = "write", "weight", "model.layers.0.mlp.down_proj.weight", "numpy"
    lines = ("forward", 1, None), write, ("backward", through_engine)
    assert outcome(Program(False, False, 1, lines, ranks=2, tensor_size=2, stage=stage)) == "equal"
