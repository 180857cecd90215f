"""shardwise demo"""

from typing import Any

from shardwise.cli.options import Json
from shardwise.cli.train import summarize


def demo(as_json: Json = False) -> None:
    """Fine-tune a small real model on two ranks, with no file to bring.

    Downloads SmolLM2-135M (270 MB), trains it at ZeRO stage 3 on the Python reference that comes with the
    interpreter, and prints a sample of its writing. It takes about two minutes on two CPU cores, and keeps no files.

    \b
    Example:
      shardwise demo
    """
    from shardwise.cli.execute import execute
    from shardwise.cli.launcher import usable_gpus
    from shardwise.recipes.demo import DemoRequest

    execute(DemoRequest(), 1 if usable_gpus() == 1 else 2, as_json, _summarize)


def _summarize(result: dict[str, Any]) -> str:
    return (
        f"{summarize(result)}\n\nThe tuned model writes:\n\n{result['sample'].strip()}\n\n"
        "Next, your own text: shardwise train HuggingFaceTB/SmolLM2-135M --data FILE --out run --ranks 2"
    )
