import io
import json
import logging
from types import SimpleNamespace

import huggingface_hub
import pytest
from rich.console import Console

from shardwise.cli import display
from shardwise.cli.display import Display
from shardwise.cli.text import json_line
from shardwise.launch.events import Note, Progress
from shardwise.launch.notes import warnings_as_notes
from shardwise.launch.terminal import printable
from shardwise.models import resolve


def show(events, terminal):
    console = Console(file=io.StringIO(), force_terminal=terminal, force_interactive=terminal, width=80, _environ={})
    with Display(console) as report:
        for event in events:
            report(event)
    return console.file.getvalue()


def training(steps):
    return [Progress("Training", step, steps, 2.5, 1234.0, 1_500_000_000) for step in range(1, steps + 1)]


def test_a_terminal_gets_a_bar_with_the_figures_and_its_cursor_back():
    output = show(training(200)[:53], terminal=True)
    bar = output[output.rindex("━") :]
    assert all(part in bar for part in ("53/200", "loss 2.500", "1,234 tokens/s", "1.50 GB", " left"))
    assert output.rindex("\x1b[?25h") > output.rindex("\x1b[?25l")


def test_a_log_gets_a_few_plain_lines():
    lines = show(training(1000), terminal=False).splitlines()
    assert len(lines) == 22
    assert lines[-1] == "  1,000/1,000  loss 2.500  1,234 tokens/s  1.50 GB  0:00:00 left"


@pytest.mark.parametrize("terminal", [False, True])
def test_users_text_stays_text(terminal):
    output = show([Note("[/bold] :smile: \x1b]0;title\x07 é")] * 2, terminal)
    assert output.count(r"[/bold] :smile: \x1b]0;title\x07 é") == 1


def test_only_what_could_drive_a_terminal_is_escaped():
    assert printable("a\tb\n語👩\u200d🎨\r\x9b\u202e\udcff") == "a\tb\n語👩\u200d🎨" + r"\r\x9b\u202e\udcff"


def test_json_is_strict():
    line = json_line({"losses": [1.5, float("nan")], "perplexity": float("inf"), "sample": "é\n"})
    assert json.loads(line) == {"losses": [1.5, None], "perplexity": None, "sample": "é\n"}
    assert line.isascii()


def test_a_resumed_stage_reckons_its_time_left_from_its_own_steps(monkeypatch):
    clock = iter([0.0, 10.0])
    monkeypatch.setattr(display, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    output = show([Progress("Training", 90, 100), training(100)[90]], terminal=False)
    assert output.endswith("0:01:30 left\n")


def test_the_librarys_warning_is_shown_once_though_the_root_logger_prints_too(caplog):
    notes = []
    with warnings_as_notes(notes.append):
        logging.getLogger("shardwise").warning("Skipped %d", 3)
    assert (notes, caplog.text) == ([Note("Skipped 3")], "")


def test_the_hubs_bar_stays_out_of_a_log(tmp_path, monkeypatch, capsys):
    def slow_download(name, tqdm_class, **_):
        with tqdm_class(desc="Fetching 8 files", total=8) as bar:
            bar.refresh()  # as when the hub takes longer to answer than the bar's delay
        return str(tmp_path)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", slow_download)
    resolve(f"owner/name@{'0' * 40}", weights=False)  # a commit, so nothing else is asked
    assert capsys.readouterr().err == ""


def test_a_log_shows_the_time_left_of_a_long_stage_only(monkeypatch):
    def lines(seconds):
        clock = iter(range(0, 101 * seconds, seconds))
        monkeypatch.setattr(display, "time", SimpleNamespace(monotonic=lambda: next(clock) / 20))
        return show([Progress("Rounding", done, 100) for done in range(101)], terminal=False).splitlines()

    assert lines(1) == ["Rounding"]
    assert lines(100)[:3] == ["Rounding", "  3%  0:08:05 left", "  7%  0:07:45 left"]
    assert 8 < len(lines(100)) < 13
