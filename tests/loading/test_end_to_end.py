"""Each kind of checkpoint through `init_inference`, on real ranks."""

import json
from functools import partial

import pytest
import torch

import shardwise as sw
from shardwise.errors import ShardwiseError
from tests.loading.megatron_files import write
from tests.loading.support import on_meta
from tests.loading.test_file_lists import write_files, write_list
from tests.loading.test_training import llama, save
from tests.materialize.support import scrambled
from tests.support.ranks import run_ranks
from tests.support.tiny.megatron import MegatronGPT

TOKENS = torch.tensor([[5, 66, 0, 31, 17], [9, 9, 48, 3, 60]])


def logits_of(model, ranks, **options):
    try:
        lm = sw.init_inference(model() if callable(model) else model, tensor_parallel={"tp_size": ranks}, **options)
    except ShardwiseError as error:
        return str(error)
    return lm(TOKENS).logits.clone()


def check(reference, model, ranks, **options):
    expected = reference.eval()(TOKENS).logits.detach()
    torch.testing.assert_close(run_ranks(ranks, logits_of, model, ranks, **options), [expected] * ranks)


@pytest.mark.parametrize(("saved", "ranks", "version"), [(2, 3, 0), (5, 2, 1)])
def test_megatrons_files(tmp_path, saved, ranks, version):
    reference = scrambled(MegatronGPT)
    (tmp_path / "list.json").write_text(json.dumps(write(reference, tmp_path, saved, version)))
    check(reference, partial(on_meta, MegatronGPT), ranks, checkpoint=str(tmp_path / "list.json"))


def test_a_checkpoint_of_a_tensor_parallel_run(tmp_path):
    reference = llama()
    reference.load_state_dict(run_ranks(2, save, llama, tmp_path, {"tensor_parallel": {"autotp_size": 2}})[0])
    check(reference, str(tmp_path), 3)


def test_a_list_of_files_and_one_that_lacks_a_file(tmp_path):
    reference, model = scrambled(llama), partial(on_meta, llama)
    write_files(tmp_path, reference.state_dict())
    check(reference, model, 2, checkpoint=json.loads(write_list(tmp_path).read_bytes()), base_dir=str(tmp_path))
    messages = run_ranks(2, logits_of, model, 2, checkpoint=write_list(tmp_path, checkpoints=["a.pt", "b.bin"]))
    assert all("Missing from the weights: model.layers.0" in message for message in messages)
