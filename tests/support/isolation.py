"""What a test may change in its process without a later one seeing it."""

import os
import random
from contextlib import chdir, contextmanager

import numpy as np
import torch


@contextmanager
def isolated(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    dtype, threads, variables = torch.get_default_dtype(), torch.get_num_threads(), dict(os.environ)
    try:
        with chdir("."), torch.enable_grad():
            yield
    finally:
        torch.set_default_dtype(dtype)
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        for name in os.environ.keys() - variables.keys():
            del os.environ[name]
        os.environ.update({name: value for name, value in variables.items() if os.environ.get(name) != value})
