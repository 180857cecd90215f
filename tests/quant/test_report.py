import math
import re
import sys
from dataclasses import replace

import pytest

import shardwise as sw
from shardwise.quant.report import QuantizationReport
from shardwise.quant.report.entries import MatrixReport
from shardwise.quant.report.picture import draw

KINDS = ("self_attn.q_proj", "self_attn.o_proj", "mlp.down_proj")


def matrix(name, block, bits, curvature=None, group_size=32, symmetric=True, shape=(64, 64)):
    cost = bits + (16 if symmetric else 24) / group_size
    return MatrixReport(f"{name}.weight", block, shape, bits, group_size, symmetric, cost, curvature)


def report(blocks=3, kinds=KINDS, prefix="model.layers"):
    matrices = [matrix("model.embed_tokens", None, 8)]
    for index in range(blocks):
        block = f"{prefix}.{index}"
        matrices += [
            matrix(f"{block}.{kind}", block, 3 + (index + at) % 4, 10.0**-index) for at, kind in enumerate(kinds)
        ]
    return QuantizationReport(tuple(matrices), 4.5, 2_000_000_000, 500_000_000, 10.0, 10.5, 0.0625)


def words(report):
    return [line.split() for line in str(report).splitlines()]


def test_the_table():
    lines = words(report())
    assert lines[:4] == [
        ["Block", "q_proj", "o_proj", "down_proj", "Bits", "Curvature"],
        ["0", "3", "4", "5", "4.50", "1.00e+00", "#" * 12],
        ["1", "4", "5", "6", "5.50", "1.00e-01", "#" * 7],
        ["2", "5", "6", "3", "5.17", "1.00e-02", "#"],
    ]
    assert ["model.embed_tokens:", "8", "bits"] in lines
    assert ["Size", "2.00", "GB", "500.0", "MB", "0.25x"] in lines
    assert ["Perplexity", "10.000", "10.500", "+5.0%"] in lines
    assert lines[-1][-1] == "0.0625"


def test_eighty_blocks_take_a_short_line_each():
    kinds = [f"self_attn.{each}_proj" for each in "qkvo"] + [f"mlp.{each}_proj" for each in ("gate", "up", "down")]
    lines = str(report(80, kinds)).splitlines()
    assert (len(lines) < 95, max(map(len, lines)) <= 100) == (True, True)


def test_experts_share_a_cell_and_other_formats_are_marked():
    matrices = [matrix(f"h.0.experts.{index}.up", "h.0", 3 + index) for index in range(3)]
    matrices += [matrix("h.0.a.dense", "h.0", 4, group_size=64), matrix("h.0.b.dense", "h.0", 2, symmetric=False)]
    assert words(replace(report(), matrices=matrices))[:2] == [
        ["Block", "up", "a.dense", "b.dense", "Bits"],
        ["0", "3-5", "4/64", "2*", "4.10"],
    ]


def test_the_picture_shows_the_figures():
    drawn = draw(replace(report(), top_token_agreement=0.875))
    curvature, bits = (panel.axes[0].collections[0].get_array() for panel in drawn.subfigs[1:])
    assert curvature.flatten().tolist() == pytest.approx([1, 0.1, 0.01] * 3)
    assert bits.tolist() == [[3, 4, 5], [4, 5, 6], [5, 6, 3]]
    labels = [text.get_text() for axes in drawn.subfigs[0].axes for text in axes.texts]
    assert labels == ["2.00 GB", "500.0 MB", "10.00", "10.50", "0", "0.0625", "100.0%", "87.5%"]


def test_odd_names_and_missing_figures(tmp_path):
    odd = report(2, ["$\\frac{$", "a\x1b[2J\nb"])
    curvatures = [None, 0.0, math.nan, math.inf, 1e-3]
    matrices = [replace(each, curvature=value) for each, value in zip(odd.matrices, curvatures, strict=True)]
    odd = replace(odd, matrices=matrices, perplexity_after=math.inf, kl=None)
    assert words(odd)[0][:3] == ["Block", "$\\frac{$", "a\\x1b[2J\\nb"]
    had_pyplot = "matplotlib.pyplot" in sys.modules
    odd.save_picture(tmp_path / "new" / "a.png")
    assert (tmp_path / "new/a.png").read_bytes().startswith(b"\x89PNG")
    assert ("matplotlib.pyplot" in sys.modules) == had_pyplot
    with pytest.raises(sw.ConfigError, match=r"\.png"):
        odd.save_picture(tmp_path / "a.txt")


def test_a_model_without_blocks_or_curvature():
    plain = QuantizationReport((matrix("first", None, 4), matrix("second", None, 5)), 5.0, 100, 20)
    assert words(plain)[:3] == [["Block", "weight", "Bits"], ["first", "4", "4.50"], ["second", "5", "5.50"]]
    assert len(draw(plain).subfigs) == 2


def test_moq_groups_name_each_matrix_once():
    whole = report(12)
    groups = whole.moq_groups(start_bits=5, period=7).values()
    for each in whole.matrices:
        name = each.name.removesuffix(".weight")
        (found,) = (group["params"] for group in groups for pattern in group["modules"] if re.search(pattern, name))
        assert (found["start_bits"], found["target_bits"]) == (max(5, each.bits), each.bits)
        assert (found["quantization_period"], found["group_size"]) == (7, 32)
    with pytest.raises(sw.ConfigError, match="period is 0"):
        whole.moq_groups(period=0)
