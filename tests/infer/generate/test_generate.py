"""The engine's `generate` against the same call on the plain model."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
import transformers
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList, SuppressTokensLogitsProcessor

import shardwise as sw
from shardwise.infer.cpu_decoder import FusedDecoder
from shardwise.infer.generate import PrefixCache, context_of, loop
from shardwise.kernels.decoder.program import is_available
from tests.infer.serving import build, prompts, recorded, serve
from tests.support.ranks import run_ranks
from tests.support.tiny.architectures import scrambled

pytestmark = pytest.mark.skipif(not is_available(), reason="needs the native library")
LENGTH = {"max_new_tokens": 11}
STOPS = list(range(5, 67, 9))


@pytest.fixture(scope="module")
def pair():
    return sw.init_inference(build()), build()


def assert_same(engine, reference, *args, path="fused", **options):
    ours, expected = engine.generate(*args, **options), reference.generate(*args, **options)
    torch.testing.assert_close(ours, expected, rtol=0, atol=0)
    assert engine.last_path.name == path, engine.last_path
    return ours


def ends_at(lengths):
    return StoppingCriteriaList([lambda tokens, _: torch.tensor(lengths) <= tokens.shape[1]])


def negated(_, scores):
    return -scores


class Recorder:
    def __init__(self):
        self.calls = []

    def put(self, tokens):
        self.calls.append((tokens.tolist(), tokens.dtype))

    def end(self):
        self.calls.append("end")


@pytest.mark.parametrize("name", ["llama", "gpt2", "gpt_neox", "bloom", "mistral"])
def test_unequal_prompts_get_transformers_tokens(name):
    assert_same(sw.init_inference(build(name)), build(name), **prompts(rows=5), **LENGTH)


@pytest.mark.parametrize("dtype", [torch.int8, "int4"])
def test_a_quantized_models_tokens_are_its_layers_best(dtype):
    """Both paths round activations, and one keeps keys in fp16, so they may break a near tie differently."""
    engine, batch = sw.init_inference(build(), dtype=dtype), prompts()
    tokens = engine.generate(**batch, **LENGTH, eos_token_id=None)
    assert engine.last_path.name == "fused"
    mask = torch.nn.functional.pad(batch["attention_mask"], (0, 11), value=1)
    logits = engine(tokens, attention_mask=mask).logits[:, 6:-1]
    assert (logits.amax(2, keepdim=True) - logits.gather(2, tokens[:, 7:, None])).max() < 0.05 * logits.std()


@pytest.mark.filterwarnings("ignore:Using the model-agnostic")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_length": 9},
        {"max_new_tokens": 1},
        {**LENGTH, "repetition_penalty": 3.0},
        {**LENGTH, "eos_token_id": STOPS, "pad_token_id": 66},
        {**LENGTH, "eos_token_id": list(range(40)), "min_new_tokens": 4},
        {**LENGTH, "eos_token_id": list(range(40)), "min_length": 10},
        {**LENGTH, "do_sample": True, "top_k": 1, "temperature": 0.7, "num_return_sequences": 2},
        {**LENGTH, "stopping_criteria": ends_at([9, 12, 8])},
        {**LENGTH, "stopping_criteria": ends_at([9, 12, 8]), "eos_token_id": None},
        {**LENGTH, "max_time": 0.0},
        {**LENGTH, "num_beams": 1, "no_repeat_ngram_size": 0, "logits_processor": [], "output_scores": False},
        {"generation_config": GenerationConfig(max_new_tokens=5, repetition_penalty=2.0, eos_token_id=STOPS)},
    ],
    ids=lambda options: ",".join(options),
)
def test_covered_options(pair, options):
    assert_same(*pair, **prompts(), **options)


def test_other_ways_to_give_a_prompt(pair):
    tokens = prompts()["input_ids"]
    assert_same(*pair, tokens.int(), GenerationConfig(**LENGTH))
    assert_same(*pair, inputs=tokens, pad_token_id=0, **LENGTH)  # the mask is inferred
    assert_same(*pair, **LENGTH)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"num_beams": 2}, "num_beams is set"),
        ({"forced_eos_token_id": 0}, "forced_eos_token_id is set"),
        ({"position_ids": 2 * torch.arange(7).expand(3, 7)}, "position_ids is set"),
        ({"logits_processor": LogitsProcessorList([SuppressTokensLogitsProcessor(STOPS)])}, "logits_processor is set"),
        ({"generation_config": GenerationConfig(no_repeat_ngram_size=1)}, "sets no_repeat_ngram_size"),
        ({"stopping_criteria": [transformers.MaxLengthCriteria(21)]}, "takes the place of max_length"),
        (prompts(left=False), "padding on the left"),
    ],
)
def test_other_options_take_the_models_path(pair, options, reason):
    assert_same(*pair, path="model", **{**prompts(), **LENGTH, **options})
    assert reason in pair[0].last_path.reason


def test_the_models_own_settings_and_code_count():
    engine, reference = sw.init_inference(build()), build()
    assert engine.last_path is None
    engine.generation_config.suppress_tokens = reference.generation_config.suppress_tokens = STOPS
    assert_same(engine, reference, path="model", **prompts(), **LENGTH)
    assert_same(engine, reference, **prompts(), **LENGTH, suppress_tokens=None)
    assert_same(copy.deepcopy(engine), reference, **prompts(), **LENGTH, suppress_tokens=None)
    with engine.module.lm_head.register_forward_hook(lambda *_: None):
        assert_same(engine, reference, path="model", **prompts(), **LENGTH, suppress_tokens=None)
    assert "hook" in engine.last_path.reason
    engine.module._get_logits_processor = reference._get_logits_processor = lambda **_: LogitsProcessorList([negated])
    assert_same(engine, reference, path="model", **prompts(), **LENGTH, suppress_tokens=None)
    engine.generation_config.suppress_tokens, engine.module.generate = None, lambda *_: "its own"
    assert engine.generate() == "its own"


@pytest.mark.parametrize("left", [True, False])
def test_a_streamer_sees_what_it_would_in_transformers(pair, left):
    streamers = Recorder(), Recorder()
    for model, streamer in zip(pair, streamers, strict=True):
        model.generate(**prompts(left=left), **LENGTH, eos_token_id=STOPS, streamer=streamer)
    assert streamers[0].calls == streamers[1].calls


def test_ended_sequences_leave_and_the_cache_grows_with_the_text(pair, monkeypatch):
    monkeypatch.setattr(loop, "_FIRST_ROOM", 2)
    options = {"max_new_tokens": 10**12, "min_new_tokens": 10**6, "stopping_criteria": ends_at([8, 140, 10])}
    engine, reference = sw.init_inference(build(max_position_embeddings=256)), build(max_position_embeddings=256)
    engine.generate(**prompts(), **LENGTH)
    with recorded((FusedDecoder, "step")) as steps:
        assert_same(engine, reference, **prompts(), **options)
    assert [list(slots) for _, _, slots, _ in steps] == [[0, 1, 2], [1, 2], [1, 2]] + 130 * [[1]]
    assert steps[0][1].capacity < 2 * 140


def test_a_seed_repeats_a_sample(pair):
    def sample(seed):
        torch.manual_seed(seed)
        return pair[0].generate(**prompts(), **LENGTH, do_sample=True, temperature=3.0, top_p=0.95).tolist()

    assert sample(1) == sample(1) != sample(2)
    assert pair[0].last_path == ("fused", None)


@pytest.mark.parametrize("options", [{"temperature": 0.0}, {"top_k": -1}, {"top_p": -0.1}, {"max_new_tokens": 0}])
def test_wrong_settings_get_transformers_errors(pair, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        pair[0].generate(**prompts(), **{**LENGTH, "do_sample": True, **options})


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_prompt_beyond_the_context_is_refused(name):
    engine, reference = (build(name, max_position_embeddings=9) for _ in range(2))
    engine, tokens = sw.init_inference(engine), prompts(rows=1, length=10)["input_ids"]
    for options in ({}, {"num_beams": 2}):
        with pytest.raises(sw.ConfigError, match="10 tokens is beyond the model's context of 9"):
            engine.generate(tokens, max_new_tokens=1, **options)
        with pytest.raises(sw.ConfigError, match="has no tokens"):
            engine.generate(tokens[:, :0], max_new_tokens=1, **options)
    assert_same(engine, reference, tokens, attention_mask=(torch.arange(10) > 0).long()[None], max_new_tokens=1)
    if name == "gpt2":
        with pytest.raises(sw.ConfigError, match="filled the model's context of 9"):
            engine.generate(tokens[:, :8], max_new_tokens=3, min_new_tokens=3)


@pytest.mark.parametrize("name", ["gpt2", "opt", "gptj"])
@pytest.mark.parametrize("options", [{**prompts(), "num_beams": 2}, prompts(left=False)], ids=["beams", "right"])
def test_the_models_path_stops_at_the_end_of_a_table_of_positions(name, options):
    engine, reference = (
        sw.init_inference(build(name, max_position_embeddings=9)),
        build(name, max_position_embeddings=9),
    )
    with pytest.raises(sw.ConfigError, match="filled the model's context of 9"):
        engine.generate(**options, max_new_tokens=4, min_new_tokens=4)
    assert_same(engine, reference, path="model", **options, max_new_tokens=3, min_new_tokens=3)
    assert not any(module._forward_pre_hooks for module in engine.modules())


def test_an_error_ends_the_stream():
    engine, tokens = (
        sw.init_inference(build("gpt2", max_position_embeddings=9)),
        prompts(rows=1, length=10)["input_ids"],
    )
    for length in (10, 8):
        with pytest.raises(sw.ConfigError, match="context of 9"):
            engine.generate(tokens[:, :length], max_new_tokens=5, min_new_tokens=5, streamer=(streamer := Recorder()))
        assert streamer.calls.index("end") == len(streamer.calls) - 1


def test_stretched_rotary_positions_lengthen_the_context():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    assert context_of(build(max_position_embeddings=9, rope_parameters=rope)) == 36


def test_a_model_with_several_text_configs_keeps_its_own_context():
    model = build()
    model.config.text_encoder = model.config.decoder = transformers.LlamaConfig()
    assert context_of(model) == model.config.max_position_embeddings


@pytest.mark.parametrize(("target", "active"), [("embed_tokens", ["one"]), ("v_proj", ["one", "two"])])
def test_an_adapter_that_is_overwritten_in_place_counts(target, active):
    import peft

    config = peft.LoraConfig(r=3, target_modules=[target], init_lora_weights=False, task_type="CAUSAL_LM")
    model = peft.get_peft_model(build(tie_word_embeddings=False), config, "one")
    model.add_adapter("two", config)
    model.base_model.set_adapter(active)
    engine = sw.init_inference(scrambled(model))
    before = engine.generate(**prompts(), **LENGTH)
    for name, param in model.named_parameters():
        if name.endswith(("A.one", "A.one.weight")):
            param.data.neg_()
    assert not torch.equal(assert_same(engine, model, **prompts(), **LENGTH), before)


@pytest.mark.parametrize(("path", "options"), [("fused", {}), ("model", {"suppress_tokens": [0]})])
def test_a_prefix_cache_computes_only_what_is_new(pair, path, options):
    (engine, reference), kept = pair, PrefixCache()
    options = {**options, "max_new_tokens": 4, "min_new_tokens": 4, "pad_token_id": 2}
    text = engine.generate(prompts(rows=1)["input_ids"], cache=kept, **options)
    other = (text + 1) % 67
    changed = torch.cat([text[:, :5], other[:, 5:]], 1)
    for prompt, reused in [(torch.cat([text, other], 1), 10), (changed, 5), (changed, 10), (other, 0)]:
        assert torch.equal(engine.generate(prompt, cache=kept, **options), reference.generate(prompt, **options))
        assert (kept.reused, engine.last_path.name) == (reused, path)


def test_threads_get_their_own_answers_and_paths_while_adapters_change(tmp_path):
    import peft

    config = peft.LoraConfig(r=3, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    adapted = peft.get_peft_model(build(), config).eval()
    adapted.save_pretrained(tmp_path)
    engine, options = sw.init_inference(build()), {**prompts(), **LENGTH}
    answers = [model.generate(**options).tolist() for model in (build(), adapted)]
    assert answers[0] != answers[1]
    engine.load_adapter(tmp_path)
    assert engine.generate(**options).tolist() == answers[1]

    def work(number):
        if number % 3 == 2:
            return engine.set_adapter([None, "default"][number % 2])
        assert engine.generate(**options, **[{}, {"cache_implementation": "static"}][number % 3]).tolist() in answers
        return engine.last_path.name

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(work, range(12))) == 4 * ["fused", "model", None]
    assert_same(sw.init_inference(copy.deepcopy(adapted)), adapted, **options)


def on_ranks():
    engine, reference, rank = serve(build()), build(), dist.get_rank()
    assert_same(engine, reference, **prompts(), **LENGTH, eos_token_id=STOPS, repetition_penalty=1.5)
    options = {**prompts(), **LENGTH, "do_sample": True, "temperature": 3.0}
    alone = sw.init_inference(build())
    torch.manual_seed(0)
    expected = alone.generate(**options)
    torch.manual_seed(rank)
    assert torch.equal(engine.generate(**options), expected)
    assert engine.last_path.name == "fused"
    with pytest.raises(sw.UsageError, match="different inputs or settings"):
        engine.generate(**options, top_k=3 + rank)
    tokens = engine.generate(**prompts(), **LENGTH, no_repeat_ngram_size=[None, 99][rank])
    assert torch.equal(tokens, reference.generate(**prompts(), **LENGTH))
    assert engine.last_path == ("model", "no_repeat_ngram_size is set")


def test_a_group_takes_one_path_and_one_token():
    run_ranks(2, on_ranks)
