"""Object storage, through fsspec."""

from shardwise.storage.remote.path import RemotePath
from shardwise.storage.remote.requests import StoreError, briefly
