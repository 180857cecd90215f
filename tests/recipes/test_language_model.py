import pytest
import torch
from torch.nn.functional import cross_entropy

from shardwise.errors import ModelError
from shardwise.recipes.language_model import LanguageModel
from tests.architectures import shrinking
from tests.recipes.tiny import ARCHITECTURES, documents, encode_all, pack, plain_loss, tiny_model, write_records

CPU = torch.device("cpu")
IGNORE_POSITIONS = ("bloom", "mamba")


@pytest.mark.parametrize("architecture", [name for name in ARCHITECTURES if name != "bert"])
def test_packed_loss_and_gradients_equal_the_models_own_on_each_document(tmp_path, architecture):
    texts, module = documents(9), tiny_model(architecture)
    tokens = pack(write_records(tmp_path / "a.jsonl", texts), 32)
    model = LanguageModel(module, module, CPU)
    assert tokens.rows < len(texts) / 2
    assert model.packs == (architecture not in IGNORE_POSITIONS)
    ours, theirs = model.loss(model.batch(tokens.open()), 1 / tokens.targets), plain_loss(module, encode_all(texts))
    torch.testing.assert_close(ours, theirs)
    parameters = list(module.parameters())
    torch.testing.assert_close(torch.autograd.grad(ours, parameters), torch.autograd.grad(theirs, parameters))
    assert module.training
    assert "forward" not in vars(module.get_output_embeddings())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("architecture", ["gemma2", "bloom"])
def test_half_precision_does_not_fool_the_measurements(architecture, dtype):
    module = tiny_model(architecture).to(dtype)
    model = LanguageModel(module, module, CPU)
    assert (model.packs, model.rule.cap) == ((True, 2.0) if architecture == "gemma2" else (False, None))


def test_a_model_that_sees_the_future_is_refused():
    module = tiny_model("bert")
    with pytest.raises(ModelError, match="not a causal"):
        LanguageModel(module, module, CPU)


class Doubling(torch.nn.Linear):
    def forward(self, hidden):
        return 2 * super().forward(hidden)


def clamp(module, inputs, output):
    output.logits = output.logits.clamp(-1, 1)


@pytest.mark.parametrize("oddity", ["head", "logits"])
def test_a_model_with_logits_of_another_kind_makes_them_itself(tmp_path, oddity):
    texts, module = documents(9), tiny_model()
    if oddity == "head":
        module.lm_head.__class__ = Doubling
    else:
        module.register_forward_hook(clamp)
    model = LanguageModel(module, module, CPU)
    batch = model.batch(pack(write_records(tmp_path / "a.jsonl", texts), 32).open())
    sequences = [torch.tensor(ids) for ids in encode_all(texts)]
    theirs = sum(cross_entropy(module(ids[None]).logits[0, :-1], ids[1:], reduction="sum") for ids in sequences)
    assert model.packs
    torch.testing.assert_close(model.loss(batch), theirs)
    torch.testing.assert_close(cross_entropy(model.logits(model.hidden(batch)), batch.targets, reduction="sum"), theirs)


@pytest.mark.parametrize(("span", "packs"), [(32, False), (64, True)])
def test_what_shows_only_far_into_a_row_is_found(span, packs):
    """Llama 4 warms its attention every `floor_scale` tokens of the row, whatever their positions."""
    module = shrinking.tiny_model("llama4_text", floor_scale=span)
    assert LanguageModel(module, module, CPU, 48).packs == packs
