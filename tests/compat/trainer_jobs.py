"""Trainer and TRL scripts as users write them, each run alone and under `deepspeed`.

Started through `shardwise.compat.run`, it imports the libraries once and forks each set of ranks.
"""

import functools
import multiprocessing
import os
import pickle
import socket
import sys
import traceback
from multiprocessing.connection import wait
from pathlib import Path

import deepspeed
import peft
import torch
import transformers
from datasets import Dataset, disable_progress_bars
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments, set_seed
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer
from trl.models import unwrap_model_for_generation

from tests.support.models import VOCABULARY, llama, seeded

FOLDER = Path(sys.argv[1])
BASE = str(FOLDER / "base")
STEPS, GLOBAL_BATCH, MICRO_BATCH = 4, 12, 2
PROBE = torch.arange(3, 11)[None]


def write_base():
    words = ["<pad>", "<s>", "</s>", *(f"w{number}" for number in range(3, VOCABULARY))]
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<pad>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(BASE)
    seeded(llama, pad_token_id=0, initializer_range=0.1).save_pretrained(BASE)


def tokens(rows, seed):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(3, 9, (rows,), generator=generator).tolist()
    return [torch.randint(3, 20, (length,), generator=generator).tolist() for length in lengths]


def texts(rows, seed, longest=None):
    return ["".join(f" w{token}" for token in row[:longest]) for row in tokens(rows, seed)]


def deepspeed_config(stage, own_optimizer=False, **zero):
    """The one from transformers' manual."""
    config = dict.fromkeys(("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_clipping"), "auto")
    config |= {"gradient_accumulation_steps": "auto", "bf16": {"enabled": "auto"}, "fp16": {"enabled": "auto"}}
    config["zero_optimization"] = {"stage": stage, "reduce_bucket_size": "auto", "overlap_comm": True}
    if stage == 3:
        config["zero_optimization"] |= {
            "stage3_prefetch_bucket_size": "auto",
            "stage3_param_persistence_threshold": "auto",
            "stage3_gather_16bit_weights_on_model_save": True,
        }
    config["zero_optimization"] |= zero
    if own_optimizer:
        config["optimizer"] = {"type": "AdamW", "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")}
    return config


def arguments(kind, name, config, **changes):
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    ranks //= (config or {}).get("tensor_parallel", {}).get("autotp_size", 1)
    settings = {
        "output_dir": str(FOLDER / name),
        "deepspeed": config,
        "per_device_train_batch_size": MICRO_BATCH,
        "per_device_eval_batch_size": MICRO_BATCH,
        "gradient_accumulation_steps": GLOBAL_BATCH // (MICRO_BATCH * ranks),
        "max_steps": STEPS,
        "learning_rate": 3e-3,
        "adam_epsilon": 1e-4,
        "max_grad_norm": 0.5,
        "logging_steps": 1,
        "save_steps": 2,
        "bf16": False,
        "report_to": "none",
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    }
    return kind(**settings | changes)


def load(lora=False):
    model = AutoModelForCausalLM.from_pretrained(BASE)
    set_seed(0)
    return peft.get_peft_model(model, lora_config()) if lora else model


def lora_config():
    return peft.LoraConfig(r=3, target_modules=["q_proj", "down_proj"], modules_to_save=["norm"], task_type="CAUSAL_LM")


def plain_trainer(name, config, lora=False, **changes):
    args = arguments(TrainingArguments, name, config, **changes)  # first, so that stage 3 loads under zero.Init
    train = [{"input_ids": row} for row in tokens(48, 0)]
    held_out = [{"input_ids": row[:3]} for row in tokens(12, 1)]  # Trainer weighs uneven rows by the number of ranks
    collator = transformers.DataCollatorForLanguageModeling(transformers.AutoTokenizer.from_pretrained(BASE), False)
    return Trainer(load(lora), args, collator, train, held_out)


def sft_trainer(name, config, lora=False, **changes):
    args = arguments(SFTConfig, name, config, **changes)
    train, held_out = (Dataset.from_dict({"text": rows}) for rows in (texts(48, 0), texts(12, 1, longest=3)))
    return SFTTrainer(load(), args, None, train, held_out, peft_config=lora_config() if lora else None)


def dpo_trainer(name, config, lora=False, **changes):
    args = arguments(DPOConfig, name, config, **changes)
    columns = list(enumerate(("prompt", "chosen", "rejected")))
    train, held_out = (Dataset.from_dict({key: texts(rows, rows + n) for n, key in columns}) for rows in (48, 12))
    return DPOTrainer(
        load(), args=args, train_dataset=train, eval_dataset=held_out, peft_config=lora_config() if lora else None
    )


def describe(engine):
    if not isinstance(engine, deepspeed.DeepSpeedEngine):
        return None
    slots = engine._sharding.slots.values()
    return {
        "module": type(engine).__module__,
        "layout": (engine.zero_optimization_stage(), engine.world_size),
        "steps": engine.global_steps,
        "trains": engine.optimizer is not None
        or any(slot.master is not None or hasattr(slot, "grad") or slot.param.grad is not None for slot in slots),
    }


def train(make, name, config, resume=None, **changes):
    trainer = make(name, config, **changes)
    trainer.remove_callback(transformers.PrinterCallback)
    built_sharded = all(hasattr(param, "ds_id") for param in trainer.model.get_input_embeddings().parameters())
    trainer.train(resume_from_checkpoint=resume and str(FOLDER / resume / "checkpoint-2"))
    log = [entry for entry in trainer.state.log_history if "loss" in entry]
    result = {key: [entry[key] for entry in log] for key in ("loss", "grad_norm", "learning_rate")}
    result["eval_loss"] = trainer.evaluate()["eval_loss"]
    # Saving on one rank alone is a common slip, with which DeepSpeed hangs at stage 3.
    if trainer.is_world_process_zero() or "ungathered" in name or "tensor" in name or "lora" in name:
        trainer.save_model(str(FOLDER / name / "model"))
    trainer.accelerator.wait_for_everyone()
    return result | {
        "engine": describe(trainer.model_wrapped),
        "reference": describe(getattr(trainer, "ref_model", None)),
        "built_sharded": built_sharded,
        "best": trainer.state.best_global_step,
    }


def evaluate_only(name, config):
    if config is not None:
        config = config | {"scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": "auto"}}}
    trainer = plain_trainer(name, config)
    return {"eval_loss": trainer.evaluate()["eval_loss"], "engine": describe(trainer.model_wrapped)}


def evaluate_on_one_rank(name, config):
    trainer = plain_trainer(name, config, max_steps=1, save_strategy="no")
    trainer.train()
    with unwrap_model_for_generation(trainer.model_wrapped, trainer.accelerator) as model:
        result = {"text": model.generate(PROBE, max_new_tokens=3, do_sample=False).tolist()}
    if trainer.is_world_process_zero():
        with torch.no_grad():
            result["logits"] = trainer.model(PROBE).logits
    trainer.accelerator.wait_for_everyone()
    try:
        if trainer.is_world_process_zero():
            trainer.evaluate()
        trainer.accelerator.wait_for_everyone()
    except RuntimeError as error:
        result["error"] = f"{type(error).__name__}: {error}"
    return result


def from_config(name, config):
    _args = arguments(TrainingArguments, name, config)
    set_seed(int(os.environ["RANK"]))
    model = AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(BASE))
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(BASE)  # its head is in no file
    weights = {"up": model.model.layers[1].mlp.up_proj.weight, "norm": model.model.norm.weight}
    result = {key: weight.detach().clone() for key, weight in (weights | {"head": classifier.score.weight}).items()}
    return result | {"tied": model.lm_head.weight is model.get_input_embeddings().weight}


def resize(name, config):
    _args = arguments(TrainingArguments, name, config)  # transformers looks at the config while these live
    model = load()
    with torch._C.DisableTorchFunctionSubclass():
        held = sum(param.untyped_storage().nbytes() for param in model.parameters())
    total = sum(param.numel() * param.element_size() for param in model.parameters())
    model.resize_token_embeddings(VOCABULARY + 5, mean_resizing=True)
    result = {"tied": model.lm_head.weight is model.get_input_embeddings().weight, "held": held, "all": total}
    engine, *_ = deepspeed.initialize(model=model, config={"train_micro_batch_size_per_gpu": 1})
    with torch.no_grad():
        return result | {"logits": engine(PROBE).logits}


def ignored_config(name, config):
    os.environ["ACCELERATE_USE_CPU"] = "true"
    try:
        plain_trainer(name, config)
    except ValueError as error:
        return {"error": f"{type(error).__name__}: {error}"}
    finally:
        del os.environ["ACCELERATE_USE_CPU"]
    return {}


def trained(make, **changes):
    return functools.partial(train, make, **changes)


BEST = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 2, "greater_is_better": True}
JOBS = {
    "trainer": trained(plain_trainer, activation_checkpointing=True, warmup_steps=1),
    "best": trained(plain_trainer, weight_decay=0.1, use_cpu=True, **BEST),
    "lora": trained(plain_trainer, lora=True, **BEST),
    "sft": trained(sft_trainer),
    "sft_lora": trained(sft_trainer, lora=True, use_cpu=True),
    "sft_bf16": trained(sft_trainer, use_cpu=True, bf16=True),
    "dpo": trained(dpo_trainer),
    "dpo_lora": trained(dpo_trainer, lora=True),
    "dpo_precomputed": trained(dpo_trainer, precompute_ref_log_probs=True),
    "dpo_synced": trained(dpo_trainer, sync_ref_model=True, ref_model_sync_steps=2),
    "evaluate_only": evaluate_only,
    "one_rank": evaluate_on_one_rank,
    "resize": resize,
    "from_config": from_config,
    "ignored": ignored_config,
}
CONFIGS = {
    "alone": None,
    "2": deepspeed_config(2),
    "3": deepspeed_config(3),
    "2_optimizer": deepspeed_config(2, own_optimizer=True),
    "3_optimizer": deepspeed_config(3, own_optimizer=True),
    "3_offload": deepspeed_config(3, offload_optimizer={"device": "cpu"}, offload_param={"device": "cpu"}),
    "3_ungathered": deepspeed_config(3, stage3_gather_16bit_weights_on_model_save=False),
    "2_tensor": deepspeed_config(2, gather_16bit_weights_on_model_save=True) | {"tensor_parallel": {"autotp_size": 2}},
}


def work(rank, ranks, port, names):
    """Each name is JOB-CONFIG-RANKS, followed by -resumed to go on from the same job's checkpoint on two ranks."""
    for variable in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
        del os.environ[variable]
    if port is not None:
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "MASTER_PORT": port}
        os.environ.update({variable: str(value) for variable, value in place.items()})
    for name in names:
        job, config, _, *resumed = name.split("-")
        os.environ.pop("ACCELERATE_USE_DEEPSPEED", None)  # what an earlier script in this process has left
        transformers.integrations.deepspeed.unset_hf_deepspeed_config()
        try:
            result = JOBS[job](name, CONFIGS[config], **({"resume": f"{job}-{config}-2"} if resumed else {}))
        except Exception:
            result = {"failure": traceback.format_exc()}
        (FOLDER / f"{name}.{rank}.pickle").write_bytes(pickle.dumps(result))


def run_ranks(ranks, names, launched):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1] if launched else None
    fork = multiprocessing.get_context("fork")
    running = [fork.Process(target=work, args=(rank, ranks, port, names)) for rank in range(ranks)]
    for process in running:
        process.start()
    while running:
        wait([process.sentinel for process in running])
        running = [process for process in running if process.is_alive()]


if __name__ == "__main__":
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "SHARDWISE_TIMEOUT": "120", "HF_HUB_OFFLINE": "1", "TQDM_DISABLE": "1"}
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    disable_progress_bars()
    deepspeed.initialize  # noqa: B018  # imported once, before the forks
    write_base()
    wanted = sys.argv[2:]
    run_ranks(1, [name for name in wanted if "-alone-" in name], launched=False)
    for count in (2, 3, 1):
        if chosen := [name for name in wanted if "-alone-" not in name and name.split("-")[2] == str(count)]:
            run_ranks(count, chosen, launched=True)
