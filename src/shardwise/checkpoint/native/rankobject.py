"""A rank's file in object storage, where it is written front to back and read by ranges."""

import json
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import torch
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from shardwise.checkpoint.native.rankfile import CHECKSUMS, FileRecord, RankFile, unreadable
from shardwise.layout import Shape
from shardwise.storage import TensorSpec
from shardwise.storage.remote import RemotePath
from shardwise.storage.remote.reading import BATCH_BYTES, RangeReader
from shardwise.storage.safetensors import header_of, stored_bytes, widest_first

_PADDING = "padding"


def upload_rank_file(
    path: RemotePath, specs: Mapping[str, TensorSpec], fetch: Callable[[str], torch.Tensor], chunk_bytes: int
) -> FileRecord:
    """The checksums are known last, so here they lie last, after what it takes to align them."""
    specs = widest_first(specs)
    padding = torch.zeros(-sum(spec.nbytes for spec in specs.values()) % 8, dtype=torch.uint8, device="cpu")
    if len(padding):
        specs[_PADDING] = TensorSpec.of(padding)
    count = sum(-(-spec.nbytes // chunk_bytes) for spec in specs.values())
    head = header_of(specs | {CHECKSUMS: TensorSpec((count,), torch.uint64)}, {"format": "pt"})
    sums = np.empty(count, dtype="<u8")

    def pieces() -> Iterator[memoryview]:
        yield memoryview(head)
        index = 0
        for name, spec in specs.items():
            memory = stored_bytes(name, padding if name == _PADDING else fetch(name), spec)
            for at in range(0, len(memory), chunk_bytes):
                sums[index], index = xxh3_64_intdigest(memory[at : at + chunk_bytes]), index + 1
            yield memory
        yield memoryview(sums.tobytes())

    size = len(head) + sum(spec.nbytes for spec in specs.values()) + sums.nbytes
    path.upload(size, pieces)
    return FileRecord(path.name, size, xxh3_64_hexdigest(head + sums.tobytes()))


class RankObject(RankFile):
    _bytes_a_call = BATCH_BYTES
    _object: RangeReader

    def close(self) -> None:
        self._object.close()

    def _open(self) -> int:
        assert isinstance(self.path, RemotePath)
        try:
            self._object = RangeReader(self.path)
        except FileNotFoundError as error:
            raise unreadable(self.path, error) from error
        return self._object.size

    def _entries(self, header: bytes | bytearray) -> list[tuple[str, str, Shape]]:
        """The safetensors package opens only files. What passes here must still match the manifest's digest."""
        try:
            tensors = {name: each for name, each in json.loads(header).items() if name != "__metadata__"}
            names = sorted(tensors, key=lambda name: tensors[name]["data_offsets"])
            entries = [(name, str(tensors[name]["dtype"]), tuple(tensors[name]["shape"])) for name in names]
            if all(type(size) is int and size >= 0 for *_, shape in entries for size in shape):
                return entries
        except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
            pass
        raise self._damaged("its header is not as it was written")

    def _read_exactly(self, offset: int, memory: memoryview) -> None:
        if offset + len(memory) > self._object.size:
            raise self._damaged(f"it is truncated before byte {offset + len(memory)}")
        try:
            self._object.read_into(offset, memory)
        except FileNotFoundError as error:
            raise unreadable(self.path, error) from error
