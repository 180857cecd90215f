"""A config reads the same however it was saved, and a bad file gets its name and line."""

import base64
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from shardwise.config import load_config, read_config
from shardwise.errors import ConfigError

VALUES = {"train_batch_size": 8, "zero_optimization": {"stage": 2, "reduce_bucket_size": 5e8}, "_note": "é???>>>"}
TEXT = json.dumps(VALUES, indent=2, ensure_ascii=False)


def write(folder: Path, content: str | bytes) -> Path:
    path = folder / "ds.json"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_encodings_and_line_ends(tmp_path: Path, encoding: str, newline: str) -> None:
    assert read_config(write(tmp_path, TEXT.replace("\n", newline).encode(encoding))) == VALUES


def test_hjson(tmp_path: Path) -> None:
    text = """
    # no braces, no quotes
    train_batch_size: 8  // no comma
    /* a trailing comma */
    zero_optimization: {stage: 2, reduce_bucket_size: 5e8,}
    _note: é???>>>
    """
    assert read_config(str(write(tmp_path, text))) == VALUES


@pytest.mark.parametrize("filler", [0, 1, 2, 5000])
def test_base64_of_any_length(filler: int) -> None:
    text = base64.urlsafe_b64encode((TEXT + " " * filler).encode()).decode()
    assert read_config(text) == read_config(text.rstrip("=")) == VALUES


def test_a_dict_is_copied() -> None:
    source = json.loads(TEXT)
    read_config(source)["zero_optimization"]["stage"] = 3
    load_config(source, 1).raw["zero_optimization"]["stage"] = 3
    assert source == VALUES


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{\n"a": {"x": 1},\n"b": {\n"x": 1,\n"x": 1}}', r", line 5: the key 'x' is given twice \(first on line 4\)"),
        ("a: 1\r\n# a: 2\r\na: 3", ", line 3: the key 'a' is given twice"),
        ('{\n"a": 1,\n"b" 2\n}', ", line 3: this is not valid JSON"),
        ('{\n"a": "open,\n"b": 2\n}', ", line [23]: this is not valid JSON"),
        ('{\n"a": {"b": 1}\n\n', ", line 2: the text ends too early"),
        ('{"a": 1 /* open', ": a /\\* comment"),
        ('{"a": 1e999}', ": a number is too large"),
        ("", ": the config is empty"),
        ("# nothing\n", ": the config is empty"),
        ("[1, 2]", ": the config is not a JSON object"),
        ("hello", ": the config is not a JSON object"),
        (b'{\n"a": "caf\xe9"}', ", line 2: this is not UTF-8"),
        (b"PK\x03\x04\0\0", ": this is a binary file"),
        pytest.param("[" * 5000, ": the brackets are nested too deeply", id="deep"),
        pytest.param(" " * (2**20 + 1), ": the file is over 1 MiB", id="large"),
        ('{\n"train_batch_size": 8,\n"fp16": {\n"enable": true}}', ", line 4: unknown key 'fp16.enable'"),
        ('{\n"train_batch_size": 8,\n"bfloat16": {\n"enabled": 7}}', ", line 4: 'bfloat16.enabled' is 7"),
        ('{\n"train_batch_size": 8,\n"optimizer": {\n"params": {}}}', ", line 3: 'optimizer.type' is missing"),
    ],
)
def test_a_bad_file_is_named_with_its_line(tmp_path: Path, content: str | bytes, message: str) -> None:
    path = write(tmp_path, content)
    with pytest.raises(ConfigError, match="^" + re.escape(str(path)) + message):
        load_config(path, 1)


def test_sources_that_are_not_configs(tmp_path: Path) -> None:
    circular: dict[str, object] = {}
    circular["again"] = circular
    for source, message in [
        (tmp_path / "absent.json", "absent.json': No such file"),
        ("config", "'config': No such file"),  # also valid base64
        (tmp_path, "Is a directory"),
        (TEXT, "JSON text, not a path"),
        (None, "not NoneType"),
        (circular, "contain itself"),
    ]:
        with pytest.raises(ConfigError, match=message):
            read_config(source)


def test_reading_a_config_does_not_import_torch() -> None:
    code = "import sys, shardwise.config; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
