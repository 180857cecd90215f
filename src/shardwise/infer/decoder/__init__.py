"""The fused decoder: a whole step of a causal language model in one native call on the CPU."""

from shardwise.infer.decoder.cache import Cache
from shardwise.infer.decoder.current import CurrentDecoder
from shardwise.infer.decoder.decoder import FusedDecoder

__all__ = ["Cache", "CurrentDecoder", "FusedDecoder"]
