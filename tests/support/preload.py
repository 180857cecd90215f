"""Imported once by the process that forks the workers, so that each starts at once."""

import gc
import importlib
import os
import pkgutil

os.environ["OMP_NUM_THREADS"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"

for name in ("pytest", "torch._dynamo", "transformers.modeling_utils", "transformers.conversion_mapping", "peft"):
    importlib.import_module(name)
for name in ("torch._dynamo.backends.debugging", "torch._functorch.aot_autograd", "tests.support.training"):
    importlib.import_module(name)
importlib.import_module("s3fs")
for name in ("cli.app", "launch.local", "compat.setup", "compat.engine", "utils", "zero"):
    importlib.import_module(f"shardwise.{name}")
for name in ("checkpoint", "infer", "loading", "quant", "recipes", "train"):
    for module in pkgutil.walk_packages(importlib.import_module(f"shardwise.{name}").__path__, f"shardwise.{name}."):
        if not module.name.endswith("__main__"):
            importlib.import_module(module.name)
transformers = importlib.import_module("transformers")
for name in (*importlib.import_module("tests.support.tiny.architectures").ARCHITECTURES, "mixtral", "t5"):
    if name in transformers.CONFIG_MAPPING:
        transformers.MODEL_MAPPING.get(transformers.CONFIG_MAPPING[name], None)  # which imports the model's code
gc.freeze()  # or every full collection in every worker walks all of these modules
