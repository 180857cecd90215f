"""RoBERTa and XLM-RoBERTa, whose blocks are BERT's."""

from dataclasses import replace

from shardwise.policy.architectures.encoders import bert
from shardwise.policy.declaration import FileNames

MODEL_TYPES = ("roberta", "xlm-roberta")
POLICY = replace(bert.POLICY, file_names=FileNames(prefixes=["roberta"]))
