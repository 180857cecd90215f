"""Trainer and TRL scripts as users write them, each run alone and under `deepspeed`.

Started through `shardwise.compat.run`, it imports the libraries once and forks each set of ranks.
"""

import functools
import multiprocessing
import os
import pickle
import runpy
import socket
import sys
import traceback
from multiprocessing.connection import wait
from pathlib import Path
from unittest import mock

import deepspeed
import peft
import pytest
import torch
import transformers
from accelerate import Accelerator, DeepSpeedPlugin, ParallelismConfig
from accelerate.state import AcceleratorState
from accelerate.utils import DummyOptim, DummyScheduler
from datasets import Dataset, disable_progress_bars
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments, set_seed
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer
from trl.models import unwrap_model_for_generation

from shardwise.errors import ConfigError, UsageError
from tests.support.models import VOCABULARY, llama, mixtral, save_word_tokenizer, seeded, t5
from tests.test_examples import EXAMPLES, write_text

FOLDER = Path(sys.argv[1])
BASE = str(FOLDER / "base")
STEPS, GLOBAL_BATCH, MICRO_BATCH = 4, 12, 2
PROBE = torch.arange(3, 11)[None]


def write_base():
    save_word_tokenizer(BASE)
    seeded(llama, pad_token_id=0, initializer_range=0.1).save_pretrained(BASE)
    write_text(FOLDER / "text.txt")
    seeded(mixtral).save_pretrained(FOLDER / "mixtral")
    seeded(t5).save_pretrained(FOLDER / "t5")
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(BASE, num_labels=5)
    classifier.save_pretrained(FOLDER / "classifier")
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 21}
    sizes |= {"conv_dim": (6, 6), "conv_stride": (5, 2), "conv_kernel": (10, 3), "vocab_size": 20}
    sizes |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2, "ctc_loss_reduction": "mean"}
    chances = ("hidden_dropout", "activation_dropout", "attention_dropout", "final_dropout", "layerdrop")
    config = transformers.Wav2Vec2Config(**sizes, **dict.fromkeys((*chances, "mask_time_prob"), 0.0))
    seeded(transformers.Wav2Vec2ForCTC, config).save_pretrained(FOLDER / "wav2vec2")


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
    ranks //= (config or {}).get("sequence_parallel_size", 1)
    if (config or {}).get("_cut_by_the_loader"):
        changes["parallelism_config"], ranks = ParallelismConfig(sp_backend="deepspeed", sp_size=ranks), 1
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


class DecayingAll(Trainer):
    """As an optimizer from a DeepSpeed config does."""

    def get_decay_parameter_names(self, model):
        return [name for name, _ in model.named_parameters()]


def plain_trainer(name, config, lora=False, rows=48, make_model=None, decay_all=False, longest=None, **changes):
    args = arguments(TrainingArguments, name, config, **changes)  # first, so that stage 3 loads under zero.Init
    train = [{"input_ids": row[:longest]} for row in tokens(rows, 0)]
    held_out = [{"input_ids": row[:3]} for row in tokens(12, 1)]  # Trainer weighs uneven rows by the number of ranks
    collator = transformers.DataCollatorForLanguageModeling(transformers.AutoTokenizer.from_pretrained(BASE), False)
    kind = DecayingAll if decay_all and config is None else Trainer
    return kind(make_model() if make_model else load(lora), args, collator, train, held_out)


def sft_trainer(name, config, lora=False, **changes):
    args = arguments(SFTConfig, name, config, **changes)
    train, held_out = (Dataset.from_dict({"text": rows}) for rows in (texts(48, 0), texts(12, 1, longest=3)))
    return SFTTrainer(load(), args, None, train, held_out, peft_config=lora_config() if lora else None)


def dpo_trainer(name, config, lora=False, **changes):
    args = arguments(DPOConfig, name, config, **changes)
    columns = list(enumerate(("prompt", "chosen", "rejected")))
    train, held_out = (Dataset.from_dict({key: texts(rows, rows + n) for n, key in columns}) for rows in (48, 12))
    if args.precompute_ref_log_probs:  # TRL's ranks share them through a file beside the data's
        with args.main_process_first():
            for part, rows in (("train", train), ("held_out", held_out)) if args.process_index == 0 else ():
                rows.save_to_disk(FOLDER / name / part)
        train, held_out = (Dataset.load_from_disk(FOLDER / name / part) for part in ("train", "held_out"))
    return DPOTrainer(
        load(), args=args, train_dataset=train, eval_dataset=held_out, peft_config=lora_config() if lora else None
    )


def describe(engine):
    if not isinstance(engine, deepspeed.DeepSpeedEngine):
        return None
    params = engine.zero.params.values()
    return {
        "module": type(engine).__module__,
        "layout": (engine.zero_optimization_stage(), engine.world_size),
        "steps": engine.global_steps,
        "trains": engine.optimizer is not None
        or any(
            sharded.master is not None or hasattr(sharded, "grad") or sharded.param.grad is not None
            for sharded in params
        ),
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


def second_trainer(name, config, **changes):
    """It takes over the model of a first, as when one script tunes in two phases."""
    first = plain_trainer(name, config, max_steps=2, save_strategy="no")
    first.train()
    lora = peft.LoraConfig(r=3, target_modules=["q_proj"], task_type="CAUSAL_LM")
    model = seeded(peft.get_peft_model, first.model, lora) if "lora" in name else first.model
    return plain_trainer(name, config, make_model=lambda: model, **changes)


def used_before(call, name, config, **changes):
    trainer = plain_trainer(name, config, **changes)
    getattr(trainer, call)()
    if call == "train":
        if config is not None:
            with pytest.raises(UsageError, match="trained already"):
                trainer.train()
        trainer.model_wrapped = trainer.model
        trainer.optimizer = None  # as it does itself under DeepSpeed, but not alone
    return trainer


def accelerate_loop(name, config, resume=None):
    """With no Trainer, and the config that accelerate makes up."""
    ranks, state = int(os.environ.get("WORLD_SIZE", 1)), FOLDER / (resume or name) / "state"
    accumulation = GLOBAL_BATCH // (MICRO_BATCH * ranks)
    options = {"gradient_accumulation_steps": accumulation, "gradient_clipping": 0.5, "zero3_save_16bit_model": True}
    plugin = config and DeepSpeedPlugin(zero_stage=config["zero_optimization"]["stage"], **options)
    accelerator = Accelerator(deepspeed_plugin=plugin, gradient_accumulation_steps=accumulation)
    model, rows = load(), seeded(torch.randint, 3, 20, (STEPS * GLOBAL_BATCH, 5))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, eps=1e-4)
    model, optimizer, loader = accelerator.prepare(model, optimizer, torch.utils.data.DataLoader(rows, MICRO_BATCH))
    done = 2 * accumulation if resume else 0
    if resume:
        accelerator.load_state(state)
    for number, batch in enumerate(accelerator.skip_first_batches(loader, done), done + 1):
        with accelerator.accumulate(model):
            accelerator.backward(model(batch, labels=batch).loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
        if number == 2 * accumulation:
            accelerator.save_state(state)
    weights = accelerator.get_state_dict(model)
    if accelerator.is_main_process:
        accelerator.unwrap_model(model).save_pretrained(FOLDER / name / "model", state_dict=weights)
    accelerator.wait_for_everyone()
    return {"engine": describe(model)}


def distil(name, config):
    """Two models with a plugin each. The student's optimizer and schedule are those of its config."""
    rows, options = seeded(torch.randint, 3, 20, (STEPS * GLOBAL_BATCH, 5)), {"lr": 3e-3, "weight_decay": 0.1}
    plugins = None
    if config:
        block = {"type": "AdamW", "params": dict.fromkeys(options, "auto") | {"eps": 1e-4}}
        warmup = dict.fromkeys(("warmup_min_lr", "warmup_max_lr", "warmup_num_steps"), "auto")
        student = config | {"optimizer": block, "scheduler": {"type": "WarmupLR", "params": warmup}}
        teacher = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}
        plugins = {"student": DeepSpeedPlugin(student), "teacher": DeepSpeedPlugin(teacher, zero3_init_flag=True)}
    accelerator, model = Accelerator(deepspeed_plugins=plugins), load()
    loader = torch.utils.data.DataLoader(rows, GLOBAL_BATCH // accelerator.num_processes)
    if config:
        optimizer = DummyOptim(model.parameters(), **options)
        scheduler = DummyScheduler(optimizer, warmup_num_steps=2)
    else:  # DeepSpeed's warm-up takes its first two updates at the lowest rate
        optimizer = torch.optim.AdamW(model.parameters(), eps=1e-4, **options)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: float(step > 1))
    model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)
    if config:
        accelerator.state.select_deepspeed_plugin("teacher")
    teacher = accelerator.prepare(load()).eval()
    for batch in loader:
        with torch.no_grad():
            wanted = teacher(batch).logits.flip(-1).softmax(-1)
        accelerator.backward(torch.nn.functional.cross_entropy(model(batch).logits.mT, wanted.mT))
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    with deepspeed.zero.GatheredParameters(model.parameters()):
        if accelerator.is_main_process:
            accelerator.unwrap_model(model).save_pretrained(FOLDER / name / "model")
    return {"engine": describe(model), "teacher": describe(teacher)}


def translate(name, config):
    args = arguments(transformers.Seq2SeqTrainingArguments, name, config, predict_with_generate=True)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(FOLDER / "t5")
    rows = [{"input_ids": row, "labels": row[::-1]} for row in tokens(48, 0)]
    collator = transformers.DataCollatorForSeq2Seq(transformers.AutoTokenizer.from_pretrained(BASE))
    trainer = transformers.Seq2SeqTrainer(model, args, collator, rows)
    trainer.train()
    return {"text": trainer.predict(rows[:8], max_length=6, num_beams=2).predictions.tolist()}


def merge(name, config):
    trainer = plain_trainer(name, config, lora=True, save_strategy="no")
    trainer.train()
    with deepspeed.zero.GatheredParameters(trainer.model.parameters(), modifier_rank=0):
        if trainer.is_world_process_zero():
            trainer.model.merge_and_unload().save_pretrained(FOLDER / name / "model")
    return {}


def reinforce(name, config):
    """Its samples depend on the ranks, so the same ranks at another stage are its oracle."""
    args = arguments(GRPOConfig, name, config, num_generations=2, max_completion_length=4, max_steps=2, beta=0.1)
    prompts = Dataset.from_dict({"prompt": texts(24, 0)})
    trainer = GRPOTrainer(
        load(),
        lambda completions, **_: [float(len(text) % 3) for text in completions],
        args,
        prompts,
        peft_config=peft.LoraConfig(r=3, task_type="CAUSAL_LM") if "lora" in name else None,
    )
    trainer.train()
    generation = trainer.model_wrapped.generation
    curves = {key: [entry[key] for entry in trainer.state.log_history[:2]] for key in ("reward", "grad_norm")}
    return curves | {"path": generation and tuple(generation.last_path)}


def evaluate_only(name, config):
    if config is not None:
        config = config | {"scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": "auto"}}}
    trainer = plain_trainer(name, config)
    return {"eval_loss": trainer.evaluate()["eval_loss"], "engine": describe(trainer.model_wrapped)}


def predict(name, config):
    trainer = plain_trainer(name, config, max_steps=1)
    trainer.train()
    return {"labels": trainer.predict(trainer.eval_dataset).label_ids.tolist()}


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


def speech(name, config):
    """Its positions are a convolution under weight norm."""
    args = arguments(TrainingArguments, name, config, max_steps=2, save_strategy="no")
    model = transformers.Wav2Vec2ForCTC.from_pretrained(FOLDER / "wav2vec2")
    loaded = {key: value.clone() for key, value in model.state_dict().items()}
    sounds = seeded(torch.randn, 24, 200)
    rows = [{"input_values": sound, "labels": row[:3]} for sound, row in zip(sounds, tokens(24, 0), strict=True)]
    Trainer(model, args, train_dataset=rows).train()
    return {"loaded": loaded, "trained": {key: each.detach().clone() for key, each in model.named_parameters()}}


def vision(name, config):
    best = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 2}
    # Trainer would take this model's mean loss for a share of a sum, and multiply it by the number of ranks.
    args = arguments(TrainingArguments, name, config, average_tokens_across_devices=False, **best)
    sizes = {"embedding_size": 4, "hidden_sizes": [4, 6], "depths": [1, 1], "layer_type": "basic"}
    model = seeded(transformers.ResNetForImageClassification, transformers.ResNetConfig(**sizes, num_labels=3))
    images, labels = seeded(torch.randn, 48, 3, 16, 16), torch.arange(48) % 3
    rows = [{"pixel_values": image + label, "labels": label} for image, label in zip(images, labels, strict=True)]
    trainer = Trainer(model, args, train_dataset=rows, eval_dataset=rows[:12])
    trainer.train()
    saved = transformers.ResNetForImageClassification.from_pretrained(trainer.state.best_model_checkpoint)
    with torch.no_grad():
        expected = saved(**transformers.default_data_collator(rows[:12])).loss.item()
    return {"saved": expected, "best": trainer.state.best_metric, "afterwards": trainer.evaluate()["eval_loss"]}


def new_head(name, config):
    _args = arguments(TrainingArguments, name, config)
    load_classifier = functools.partial(transformers.AutoModelForSequenceClassification.from_pretrained, num_labels=2)
    model = load_classifier(FOLDER / "classifier", ignore_mismatched_sizes=True)
    result = {"weights": {key: each.detach().clone() for key, each in model.named_parameters()}}
    with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
        load_classifier(FOLDER / "classifier")
    _args = arguments(TrainingArguments, name, config and CONFIGS["3_half"])
    halved = transformers.AutoModelForSeq2SeqLM.from_pretrained(FOLDER / "t5", dtype=torch.float16)
    return result | {"kept": halved.encoder.block[0].layer[1].DenseReluDense.wo.weight.detach().clone()}


def after_losing_a_host(name, config):
    """The script is the one for two ranks, whatever number it gets."""

    def attempt(checkpoint, **changes):
        trainer = plain_trainer(name, config, **{"gradient_accumulation_steps": 3, "warmup_steps": 1} | changes)
        trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    is_first, folder = os.environ["WORLD_SIZE"] == "2", FOLDER / "elastic"
    with mock.patch.dict(os.environ, TORCHELASTIC_MAX_RESTARTS="3", TORCHELASTIC_RUN_ID="job"):
        saving = {"save_steps": 1} if is_first else {"save_strategy": "no"}
        result = {"unsaved": attempt(None, output_dir=str(folder), **saving)}
    if not is_first:
        saved = folder / "checkpoint-2"
        result["resumed"] = attempt(saved, save_steps=1)
        result["again"] = attempt(FOLDER / name / "checkpoint-3", save_strategy="no")
        attempt(None, max_steps=1, output_dir=str(folder))  # another run, over the first one's checkpoint
        with pytest.raises(ConfigError, match=r"global batch of 12, and on 3 data rank.* 18"):
            attempt(saved, per_device_train_batch_size=3, gradient_accumulation_steps=2)
    return result


def example(name, config):
    sys.argv = ["trainer_lora.py", BASE, str(FOLDER / "text.txt"), str(FOLDER / name), "--steps", "6"]
    sys.path.append(str(EXAMPLES))
    trainer = runpy.run_path(str(EXAMPLES / "trainer_lora.py"))["trainer"]
    return {"engine": describe(trainer.model_wrapped)}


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
    "best": trained(plain_trainer, weight_decay=0.1, decay_all=True, use_cpu=True, **BEST),
    "lora": trained(plain_trainer, lora=True, **BEST),
    "sft": trained(sft_trainer),
    "sft_lora": trained(sft_trainer, lora=True, use_cpu=True),
    "sft_bf16": trained(sft_trainer, use_cpu=True, bf16=True),
    "dpo": trained(dpo_trainer),
    "fp16": trained(plain_trainer, fp16=True),
    "dpo_lora": trained(dpo_trainer, lora=True),
    "dpo_precomputed": trained(dpo_trainer, precompute_ref_log_probs=True),
    "dpo_synced": trained(dpo_trainer, sync_ref_model=True, ref_model_sync_steps=2),
    "epochs": trained(plain_trainer, rows=28, dataloader_num_workers=1),  # each ends with a short accumulation
    "experts": trained(plain_trainer, make_model=lambda: AutoModelForCausalLM.from_pretrained(FOLDER / "mixtral")),
    "second": trained(second_trainer),
    "second_lora": trained(second_trainer),
    "evaluated": trained(functools.partial(used_before, "evaluate")),
    "again": trained(functools.partial(used_before, "train")),
    "accelerate": accelerate_loop,
    "distil": distil,
    "translate": translate,
    "merge": merge,
    "grpo": reinforce,
    "grpo_lora": reinforce,
    "evaluate_only": evaluate_only,
    "predict": predict,
    "one_rank": evaluate_on_one_rank,
    "resize": resize,
    "from_config": from_config,
    "speech": speech,
    "vision": vision,
    "new_head": new_head,
    "lost_host": after_losing_a_host,
    "sgd": trained(plain_trainer, optim="sgd", learning_rate=0.1),
    "even": trained(plain_trainer, longest=3),
    "example": example,
    "ignored": ignored_config,
}
CONFIGS = {
    "alone": None,
    "2": deepspeed_config(2),
    "3": deepspeed_config(3),
    "2_optimizer": deepspeed_config(2, own_optimizer=True),
    "3_optimizer": deepspeed_config(3, own_optimizer=True),
    "3_offload": deepspeed_config(3, offload_optimizer={"device": "cpu"}, offload_param={"device": "cpu"}),
    "3_fast": deepspeed_config(3) | {"shardwise": {"fused_loss": True, "recompute": "selective"}},
    "3_sequence": deepspeed_config(3) | {"sequence_parallel_size": 2},
    "3_ulysses": deepspeed_config(3) | {"_cut_by_the_loader": True},
    "2_experts": deepspeed_config(2, gather_16bit_weights_on_model_save=True)
    | {"expert_parallel": {"enabled": True, "autoep_size": 2}},
    "3_experts": deepspeed_config(3) | {"expert_parallel": {"enabled": True, "autoep_size": 2}},
    "3_half": deepspeed_config(3) | {"fp16": {"enabled": True}},
    "3_fp16": deepspeed_config(3) | {"fp16": {"enabled": "auto", "initial_scale_power": 10}},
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
        AcceleratorState._reset_state(reset_partial_state=True)
        try:
            result = JOBS[job](name, CONFIGS[config], **({"resume": f"{job}-{config}-2"} if resumed else {}))
        except (Exception, pytest.fail.Exception):
            result = {"failure": traceback.format_exc()}
        (FOLDER / f"{name}.{rank}.pickle").write_bytes(pickle.dumps(result))
        if torch.distributed.is_initialized():
            torch.distributed.distributed_c10d.barrier()  # a failure on one rank must not reach the next job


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
