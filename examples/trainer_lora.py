"""Hugging Face Trainer with LoRA, as it is written for DeepSpeed. Only the command that starts it differs.

shardwise launch --num_gpus 2 --as-deepspeed examples/trainer_lora.py HuggingFaceTB/SmolLM2-135M notes.txt run
"""

import argparse
from pathlib import Path

from peft import LoraConfig, get_peft_model
from text_rows import text_rows
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments, set_seed

parser = argparse.ArgumentParser(description=__doc__)
for name in ("model", "text", "out"):
    parser.add_argument(name)
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--local_rank", help="the launcher passes it")
options = parser.parse_args()

# These come first, so that the model is sharded as it loads.
args = TrainingArguments(
    output_dir=options.out,
    deepspeed=str(Path(__file__).with_name("zero3.json")),
    per_device_train_batch_size=2,
    max_steps=options.steps,
    learning_rate=1e-3,
    logging_steps=1,
)
set_seed(0)
model = AutoModelForCausalLM.from_pretrained(options.model, dtype="float32")
model = get_peft_model(model, LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"))
trainer = Trainer(model, args, train_dataset=text_rows(options.model, options.text))
trainer.train()
trainer.save_model()  # the adapter, which plain PEFT loads
