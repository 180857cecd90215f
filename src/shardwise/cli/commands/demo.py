"""shardwise demo"""

from pathlib import Path
from typing import Annotated, Any

from shardwise.cli.commands.train import summarize
from shardwise.cli.options import Json, option


def demo(
    out: Annotated[Path | None, option("DIR", "Keep the run, the quantized model and its picture here.")] = None,
    as_json: Json = False,
) -> None:
    """The whole life of a small real model, with no file to bring.

    Downloads SmolLM2-135M (270 MB), trains it on two ranks on the Python reference that comes with the interpreter,
    resumes on one rank, quantizes it by curvature and generates text. It takes about three minutes on two CPU cores,
    and 4 GB of disk while it runs.

    \b
    Example:
      shardwise demo
    """
    from shardwise.cli.execute import execute
    from shardwise.launch.local import launch, usable_gpus
    from shardwise.recipes.demo import DemoRequest

    execute(DemoRequest(launch, 1 if usable_gpus() == 1 else 2, out and out.expanduser()), None, as_json, _summarize)


def _summarize(result: dict[str, Any]) -> str:
    parts = [result["table"], summarize(result)]
    if result["path"]:
        parts[-1] += f"\nThe quantized one is in {result['path']}, and its picture is {result['picture']}"
    parts += [f"The tuned and quantized model writes:\n\n{result['prompt']}{result['text'].rstrip()}"]
    parts += ["Next, your own text: shardwise train HuggingFaceTB/SmolLM2-135M --data FILE --out run --ranks 2"]
    return "\n\n".join(parts)
