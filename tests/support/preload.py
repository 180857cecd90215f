"""Imported once by the process that forks the workers, so that each starts at once."""

import gc
import importlib
import os

os.environ["OMP_NUM_THREADS"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"

for name in ("pytest", "torch._dynamo", "transformers.modeling_utils", "transformers.conversion_mapping", "peft"):
    importlib.import_module(name)
for name in ("recipes.requests", "recipes.finetune", "infer", "utils", "zero"):
    importlib.import_module(f"shardwise.{name}")
for name in ("auto", "llama", "gpt2", "bert"):
    importlib.import_module(f"transformers.models.{name}.modeling_{name}")
gc.freeze()  # or every full collection in every worker walks all of these modules
