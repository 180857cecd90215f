"""Shards that live in the host's memory or on disk, and come to the device through a few buffers.

From the bottom up: `stores` hold bytes, `loans` move them on the `mover`'s threads, `borrowing` gives them shapes,
and `tensor` makes them pass for ordinary tensors. `offloader` says what lives where. `traffic` and `updating` are the
paths of every step, which read ahead and write behind.
"""
