"""The launcher's flags, and what is wrong with them before any file is read."""

from dataclasses import dataclass
from pathlib import Path

from shardwise.errors import ConfigError

_LOUD, _QUIET = ("debug", "info"), ("warning", "error", "critical")


@dataclass(frozen=True)
class LaunchFlags:
    """As in DeepSpeed, a count of -1 is not given."""

    script: str
    arguments: list[str] | None = None
    num_gpus: int = -1
    num_nodes: int = -1
    hostfile: Path | None = None
    include: str = ""
    exclude: str = ""
    master_addr: str = ""
    master_port: int | None = None
    as_deepspeed: bool = False
    module: bool = False
    no_python: bool = False
    no_local_rank: bool = False
    no_ssh: bool = False
    node_rank: int = -1
    ssh_port: int | None = None
    force_multi: bool = False
    venv_script: str | None = None
    elastic_training: bool = False
    min_elastic_nodes: int = -1
    max_elastic_nodes: int = -1
    max_restarts: int | None = None
    bind_cores_to_rank: bool = False
    bind_core_list: str | None = None
    rank_logs: str | None = None
    quiet: bool = False
    as_json: bool = False
    log_level: str = "info"
    launcher: str = "pdsh"
    launcher_args: str = ""
    autotuning: str = ""
    save_pid: bool = False
    no_ssh_check: bool = False

    @property
    def silent(self) -> bool:
        return self.quiet or self.log_level in _QUIET

    def check(self) -> None:
        self._refuse_what_we_lack()
        if self.log_level not in _LOUD + _QUIET:
            raise ConfigError(f"--log_level is {self.log_level!r}. Use one of {', '.join(_LOUD + _QUIET)}.")
        for name in ("num_gpus", "num_nodes", "min_elastic_nodes", "max_elastic_nodes"):
            if (count := getattr(self, name)) < 1 and count != -1:
                raise ConfigError(f"--{name} is {count}. Give 1 or more, or leave it out.")
        for first, second in _EXCLUSIVE:
            if self._is_given(first) and self._is_given(second):
                raise ConfigError(f"{_spelt(first)} and {_spelt(second)} do not go together. Drop one of them.")
        for name, needed in _NEEDS.items():
            if self._is_given(name) and not self._is_given(needed):
                raise ConfigError(f"{_spelt(name)} has no effect without {_spelt(needed)}. Add that, or drop it.")

    def _is_given(self, name: str) -> bool:
        return getattr(self, name) != getattr(LaunchFlags, name)

    def _refuse_what_we_lack(self) -> None:
        if self.launcher.lower() not in ("pdsh", "ssh"):
            raise ConfigError(
                f"--launcher {self.launcher} is not supported. Leave it out to use ssh, start `shardwise launch` on "
                "each host with --no_ssh, or under Slurm use srun."
            )
        if self.launcher_args:
            raise ConfigError("--launcher_args is not supported. Put ssh's options into ~/.ssh/config.")
        if self.autotuning:
            raise ConfigError("--autotuning is not supported. `shardwise plan` writes a config that fits.")
        if self.save_pid:
            raise ConfigError("--save_pid is not supported. A signal to this command's own process stops the job.")


_EXCLUSIVE = [
    ("include", "exclude"),
    *((slots, count) for slots in ("include", "exclude") for count in ("num_gpus", "num_nodes")),
    ("no_python", "module"),
    ("no_python", "as_deepspeed"),
    *(("no_ssh", name) for name in ("force_multi", "ssh_port", "venv_script")),
]
_NEEDS = {
    "node_rank": "no_ssh",
    "bind_core_list": "bind_cores_to_rank",
    **dict.fromkeys(("min_elastic_nodes", "max_elastic_nodes", "max_restarts"), "elastic_training"),
}


def _spelt(name: str) -> str:
    return "--as-deepspeed" if name == "as_deepspeed" else f"--{name}"
