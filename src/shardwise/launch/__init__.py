"""The one way to start ranks and to watch them, with their stop signals and progress events.

On each host an `agent` does that. A command's `--ranks` runs it in the command's own process (`local`), and
`shardwise launch` in a process on each host (`hosts`).
"""
