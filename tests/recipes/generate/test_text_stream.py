import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from shardwise.recipes.generate.text_stream import TextStream
from tests.recipes.tiny import tiny_tokenizer


def test_no_piece_ends_within_a_character():
    tokenizer, text = tiny_tokenizer(), "naïve 世界 🙂, a box ."
    stream = TextStream(tokenizer)
    pieces = [stream.add(token) for token in tokenizer.encode(f"{text}<end>🙂")[:-1]]
    assert "".join(pieces) == text
    assert "🙂" in pieces
    assert stream.rest() == "\ufffd"


@pytest.mark.parametrize(("before", "text"), [([], "a b é é a"), ([0, 1], " a b é é a")])
def test_spaces_and_bytes_read_as_in_the_whole_text(before, text):
    words = ["<s>", "▁a", "▁b", "▁", "<0xC3>", "<0xA9>"]
    inner = Tokenizer(models.BPE({word: place for place, word in enumerate(words)}, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    inner.decoder = decoders.Sequence(steps)
    stream = TextStream(PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>"), before)
    assert "".join(map(stream.add, [1, 0, 2, 3, 4, 5, 3, 4, 5, 1])) + stream.rest() == text
