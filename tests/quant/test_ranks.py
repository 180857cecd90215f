import pytest
import torch
import torch.distributed as dist

from shardwise.formats import Format, Packed, dequantize, quantize
from shardwise.layout import Cut, Part
from shardwise.nn.quantized_weight import PackedMatrix
from shardwise.quant.targets import find_targets
from shardwise.quant.window import Window
from tests.infer.serving import serve
from tests.quant.support import assert_computes_like, assert_steps_like, dequantized, wide
from tests.support.layouts import layout_of
from tests.support.ranks import run_ranks
from tests.support.turns import extra


@pytest.mark.parametrize("format", [Format(4), Format(7, 64, False)], ids=str)
@pytest.mark.parametrize(
    "cut",
    [Cut(1, (Part(150),)), Cut(1, (Part(12, 4), Part(138, 6))), Cut(0, (Part(6), Part(5))), Cut(0, (Part(11),), 8)],
)
def test_a_rank_holds_its_cut_of_the_whole_matrixs_values(format, cut):
    layer = torch.nn.Linear(150, 11).requires_grad_(False)
    (target,), whole = find_targets(layer), quantize(layer.weight, format)
    for ranks in (2, 5):
        layout = layout_of((11, 150), 1, False, ranks, cut)
        for rank in range(ranks):
            expected = torch.zeros(layout.unsharded.shard_shape(rank))
            for piece in layout.pieces(rank):
                expected[piece.local.slices] = dequantize(whole)[piece.logical.slices]
            window = Window.of(target, format, cut, ranks, rank)
            rounded, copied = (Packed.empty(format, *window.shape) for _ in range(2))
            window.quantize_tensor(layer.weight, rounded)
            window.copy(whole, copied)
            for packed in (rounded, copied, *([window.view(whole)] if window.is_one_box else [])):
                matrix, x = PackedMatrix(packed, window.own), torch.randn(3, expected.shape[1])
                assert torch.equal(matrix.floats(torch.float32), expected)
                torch.testing.assert_close(matrix.multiply(x, None), x @ expected.T, rtol=0, atol=0.02)


def split_models():
    for name in ("llama", "gpt2", "gemma"):  # at 3 ranks, one has none of Gemma's heads
        model = wide(name)
        reference = dequantized(model, 5, 64, False)
        if dist.get_rank():
            torch.nn.init.zeros_(model.lm_head.weight)
        engine = serve(model, dtype="int5", quant={"group_size": 64, "symmetric": False})
        assert_computes_like(engine, reference)
        assert_steps_like(engine, reference)


@pytest.mark.parametrize("world", [extra(2), 3])
def test_cuts_inside_groups_compute_with_the_same_values(world):
    run_ranks(world, split_models)
