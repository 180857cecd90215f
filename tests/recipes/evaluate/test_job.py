import pytest
import torch

from shardwise.errors import ModelError
from shardwise.launch.events import ignore
from shardwise.nn import fused_loss as loss
from shardwise.recipes.evaluate.request import EvalRequest
from tests.recipes.tiny import (
    documents,
    encode_all,
    plain_loss,
    prose,
    save_tiny_model,
    tiny_model,
    tiny_tokenizer,
    write_records,
)
from tests.support.ranks import run_ranks


def run_in_small_chunks(job):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loss, "CPU_CHUNK_LOGITS", 20_000)
        return job(ignore)


@pytest.mark.parametrize("ranks", [1, 3])
def test_perplexity_of_the_first_tokens_of_plain_text(tmp_path, ranks):
    (tmp_path / "a.txt").write_text(prose(500), encoding="utf-8")
    request = EvalRequest(str(save_tiny_model(tmp_path / "model")), tmp_path / "a.txt", max_tokens=100)
    result = run_ranks(ranks, run_in_small_chunks, request.prepare(ranks, tmp_path, ignore))[0]
    (ids,) = encode_all([prose(500)])
    expected = plain_loss(tiny_model(), [ids[:65], ids[64:101]]).exp().item()  # the model has 64 positions
    assert (result["perplexity"], result["kl"], result["tokens"]) == (pytest.approx(expected, rel=1e-5), None, 100)


@pytest.mark.parametrize(("ranks", "count", "other"), [(1, 20, "gemma2"), (2, 20, "bloom"), (2, 2, "gpt2")])
def test_kl_is_from_the_other_model(tmp_path, ranks, count, other):
    folders = [str(save_tiny_model(tmp_path / name, name)) for name in ("llama", other)]
    request = EvalRequest(folders[0], write_records(tmp_path / "a.jsonl", documents(count)), folders[1])
    result = run_ranks(ranks, run_in_small_chunks, request.prepare(ranks, tmp_path, ignore))[0]
    sequences, models = encode_all(documents(count)), [tiny_model("llama"), tiny_model(other)]
    q, p = (
        torch.distributions.Categorical(logits=torch.cat([model(torch.tensor([s[:-1]])).logits[0] for s in sequences]))
        for model in models
    )
    assert result["kl"] == pytest.approx(torch.distributions.kl_divergence(p, q).mean().item(), rel=1e-5)
    assert result["perplexity"] == pytest.approx(plain_loss(models[0], sequences).exp().item(), rel=1e-5)


def test_models_with_different_vocabularies_are_not_compared(tmp_path):
    first, second = (str(save_tiny_model(tmp_path / name)) for name in "ab")
    tiny_tokenizer("pieces").save_pretrained(second)
    with pytest.raises(ModelError, match="different vocabularies"):
        EvalRequest(first, write_records(tmp_path / "a.jsonl", ["a box"]), second).prepare(1, tmp_path, ignore)
