"""llama.cpp itself runs what was written, where its programs are on the PATH. transformers is the oracle."""

import json
import shutil
import subprocess
from pathlib import Path

import gguf
import pytest
import torch
import transformers
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX

from shardwise.export.output import restrictions_for
from shardwise.export.sources.packed import from_packed
from shardwise.export.writers.gguf import write_gguf
from shardwise.formats import quantize
from shardwise.quant.targets import install, usual_targets
from tests.export.families import FAMILIES, family
from tests.recipes.tiny import prose, tiny_tokenizer

INSTALLED = shutil.which("llama-quantize")
pytestmark = pytest.mark.skipif(not INSTALLED, reason="llama.cpp is not installed")

TEXT = prose(20)
AWKWARD = "  1 a\n\n It's 1990's\tnaïve  café, 日本語です 🙂 (x+y)==42.5%\r\nCamelCase I'LL a/b/\n 1234567 .end किताब  "


@pytest.fixture(scope="session")
def in_llama_cpp(tmp_path_factory):
    """Gives the tokens and the logits of a file and a text."""
    home, program = Path(INSTALLED).resolve().parents[1], tmp_path_factory.mktemp("llama") / "logits"
    build = ["cc", Path(__file__).with_name("llama_logits.c"), "-o", program, f"-I{home}/include", f"-L{home}/lib"]
    subprocess.run([*build, "-lllama", f"-Wl,-rpath,{home}/lib"], check=True)

    def run(path, text):
        done = subprocess.run([program, path], input=text.encode(), capture_output=True, timeout=120)
        assert done.returncode == 0, done.stderr[-600:].decode(errors="replace")
        words = torch.frombuffer(bytearray(done.stdout), dtype=torch.int32)
        return words[1 : 1 + words[0]].long(), words[1 + words[0] :].view(torch.float32).view(words[0], -1)

    return run


def tensors_in(path):
    return {each.name: gguf.dequantize(each.data, each.tensor_type).copy() for each in gguf.GGUFReader(path).tensors}


@pytest.mark.parametrize("name", FAMILIES)
@torch.no_grad()
def test_logits_equal_those_of_transformers(tmp_path, in_llama_cpp, name):
    """With each type that fits by turns, and with the same values in floats, for which llama.cpp rounds nothing."""
    model, tokenizer = family(name), tiny_tokenizer()
    allowed = restrictions_for("gguf", model, usual_targets(model)).allowed
    weights = {}
    for index, (target, formats) in enumerate(each for each in allowed.items() if each[1]):
        weights[target] = target.weight_of(quantize(target.as_matrix(target.param), formats[index % len(formats)]))
        target.param.copy_(weights[target].floats())
    expected = model(ids := torch.tensor([tokenizer.encode(TEXT)])).logits[0]
    write_gguf(from_packed(model), floats := tmp_path / "floats.gguf", tokenizer)
    for target, weight in weights.items():
        install(target, weight.matrix, weight.dtype)
    write_gguf(from_packed(model), packed := tmp_path / "packed.gguf", tokenizer)
    torch.testing.assert_close(tensors_in(packed), tensors_in(floats), rtol=0, atol=0)
    errors = []
    for path in floats, packed:
        tokens, logits = in_llama_cpp(path, TEXT)
        assert torch.equal(tokens, ids[0])
        errors.append((logits - expected).norm(dim=1) / expected.norm(dim=1))
    assert errors[0].max() < 2e-3  # its GELU is a table in float16
    assert errors[1].median() < 0.1  # it rounds activations to 8 bits, and that may send a token to another expert


_SHORT, _SPACES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER, _LEAD = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]", r"[^\r\n\p{L}\p{N}]?"
_CL100K = rf"{_SHORT}|{_LEAD}" + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _SPACES
_O200K = rf"{_LEAD}{_UPPER}*{_LOWER}+{_SHORT}?|{_LEAD}{_UPPER}+{_LOWER}*{_SHORT}?|"
_O200K += r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _SPACES
_SIGNS = r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^""" + "\r\n" + r"\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
_SIGNS += r"| ?[\p{P}\p{S}]+[\r\n]*" + _SPACES
SPLITS = {  # the patterns, what is done with a match, and whether a known word skips the merges
    "qwen3.5": ([PRETOKENIZE_REGEX], ("isolated", False), False),
    "olmo": ([_CL100K], ("removed", True), False),
    "glm": ([_CL100K], ("isolated", False), True),
    "gpt-oss": ([_O200K], ("isolated", False), True),
    "deepseek": ([r"\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+", _SIGNS], ("isolated", False), False),
}


def byte_pairs(patterns, how, ignore_merges):
    """It learns from unsplit text, so that a wrong split shows in the tokens."""
    backend, as_bytes = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = as_bytes
    trainer = trainers.BpeTrainer(vocab_size=900, special_tokens=["</s>"], initial_alphabet=as_bytes.alphabet())
    backend.train_from_iterator([AWKWARD[start : start + 2] for start in range(len(AWKWARD))], trainer)
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [*(pre_tokenizers.Split(Regex(p), *how) for p in patterns), as_bytes]
    )
    content = json.loads(backend.to_str())
    content["model"]["ignore_merges"] = ignore_merges
    return transformers.TokenizersBackend(tokenizer_object=Tokenizer.from_str(json.dumps(content)), eos_token="</s>")


def gemmas_pieces():
    """A tab is a piece, and has no byte."""
    pairs = [("▁", "▁"), ("▁", "a"), ("\n", "\n"), ("c", "a"), ("'", "s")]
    tokens = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *(f"<0x{byte:02X}>" for byte in range(256) if byte != 9)]
    tokens += [*"\t\n▁ac's", *map("".join, pairs)]
    return transformers.GemmaTokenizer({token: index for index, token in enumerate(tokens)}, pairs, add_bos_token=True)


@pytest.mark.parametrize("name", [*SPLITS, "gemma"])
def test_tokens_equal_the_tokenizers(tmp_path, caplog, in_llama_cpp, name):
    tokenizer = byte_pairs(*SPLITS[name]) if name in SPLITS else gemmas_pieces()
    model = family("qwen3", num_hidden_layers=1, vocab_size=len(tokenizer))
    write_gguf(from_packed(model), path := tmp_path / "a.gguf", tokenizer)
    assert ("combining marks" in caplog.text) == (name == "gpt-oss")
    text = AWKWARD.replace("किताब", "") if name == "gpt-oss" else AWKWARD
    assert in_llama_cpp(path, text)[0].tolist() == tokenizer.encode(text)
