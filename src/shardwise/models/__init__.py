"""The one answer to "which config, tokenizer, class, weights and adapter does this name mean?"."""

from shardwise.models.classes import build_language_model, language_model_class
from shardwise.models.companions import COMPANION_FILES, Companions
from shardwise.models.provenance import companions_of
from shardwise.models.resolving import resolve
from shardwise.models.source import Adapter, ModelSource
