"""Puts the reused test ranks on several hosts, by telling each that it is another launcher's."""

import os
from unittest.mock import patch

from shardwise.comm import mesh as mesh_module
from tests.support.ranks import run_ranks
from tests.support.transports import jobs


def run_on_hosts(hosts, function, *args):
    """`hosts` has a letter for each rank, such as "aab"."""
    return run_ranks(len(hosts), _call, hosts, function, args)


def _call(hosts, function, args):
    rank, mesh_module._job = mesh_module.get_mesh().rank, jobs.get(hosts)
    with patch.dict(os.environ, GROUP_RANK=hosts[rank]):
        mesh_module.get_mesh()
    jobs[hosts] = mesh_module._job
    return function(*args)
