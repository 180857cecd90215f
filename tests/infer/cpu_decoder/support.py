import torch
import torch.distributed as dist

import shardwise as sw
from shardwise.infer.cpu_decoder import FusedDecoder
from shardwise.infer.current import CurrentDecoder
from tests.support.models import VOCABULARY
from tests.support.tiny.architectures import ARCHITECTURES

COVERED = {
    **{name: {} for name in ("llama", "mistral", "qwen2", "qwen3", "smollm3", "gemma", "phi3")},
    **{name: {} for name in ("gpt2", "gptj", "gpt_neo", "gpt_neox", "codegen", "bloom", "megatron-gpt")},
    "opt": {"word_embed_proj_dim": 20},
}


def make(name, **changes):
    return ARCHITECTURES[name].make(**{**COVERED.get(name, {}), **changes})


def inject(model, policy=None, **settings):
    """The engine, split over all ranks, and what gives its decoder."""
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    engine = sw.init_inference(model, policy=policy, tensor_parallel={"tp_size": ranks}, **settings)
    return engine, CurrentDecoder(FusedDecoder, engine.module, policy, engine._group)


def built(current):
    decoder = current.get()
    assert isinstance(decoder, FusedDecoder), decoder
    return decoder


def sequences(*lengths, vocabulary=VOCABULARY):
    generator = torch.Generator().manual_seed(3)
    return [torch.randint(vocabulary, (length,), generator=generator).tolist() for length in lengths]


@torch.no_grad()
def logits_of(model, tokens):
    return model(torch.tensor([tokens])).logits[0].float()


def assert_decodes_like(decoder, reference, lengths=(9, 4, 13), tolerance=1e-4, dtype=None):
    """Ragged prompts, single tokens, and both in one step, in slots that are out of order."""
    texts = sequences(*lengths)
    expected = [logits_of(reference, text) for text in texts]
    slots, cache = [3, 0, 2], decoder.new_cache(4, max(lengths), dtype)
    done = [0, 0, 0]
    first, second, third = lengths
    for ends, all_logits in [
        ((first - 4, 1, third - 5), True),
        ((first - 3, 2, third - 4), False),
        ((first - 1, second - 1, third - 1), False),
        (lengths, True),
    ]:
        new = [text[start:end] for text, start, end in zip(texts, done, ends, strict=True)]
        starts = done if all_logits else [end - 1 for end in ends]
        wanted = torch.cat([rows[start:end] for rows, start, end in zip(expected, starts, ends, strict=True)])
        torch.testing.assert_close(decoder.step(cache, slots, new, all_logits), wanted, atol=tolerance, rtol=0)
        done = ends
    assert cache.lengths == (second, 0, third, first)
