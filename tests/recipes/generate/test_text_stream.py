import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import ByT5Tokenizer, PreTrainedTokenizerFast

from shardwise.recipes.generate.text_stream import TextStream
from tests.recipes.tiny import tiny_tokenizer


def test_no_piece_ends_within_a_character():
    tokenizer, text = tiny_tokenizer(), "naïve 世界 🙂, a box ."
    stream = TextStream(tokenizer)
    pieces = [stream.add(token) for token in tokenizer.encode(f"{text}<end>🙂")[:-1]]
    assert "".join(pieces) == text
    assert "🙂" in pieces
    assert stream.rest() == "\ufffd"


def with_byte_fallback():
    words = ["<s>", "▁a", "▁b", "▁", "<0xC3>", "<0xA9>"]
    inner = Tokenizer(models.BPE({word: place for place, word in enumerate(words)}, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    inner.decoder = decoders.Sequence(steps)
    return PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>")


def text_of(stream, tokens):
    return "".join(map(stream.add, tokens)) + stream.rest()


@pytest.mark.parametrize(("before", "text"), [([], "a b é é a"), ([0, 1], " a b é é a")])
def test_spaces_and_bytes_read_as_in_the_whole_text(before, text):
    assert text_of(TextStream(with_byte_fallback(), before), [1, 0, 2, 3, 4, 5, 3, 4, 5, 1]) == text


def test_a_stray_byte_after_a_character_does_not_end_the_text():
    assert text_of(TextStream(with_byte_fallback()), [1, 4, 5, 4, 1, 2]) == "aé\ufffd a b"


def test_a_prompt_that_ends_in_a_broken_character_is_not_told_again():
    tokenizer = tiny_tokenizer()
    assert text_of(TextStream(tokenizer, tokenizer.encode("the \ufffd")), tokenizer.encode(" a box")) == " a box"


def test_a_tokenizer_in_python_gives_the_same_text():
    tokenizer = ByT5Tokenizer()
    before, reply = (tokenizer.encode(text, add_special_tokens=False) for text in ("a", " café"))
    assert text_of(TextStream(tokenizer, before), reply) == " café"
