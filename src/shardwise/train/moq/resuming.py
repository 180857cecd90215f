"""Takes a checkpoint's quantization schedule over, whatever the config of today says."""

from contextlib import ExitStack

from shardwise.checkpoint.contents import Checkpoint
from shardwise.errors import CheckpointError
from shardwise.train.moq.control import MoQ


def resume_moq(moq: MoQ | None, checkpoint: Checkpoint, module_only: bool, undo: ExitStack) -> list[str]:
    """Before the weights are written. Returns what the user should know."""
    run, path = checkpoint.run, checkpoint.path
    if moq is None:
        unrounded = f"{path} is from a MoQ run, and this config has no MoQ. The model gets the unrounded weights."
        return [unrounded] if run.holds_unrounded_weights else []
    if module_only:
        own = f"The MoQ schedule in {path} was not loaded, so its weights are rounded by this engine's own."
        return [own] if run.holds_unrounded_weights else []
    undo.callback(moq.schedule.load_state_dict, moq.schedule.state_dict())
    if run.moq is None:
        moq.schedule.restart(updates := run.global_steps - run.skipped_steps)
        when = "now" if updates >= moq.settings.offset else f"after update {moq.settings.offset}"
        return [f"{path} has no MoQ schedule. It begins {when}, at the start widths."]
    try:
        changes = moq.schedule.load_state_dict(run.moq)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise CheckpointError(
            f"The MoQ schedule in {path} cannot be read ({error!r}). Pass load_module_only=True to leave it out."
        ) from error
    if not changes:
        return []
    return [
        f"The MoQ config is not the one that {path} was saved with: {'; '.join(changes)}. Each weight goes on from "
        "the width that it had reached, within its new start and target."
    ]
