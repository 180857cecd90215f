"""`shardwise train` on conversations, beside TRL's SFTTrainer with FSDP2 and with DeepSpeed, all packed and compiled.

    python -m benchmarks.finetuning.chats --data chats.jsonl --peer-python peers/bin/python

Each contender packs the same conversations in its own way, and the second epoch is timed.
"""

import argparse
import json
import re
import sys
import tempfile
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks.harness import describe_machine, print_table, run_job, spread
from benchmarks.training.train import STAGE_3
from shardwise.data.census import Census
from shardwise.data.corpus import Corpus

RANK_SCRIPT = str(Path(__file__).with_name("chats_rank.py"))
# With the marks that TRL needs, so that all have the same targets.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role + '\\n' }}{% if m.role == 'assistant' %}{% generation %}"
    "{{ m.content }}<|im_end|>{% endgeneration %}{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>{{ 'assistant\\n' }}{% endif %}"
)
CONTENDERS = {
    "shardwise": {"library": "shardwise"},
    "SFTTrainer, FSDP2": {"library": "trl"},
    "SFTTrainer, FSDP2, the model's loss": {"library": "trl", "own_loss": True},
    "SFTTrainer, DeepSpeed": {"library": "trl", "zero": {"stage": 3, **STAGE_3}},
}


def first_chats(options):
    """So many as just fill the steps of an epoch, with none that a row cannot hold."""
    tokenizer = AutoTokenizer.from_pretrained(options.model, chat_template=TEMPLATE)
    room = 0.97 * options.steps * options.ranks * options.tokens
    for chat in Corpus.find(options.data).documents(Census()):
        if (size := len(tokenizer.apply_chat_template(chat.messages, return_dict=False))) <= min(room, options.tokens):
            room -= size
            yield json.dumps({"messages": chat.messages}) + "\n"
        if room < 50:
            return


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True, help="conversations or instructions")
    parser.add_argument("--peer-python", default=sys.executable, help="an interpreter that has deepspeed and trl")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="of the Llama family, with ChatML tokens")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=1024, help="for each rank and step")
    parser.add_argument("--steps", type=int, default=3, help="in an epoch")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--eager", action="store_true", help="compile nothing")
    parser.add_argument("--only", default="", help="run the contenders whose names match this pattern")
    options = parser.parse_args()
    print(f"{options.model}, {options.ranks} ranks, {options.tokens} tokens a rank, {describe_machine()}")
    results = {name: [] for name in CONTENDERS if re.search(options.only, name)}
    with tempfile.TemporaryDirectory() as folder:
        (data := Path(folder, "chats.jsonl")).write_text("".join(first_chats(options)))
        (template := Path(folder, "template.jinja")).write_text(TEMPLATE)
        shared = {"model": options.model, "tokens": options.tokens, "data": str(data), "template": str(template)}
        for number in range(options.rounds):
            for name, runs in results.items():
                job = CONTENDERS[name] | shared | {"compile": not options.eager, "out": f"{folder}/run{number}"}
                python = options.peer_python if "zero" in job else sys.executable
                runs.append(run_job(python, RANK_SCRIPT, job, options.ranks, {"SHARDWISE_CACHE": folder}))
                print(name, runs[-1], flush=True)
    losses, targets = ([run[key] for runs in results.values() for run in runs] for key in ("loss", "targets"))
    if max(losses) - min(losses) > 1e-3 or len(set(targets)) > 1:
        sys.exit(f"The contenders differ in their losses, {losses}, or their targets, {targets}.")

    def row(name):
        pairs, runs = list(zip(results.get("shardwise", results[name]), results[name], strict=True)), results[name]
        return (
            name,
            spread([run["targets"] / run["seconds"] for run in runs], 0),
            spread([run["peak_bytes"] / 1e6 for run in runs], 0),
            spread([theirs["seconds"] / own["seconds"] for own, theirs in pairs]),
            spread([own["peak_bytes"] / theirs["peak_bytes"] for own, theirs in pairs]),
        )

    print_table(("Contender", "Targets a second", "Peak, MB", "Our speed", "Our memory"), map(row, results))


if __name__ == "__main__":
    main()
