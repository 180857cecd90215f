"""Unmodified Trainer and TRL under `deepspeed`, against the same scripts in one plain process."""

import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from shardwise.utils import zero_to_fp32
from tests.test_examples import check_trainer_example

pytest.importorskip("trl")
ROOT = Path(__file__).parents[2]
PROBE = torch.arange(3, 11)[None]

# JOB-CONFIG-RANKS, as `trainer_jobs.py` defines them.
CURVES = [
    *("trainer-2-2", "trainer-3-2", "trainer-3-3-resumed", "best-3_optimizer-2", "sft-2-2", "sft_lora-3-2"),
    *("dpo-2-2", "dpo-3-2", "second-3-2", "trainer-3_fast-2", "trainer-3_sequence-2", "even-3_ulysses-2"),
    "experts-3_experts-2",
]
OTHERS = ["evaluate_only-3-2", "one_rank-3-2", "resize-3-2", "from_config-3-2", "example-3-2", "ignored-2-2"]
OTHERS += ["speech-3-2", "vision-2-2", "new_head-3-2", "lost_host-3-2", "lost_host-3-3", "predict-2_tensor-2"]
OTHERS += ["grpo-2-2", "grpo-3-2", "distil-2-2"]
MORE_CURVES = [
    *("trainer-2_optimizer-2", "trainer-2_optimizer-3-resumed", "trainer-3_offload-2", "trainer-3_offload-1-resumed"),
    *("trainer-2_tensor-2", "lora-2-2", "lora-2-3-resumed", "lora-3-2", "lora-3-3-resumed", "epochs-3-2"),
    *("epochs-3-1-resumed", "experts-3-2", "second-2-2", "second_lora-3-2", "evaluated-3-2", "again-2-2", "again-3-2"),
    *("sft-2-2", "sft-2-3-resumed", "sft-3-2", "sft-3-3-resumed", "sft_lora-2-2", "sft_lora-2-3-resumed"),
    *("dpo-3-2", "dpo-3-3-resumed", "dpo_lora-2-2", "dpo_lora-2-1-resumed", "dpo_lora-3-2", "dpo_lora-3-3-resumed"),
    *("dpo-2-2", "dpo-2-1-resumed", "sft_lora-3-2", "sft_lora-3-1-resumed"),
    *("dpo_synced-2-2", "dpo_synced-3-2", "dpo_precomputed-2-2", "dpo_precomputed-3-2", "sgd-3_offload-2"),
    *("sft-3_fast-2", "dpo_lora-3_fast-2", "experts-3_fast-2", "evaluated-3_fast-2"),
    *("experts-2_experts-2", "sft-3_sequence-2"),
]
WEIGHTS_ONLY = ["accelerate-2-2", "accelerate-3-2", "accelerate-3-3-resumed", "merge-3-2", "distil-3-2"]
MORE_OTHERS = [
    "trainer-3_ungathered-2",
    "sft_bf16-3-2",
    "fp16-3_fp16-2",
    "translate-3-2",
    "grpo_lora-2-2",
    "grpo_lora-3-2",
]
NO_PLAIN_RUN = ("ignored", "from_config", "grpo", "fp16", "example", "vision", "lost_host")


class Jobs:
    def __init__(self, folder, names, **environment):
        self.folder = folder
        plain = {f"{name.split('-')[0]}-alone-1" for name in names if not name.startswith(NO_PLAIN_RUN)}
        command = [sys.executable, "-m", "shardwise.compat.run", "-m", "tests.compat.trainer_jobs", str(folder)]
        options = {"cwd": ROOT, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "start_new_session": True}
        options["env"] = os.environ | environment
        with subprocess.Popen([*command, *sorted(plain), *names], text=True, **options) as process:
            try:
                self.log, _ = process.communicate(timeout=1700)
            except BaseException:
                os.killpg(process.pid, signal.SIGKILL)
                raise
        assert process.returncode == 0, self.log[-4000:]

    def result(self, name, rank=0):
        path = self.folder / f"{name}.{rank}.pickle"
        assert path.exists(), self.log[-4000:]
        result = pickle.loads(path.read_bytes())
        assert "failure" not in result, result["failure"]
        return result

    def saved_logits(self, name):
        from peft import PeftModel
        from transformers import AutoModelForCausalLM

        folder = self.folder / name / "model"
        if (folder / "adapter_config.json").exists():
            model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(self.folder / "base"), folder)
        else:
            model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
            assert not report["missing_keys"]
            assert not report["unexpected_keys"]
        return model(PROBE).logits

    def check_curve(self, name):
        job, config, ranks, *_ = name.split("-")
        alone, stage = f"{job}-alone-1", int(config[0])
        ours, expected = self.result(name), self.result(alone)
        assert expected["engine"] is None
        assert ours["engine"]["module"].startswith("shardwise.")
        assert ours["engine"]["layout"] == (stage, int(ranks))
        assert ours["engine"]["steps"] == (expected["best"] or 4)
        assert ours["built_sharded"] == (stage == 3)
        assert ours["best"] == expected["best"]
        if config.endswith("optimizer"):  # the engine has stepped the schedule by the time Trainer logs the rate
            expected["learning_rate"] = [*expected["learning_rate"][1:], 0]
        for key in ("loss", "grad_norm", "learning_rate", "eval_loss"):
            assert ours[key] == pytest.approx(expected[key], rel=2e-5), key
        self.check_weights(name)

    def check_weights(self, name):
        self.result(name)
        expected = self.saved_logits(f"{name.split('-')[0]}-alone-1")
        torch.testing.assert_close(self.saved_logits(name), expected, rtol=1e-4, atol=1e-5)


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    return Jobs(tmp_path_factory.mktemp("trainer"), CURVES + OTHERS)


# One test for all, since each process of the test run that got a case would start the jobs again.
def test_trainers_follow_their_single_process_runs(jobs, subtests):
    for name in CURVES:
        with subtests.test(name):
            jobs.check_curve(name)
    others = check_evaluation, check_one_rank, check_construction, check_example, check_ignored_config
    others += check_weight_norm, check_batch_norm, check_new_head, check_global_batch
    others += check_grpo, check_several_plugins
    for check in (check_references, *others):
        with subtests.test(check.__name__):
            check(jobs)


def check_references(jobs):
    for name, stage in (("dpo-2-2", 0), ("dpo-3-2", 3)):
        reference = jobs.result(name)["reference"]
        assert (reference["layout"], reference["trains"]) == ((stage, 2), False)
        assert jobs.result(name)["engine"]["trains"]


def check_grpo(jobs, job="grpo"):
    """At stage 2 the model generates by itself."""
    fused, plain = jobs.result(f"{job}-3-2"), jobs.result(f"{job}-2-2")
    assert (fused.pop("path"), plain.pop("path")) == (("fused", None), None)
    torch.testing.assert_close(fused, plain, rtol=1e-5, atol=0)


def check_several_plugins(jobs):
    jobs.check_weights("distil-2-2")
    assert [jobs.result("distil-2-2")[key]["layout"] for key in ("engine", "teacher")] == [(2, 2), (3, 2)]


def check_evaluation(jobs):
    ours = jobs.result("evaluate_only-3-2")
    assert ours["eval_loss"] == pytest.approx(jobs.result("evaluate_only-alone-1")["eval_loss"], rel=1e-5)
    assert (ours["engine"]["layout"], ours["engine"]["trains"]) == ((3, 2), False)
    assert jobs.result("predict-2_tensor-2") == jobs.result("predict-alone-1")  # each sample once


def check_one_rank(jobs):
    ours, expected = jobs.result("one_rank-3-2"), jobs.result("one_rank-alone-1")
    assert ours["text"] == expected["text"]
    torch.testing.assert_close(ours["logits"], expected["logits"], rtol=1e-4, atol=1e-5)
    for rank in range(2):  # `Trainer.evaluate` itself needs all ranks
        error = jobs.result("one_rank-3-2", rank)["error"]
        assert error.startswith("RankError")
        assert "rank 1 is in torch.distributed.barrier" in error


def check_construction(jobs):
    ours, expected = jobs.result("resize-3-2"), jobs.result("resize-alone-1")
    assert ours["tied"]
    assert ours["held"] < 0.05 * ours["all"]
    torch.testing.assert_close(ours["logits"], expected["logits"])
    first, second = (jobs.result("from_config-3-2", rank) for rank in range(2))
    assert first.pop("tied")
    assert second.pop("tied")
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert first["norm"].eq(1).all()
    assert first["up"].std() == pytest.approx(0.1, rel=0.1)
    assert first["head"].std() == pytest.approx(0.1, rel=0.3)


def check_weight_norm(jobs):
    ours, expected = jobs.result("speech-3-2"), jobs.result("speech-alone-1")
    torch.testing.assert_close(ours["loaded"], expected["loaded"], rtol=0, atol=0)
    torch.testing.assert_close(ours["trained"], expected["trained"], rtol=1e-4, atol=1e-5)


def check_batch_norm(jobs):
    ours = jobs.result("vision-2-2")
    assert (ours["best"], ours["afterwards"]) == pytest.approx((ours["saved"], ours["saved"]), rel=1e-5)


def check_new_head(jobs):
    first, second, expected = *(jobs.result("new_head-3-2", rank) for rank in range(2)), jobs.result("new_head-alone-1")
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    head, plain_head = first["weights"].pop("score.weight"), expected["weights"].pop("score.weight")
    assert head.shape == plain_head.shape
    assert head.std() == pytest.approx(0.1, rel=0.3)
    torch.testing.assert_close(first, expected, rtol=0, atol=0)


def check_global_batch(jobs):
    ours, expected = jobs.result("lost_host-3-3"), jobs.result("trainer-alone-1")["loss"]
    for attempt in ("resumed", "again", "unsaved"):
        assert ours[attempt] == pytest.approx(expected, rel=2e-5), attempt


def check_example(jobs):
    assert jobs.result("example-3-2")["engine"]["layout"] == (3, 2)
    check_trainer_example(jobs.folder / "example-3-2")


def check_ignored_config(jobs):
    assert "ConfigError: accelerate would ignore the DeepSpeed config" in jobs.result("ignored-2-2")["error"]


@pytest.mark.exhaustive
def test_trainers_over_gloo_and_without_native_code(tmp_path):
    names = ["trainer-3-2", "trainer-3-3-resumed", "dpo-3-2"]
    jobs = Jobs(tmp_path, names, SHARDWISE_TRANSPORT="torch", SHARDWISE_KERNELS="torch")
    for name in names:
        jobs.check_curve(name)


@pytest.mark.exhaustive
@pytest.mark.timeout(1800)
def test_more_trainers_stages_and_rank_counts(tmp_path, subtests):
    jobs = Jobs(tmp_path, MORE_CURVES + WEIGHTS_ONLY + MORE_OTHERS)
    for name in MORE_CURVES:
        with subtests.test(name):
            jobs.check_curve(name)
    for name in WEIGHTS_ONLY:
        with subtests.test(name):
            jobs.check_weights(name)
    assert jobs.result("translate-3-2") == jobs.result("translate-alone-1")
    check_grpo(jobs, "grpo_lora")
    assert jobs.result("fp16-3_fp16-2")["loss"] == pytest.approx(jobs.result("evaluated-alone-1")["loss"], rel=2e-3)
    # The engine computes in bf16, and plain Trainer under autocast.
    assert jobs.result("sft_bf16-3-2")["loss"] == pytest.approx(jobs.result("sft_bf16-alone-1")["loss"], rel=5e-3)
    # With gathering switched off, `save_model` leaves a checkpoint, as it does under DeepSpeed.
    from safetensors.torch import load_file

    state = zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(tmp_path / "trainer-3_ungathered-2" / "model")
    for name, expected in load_file(tmp_path / "trainer-alone-1" / "model" / "model.safetensors").items():
        torch.testing.assert_close(state[name], expected, rtol=1e-4, atol=1e-5)
