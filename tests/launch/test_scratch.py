import os
import signal
import subprocess
import sys
import tempfile

from shardwise.cli.execute import execute

JOB = """
import sys
from shardwise.cli.execute import execute

class Request:
    def prepare(self, ranks, scratch, report):
        (scratch / "tokens").write_text("many")
        print(scratch.name, flush=True)
        sys.stdin.read()

execute(Request(), None, False, str, alone=True)
"""


class Nothing:
    def prepare(self, ranks, scratch, report):
        return lambda report: {}


def test_the_next_job_removes_the_temporary_folder_of_a_killed_one_and_no_other(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (tmp_path / "shardwise-job-notes").mkdir()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", JOB], env=os.environ | {"TMPDIR": str(tmp_path)}, **pipes) as job:
        tokens = tmp_path / job.stdout.readline().strip() / "tokens"
        execute(Nothing(), None, False, str, alone=True)
        assert tokens.exists()
        job.kill()
    assert (job.returncode, tokens.exists()) == (-signal.SIGKILL, True)
    execute(Nothing(), None, False, str, alone=True)
    assert os.listdir(tmp_path) == ["shardwise-job-notes"]
