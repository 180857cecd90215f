"""The loss of `shardwise train` is the one that the model gives for a step's documents as one padded batch."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from shardwise.data.batches import batch_rows
from shardwise.errors import ModelError
from shardwise.launch.events import ignore
from shardwise.recipes.evaluate.request import EvalRequest
from shardwise.recipes.finetune.request import TrainRequest
from shardwise.recipes.finetune.settings import Flags
from tests.architectures.journey import own_loss
from tests.architectures.shrinking import tiny_model
from tests.recipes.tiny import documents, row_documents, tiny_tokenizer, write_records
from tests.support.ranks import run_ranks

LR, BATCH_SIZE = 0.05, 5


def save(folder, model):
    model.save_pretrained(folder / "base")
    tiny_tokenizer().save_pretrained(folder / "base")
    write_records(folder / "a.jsonl", documents(30, longest=13))
    config = {"optimizer": {"type": "SGD", "params": {"lr": LR}}, "gradient_clipping": 0}
    (folder / "ds.json").write_text(json.dumps(config))
    return model


def train(folder, ranks, steps, recompute=False, **flags):
    flags = Flags(folder / "ds.json", batch_size=BATCH_SIZE, recompute="full" if recompute else None, **flags)
    request = TrainRequest(str(folder / "base"), folder / "a.jsonl", folder / "run", flags, steps, 24)
    job = request.prepare(ranks, folder, ignore)
    return job, run_ranks(ranks, job, ignore)[0]["losses"]


def assert_as_plain_training(model, job, losses):
    rows, expected = job.tokens.open(), []
    optimizer = torch.optim.SGD(model.parameters(), LR)
    for step in range(len(losses)):
        loss = own_loss(model, row_documents(rows[batch_rows(step, BATCH_SIZE, len(rows), 0)]))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())
    assert losses == pytest.approx(expected, rel=1e-5)
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(job.out / "model").state_dict(), model.state_dict())


@pytest.mark.parametrize("model_type", ["mixtral", "bamba"], ids=["router loss", "z-loss"])
def test_neither_ranks_nor_micro_batches_change_the_models_own_loss(tmp_path, model_type):
    model = save(tmp_path, tiny_model(model_type))
    train(tmp_path, 2, 1, recompute=True, micro_batch_size=1)  # rank 1 has nothing in its last turn
    assert_as_plain_training(model, *train(tmp_path, 3, 2, stage=1))


def test_the_router_loss_under_tensor_parallelism(tmp_path):
    model = save(tmp_path, tiny_model("mixtral"))
    assert_as_plain_training(model, *train(tmp_path, 2, 2, tp=2, micro_batch_size=3))


def test_no_router_loss_unless_the_config_asks_and_never_in_a_perplexity(tmp_path):
    scores = []
    for asks in (True, False):
        model = save(tmp_path, tiny_model("mixtral", output_router_logits=asks))
        job = EvalRequest(str(tmp_path / "base"), tmp_path / "a.jsonl").prepare(1, tmp_path, ignore)
        scores.append(run_ranks(1, job, ignore)[0]["loss"])
    assert scores[0] == scores[1]
    assert_as_plain_training(model, *train(tmp_path, 1, 1))


def test_the_experts_are_counted_under_the_jitter_that_the_step_then_meets(tmp_path):
    from shardwise.comm import get_mesh
    from shardwise.recipes.finetune.objective import TrainedModel
    from tests.recipes.tiny import pack

    module, seen = tiny_model("mixtral", router_jitter_noise=0.5), []
    model = TrainedModel(module, module, torch.device("cpu"))
    module.register_forward_hook(lambda module, inputs, output: seen.append(output.router_logits))
    rows = pack(write_records(tmp_path / "a.jsonl", documents(20)), 24).open()
    list(model.losses(rows, 3, get_mesh(), lambda: False))
    torch.testing.assert_close(seen[1:3], seen[3:], rtol=0, atol=0)


def test_a_loss_with_an_unknown_term_is_refused():
    from shardwise.recipes.finetune.objective import TrainedModel

    module = tiny_model("llama")
    usual = module.loss_function
    module.loss_function = lambda *args, **kwargs: usual(*args, **kwargs) + 1e-3
    with pytest.raises(ModelError, match="its loss has more to it"):
        TrainedModel(module, module, torch.device("cpu"))
