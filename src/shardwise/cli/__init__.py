"""The `shardwise` command. Nothing here imports torch until a job starts, so help and mistakes answer at once."""


def main() -> None:
    from shardwise.cli.app import app

    app(prog_name="shardwise")
