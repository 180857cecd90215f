"""BERT and RoBERTa."""

from shardwise.policy.declaration import Policy

MODEL_TYPES = ("bert", "roberta", "xlm-roberta")
POLICY = Policy(blocks="encoder.layer.*")
