"""The program that hands a run's rows to W&B's or MLflow's client. It imports nothing of ours, and so not torch.

Its argument is an open file that grows by lines of JSON: the run, its rows, and last whether it failed. Standard input
ends when the training does, in whichever way. On standard output go `link URL` and `fault TEXT`, once each.
"""

import hashlib
import json
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

Row = dict[str, Any]
T = TypeVar("T")
_PROJECT = "shardwise"
_POLL = 1.0  # seconds
_LONGEST_PAUSE = 300.0  # each of W&B's attempts leaves a folder
_CHUNK = 1 << 16  # bytes of rows that are held at a time


class _Wandb:
    def __init__(self, run: Row) -> None:
        os.environ.pop("WANDB_SERVICE", None)  # that of a script's own run, which ends with the script
        import wandb

        wandb.teardown()  # after an attempt that failed, its service takes the run's id to be in use
        name, folder = run["run_id"], Path(run["folder"])
        if not re.fullmatch(r"[\w-]{1,64}", name, re.ASCII):
            name = hashlib.sha256(name.encode()).hexdigest()[:32]
        self._run = wandb.init(
            id=os.environ.get("WANDB_RUN_ID") or name,
            resume="allow",
            **{"project": os.environ.get("WANDB_PROJECT") or _PROJECT} | run["place"],
            name=os.environ.get("WANDB_NAME") or folder.name,
            dir=os.environ.get("WANDB_DIR") or folder,
            config=run["settings"],
            allow_val_change=True,
            save_code=False,
            # The console, the command line and the memory of this process are not the training's.
            settings=wandb.Settings(console="off", x_disable_meta=True, x_stats_pid=run["pid"]),
        )
        # W&B's own step cannot go back: it would drop the steps that a resumed run does again.
        self._run.define_metric("*", step_metric="step")
        self.link = None if self._run.offline or self._run.disabled else self._run.url

    def send(self, rows: list[Row]) -> None:
        while rows:
            self._run.log({**rows[0]["values"], "step": rows[0]["step"]})
            del rows[0]

    def finish(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


class _Mlflow:
    link = None

    def __init__(self, run: Row) -> None:
        folder = Path(run["folder"])
        if not os.environ.get("MLFLOW_TRACKING_URI"):  # its own default is a database, which mlflow-skinny cannot open
            os.environ.update(MLFLOW_TRACKING_URI=(folder / "mlruns").as_uri(), MLFLOW_ALLOW_FILE_STORE="true")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")  # its own tries hide the cause for minutes
        from mlflow import MlflowClient
        from mlflow.entities import Param

        client = self._client = MlflowClient()
        if not (experiment := os.environ.get("MLFLOW_EXPERIMENT_ID")):
            name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or _PROJECT
            known = client.get_experiment_by_name(name)
            experiment = known.experiment_id if known else client.create_experiment(name)
        mark = hashlib.sha256(run["run_id"].encode()).hexdigest()[:32]  # MLflow chooses a run's id itself
        found = client.search_runs([experiment], f"tags.shardwise_run = '{mark}'", max_results=1)
        ours = found[0] if found else client.create_run(experiment, tags={"shardwise_run": mark}, run_name=folder.name)
        self._id, held = ours.info.run_id, ours.data.params
        client.update_run(self._id, "RUNNING")
        # A parameter cannot change, so a resumed run's other value gets a name of its own.
        params = {
            key if held.get(key, value) == value else f"from_step_{run['done'] + 1}.{key}": value
            for key, value in _flat(run["settings"])
        }
        client.log_batch(self._id, params=[Param(key, value) for key, value in params.items() if key not in held])

    def send(self, rows: list[Row]) -> None:
        from mlflow.entities import Metric

        metrics = [
            Metric(_mlflow_name(tag), value, int(row["time"] * 1000), row["step"])
            for row in rows
            for tag, value in row["values"].items()
        ]
        self._client.log_batch(self._id, metrics, synchronous=True)

    def finish(self, failed: bool) -> None:
        self._client.set_terminated(self._id, "FAILED" if failed else "FINISHED")


def _mlflow_name(name: str) -> str:
    """One that it refused would hold up all that follow."""
    return "/".join(part.strip(".") or "_" for part in re.sub(r"[^\w./ -]", "_", name)[:220].split("/"))


def _flat(settings: Row, prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield _mlflow_name(prefix + key), str(value)[:6000]


class _Sender:
    def __init__(self, rows: int) -> None:
        self._news, self._said = os.dup(1), set[str]()
        os.dup2(2, 1)  # what a client prints is no news
        self._ended = threading.Event()
        self._batches = self._follow(rows)
        self._run, *self._first = next(self._batches)
        self._run["pid"] = os.getppid()

    def run(self) -> None:
        threading.Thread(target=self._watch, daemon=True).start()
        client: Any = self._insist(partial(_Wandb if self._run["name"] == "wandb" else _Mlflow, self._run))
        if client.link:
            self._say("link", client.link)
        batch: list[Row] | None = self._first
        failed = True  # unless the training lives to say otherwise
        while batch is not None:
            failed = batch[-1].get("failed", failed) if batch else failed
            self._insist(partial(client.send, [row for row in batch if "step" in row]))
            batch = next(self._batches, None)
        self._insist(partial(client.finish, failed))

    def _follow(self, file: int) -> Iterator[list[Row]]:
        offset, rest = 0, b""
        while True:
            ended = self._ended.is_set()
            chunk = os.pread(file, _CHUNK, offset)  # the file's position is the writer's
            *lines, rest = (rest + chunk).split(b"\n")
            offset, rows = offset + len(chunk), []
            for line in lines:
                with suppress(ValueError):  # torn by a full disk
                    rows.append(json.loads(line))
            if rows:
                yield rows
            if len(chunk) < _CHUNK:
                if ended:
                    return
                self._ended.wait(_POLL)

    def _insist(self, call: Callable[[], T]) -> T:
        pause, patience = _POLL, self._run["patience"]
        while True:
            is_last = self._ended.is_set()
            alarm = threading.Timer(patience, self._say, ("fault", f"it has not answered for {patience:.0f} s"))
            alarm.start()
            try:
                return call()
            except Exception as error:
                self._say("fault", str(error) or type(error).__name__)
                if is_last:
                    raise
            finally:
                alarm.cancel()
            self._ended.wait(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _watch(self) -> None:
        os.read(0, 1)
        self._ended.set()
        time.sleep(self._run["lingering"])
        os._exit(1)

    def _say(self, kind: str, text: str) -> None:
        if kind not in self._said:
            self._said.add(kind)
            words = " ".join(text.split())
            with suppress(OSError):  # nobody listens any more
                os.write(self._news, f"{kind} {words}".encode(errors="replace")[:500] + b"\n")


if __name__ == "__main__":
    _Sender(int(sys.argv[1])).run()
