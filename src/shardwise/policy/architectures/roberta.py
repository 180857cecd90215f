"""RoBERTa and XLM-RoBERTa, whose blocks are BERT's."""

from dataclasses import replace

from shardwise.policy.architectures import bert
from shardwise.policy.file_names import FileNames

MODEL_TYPES = ("roberta", "xlm-roberta")
POLICY = replace(bert.POLICY, file_names=FileNames(prefixes=["roberta"]))
