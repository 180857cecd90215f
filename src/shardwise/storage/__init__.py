"""Reading and writing boxes of tensors in files, and finding those files."""

from shardwise.storage.folder import WeightFiles
from shardwise.storage.jsonfile import read_json
from shardwise.storage.safetensors import SafetensorsReader, SafetensorsWriter
from shardwise.storage.tensors import Tensors, TensorSpec
