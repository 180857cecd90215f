"""Tokens on disk, so that data is tokenized once, and packed once for each length of a row.

A file in the cache is whole once the JSON record beside it is there.
"""

import json
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, astuple, dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from filelock import FileLock

from shardwise.data.census import Census
from shardwise.data.corpus import Corpus
from shardwise.data.encoding import Encoder
from shardwise.data.marks import START, Marked
from shardwise.data.tokenfile import RowLayout, TokenFile, write_token_file
from shardwise.data.workers import tokenize
from shardwise.errors import DataError

ENCODING_VERSION = 2  # goes up when the same data gives other tokens
UNUSED_DAYS = 30
_TOKENS_A_READ = 1 << 18

Begin = Callable[[str, int], Callable[[int], None]]  # starts a stage of so many bytes, and gives its counter


@dataclass(frozen=True)
class Tokenized:
    folder: Path
    census: Census

    @staticmethod
    def of(corpus: Corpus, encoder: Encoder, root: Path, begin: Begin) -> "Tokenized":
        kind = _digest([str(file.path.resolve()) for file in corpus.files], corpus.columns.named, _identity(encoder))
        stats = [(file.name, file.path.stat()) for file in corpus.files]
        stamps = [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats]
        folder = root / f"{kind}-{_digest(stamps)}"

        def write(path: Path) -> dict[str, Any]:
            _evict(root, keep=folder)
            census = Census()
            with path.open("wb") as file:
                for tokens in tokenize(corpus, encoder, census, begin("Tokenizing", corpus.size)):
                    file.write(tokens.tobytes())
            if not census.documents:
                raise corpus.empty()
            return census.to_json()

        return Tokenized(folder, Census.from_json(_cached(folder / "tokens", write)))

    def packed(self, packing: RowLayout, begin: Begin) -> TokenFile:
        def write(path: Path) -> dict[str, Any]:
            parts = self.read(begin("Packing", (self.folder / "tokens").stat().st_size))
            return asdict(write_token_file(parts, packing, path)) | {"path": None}

        path = self.folder / f"rows-{_digest(astuple(packing))}"
        return replace(TokenFile(**_cached(path, write)), path=path)

    def read(self, advance: Callable[[int], None] = lambda _: None) -> Iterator[Marked]:
        """Not mapped, as the pages would count as this process's memory. Only a long text is parted."""
        with (self.folder / "tokens").open("rb") as file:
            rest = np.empty(0, np.uint32)
            while content := file.read(4 * max(_TOKENS_A_READ, self.census.longest[0])):
                advance(len(content))
                tokens = np.concatenate([rest, np.frombuffer(content, np.uint32)])
                cut = np.flatnonzero(tokens & START).max(initial=0) or len(tokens)
                yield tokens[:cut]
                rest = tokens[cut:]
            yield rest


def _cached(path: Path, write: Callable[[Path], dict[str, Any]]) -> dict[str, Any]:
    record, partial = path.with_suffix(".json"), path.with_suffix(".part")
    try:
        path.parent.mkdir(0o700, exist_ok=True)  # tokens are as private as their text
        os.utime(path.parent)
        with FileLock(path.with_suffix(".lock")):
            with suppress(OSError, ValueError, KeyError):
                if (found := json.loads(record.read_bytes()))["bytes"] == path.stat().st_size:
                    return found["content"]
            try:
                content = write(partial)
                with partial.open("rb") as file:
                    os.fsync(file.fileno())
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
            record.write_text(text := json.dumps({"bytes": path.stat().st_size, "content": content}))
            return json.loads(text)["content"]
    except OSError as error:
        raise DataError(
            f"cannot write the tokens to {path.parent}: {error.strerror}. Set SHARDWISE_CACHE to a roomier disk."
        ) from error


def _evict(root: Path, keep: Path) -> None:
    """What nobody has used for long, or for a day if its files have changed since."""
    for folder in root.glob(f"{'[0-9a-f]' * 16}-{'[0-9a-f]' * 16}"):
        days = 1 if folder.name[:16] == keep.name[:16] else UNUSED_DAYS
        with suppress(OSError):
            if time.time() - folder.stat().st_mtime > days * 86400:
                shutil.rmtree(folder)


def _identity(encoder: Encoder) -> list[Any]:
    """All that decides which tokens a row gives."""
    tokenizer = encoder.tokenizer
    rules = (
        tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else [tokenizer.get_vocab(), tokenizer.init_kwargs]
    )
    day = encoder.day if "strftime_now" in str(tokenizer.chat_template) else None
    own = [
        type(tokenizer).__name__,
        tokenizer.chat_template,
        tokenizer.special_tokens_map,
        tokenizer.split_special_tokens,
    ]
    return [rules, own, day, ENCODING_VERSION, version("transformers"), version("tokenizers")]


def _digest(*parts: Any) -> str:
    return xxhash.xxh3_64(json.dumps(parts, default=str, sort_keys=True).encode()).hexdigest()
