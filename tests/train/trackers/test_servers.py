"""W&B and MLflow through their real clients. All that they can reach is on this machine, and the test's own."""

import gzip
import json
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest

from shardwise.errors import ConfigError
from shardwise.train.trackers import Trackers, check_trackers, remote


def needs(name):
    try:
        check_trackers([name])
    except ConfigError:
        pytest.skip(f"needs {name}")


@pytest.fixture(autouse=True)
def port(tmp_path, monkeypatch):
    """Every address that a client knows leads here. It refuses connections, or with `listen()` never answers."""
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{server.getsockname()[1]}"
        for name in list(os.environ):
            if name.upper().startswith(("WANDB_", "MLFLOW_", "OTEL_", "DATABRICKS_")) or name.lower().endswith(
                "_proxy"
            ):
                monkeypatch.delenv(name)
        addresses = "WANDB_BASE_URL WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL HTTP_PROXY HTTPS_PROXY"
        switches = "WANDB_X_DISABLE_STATS WANDB_X_DISABLE_MACHINE_INFO MLFLOW_DISABLE_TELEMETRY DO_NOT_TRACK"
        folders = "HOME WANDB_CONFIG_DIR WANDB_CACHE_DIR WANDB_DATA_DIR"
        for names, value in ((addresses, url), (switches, "true"), (folders, str(tmp_path))):
            for name in names.split():
                monkeypatch.setenv(name, value)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        monkeypatch.setattr(remote, "CLOSING", 60)  # a busy machine takes its time to import a client
        yield server


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def until_warned(trackers, caplog):
    until(lambda: trackers.log(1, {}) or caplog.messages)


def senders():
    return [child for child in psutil.Process().children() if is_alive(child) and "sender.py" in str(child.cmdline())]


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def mlflow_runs(store):
    """Read in another process, so that no test finds the client imported."""
    program = """if True:
        import json, sys, mlflow
        client = mlflow.MlflowClient(sys.argv[1])
        for run in client.search_runs([client.get_experiment_by_name("shardwise").experiment_id]):
            history = lambda tag: [[at.step, at.value] for at in client.get_metric_history(run.info.run_id, tag)]
            print(json.dumps([run.info.status, run.data.params, {tag: history(tag) for tag in run.data.metrics}]))
    """
    variables = os.environ | {"MLFLOW_ALLOW_FILE_STORE": "true"}
    lines = subprocess.check_output([sys.executable, "-c", program, store.as_uri()], env=variables).splitlines()
    return [json.loads(line) for line in lines]


def test_a_resumed_run_goes_on_in_the_same_mlflow_run(tmp_path, caplog):
    needs("mlflow")
    settings = {"lr": 0.1, "config": {"a=b": [1]}, "checkpoints": "s3://me:secret@bucket/run"}
    with closing(Trackers(["mlflow"], tmp_path, "it's", settings, 0)) as trackers:
        trackers.log(1, {"train/loss": 3})
        trackers.log(1, {"eval/loss (all)": 4})
    trackers = Trackers(["mlflow"], tmp_path, "it's", settings | {"lr": 0.2}, 1)
    trackers.log(2, {"train/loss": 2})
    trackers.close(failed=True)
    params = {"lr": "0.1", "from_step_2.lr": "0.2", "config.a_b": "[1]", "checkpoints": "s3://bucket/run"}
    curves = {"train/loss": [[1, 3], [2, 2]], "eval/loss _all_": [[1, 4]]}
    assert (mlflow_runs(tmp_path / "mlruns"), caplog.messages) == ([["FAILED", params, curves]], [])


def test_mlflow_catches_up_when_its_store_returns(tmp_path, caplog):
    needs("mlflow")
    (tmp_path / "mlruns").write_text("in the way")
    with closing(Trackers(["mlflow"], tmp_path, "run", {}, 0)) as trackers:
        for step in range(1, 1501):  # more than is held at a time
            trackers.log(step, {"train/loss": step})
        until_warned(trackers, caplog)
        (tmp_path / "mlruns").unlink()
    curves = {"train/loss": [[step, step] for step in range(1, 1501)]}
    assert (mlflow_runs(tmp_path / "mlruns"), len(caplog.messages)) == ([["FINISHED", {}, curves]], 1)


def wandb_records(path):
    """Those of an offline run's file that is within one block, each behind a checksum, its length and its kind."""
    from wandb.proto.wandb_internal_pb2 import Record

    rest = path.read_bytes()[7:]
    while size := int.from_bytes(rest[4:6], "little"):
        yield Record.FromString(rest[7 : 7 + size])
        rest = rest[7 + size :]


def test_wandb_offline(tmp_path, monkeypatch, caplog):
    needs("wandb")
    monkeypatch.setenv("WANDB_MODE", "offline")
    with closing(Trackers(["wandb"], tmp_path, "abc", {"lr": 0.1}, 4)) as trackers:
        trackers.log(5, {"train/loss": 3})
        trackers.log(5, {"eval/loss": 4})
    (path,) = tmp_path.glob("wandb/offline-*/*.wandb")
    records = list(wandb_records(path))
    (run,) = (record.run for record in records if record.HasField("run"))
    assert (run.run_id, run.project) == ("abc", "shardwise")
    assert {item.key: item.value_json for item in run.config.update}["lr"] == "0.1"
    rows = [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in r.history.item} for r in records]
    rows = [{key: value for key, value in row.items() if key[0] != "_"} for row in rows if row]
    assert rows == [{"train/loss": 3, "step": 5}, {"eval/loss": 4, "step": 5}]
    assert ([record.exit.exit_code for record in records if record.HasField("exit")], caplog.messages) == ([0], [])


class WandbServer(BaseHTTPRequestHandler):
    """The least of W&B's API with which its client begins a run, and streams rows."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        asked = json.loads(gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body)
        self.server.rows += map(json.loads, asked.get("files", {}).get("wandb-history.jsonl", {}).get("content", ()))
        project = {"name": "shardwise", "entity": {"name": "me"}}
        run = {"id": "1", "name": "run", "displayName": "run", "project": project}
        data = {"viewer": {"id": "1", "entity": "me"}, "upsertBucket": {"bucket": run, "inserted": True}}
        data["model"] = {**project, "id": "1", "bucket": None}  # no such run yet
        data["createRunFiles"] = {"runID": "1", "uploadHeaders": [], "files": []}
        reply = json.dumps({"data": data}).encode()
        self.send_response(401 if self.server.refuses else 200)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)


def test_wandb_catches_up_when_its_server_returns(tmp_path, monkeypatch, caplog):
    needs("wandb")
    with ThreadingHTTPServer(("127.0.0.1", 0), WandbServer) as server:
        server.rows, server.refuses = [], True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        with closing(Trackers(["wandb"], tmp_path, "run", {}, 0)) as trackers:
            trackers.log(1, {"train/loss": 3})
            until_warned(trackers, caplog)
            server.refuses = False
            trackers.log(2, {"train/loss": 2})
        server.shutdown()
    assert [(row["step"], row["train/loss"]) for row in server.rows if "train/loss" in row] == [(1, 3), (2, 2)]
    warning, link = caplog.messages
    assert (warning.startswith("Warning"), link.endswith("/me/shardwise/runs/run")) == (True, True)


@pytest.mark.parametrize("hangs", [pytest.param(False, marks=pytest.mark.exhaustive), True])
def test_servers_that_are_down_cost_a_warning_each(tmp_path, port, monkeypatch, caplog, hangs):
    needs("wandb")
    needs("mlflow")
    if hangs:
        port.listen()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", os.environ["WANDB_BASE_URL"].replace("://", "://me:secret@"))
    for name, seconds in {"PATIENCE": 3, "CLOSING": 0.2, "LINGERING": 1}.items():
        monkeypatch.setattr(remote, name, seconds)
    trackers = Trackers(["wandb", "mlflow", "csv"], tmp_path, "run", {}, 0)
    until(lambda: trackers.log(1, {}) or len(caplog.messages) == 2)
    family = [process for sender in senders() for process in (sender, *sender.children(recursive=True))]
    began = time.monotonic()
    for step in range(2, 2001):  # more than a pipe would take
        trackers.log(step, {"train/loss": step})
    trackers.close()
    assert time.monotonic() - began < 5
    assert sorted(text.split()[3] for text in caplog.messages) == ["mlflow", "wandb"]
    assert "secret" not in caplog.text
    assert (tmp_path / "metrics.csv").read_text().count("\n") == 2001
    assert len(family) >= 2
    until(lambda: not any(map(is_alive, family)))


def test_mlflows_own_words_tell_why_it_is_down(tmp_path, monkeypatch, caplog):
    needs("mlflow")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", os.environ["WANDB_BASE_URL"].replace("://", "://me:secret@"))
    with closing(Trackers(["mlflow"], tmp_path, "run", {}, 0)) as trackers:
        trackers.log(1, {"train/loss": 1})
    (text,) = caplog.messages
    assert ("API request to http://127.0.0.1" in text, "secret" in text, senders()) == (True, False, [])


@pytest.mark.parametrize(
    ("client", "words"),
    [
        ("raise RuntimeError('broken')", "is not taking the run: broken"),
        ("import os; os._exit(3)", "has ended with status 3"),
        ("from unittest.mock import Mock; Settings = teardown = init = Mock(); init().log = abs", "bad operand"),
    ],
)
def test_a_client_that_breaks_is_said_once(tmp_path, monkeypatch, caplog, client, words):
    (tmp_path / "wandb.py").write_text(client)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)
    with closing(Trackers(["wandb"], tmp_path, "run", {}, 0)) as trackers:
        until_warned(trackers, caplog)
        trackers.log(2, {"train/loss": 1})
    assert ([words in text for text in caplog.messages], senders()) == ([True], [])
