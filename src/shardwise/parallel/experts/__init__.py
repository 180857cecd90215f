"""Expert parallelism: each expert stays on its rank, and tokens travel to it and back."""

from shardwise.parallel.experts.layers import ExpertParallel
