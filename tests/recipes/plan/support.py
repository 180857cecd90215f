import json

from typer.testing import CliRunner

from shardwise.cli.app import app


def invoke(*arguments):
    return CliRunner().invoke(app, ["plan", *map(str, arguments)], catch_exceptions=False)


def plan(*arguments, status=0):
    done = invoke(*arguments, "--json")
    assert done.exit_code == status, done.output
    return json.loads(done.stdout)
