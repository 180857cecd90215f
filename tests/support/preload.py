"""Imported once by the process that forks the workers, so that each starts at once."""

import os

os.environ["OMP_NUM_THREADS"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"

import torch._dynamo  # noqa: F401
import transformers.modeling_utils  # noqa: F401
