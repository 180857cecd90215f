"""A stage-3 model behaves like the whole one, wherever its weights are read."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

import shardwise as sw
from tests.support import models
from tests.support.models import seeded
from tests.support.ranks import run_ranks
from tests.support.training import Run, assert_equal, assert_identical

TOKENS = models.batches(models.token_batch)
VECTORS = models.batches(models.vector_batch)
LLAMA = Run(models.llama, TOKENS)


class Projection(torch.autograd.Function):
    """Like the fused losses, which are handed the output layer's weight."""

    @staticmethod
    def forward(ctx, hidden, weight):
        ctx.save_for_backward(hidden, weight)
        return hidden @ weight.T

    @staticmethod
    def backward(ctx, grad):
        hidden, weight = ctx.saved_tensors
        return grad @ weight, grad.flatten(0, 1).T @ hidden.flatten(0, 1)


def transposed(hidden, weight):
    return hidden @ weight.t()


def loss_reading_the_head(project, model, batch, step, rank):
    logits = project(model.model(batch["input_ids"]).last_hidden_state, model.lm_head.weight)
    penalty = sum(param.square().sum() for param in model.parameters())
    return nn.functional.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten()) + 0.01 * penalty


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("project", [nn.functional.linear, sw.nn.linear, transposed, Projection.apply])
def test_a_loss_that_reads_weights_directly(tied, project):
    run = Run(partial(models.large_vocabulary, tied), TOKENS)
    run.compute_loss = partial(loss_reading_the_head, project)
    run.check(3, 3, "deferred")


def several_passes(model, batch, step, rank):
    """Passes that share one backward, that never get one, that get two, and a gradient that is itself in the loss."""
    first, _ = model(**batch).loss, model(**batch)
    embedded = model.get_input_embeddings()(batch["input_ids"]).detach().requires_grad_()
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        second = model(inputs_embeds=embedded, labels=batch["labels"]).loss
    [slope] = torch.autograd.grad(second, embedded, create_graph=True)
    first.backward(retain_graph=True)
    return first + second + 0.01 * slope.square().sum()


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("stage", [1, 3])
def test_several_passes_through_a_large_vocabulary(stage, tied):
    Run(partial(models.large_vocabulary, tied), TOKENS, compute_loss=several_passes, clipping=1.0).check(
        1, stage, "deferred"
    )


class Assorted(nn.Module):
    """Weights that are shared, kept in lists, cached by their module, returned, or edited as they are used."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(2, 8, max_norm=0.5)
        self.scales = nn.ParameterList(torch.randn(8) for _ in range(2))
        self.first = nn.Linear(7, 8)
        self.recurrent = nn.LSTM(8, 8)
        self.attention = nn.MultiheadAttention(8, 2)
        self.blocks = nn.ModuleList([Leaky(), Leaky(), Leaky()])
        self.blocks[2].bias = self.blocks[0].bias
        self.blocks.append(self.blocks[1])
        self.last = nn.utils.parametrizations.weight_norm(nn.Linear(8, 3))

    def forward(self, x, y):
        x = self.first(x) * self.scales[0] + self.table(torch.arange(2)).sum(0) * self.scales[1]
        x = self.recurrent(x[None])[0]
        x, leaked = self.attention(x, x, x)[0][0], []
        for block in self.blocks:
            x, weight = block(x)
            leaked.append(weight)
        for weight in leaked:
            x = (x @ weight).tanh()
        return nn.functional.mse_loss(self.last(x), y)


class Leaky(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)

    def forward(self, x):
        self.bias.data.clamp_(-0.2, 0.2)
        return super().forward(x).tanh(), self.weight.T


@pytest.mark.parametrize("transport", ["shm", "deferred"])
def test_unusual_uses_of_weights(transport):
    Run(Assorted, VECTORS).check(3, 3, transport)


def generate(prompts, through_engine):
    engine = LLAMA.engine(3).eval()
    prompt, length = prompts[engine.global_rank]
    with torch.inference_mode():
        tokens = (engine if through_engine else engine.module).generate(
            prompt, max_new_tokens=length, eos_token_id=None
        )
    torch.distributed.barrier()
    LLAMA.step(engine.train(), 0)
    return tokens.clone()


@pytest.mark.parametrize("transport", ["shm", "gloo"])
@pytest.mark.parametrize("through_engine", [True, False])
def test_ranks_generate_texts_of_different_lengths(transport, through_engine):
    prompts, model = [(TOKENS[0]["input_ids"][:2], 2), (TOKENS[1]["input_ids"][:1], 7)], seeded(models.llama).eval()
    expected = [model.generate(prompt, max_new_tokens=length, eos_token_id=None) for prompt, length in prompts]
    assert_identical(run_ranks(2, generate, prompts, through_engine, transport=transport), expected)


def evaluate_unevenly(model, batch, step, rank):
    with torch.no_grad():
        for _ in range(3 * rank):
            model(**batch)
    return model(**batch).loss


@pytest.mark.parametrize("transport", ["shm", "gloo"])
def test_one_rank_may_evaluate_more_than_another(transport):
    Run(models.llama, TOKENS, compute_loss=evaluate_unevenly).check(2, 3, transport)


def look_at_parameters(folder):
    model, plain = LLAMA.engine(3).module, seeded(models.llama)
    weight = model.lm_head.weight
    if torch.distributed.get_rank() == 0:  # none of this may wait for the other rank
        assert isinstance(weight, nn.Parameter)
        assert (weight.shape, weight.stride(), weight.dtype, weight.grad) == ((67, 32), (32, 1), torch.float32, None)
        assert model.num_parameters() == plain.num_parameters()
        assert "model.embed_tokens.weight" in f"{weight}"
        assert list(model.state_dict()) == list(plain.state_dict())
        with pytest.raises(sw.UsageError, match=r"engine\.export"):
            torch.save(model.state_dict(), folder / "state.pt")
        with pytest.raises(sw.UsageError, match=r"engine\.export"):
            model.save_pretrained(folder / "refused")
    torch.distributed.barrier()
    assert_identical(copy.deepcopy(model.state_dict()), plain.state_dict())
    assert_identical(copy.deepcopy(model).state_dict(), plain.state_dict())
    with pytest.raises(sw.UsageError, match="cannot change its shape, dtype or device"):
        model.half()
    loss, expected = model.to("cpu")(**TOKENS[0]).loss, plain(**TOKENS[0]).loss
    assert_equal(torch.autograd.grad(loss, model.parameters()), torch.autograd.grad(expected, plain.parameters()))
    with sw.zero.GatheredParameters(model.parameters()):
        if torch.distributed.get_rank() == 0:
            assert_equal(model(**TOKENS[0]).loss, expected)
            model.save_pretrained(folder / "whole")
            torch.save(model.state_dict(), folder / "state.pt")
        torch.distributed.barrier()
        weight.data.zero_()
    assert not weight.any()


def test_parameters_look_whole_and_are_never_saved_as_placeholders(tmp_path):
    run_ranks(2, look_at_parameters, tmp_path)
    plain = seeded(models.llama)
    assert not list((tmp_path / "refused").glob("*.safetensors"))
    assert_identical(type(plain).from_pretrained(tmp_path / "whole").state_dict(), plain.state_dict())
    assert_identical(torch.load(tmp_path / "state.pt"), plain.state_dict())


def fail_then_go_on(model, batch, step, rank):
    for error in (ValueError, KeyboardInterrupt):

        def fail(*_, error=error):
            raise error

        with model.model.layers[1].mlp.register_forward_hook(fail), pytest.raises(error):
            model(**batch)
        assert all(isinstance(param, nn.Parameter) for param in model.parameters())
    return model(**batch).loss


def test_a_failed_forward_pass_leaves_the_model_sound():
    Run(models.llama, TOKENS, compute_loss=fail_then_go_on).check(2, 3, "deferred")


def edit_a_saved_activation():
    engine = Run(lambda: nn.Sequential(nn.Linear(7, 3), nn.Sigmoid(), nn.ReLU(inplace=True)), VECTORS).engine(3)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        engine.backward(engine(VECTORS[0]["x"]).sum())


def test_autograd_still_notices_an_edited_activation():
    run_ranks(2, edit_a_saved_activation)


def under_the_users_hooks(model, batch, step, rank):
    packed = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: packed.append(x.clone()) or len(packed) - 1, packed.__getitem__
    ):
        loss = model(**batch).loss
    assert packed
    return loss


def test_the_users_saved_tensor_hooks_still_run():
    Run(models.llama, TOKENS, compute_loss=under_the_users_hooks).check(2, 3)


def with_compiled_blocks(wrap):
    torch._dynamo.reset()
    model = nn.Sequential(*(nn.Sequential(nn.Linear(7, 7), nn.Tanh()) for _ in range(3)))
    for index, block in enumerate(model):
        if wrap:
            model[index] = torch.compile(block, backend="aot_eager", fullgraph=True)
        else:
            block.compile(backend="aot_eager")
    return model


def regress(model, batch, step, rank):
    return nn.functional.mse_loss(model(batch["x"])[:, :3], batch["y"])


@pytest.mark.parametrize("wrap", [True, False])
def test_compiled_blocks(wrap):
    Run(partial(with_compiled_blocks, wrap), VECTORS, compute_loss=regress).check(2, 3)
