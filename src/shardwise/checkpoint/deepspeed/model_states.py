"""The `*_model_states.pt` files: names, ties, buffers, frozen weights, counters and the client's state."""

import logging
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from shardwise.checkpoint.contents import Key, RankState
from shardwise.checkpoint.deepspeed.flat import Dealt, Unsplit, piece_size
from shardwise.checkpoint.deepspeed.folders import MODEL_FILE, rank_model_file, require
from shardwise.checkpoint.deepspeed.plain import Plain
from shardwise.checkpoint.deepspeed.reader import DeepSpeedCheckpoint, interpreting
from shardwise.checkpoint.state_dict import EXTRA_STATE
from shardwise.errors import CheckpointError
from shardwise.layout import Shape
from shardwise.storage.inert import TensorView
from shardwise.storage.torchfile import StoredTensor, TorchFile

# DeepSpeed merges `client_state` into the same dictionary, so the client's keys are all the others.
_OWN_KEYS = frozenset(
    {
        *("module", "buffer_names", "param_shapes", "shared_params", "frozen_param_shapes", "frozen_param_fragments"),
        *("optimizer", "lr_scheduler", "data_sampler", "random_ltd", "skipped_steps", "global_steps", "global_samples"),
        *("dp_world_size", "mp_world_size", "checkpoint_parallel_dimensions", "universal_checkpoint_info"),
        *("sparse_tensor_module_names", "csr_tensor_module_names", "ds_config", "ds_version"),
        "ds_autoep_layers",
    }
)
_PRECISIONS = {torch.float16: "fp16", torch.bfloat16: "bf16"}
logger = logging.getLogger("shardwise")


def own_keys(names: Iterable[str], has_experts: bool = False) -> frozenset[str]:
    """For a model with tensors of these names. A dense one's `num_experts` is the client's."""
    return _OWN_KEYS | {"num_experts"} if has_experts or any("deepspeed_moe." in name for name in names) else _OWN_KEYS


class ModelStates:
    """Rank 0's file. At stage 3 (`per_rank`) each rank has one, and `module` has only placeholders for weights."""

    def __init__(self, checkpoint: DeepSpeedCheckpoint) -> None:
        self._checkpoint, folder = checkpoint, checkpoint.path
        self.per_rank = not (folder / MODEL_FILE).exists() and any(folder.glob("zero_pp_rank_*_model_states.pt"))
        (path,) = require(folder, [rank_model_file(0) if self.per_rank else MODEL_FILE], "it describes the model")
        with interpreting(path):
            self.file = checkpoint.file(path)
            self.entries: dict[str, Any] = self.file.content
            self.config = self.entries["ds_config"] if isinstance(self.entries.get("ds_config"), dict) else {}
            self.module: dict[str, TensorView] = {}
            for name, value in (self.entries["module"] or {}).items():
                owner, _, last = name.rpartition(".")
                if last == EXTRA_STATE:
                    checkpoint.run.extra_state[owner] = Plain(self.file)(value)
                elif isinstance(value, TensorView):
                    self.module[name] = value
            has_experts = "ds_autoep_layers" in self.entries or any(folder.glob(f"layer_*_expert_*_{MODEL_FILE}"))
            self.own_keys = own_keys(self.module, has_experts)
            self.buffer_names = set(self.entries.get("buffer_names") or ())
            self.flat_shapes = [_shapes(shapes) for shapes in self.entries.get("param_shapes") or ()]
            self.trained = {name: shape for shapes in self.flat_shapes for name, shape in shapes.items()}
            self.frozen_shapes = _shapes(self.entries.get("frozen_param_shapes") or {})
            self.ties = self._find_ties()
            self._describe_run()

    def setting(self, block: str, key: str) -> Any:
        section = self.config.get(block)
        return section.get(key) if isinstance(section, dict) else None

    def rank_files(self, ranks: int) -> list[TorchFile]:
        names = [rank_model_file(rank) for rank in range(ranks)]
        paths = require(self._checkpoint.path, names, f"it was saved by {ranks} ranks")
        return [self._checkpoint.file(path) for path in paths]

    def add_the_rest(self, weights: bool = True) -> None:
        """Buffers and, if `weights`, the weights that no optimizer holds. Then puts all in the model's order."""
        checkpoint, run = self._checkpoint, self._checkpoint.run
        for name in self.module | self.frozen_shapes:
            key = Key("buffer" if name in self.buffer_names else "weight", name)
            if name in self.ties or key in checkpoint.tensors:
                continue
            if key.kind == "weight":
                run.frozen.append(name)
            if key.kind == "buffer" or (weights and not self.per_rank and name in self.module):
                tensor = self.file.locate(self.module[name])
                checkpoint.add(key, tensor.shape, Unsplit(tensor))
            elif weights and self.per_rank and name in self.frozen_shapes:
                checkpoint.add(key, self.frozen_shapes[name], Dealt(self._fragments(name), 0))
            else:
                run.excluded.append(name)
        run.ties = self.ties
        places = {name: index for index, name in enumerate(self.module)}
        run.frozen.sort(key=lambda name: places.get(name, len(places)))
        order = sorted(checkpoint.tensors, key=lambda key: (key.kind == "state", places.get(key.name, len(places))))
        checkpoint.tensors = {key: checkpoint.tensors[key] for key in order}

    def _fragments(self, name: str) -> list[StoredTensor]:
        ranks, fragments = self.entries["dp_world_size"], []
        for file in self.rank_files(ranks):
            with interpreting(file.path):
                fragment = flat_buffer(file, file.content["frozen_param_fragments"][name])
            if fragment.shape != (piece_size(self.frozen_shapes[name], ranks),):
                raise CheckpointError(
                    f"{file.path} holds {math.prod(fragment.shape)} values of the frozen {name}, which is not one "
                    f"of {ranks} equal pieces of {self.frozen_shapes[name]}. Use files from one and the same save."
                )
            fragments.append(fragment)
        return fragments

    def _find_ties(self) -> dict[str, str]:
        ties = dict(self.entries.get("shared_params") or {})
        # Stage 0 and early releases list no ties, and none lists those of buffers. But tied tensors share their values.
        first_names: dict[TensorView, str] = {}
        for name, view in self.module.items():
            if math.prod(view.shape) and name not in ties and first_names.setdefault(view, name) != name:
                ties[name] = first_names[view]
        # The name under which the optimizer holds a weight leads, whichever comes first in the model.
        leaders = {first: alias for alias, first in ties.items() if alias in self.trained and first not in self.trained}
        ties = {alias: leaders.get(first, first) for alias, first in ties.items()} | leaders
        return {alias: first for alias, first in ties.items() if alias not in self.trained}

    def _describe_run(self) -> None:
        run, entries = self._checkpoint.run, self.entries
        run.global_steps, run.skipped_steps = int(entries["global_steps"]), int(entries.get("skipped_steps") or 0)
        run.global_samples = int(entries.get("global_samples") or 0)
        run.data_size, run.tensor_size = entries.get("dp_world_size"), entries.get("mp_world_size")
        dtypes = {view.dtype for name, view in self.module.items() if name not in self.buffer_names}
        run.precision = next((name for dtype, name in _PRECISIONS.items() if dtype in dtypes), "fp32")
        run.scheduler = Plain(self.file)(entries.get("lr_scheduler"))
        run.scheduler_class = self.setting("scheduler", "type")
        if run.scheduler is None:
            run.scheduler = self._trainer_scheduler(self._checkpoint.path.parent)
        run.client_state, foreign = _client_state(self.file, self.own_keys)
        if foreign:
            logger.warning(
                "The client_state in %s has objects of %s. Building them could run code, so each is given as a "
                "dictionary of its class, arguments and state.",
                self.file.path,
                ", ".join(sorted(foreign)),
            )

    def _trainer_scheduler(self, folder: Path) -> Any:
        """Hugging Face's Trainer steps its own schedules, and saves them beside DeepSpeed's folder."""
        path = folder / "scheduler.pt"
        if not path.is_file() or not (folder / "trainer_state.json").is_file():
            return None
        with interpreting(path):
            file = self._checkpoint.file(path)
            return dict(Plain(file)(file.content))


class RankStates(Sequence[RankState]):
    """At stage 3 every rank saves its own buffers and client state. A file is read when its rank is asked for."""

    def __init__(self, files: list[TorchFile], model: ModelStates) -> None:
        self._files, self._model = files, model

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, rank: Any) -> Any:
        file, model = self._files[rank], self._model
        if file is model.file:
            return RankState()
        with interpreting(file.path):
            names = model.buffer_names.intersection(model.module).difference(model.ties)
            own = ((name, file.locate(file.content["module"][name]).read()) for name in sorted(names))
            buffers = {
                name: value for name, value in own if not value.equal(model.file.locate(model.module[name]).read())
            }
            return RankState(client_state=_client_state(file, model.own_keys)[0], buffers=buffers)


def flat_buffer(file: TorchFile, view: TensorView) -> StoredTensor:
    tensor = file.locate(view)
    if len(tensor.shape) != 1 or not tensor.is_contiguous:
        raise ValueError(f"a flat buffer has the shape {tensor.shape}")
    return tensor


def _client_state(file: TorchFile, own: frozenset[str]) -> tuple[dict[str, Any], set[str]]:
    plain = Plain(file)
    return plain({key: value for key, value in file.content.items() if key not in own}), plain.foreign


def _shapes(shapes: Any) -> dict[str, Shape]:
    for name, shape in shapes.items():
        if not isinstance(name, str) or not all(type(size) is int and size >= 0 for size in shape):
            raise ValueError(f"{name!r} has the shape {shape!r}")
    return {name: tuple(shape) for name, shape in shapes.items()}
