"""The fused decoder: a whole step of a causal language model in one native call on the CPU."""

from shardwise.infer.cpu_decoder.cache import Cache
from shardwise.infer.cpu_decoder.current import CurrentDecoder
from shardwise.infer.cpu_decoder.decoder import FusedDecoder

__all__ = ["Cache", "CurrentDecoder", "FusedDecoder"]
