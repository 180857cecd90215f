"""Python imports this as it starts, under `shardwise as-deepspeed`."""

import os
import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec

_HERE = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [each for each in sys.path if os.path.abspath(each) != _HERE]

if (_hidden := PathFinder.find_spec("sitecustomize")) and _hidden.loader:  # the system's own, which this one hides
    _hidden.loader.exec_module(module_from_spec(_hidden))

if find_spec("shardwise") is not None:  # a launcher may also start another Python
    from shardwise.compat.alias import install

    install()
