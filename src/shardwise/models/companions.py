"""The files that go with a model's weights: its tokenizer, chat templates, processor and generation config."""

import json
import logging
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from shardwise.errors import ModelError
from shardwise.models.configs import CONFIG, first_line, parse_config
from shardwise.storage import read_json
from shardwise.storage.durable import writing

# No pattern begins with a star, which on the hub would match in sub-folders too. Nor may one fit a user's other files,
# such as a vocab.py: what matches is copied along with a model, and removed along with one.
_VOCABULARIES = (
    *("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model", "sentencepiece*.model"),
    *("spm*.model", "tiktoken.model", "tekken.json", "source.spm", "prophetnet.tokenizer"),
)
_TEMPLATES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja")
_TOKENIZER = (
    *_VOCABULARIES,
    *("tokenizer_config.json", "tokenizer.model.v*", "special_tokens_map.json", "added_tokens.json", "merges.txt"),
    *("bpe.codes", "dict.txt", "emoji.json", "entity_vocab.json", "normalizer.json", "byte_maps.json"),
    *("word_shape.json", "word_pronunciation.json", "target.spm", "target_vocab.json", "vocab-???.json"),
    *_TEMPLATES,
)
_PROCESSOR = (
    *("processor_config.json", "preprocessor_config.json"),
    *("video_preprocessor_config.json", "audio_tokenizer_config.json"),
)
_LEGACY = {"special_tokens_map.json", "added_tokens.json"}
GENERATION_CONFIG = "generation_config.json"
COMPANION_FILES = (*_TOKENIZER, *_PROCESSOR, GENERATION_CONFIG)
_STDOUT = 1
_lock = threading.RLock()


@dataclass(frozen=True)
class Tuning:
    """What a fine-tune changes in them. Making the change again changes nothing."""

    chat_template: str | None = None
    added_tokens: Sequence[str] = ()
    stop_ids: Sequence[int] = ()  # the tokens that ended the replies in its data
    visible_tokens: Sequence[str] = ()  # those of the added ones that are not special, and so are decoded

    def apply_to(self, tokenizer: Any) -> Any:
        if self.chat_template is not None:
            tokenizer.chat_template = self.chat_template
        from tokenizers import AddedToken

        for token in self.added_tokens:
            is_special = token not in self.visible_tokens
            tokenizer.add_tokens([AddedToken(token, special=is_special, normalized=False)], special_tokens=is_special)
        return tokenizer


@dataclass(frozen=True)
class Companions:
    """Each kind of file comes from the first of `folders` that has it, as from an adapter's before its base's."""

    name: str  # what messages call the model
    folders: tuple[Path, ...] = ()
    tuning: Tuning = Tuning()

    @property
    def tokenizer_folder(self) -> Path | None:
        # A tokenizer of bytes, such as ByT5's, has no vocabulary.
        return self._holder(_VOCABULARIES) or self._holder(("tokenizer_config.json",))

    @property
    def has_tokenizer(self) -> bool:
        return self.tokenizer_folder is not None

    def tokenizer(self) -> Any:
        folder = self.tokenizer_folder
        tokenizer = None if folder is None else self._read_tokenizer(folder)
        # With no vocabulary to read, transformers makes up a tokenizer of special tokens alone.
        if tokenizer is None or len(tokenizer) <= len(tokenizer.added_tokens_decoder):
            raise ModelError(f"{self.name} has no tokenizer. Save one there with tokenizer.save_pretrained().")
        return self.tuning.apply_to(tokenizer)

    def files(self) -> dict[str, Path]:
        """By their names in a folder."""
        kinds = {
            _TOKENIZER: self.tokenizer_folder,
            _PROCESSOR: self._holder(_PROCESSOR),
            (GENERATION_CONFIG,): self._holder((GENERATION_CONFIG,)),
        }
        return {
            path.relative_to(folder).as_posix(): path
            for patterns, folder in kinds.items()
            if folder is not None
            for path in _matching(folder, patterns)
        }

    def copy_to(self, folder: Path) -> None:
        """A generation config that is there already stays: it is the model's own, which a script may have changed."""
        files = self.files()
        with writing(folder):
            for name, path in files.items():
                if name != GENERATION_CONFIG or not (folder / name).exists():
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(path, folder / name)
            if legacy := files.keys() & _LEGACY:
                self._fold_in(legacy, folder)
            if self.has_tokenizer:
                self._write_tuning(folder)

    def _write_tuning(self, folder: Path) -> None:
        if self.tuning.chat_template is not None:
            for path in _matching(folder, _TEMPLATES):
                path.unlink()
        if self.tuning.chat_template is not None or self.tuning.added_tokens:
            self.tokenizer().save_pretrained(folder)
        if self.tuning.stop_ids:
            config = read_json(path) if (path := folder / GENERATION_CONFIG).is_file() else {}
            own = config.get("eos_token_id", self.tokenizer().eos_token_id)
            own = own if isinstance(own, list) else [own] * (own is not None)
            if new := [token for token in self.tuning.stop_ids if token not in own]:
                config.pop("_from_model_config", None)  # or transformers would trust config.json more
                path.write_text(json.dumps(config | {"eos_token_id": own + new}, indent=2) + "\n", encoding="utf-8")

    def _fold_in(self, legacy: set[str], folder: Path) -> None:
        """transformers no longer writes these files, but they would override a tokenizer that is saved there later."""
        with suppress(ModelError):  # one that it cannot read stays as it is
            config = folder / "tokenizer_config.json"
            is_complete = config.is_file() and "added_tokens_decoder" in read_json(config)
            tokenizer = None if is_complete else self.tokenizer()
            for name in legacy:
                (folder / name).unlink()
            if tokenizer is not None:
                tokenizer.save_pretrained(folder)

    def _holder(self, patterns: tuple[str, ...]) -> Path | None:
        return next((folder for folder in self.folders if _matching(folder, patterns)), None)

    def _read_tokenizer(self, folder: Path) -> Any:
        import transformers

        try:
            with _printing_as_warnings():
                return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # transformers and tokenizers raise many kinds, bare Exception among them
            # It reads the model's config too, whose faults are not the tokenizer's.
            content = read_json(folder / CONFIG) if (folder / CONFIG).is_file() else {}
            if content and json.detect_encoding((folder / CONFIG).read_bytes()) != "utf-8":
                raise ModelError(
                    f"transformers cannot read {folder / CONFIG}. Save it as UTF-8 with no byte-order mark."
                ) from error
            if str(content.get("model_type")) in transformers.CONFIG_MAPPING:
                parse_config(content, str(folder / CONFIG))
            raise ModelError(
                f"cannot read the tokenizer of {self.name}: {first_line(error)} Save it into {folder} again."
            ) from error


def displaced_by(names: Iterable[str]) -> set[str]:
    """The patterns of the files whose place these take. A tokenizer brings its templates, but no processor."""
    displaced: set[str] = set()
    for name in names:
        kinds = (kind for kind in (_TEMPLATES, _TOKENIZER, _PROCESSOR) if any(fnmatchcase(name, p) for p in kind))
        displaced.update(next(kinds, ()))
    return displaced


def _matching(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    return sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()})


@contextmanager
def _printing_as_warnings() -> Iterator[None]:
    """tokenizers repeats a file's unknown keys on standard output, into a command's result and with their escapes."""
    if sys.__stdout__ is None:  # the descriptor is closed, or belongs to some file
        yield
        return
    with _lock, tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace", newline="\n") as printed:
        sys.__stdout__.flush()
        usual = os.dup(_STDOUT)
        try:
            os.dup2(printed.fileno(), _STDOUT)
            yield
        finally:
            os.dup2(usual, _STDOUT)
            os.close(usual)
            printed.seek(0)
            for line in dict.fromkeys(printed):
                logging.getLogger("shardwise").warning("While a tokenizer was read: %r", line.rstrip("\n"))
