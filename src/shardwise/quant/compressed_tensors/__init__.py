"""Folders in the `pack-quantized` format of compressed-tensors, which vLLM serves. That package is not needed."""

from shardwise.quant.compressed_tensors.folder import is_compressed_folder, write_compressed
from shardwise.quant.compressed_tensors.serving import formats_of, fused

__all__ = ["formats_of", "fused", "is_compressed_folder", "write_compressed"]
