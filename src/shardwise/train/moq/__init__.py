"""Training with weights whose precision falls a bit at a time (MoQ). docs/moq.md describes it."""

from shardwise.train.moq.control import MoQ, prepare_moq
from shardwise.train.moq.resuming import resume_moq
