import random
from types import SimpleNamespace

from shardwise.storage.remote import reading


def test_any_sequence_of_reads_gives_the_objects_bytes_and_fetches_little_else(monkeypatch):
    monkeypatch.setattr(reading, "_REQUEST_BYTES", 100)
    rng, fetched = random.Random(0), []
    content = rng.randbytes(5000)

    def read_range(start, stop):
        assert 0 <= start < stop <= len(content)
        fetched.append(stop - start)
        return content[start:stop]

    reader = reading.RangeReader(SimpleNamespace(lstat=lambda: {"size": len(content)}, read_range=read_range))
    offset = wanted = 0
    for _ in range(2000):
        offset = rng.choice([offset] * 6 + [offset + rng.randrange(20), rng.randrange(5000)]) % 5000
        memory = bytearray(min(rng.choice([0, 1, 7, 30, 100, 350]), 5000 - offset))
        reader.read_into(offset, memoryview(memory))
        assert memory == content[offset : offset + len(memory)]
        offset, wanted = offset + len(memory), wanted + len(memory)
    assert sum(fetched) < 1.5 * wanted

    fetched.clear()
    for offset in range(0, 5000, 5):
        reader.read_into(offset, memoryview(bytearray(5)))
    assert len(fetched) < 70
