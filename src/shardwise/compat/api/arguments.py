"""The flags that DeepSpeed's scripts take."""

from argparse import ArgumentParser

DEEPSPEED_ENVIRONMENT_NAME = ".deepspeed_env"


def add_config_arguments(parser: ArgumentParser) -> ArgumentParser:
    """Adds `--deepspeed` and `--deepspeed_config`, which `initialize(args=...)` reads, with their old spellings."""
    group = parser.add_argument_group("DeepSpeed")
    group.add_argument("--deepspeed", "--deepscale", action="store_true", help="a switch for the script's own use")
    group.add_argument("--deepspeed_config", "--deepscale_config", metavar="FILE", help="the training config")
    return parser
