"""From gradients to new weights. `sharded.ShardedOptimizer` is the engine's part.

It holds the `accumulation`, the `loss_scale`, the scheduler, and the `update` that runs a torch optimizer on shards.
`optimizers` and `schedules` build those that a config names.
"""
