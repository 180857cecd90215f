"""Folders in the `pack-quantized` format of compressed-tensors, which vLLM serves. That package is not needed."""

from shardwise.export.writers.compressed_tensors.folder import write_compressed
from shardwise.export.writers.compressed_tensors.serving import formats_of, fused, warn_if_unloadable
