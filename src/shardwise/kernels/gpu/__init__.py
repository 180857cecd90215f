"""Products by packed weights on a GPU. Triton is imported by the first that can use it."""

from shardwise.kernels.gpu.products import gpu_product
