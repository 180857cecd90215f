"""The settings of `shardwise train` that follow the model, the data and the device."""

import math

from shardwise.data.census import Census

DEFAULT_BATCH_SIZE, DEFAULT_SEQ_LEN = 8, 256
_ROW_LENGTHS = {"cpu": (DEFAULT_SEQ_LEN, 4096), "cuda": (2048, 16384)}  # the usual, and the most that is chosen
# Below so many parameters: the rate of a fine-tune, of LoRA, and from scratch.
_RATES = (
    (5e8, 1e-4, 1e-3, 6e-4),
    (3e9, 5e-5, 5e-4, 3e-4),
    (3e10, 2e-5, 2e-4, 1.2e-4),
    (math.inf, 1e-5, 1e-4, 6e-5),
)


def usual_seq_len(censuses: list[Census], device: str) -> int:
    """Long enough to keep every conversation whole."""
    least, most = _ROW_LENGTHS[device]
    inputs = max(census.longest[0] for census in censuses) - 1
    return min(most, max(least, 1 << max(0, inputs - 1).bit_length()))


def usual_batch_size(seq_len: int, device: str) -> int:
    """Where rows were made longer to fit the data, fewer of them, so that a step has as many tokens."""
    return max(1, DEFAULT_BATCH_SIZE * _ROW_LENGTHS[device][0] // max(seq_len, _ROW_LENGTHS[device][0]))


def usual_lr(parameters: int, lora: bool, from_scratch: bool) -> float:
    tuning, adapting, fresh = next(rates for limit, *rates in _RATES if parameters < limit)
    return fresh if from_scratch else adapting if lora else tuning


def usual_eval_every(steps: int, steps_an_epoch: int, held_out_batches: float) -> int:
    """Ten times a run, less often if that would cost over a tenth of the training, but at least once an epoch."""
    return min(steps_an_epoch, max(math.ceil(steps / 10), math.ceil(3 * held_out_batches)))
