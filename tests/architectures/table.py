"""Reads and writes the table in docs/architectures.md: python -m tests.architectures.table [MODEL_TYPE ...]"""

import re
import sys
import tempfile
from dataclasses import astuple, dataclass
from pathlib import Path

from filelock import FileLock

from tests.architectures.journey import STAGES, Journey, own_loss
from tests.architectures.shrinking import CLASSES, tiny_model

PAGE = Path(__file__).parents[2] / "docs/architectures.md"
HEADER = "| Rows | Split | Left out | Model types |\n|---|---|---|---|\n"
NOT_BUILT, NOT_PLAIN = "**Not tried:**", "**transformers cannot train it on text.**"


@dataclass(frozen=True)
class Row:
    model_type: str
    rows: str = ""
    split: str = ""
    left_out: str = ""

    @property
    def verdict(self):
        """All but the wording of the reasons."""
        return *astuple(self)[:-1], re.findall(r"\*\*.*?\*\*", self.left_out)

    @property
    def is_trained_by_transformers(self):
        return not self.left_out.startswith((NOT_BUILT, NOT_PLAIN))

    @property
    def is_trained_by_us(self):
        return not re.search(r"\*\*[^*]*\b(train|resume|export)\b[^*]*:\*\*", self.left_out)


def measure(model_type, folder):
    """Raises an `AssertionError` for a wrong result, and whatever else is not a clear refusal."""
    try:
        model = tiny_model(model_type)
    except Exception as error:
        return Row(model_type, left_out=f"{NOT_BUILT} {_gist(str(error))}")
    journey = Journey(model, folder)
    for stage in STAGES:
        journey.take(stage)
    return _row(model_type, model, journey)


def _row(model_type, model, journey):
    stages = {}
    for stage, reason in journey.refusals.items():
        if stage != "tp":
            stages.setdefault(_gist(reason), []).append(stage)
    reasons = [f"**{', '.join(refused)}:** {reason}" for reason, refused in stages.items()]
    if "train" in journey.refusals and not _trains_plainly(model):
        reasons.insert(0, NOT_PLAIN)
    rows = {True: "packed", False: "apart", None: ""}[journey.packs]
    return Row(model_type, rows, "no" if "tp" in journey.refusals else "yes", " ".join(reasons))


def read_table():
    table = {}
    for line in PAGE.read_text().partition(HEADER)[2].splitlines():
        *outcome, names = (cell.strip() for cell in line[1:-1].split("|"))
        table |= {name: Row(name, *outcome) for name in names.split(", ")}
    return table


def _trains_plainly(model):
    try:
        own_loss(model.train(), [[5, 6, 7], [8, 9, 10]]).backward()
    except Exception:
        return False
    return True


def _gist(message):
    """The cause, without the remedy."""
    cause = re.sub(r"^this command cannot run \w+: ", "", " ".join(message.split()))
    cause = re.sub(r"^MODEL is a \S+ model, and this command takes .*", "it is not a causal language model", cause)
    return re.split(r"\. | \(\w+Error", cause)[0].rstrip(".").replace("|", "/").replace("*", "") + "."


def _write(row):
    with FileLock(Path(tempfile.gettempdir(), "shardwise-architectures.lock")):  # several commands may share the work
        table = read_table() | {row.model_type: row}
        outcomes = {}
        for name in sorted(CLASSES.keys() & table.keys()):
            outcomes.setdefault(astuple(table[name])[1:], []).append(name)
        commonest_first = sorted(outcomes.items(), key=lambda item: -len(item[1]))
        lines = [f"| {' | '.join(outcome)} | {', '.join(names)} |\n" for outcome, names in commonest_first]
        PAGE.write_text(PAGE.read_text().partition(HEADER)[0] + HEADER + "".join(lines))


if __name__ == "__main__":
    for model_type in sys.argv[1:] or CLASSES:
        with tempfile.TemporaryDirectory() as scratch:
            _write(measure(model_type, Path(scratch)))
