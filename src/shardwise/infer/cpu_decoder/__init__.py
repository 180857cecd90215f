"""The fused decoder: a whole step of a causal language model in one native call on the CPU."""

from shardwise.infer.cpu_decoder.decoder import FusedDecoder
