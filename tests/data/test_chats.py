"""Real templates, from those that TRL installs. `apply_chat_template` and TRL's marked copies are the oracles."""

import re
from functools import cache
from importlib.resources import files

import numpy as np
import pytest
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from shardwise.data.census import Census
from shardwise.data.chats import conversation
from shardwise.data.chats.template import Template
from shardwise.data.columns import Columns
from shardwise.data.documents import document_of
from shardwise.data.encoding import Encoder
from shardwise.data.marks import ID_MASK, TARGET
from shardwise.data.readers.rows import Row
from shardwise.errors import DataError
from shardwise.models.templates import CHATML_TEMPLATE, PLAIN_TEMPLATE
from tests.recipes.tiny import CHAT_TEMPLATE, tiny_tokenizer

SPECIAL = re.compile(r"""<\|[^\s<>'"|]*\|?>|<[a-z_]+\|>|<\uff5c[^\s<>]*>|\[/?[A-Z_]{3,}\]|<\w+_of_\w+>|</?think>""")
DEEPSEEK_END = "<\uff5cend\u2581of\u2581sentence\uff5c>"
# What the model writes for a reply, from the end of its prompt to the token at which a server stops.
WRITES = {
    "cohere2": "{}<|END_RESPONSE|><|END_OF_TURN_TOKEN|>",
    "deepseekv3_v5": "{}" + DEEPSEEK_END,
    "deepseekv4_1_flash": "</think>{}" + DEEPSEEK_END,
    "gemma3": "{}<end_of_turn>",
    "gemma4": "{}<turn|>",
    "glm4moe": "\n<think></think>\n{}<|user|>",
    "glm5": "</think>{}<|user|>",
    "gptoss": "<|channel|>final<|message|>{}<|return|>",
    "idefics3": " {}<end_of_utterance>",
    "lfm2_2_5": "{}<|im_end|>",
    "llama3": "{}<|eot_id|>",
    "llama3_2": "{}<|eot_id|>",
    "mistral_large_4": "{}</s>",
    "mistral_nemo": "{}</s>",
    "nemotron_3_nano": "</think>{}<|im_end|>",
    "olmo3_instruct": "{}</s>",
    "phi3": "{}<|end|>",
    "phi4_mini": "{}<|end|>",
    "qwen2_5": "{}<|im_end|>",
    "qwen3": "<think>\n\n</think>\n\n{}<|im_end|>",
    "qwen3_5_think": "\n</think>\n\n{}<|im_end|>",
    "qwen3_coder": "{}<|im_end|>",
    "smollm2": "{}<|im_end|>",
    "smollm3": "{}<|im_end|>",
}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Of today.", "parameters": SCHEMA}}]
CALL = {"id": "abc123xyz", "type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}


def user(text):
    return {"role": "user", "content": text}


def reply(text, **more):
    return {"role": "assistant", "content": text, **more}


# The second question quotes the first reply, which would mislead a search for it.
TALK = [user("a box"), reply("the rank"), user("the rank"), reply("naïve café")]
USE = [user("a box"), reply("", tool_calls=[CALL]), {"role": "tool", "tool_call_id": CALL["id"], "content": "Sleet"}]
USE += [reply("the rank")]


def source(name):
    return (files("trl") / "chat_templates" / f"{name}.jinja").read_text(encoding="utf-8")


@cache
def tokenizer_for(template):
    plain = Tokenizer.from_str(tiny_tokenizer().backend_tokenizer.to_str())
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=plain, bos_token="<s>", eos_token="</s>", chat_template=template
    )
    tokenizer.add_tokens(sorted(set(SPECIAL.findall(template))), special_tokens=True)
    return tokenizer


def encode(template, messages, **row):
    """Each document's ids, the text of each run of targets, and the counts."""
    tokenizer, census = tokenizer_for(template), Census()
    chat = document_of(Row("here", {"messages": messages, **row}), Columns(), census)
    documents, written = list(Encoder(tokenizer).encode(chat, census)), []
    for marked in documents:
        runs = np.split(marked, np.flatnonzero(np.diff(marked & TARGET)) + 1)
        written += [tokenizer.decode(run & ID_MASK) for run in runs if run[0] & TARGET]
    return [(marked & ID_MASK).tolist() for marked in documents], written, census


def served(template, messages, **options):
    return tokenizer_for(template).apply_chat_template(messages, return_dict=False, **options)


@pytest.mark.parametrize("name", WRITES)
def test_the_tokens_are_the_templates_and_the_targets_what_the_model_writes(name):
    template, tokenizer = source(name), tokenizer_for(source(name))
    documents, written, census = encode(template, TALK)
    assert written == [WRITES[name].format(text) for text in ("the rank", "naïve café")]
    for ids, turns in zip(documents[::-1], (4, 2), strict=False):
        parts = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in TALK[:turns]]
        whole = served(template, parts if name == "idefics3" else TALK[:turns])
        if name.startswith("glm"):  # whose replies end with the token that opens the next turn
            assert ids[:-1] == whole
        else:
            assert (ids, tokenizer.decode(whole[len(ids) :]).strip().removesuffix("</s>")) == (whole[: len(ids)], "")
    assert [written[0].endswith(tokenizer.decode([stop])) for stop in census.stops] == [True]
    assert census.findings.keys() <= {"rewritten"}


@pytest.mark.parametrize("name", ["gemma3", "llama3_1", "mistral_nemo", "phi4", "qwen2_5", "qwen3_coder", "smollm2"])
def test_the_targets_are_those_of_trls_marked_template(name):
    messages, tools = (TALK, None) if name in ("gemma3", "phi4", "smollm2") else (USE, TOOLS)
    marked = tokenizer_for(source(name)).apply_chat_template(
        messages, tools, chat_template=source(f"{name}_training"), return_assistant_tokens_mask=True
    )
    theirs = tokenizer_for(source(name)).decode(np.array(marked["input_ids"])[np.array(marked["assistant_masks"]) > 0])
    ours = "".join(encode(source(name), messages, tools=tools)[1])
    assert "".join(ours.split()) == "".join(theirs.split())  # TRL also trains on the line break after a turn


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        *[(name, "<|im_end|>") for name in ("lfm2_2_5", "nemotron_3_nano", "qwen2_5", "qwen3", "qwen3_5_think")],
        ("deepseekv3_v5", DEEPSEEK_END),
        ("gemma4", "<|tool_response>"),
        ("glm5", "<|observation|>"),
        ("gptoss", "<|call|>"),
        ("llama3_2", "<|eot_id|>"),
        ("mistral_large_4", "</s>"),
        ("olmo3_instruct", "</s>"),
    ],
)
def test_a_call_is_a_target_and_its_result_is_not(name, ending):
    quoted = [
        USE[0],
        reply(None, tool_calls=[CALL | {"function": {"name": "weather", "arguments": '{"city":"Oslo"}'}}]),
    ]
    documents, (call, answer), census = encode(source(name), [*quoted, *USE[2:]], tools=TOOLS)
    assert re.search(f"weather.*city.*Oslo.*{re.escape(ending)}$", call, re.DOTALL)
    assert '\\"' not in call
    assert "the rank" in answer
    assert "Sleet" not in call + answer
    assert "Sleet" in tokenizer_for(source(name)).decode(documents[-1])
    assert census.findings.keys() - {"rewritten"} == ({"tools"} if name == "deepseekv3_v5" else set())


@pytest.mark.parametrize(
    "name", ["deepseek_r1_distill", "deepseekv4_1_flash", "glm5", "gptoss", "mistral_large_4", "qwen3", "smollm3"]
)
def test_every_replys_reasoning_is_trained_on_however_the_data_holds_it(name):
    messages = [TALK[0], reply("the rank", thinking="First."), TALK[2], reply("<think>\nSecond.\n</think>\n\ncafé")]
    documents, written, census = encode(source(name), messages)
    assert [
        bool(re.search(each, text, re.DOTALL))
        for each, text in zip(("First.*rank", "Second.*café"), written, strict=True)
    ] == [True] * 2
    assert all(text.count("</think>") <= 1 for text in written)
    assert "reasoning" not in census.findings
    prompt = served(source(name), messages[:3], add_generation_prompt=True)
    assert documents[-1][: len(prompt)] == prompt or name == "smollm3"  # whose history gets the first thought in tags


def test_r1_learns_to_close_the_thought_that_its_prompt_opens():
    written = encode(source("deepseek_r1_distill"), [user("a"), reply("<think>\nHmm.\n</think>\n\nYes")])[1]
    assert written == ["Hmm.\n</think>\n\nYes" + DEEPSEEK_END]


def test_a_system_prompt_that_joins_the_last_question_is_there_for_each_reply():
    documents, written, _ = encode(template := source("mistral_nemo"), [{"role": "system", "content": "42"}, *TALK])
    texts = [tokenizer_for(template).decode(ids) for ids in documents]
    assert texts[1].endswith("the rank</s>[INST]42\n\nthe rank[/INST]naïve café</s>")
    assert (texts[0], written) == ("<s>[INST]42\n\na box[/INST]the rank</s>", ["the rank</s>", "naïve café</s>"])


def test_what_a_template_drops_is_counted():
    template = CHAT_TEMPLATE.replace("in messages", "in messages if m.role != 'system'")
    messages = [{"role": "system", "content": "Be brief"}, user("a"), reply("b", reasoning_content="Hmm")]
    census = encode(template, messages, tools=TOOLS)[2]
    assert census.findings == dict.fromkeys(("message", "reasoning", "tools"), (1, "here"))
    assert all(note.startswith("Warning") and "in 1 row (first: here)" in note for note in census.notes())


@pytest.mark.parametrize("content", ["", "Let me see the weather."])
def test_a_call_that_the_template_has_no_place_for_is_refused(content):
    with pytest.raises(DataError, match="here: the chat template has no place for a tool call"):
        encode(source("smollm2"), [USE[0], reply(content, tool_calls=[CALL])])


@pytest.mark.parametrize("mark", [{"weight": 0}, {"weight": 0.0}, {"train": False}, {"loss_weight": 0}], ids=str)
def test_a_turn_of_weight_0_is_only_context(mark):
    documents, written, _ = encode(CHAT_TEMPLATE, [TALK[0], TALK[1] | mark, TALK[2], TALK[3] | {"weight": 1}])
    assert (documents, written) == (encode(CHAT_TEMPLATE, TALK)[0], ["naïve café<end>"])


def test_a_rows_options_reach_the_template():
    documents, written, _ = encode(source("qwen3"), TALK[:2], chat_template_kwargs={"enable_thinking": False})
    assert written == ["the rank<|im_end|>"]
    assert documents[0] == served(source("qwen3"), TALK[:2], enable_thinking=False)[:-1]


@pytest.mark.parametrize(("template", "end"), [(PLAIN_TEMPLATE, "</s>"), (CHATML_TEMPLATE, "<|im_end|>")])
def test_our_own_templates_drop_nothing(template, end):
    messages = [{"role": "system", "content": "42"}, *USE[:3], reply("a", reasoning_content="Hmm"), *TALK[2:]]
    documents, written, census = encode(template, messages, tools=TOOLS)
    call = '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'
    assert written == [text + end for text in (call, "<think>\nHmm\n</think>\n\na", "naïve café")]
    assert (len(documents), census.findings) == (1, {})


def test_a_template_with_no_end_token_still_teaches_the_model_to_stop():
    _, written, census = encode(CHAT_TEMPLATE.replace("<end>", "").replace("<turn>", "#"), TALK)
    assert (written, "no end" in census.findings) == (["the rank</s>", "naïve café</s>"], True)


def long_talk(replies):
    return [{"role": "system", "content": "42"}] + [
        turn for n in range(replies) for turn in (user(f"box {n}"), reply(f"rank {n}", weight=int(n % 5 != 3)))
    ]


@pytest.mark.parametrize("name", ["gemma3", "glm5", "llama3_2", "phi3", "qwen2_5", "qwen3"])
def test_a_long_conversation_gives_what_a_reply_at_a_time_would(monkeypatch, name):
    quick = encode(source(name), long_talk(30))
    monkeypatch.setattr(conversation, "_STRETCH", 1000)
    assert quick == encode(source(name), long_talk(30))


def test_the_work_grows_with_the_turns_and_not_with_their_square(monkeypatch):
    rendered, render = [], Template.render

    def counted(self, messages, *others, **options):
        rendered.append(len(messages))
        return render(self, messages, *others, **options)

    monkeypatch.setattr(Template, "render", counted)
    assert len(encode(CHAT_TEMPLATE, long_talk(1000))[1]) == 800
    assert sum(rendered) < 15 * 2000
    rendered.clear()
    with pytest.raises(DataError, match=r"800 replies needs its own copy.*The limit is 256"):
        encode(source("qwen3"), long_talk(1000))
    assert sum(rendered) < 100
