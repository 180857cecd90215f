"""Shards that live in the host's memory or on disk, and come to the device through a few swap buffers.

`Offloader` is the engine's part, and says what lives where. From the bottom up: `stores` hold bytes, a `swap` brings
them in and out on the `swapper`'s threads, and `tensor` makes them pass for ordinary tensors. `prefetch` and
`updating` are the paths of every step, which overlap their swaps with computing.
"""
