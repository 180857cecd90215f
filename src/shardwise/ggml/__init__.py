"""The K-quants and the non-linear 4-bit types of llama.cpp: their grids, their bytes, and the search for scales."""

from shardwise.ggml.grids import GRIDS, Grid, Scales, inverses
from shardwise.ggml.search import choose_scales
