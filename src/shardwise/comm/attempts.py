"""torchrun keeps one store through all its restarts, so an attempt would read the addresses that the last one left."""

import os
import time
import uuid
from datetime import timedelta
from typing import Any

import torch.distributed as dist


def fresh_store(rank: int, world_size: int, timeout: float) -> Any:
    """Collective. A part of the launcher's store that no earlier attempt has used.

    The hosts' counts of restarts can differ, so they cannot name it. Each rank posts a new token, and rank 0 answers
    every token that it sees. Nobody waits for the answer to an old one.
    """
    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    store = dist.TCPStore(address, port, is_master=False, timeout=timedelta(seconds=timeout))
    name = token = f"shardwise/attempt/{uuid.uuid4().hex}"
    if rank:
        store.set(f"shardwise/token/{rank}", token)
        name = store.get(token).decode()
        store.set(f"{name}/joined/{rank}", "")
        return dist.PrefixStore(name, store)
    deadline = time.monotonic() + timeout
    for other in range(1, world_size):
        while not store.check([f"{name}/joined/{other}"]):
            if time.monotonic() > deadline:
                raise RuntimeError(f"rank {other} did not come within {timeout:g} s")
            store.set(store.get(f"shardwise/token/{other}").decode(), name)
            time.sleep(0.002)
    return dist.PrefixStore(name, store)
