"""TRL's GRPOTrainer, which generates in the middle of training, or with `--method dpo` its DPOTrainer.

shardwise as-deepspeed deepspeed --num_gpus 2 with_trl.py MODEL TEXT OUT
"""

import os

import torch
from datasets import Dataset
from peft import LoraConfig
from rows import parse, record, token_rows
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer


class Recording(TrainerCallback):
    def on_log(self, args, state, control, logs, **_):
        if state.is_world_process_zero and "loss" in logs:
            record(options, state.global_step, logs["loss"] + logs.get("reward", 0))


def brevity(completions, **_):
    return [-len(text) / options.tokens for text in completions]


options = parse(method="grpo", lora=0)
automatic = dict.fromkeys(
    ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"), "auto"
)
buckets = {"reduce_bucket_size": 3e7, "sub_group_size": 2e7, "overlap_comm": False}
settings = {
    "output_dir": options.out,
    "deepspeed": automatic | {"zero_optimization": {"stage": options.stage, **buckets}} if options.stage >= 0 else None,
    "per_device_train_batch_size": options.batch // int(os.environ.get("WORLD_SIZE", 1)),
    **{"max_steps": options.steps, "learning_rate": options.lr, "adam_epsilon": 1e-4, "logging_steps": 1},
    **{"save_strategy": "steps" if options.save_at else "no", "save_steps": options.save_at, "report_to": "none"},
    **{"bf16": False, "gradient_checkpointing": False, "disable_tqdm": True},
}
tokenizer, half = AutoTokenizer.from_pretrained(options.model), options.tokens // 2
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
rows = token_rows(options)
columns = {"prompt": rows[:, :half], "chosen": rows[:, half:], "rejected": rows[:, half:].flip(1)}
data = Dataset.from_dict({name: tokenizer.batch_decode(part) for name, part in columns.items()})
shared = {"processing_class": tokenizer, "callbacks": [Recording()]}
shared["peft_config"] = LoraConfig(r=options.lora, task_type="CAUSAL_LM") if options.lora else None


def load():
    return AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)


if options.method == "dpo":
    args = DPOConfig(**settings)
    trainer = DPOTrainer(load(), None if options.lora else load(), args=args, train_dataset=data, **shared)
else:
    args = GRPOConfig(**settings, num_generations=2, max_completion_length=half)
    trainer = GRPOTrainer(load(), brevity, args, data.select_columns("prompt"), **shared)
trainer.train(f"{options.out}/checkpoint-{options.resume}" if options.resume else None)
