"""The exceptions. Every message gives the cause and the remedy."""


class ShardwiseError(Exception):
    """Base of every error that shardwise raises on purpose."""


class ConfigError(ShardwiseError, ValueError):
    """A setting or an argument is wrong, or asks for something that shardwise does not do."""


class ModelError(ShardwiseError):
    """A model or its weights cannot be found, read, built or written."""


class CheckpointError(ShardwiseError):
    """A checkpoint cannot be written, is missing or damaged, or belongs to another model."""


class DataError(ShardwiseError):
    """A data file is missing, empty or malformed."""


class UsageError(ShardwiseError, RuntimeError):
    """A call was made at a moment, or on an object, where it cannot give a right result."""


class RankError(ShardwiseError, RuntimeError):
    """Another rank died, failed, did not arrive in time, or made a different collective call."""
