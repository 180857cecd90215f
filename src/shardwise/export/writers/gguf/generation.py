"""Where llama.cpp stops and how it samples, from a model's generation config."""

from typing import Any

from shardwise.export.writers.gguf.refusal import cannot_write

# llama.cpp stops at tokens of these names whatever the file says. Later builds know more.
_STOPS_BY_NAME = (
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>"),
    *("<|end|>", "<end_of_turn>", "<EOT>"),
)
# llama.cpp applies the temperature last unless told, and transformers first. Samplers that are not set do nothing.
_ORDER = "penalties;dry;temperature;top_n_sigma;top_k;top_p;min_p;typ_p;xtc"
# The settings that change what transformers generates and have no key in GGUF, with their neutral values.
_SAMPLING_WITHOUT_KEY = {"typical_p": 1, "top_h": None, "epsilon_cutoff": 0, "eta_cutoff": 0}
_WITHOUT_KEY: dict[str, Any] = {
    "num_beams": 1,
    "guidance_scale": 1,
    "encoder_repetition_penalty": 1,
    "token_healing": False,
}
_WITHOUT_KEY |= dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size", "penalty_alpha"), 0)
_WITHOUT_KEY |= dict.fromkeys(("max_new_tokens", "max_time", "stop_strings", "exponential_decay_length_penalty"))
_WITHOUT_KEY |= dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias"))
_WITHOUT_KEY |= dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "watermarking_config"))
_REPLY = "The reply."


def stop_tokens(tokenizer: Any, model: Any) -> list[int]:
    """The first is the end of a text."""
    stops = [tokenizer.eos_token_id, *_configured_stops(model)]
    stops = [
        token
        for token in dict.fromkeys(stops)
        if token is not None and 0 <= token < model.config.get_text_config().vocab_size
    ]
    if not stops:
        raise cannot_write("it has no token that ends a text")
    return stops


def describe_stops(writer: Any, tokenizer: Any, model: Any, tokens: list[str]) -> list[str]:
    """Gives each stop token its role. Returns how llama.cpp will stop otherwise than transformers."""
    stops, after_reply = stop_tokens(tokenizer, model), _after_reply(tokenizer)
    roles = {"eos": stops[0]}
    if ends := [token for token in after_reply if token in stops]:
        roles["eot"] = ends[0]  # llama.cpp also inserts it, to close a turn that the user interrupts
    if ends := [token for token in stops if tokens[token] == "<|eom_id|>"]:
        roles["eom"] = ends[0]
    others = [token for token in stops if token not in roles.values() and tokens[token] not in _STOPS_BY_NAME]
    # llama.cpp does nothing with the first two but stop at them.
    free = [role for role in ("eom", "fim_pad", *["eot"] * (not tokenizer.chat_template)) if role not in roles]
    for role, token in (roles | dict(zip(free, others, strict=False))).items():
        writer.add_uint32(f"tokenizer.ggml.{role}_token_id", token)
    differences = [f"it does not stop at {tokens[token]!r}" for token in others[len(free) :]]
    ends = [token for token in after_reply if tokens[token] in _STOPS_BY_NAME]
    extra = [token for token in dict.fromkeys([stops[0], *ends]) if token not in _configured_stops(model)]
    return differences + [f"it also stops at {tokens[token]!r}" for token in extra]


def describe_sampling(writer: Any, config: Any, context: int) -> list[str]:
    """Writes transformers' defaults too, since llama.cpp has others. Returns what the file cannot hold."""

    def setting(name: str, default: float) -> Any:
        value = getattr(config, name, None)
        if value is not None and not (isinstance(value, int | float) and 0 <= value < 2**31):
            raise cannot_write(f"{name} in its generation config is {value!r}, which is no number from 0 up")
        return default if value is None else value

    writer.add_sampling_sequence(_ORDER)
    writer.add_sampling_temp(float(setting("temperature", 1)) if config.do_sample else 0.0)
    writer.add_sampling_top_k(int(setting("top_k", 50)))
    writer.add_sampling_top_p(float(setting("top_p", 1)))
    writer.add_sampling_min_p(float(setting("min_p", 0)))
    if (penalty := setting("repetition_penalty", 1)) != 1:
        writer.add_sampling_penalty_repeat(float(penalty))
        writer.add_sampling_penalty_last_n(context)  # transformers looks back over the whole text
    neutral = _WITHOUT_KEY | (_SAMPLING_WITHOUT_KEY if config.do_sample else {})
    values = {name: getattr(config, name, None) for name in neutral}
    return [f"it ignores {name}={value!r}" for name, value in values.items() if value not in (None, [], neutral[name])]


def _configured_stops(model: Any) -> list[int]:
    stops = model.generation_config.eos_token_id
    return list(stops) if isinstance(stops, list | tuple) else [stops]


def _after_reply(tokenizer: Any) -> list[int]:
    """The tokens that the chat template puts after an assistant's words."""
    turns = [{"role": "user", "content": "A question."}, {"role": "assistant", "content": _REPLY}]
    try:
        text = tokenizer.apply_chat_template(turns, tokenize=False)
    except Exception:  # there is no template, or it wants other turns: it is a program, and may raise anything
        return []
    return tokenizer.encode(text.partition(_REPLY)[2], add_special_tokens=False)
