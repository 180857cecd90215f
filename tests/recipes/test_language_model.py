import pytest
import torch

from shardwise.errors import ModelError
from shardwise.recipes.language_model import LanguageModel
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


def test_an_unknown_change_to_the_logits_is_refused():
    module = tiny_model()

    def clamp(module, inputs, output):
        output.logits.clamp_(-20, 20)

    module.register_forward_hook(clamp)
    with pytest.raises(ModelError, match="changes its logits"):
        LanguageModel(module, module, CPU)


def test_a_head_with_a_forward_of_its_own_is_refused():
    class Doubling(torch.nn.Linear):
        def forward(self, hidden):
            return 2 * super().forward(hidden)

    module = tiny_model()
    module.lm_head.__class__ = Doubling
    with pytest.raises(ModelError, match="not a plain linear"):
        LanguageModel(module, module, CPU)
