"""ZeRO: which of optimizer state, gradients and parameters each rank keeps a shard of, and how the rest is gathered.

`params` has what a rank keeps, and `placement` fills it. `all_gather` and `stage3` unshard a unit for its module's
call, and `reduce_scatter` brings its gradients to their shards. `state.Zero` holds them for an engine. `whole` and
`access` serve a script that asks for logical tensors.
"""
