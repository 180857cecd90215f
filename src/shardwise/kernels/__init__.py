"""Native kernels. Each has a PyTorch twin: its test oracle, and the fallback where there is no compiler."""

from shardwise.kernels.adam import AdamRule, AdamShard, adam_step, adopt_edits
from shardwise.kernels.products import Product, product
from shardwise.kernels.rounding import dequantize, quantize
from shardwise.kernels.sums import sum_into, sum_squares, wide_dtype
