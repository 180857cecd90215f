"""Saving and resuming an engine. `Checkpointer` is the engine's part; `shardwise.checkpoint` has the files' formats.

`model`, `optimizer`, `scheduler` and `progress` each capture one kind of state for a save, and take it back in a load.
A load first stages everything, which changes nothing, and commits only when all ranks have found the files sound.
"""
