"""What libraries repeat of a model's files stays text."""

import json
import logging
import os
import warnings

from shardwise.cli.app import app
from shardwise.launch.events import ignore
from shardwise.launch.notes import warnings_as_notes
from tests.recipes.tiny import save_tiny_model
from tests.support.ranks import started

ESCAPE, SHOWN = "\x1b]0;title\x07", r"\x1b]0;title\x07"


def run_command(log, arguments):
    with log.open("w") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    app(arguments)


def output_of(folder, *arguments):
    with started(run_command, [(folder / "log", list(map(str, arguments)))]) as (command,):
        command.join()
    return (folder / "log").read_text()


def test_an_escape_that_transformers_repeats_from_a_config_stays_text(tmp_path):
    save_tiny_model(tmp_path / "model")
    config = json.loads((path := tmp_path / "model/config.json").read_text())
    config["rope_parameters"]["rope_type"] = ESCAPE
    path.write_text(json.dumps(config))
    output = output_of(tmp_path, "generate", tmp_path / "model", "--prompt", "a")
    assert "Missing validation function" in output
    assert SHOWN in output
    assert "\x1b" not in output


def test_so_does_one_that_native_code_prints_from_a_tokenizers_file(tmp_path):
    save_tiny_model(tmp_path / "model")
    config = json.loads((path := tmp_path / "model/tokenizer_config.json").read_text())
    config["eos_token"] = {"__type": "AddedToken", "content": config["eos_token"], ESCAPE: True}
    path.write_text(json.dumps(config))
    output = output_of(tmp_path, "generate", tmp_path / "model", "--prompt", "a", "--max-new-tokens", 1)
    assert f"option {SHOWN}" in output
    assert "\x1b" not in output


def test_any_librarys_log_stays_text_on_a_rank_that_reports_nothing(capsys):
    logger = logging.Logger("a library")
    logger.addHandler(logging.StreamHandler())
    with warnings_as_notes(ignore):
        logger.warning("%s", ESCAPE)
        logger.error("it failed", exc_info=ValueError(ESCAPE))
        warnings.warn(ESCAPE, stacklevel=1)
    logger.warning(ESCAPE)
    assert capsys.readouterr().err.splitlines() == [SHOWN, "it failed", f"ValueError: {SHOWN}", ESCAPE]
