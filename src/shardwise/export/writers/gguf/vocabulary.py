"""A tokenizer in llama.cpp's terms. It has no general one, only names for the schemes that it knows."""

import json
from typing import Any

from gguf import TokenType

from shardwise.export.writers.gguf.generation import describe_stops, stop_tokens
from shardwise.export.writers.gguf.refusal import cannot_write

_SHORT = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_ENDINGS = _SHORT + r"|[^\r\n\p{L}\p{N}]?\p{L}+|"
_SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_SIGNS_AND_SPACES, _SLASHES = r"| ?[^\s\p{L}\p{N}]+[\r\n]*" + _SPACES, r"| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _SPACES
_UPPER, _LOWER, _LEAD = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]", r"[^\r\n\p{L}\p{N}]?"
_CASED = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|"
_MARKED = _SHORT + r"|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*" + _SPACES
_DEEPSEEK = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*"""
    + _SPACES,
)
# By the steps that split a text, and by whether a word that is in the vocabulary skips the merges.
_SCHEMES = {
    (("words",), False): "gpt-2",
    (("digits", "words"), False): "smollm",
    ((_ENDINGS + r"\p{N}" + _SIGNS_AND_SPACES, "bytes"), False): "qwen2",
    ((_ENDINGS + r"\p{N}{1,3}" + _SIGNS_AND_SPACES, "bytes"), True): "llama-bpe",
    ((_ENDINGS + r"\p{N}{1,3}" + _SIGNS_AND_SPACES, "bytes"), False): "smaug-bpe",
    ((_CASED + r"\p{N}" + _SLASHES, "bytes"), True): "tekken",
    ((_CASED.replace("|", f"{_SHORT}?|") + r"\p{N}{1,3}" + _SLASHES, "bytes"), True): "gpt-4o",
    ((_MARKED, "bytes"), False): "qwen35",
    ((*_DEEPSEEK, "bytes"), False): "deepseek-v3",
}
# SentencePiece's, with whether a space is put before a text.
_PIECES = {("spaces",): False, ("prefix", "spaces"): True}
_PIECES |= {("spaces", "cuts at spaces"): False}  # of which none are left
_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]


def describe_tokenizer(writer: Any, tokenizer: Any, model: Any) -> list[str]:
    """Returns how llama.cpp will differ from transformers."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    content = {} if backend is None else json.loads(backend.to_str())
    bpe = content.get("model", {})
    if bpe.get("type") != "BPE" or bpe.get("continuing_subword_prefix") or bpe.get("end_of_word_suffix"):
        raise cannot_write("its tokenizer is no plain byte-pair encoding")
    tokens, kinds = _tokens(content, model.config.get_text_config().vocab_size)
    merges = [tuple(merge.split(" ") if isinstance(merge, str) else merge) for merge in bpe["merges"]]
    steps = (*_steps(content["normalizer"]), *_steps(content["pre_tokenizer"]))
    if (scheme := _SCHEMES.get((steps, bool(bpe.get("ignore_merges"))))) is not None and merges:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(scheme)
        writer.add_token_merges([" ".join(merge) for merge in merges])
    elif steps in _PIECES and bpe.get("byte_fallback") and _has_all_bytes(bpe["vocab"]):
        for byte in bpe["vocab"].keys() & _BYTES:
            kinds[bpe["vocab"][byte]] = TokenType.BYTE
        if tokenizer.unk_token_id is not None:
            kinds[tokenizer.unk_token_id] = TokenType.UNKNOWN
        writer.add_tokenizer_model("llama")
        writer.add_tokenizer_pre("default")
        writer.add_token_scores(_scores(tokens, kinds, merges))
        writer.add_add_space_prefix(_PIECES[steps])
    else:
        raise cannot_write(f"llama.cpp has no name for the way its tokenizer splits text ({', '.join(steps)})")
    writer.add_token_list(tokens)
    writer.add_token_types([int(kind) for kind in kinds])
    _describe_special_tokens(writer, tokenizer, model)
    if isinstance(templates := tokenizer.chat_template, dict):
        writer.add_chat_template([{"name": name, "template": text} for name, text in templates.items()])
    elif templates:
        writer.add_chat_template(templates)
    return describe_stops(writer, tokenizer, model, tokens) + _differences(content)


def _has_all_bytes(vocabulary: dict[str, int]) -> bool:
    return all(name in vocabulary or (byte < 128 and chr(byte) in vocabulary) for byte, name in enumerate(_BYTES))


def _differences(content: dict[str, Any]) -> list[str]:
    steps = json.dumps([content["normalizer"], content["pre_tokenizer"]])
    found = {
        "it does not normalize text to NFC": '"type": "NFC"' in steps,
        "it puts a space after each special token": '"prepend_scheme": "first"' in steps,
        "it cuts words at combining marks": json.dumps(_LOWER)[1:-1] in steps,
        "it keeps the spaces around special tokens": any(t["lstrip"] or t["rstrip"] for t in content["added_tokens"]),
    }
    return [text for text, applies in found.items() if applies]


def _tokens(content: dict[str, Any], size: int) -> tuple[list[str], list[TokenType]]:
    known = {index: (text, TokenType.NORMAL) for text, index in content["model"]["vocab"].items()}
    for added in content["added_tokens"]:
        if not added["special"] and (added["lstrip"] or added["rstrip"] or added["single_word"]):
            raise cannot_write(f"its token {added['content']!r} depends on the spaces around it")
        known[added["id"]] = added["content"], TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
    if max(known) >= size:
        raise cannot_write(f"its tokenizer has the id {max(known)}, and the model only {size} embeddings")
    tokens, kinds = zip(*(known.get(index, (f"[PAD{index}]", TokenType.UNUSED)) for index in range(size)), strict=True)
    return list(tokens), list(kinds)


def _steps(step: dict[str, Any] | None) -> list[str]:
    """What a normalizer or a pre-tokenizer does. llama.cpp expects text to be in NFC already."""
    match step:
        case None | {"type": "NFC"}:
            return []
        case {"type": "Sequence", "normalizers": parts} | {"type": "Sequence", "pretokenizers": parts}:
            return [name for part in parts for name in _steps(part)]
        case {"type": "ByteLevel", "add_prefix_space": False, "use_regex": splits}:
            return ["words" if splits else "bytes"]
        case {"type": "Digits", "individual_digits": True}:
            return ["digits"]
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False} | {
            "type": "Split",
            "pattern": {"Regex": pattern},
            "behavior": "Removed",
            "invert": True,
        }:  # the known patterns leave nothing out
            return [pattern.replace("\r", r"\r").replace("\n", r"\n")]
        case {"type": "Split", "pattern": {"String": " "}}:
            return ["cuts at spaces"]
        case {"type": "Prepend", "prepend": "▁"}:
            return ["prefix"]
        case {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
            return ["spaces"]
        case {"type": "Metaspace", "replacement": "▁", "split": False, "prepend_scheme": scheme}:
            return ["spaces"] if scheme == "never" else ["prefix", "spaces"]
    return [json.dumps(step)[:80]]


def _scores(tokens: list[str], kinds: list[TokenType], merges: list[tuple[str, ...]]) -> list[float]:
    """llama.cpp joins any two pieces that make a token, best score first. The merges must allow the same."""
    pieces = {token for token, kind in zip(tokens, kinds, strict=True) if kind == TokenType.NORMAL}
    splits = {(piece[:at], piece[at:]) for piece in pieces for at in range(1, len(piece))} - set(merges)
    if any(left in pieces and right in pieces for left, right in splits):
        raise cannot_write("its tokenizer marks spaces as SentencePiece does, but merges in another way")
    ranks = {"".join(merge): rank for rank, merge in reversed(list(enumerate(merges)))}
    return [-float(ranks.get(token, len(merges))) for token in tokens]


def _describe_special_tokens(writer: Any, tokenizer: Any, model: Any) -> None:
    stops = stop_tokens(tokenizer, model)
    start = stops[0] if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    bare, framed = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
    frames = {(*[start] * first, *bare, *stops[:last]): (first, last) for first in (0, 1) for last in (0, 1)}
    if tuple(framed) not in frames:
        raise cannot_write("its tokenizer puts more around a text than a first and a last token")
    writer.add_bos_token_id(start)
    writer.add_add_bos_token(bool(frames[tuple(framed)][0]))
    writer.add_add_eos_token(bool(frames[tuple(framed)][1]))
    for add, token in (
        (writer.add_unk_token_id, tokenizer.unk_token_id),
        (writer.add_pad_token_id, tokenizer.pad_token_id),
    ):
        if token is not None:
            add(token)
