"""`--chat-template` and `--add-tokens`: what makes a base model's tokenizer ready for conversations."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardwise.errors import ConfigError, ShardwiseError

if TYPE_CHECKING:
    from shardwise.models.companions import Tuning

_LOOKS_SPECIAL = re.compile(r"<\|[^\s<>]+\|>|<\w+_of_\w+>")


@dataclass(frozen=True)
class ChatFlags:
    template: str | None = None
    add_tokens: tuple[str, ...] = ()  # each may be a list with commas

    def resolve(self, tokenizer: Any) -> "Tuning":
        """The template, and the tokens that the tokenizer lacks."""
        from shardwise.models.companions import Tuning

        template, needed = self._template() if self.template else (None, {})
        asked = [token.strip() for flag in self.add_tokens for token in flag.split(",") if token.strip()]
        known = {token.content for token in tokenizer.added_tokens_decoder.values()}
        added = tuple(token for token in dict.fromkeys([*needed, *asked]) if token not in known)
        if template is not None:
            _check_template(template, str(self.template), tokenizer, known.union(added))
        return Tuning(template, added, (), tuple(token for token in added if not needed.get(token, True)))

    def _template(self) -> tuple[str, dict[str, bool]]:
        """With its tokens, and whether each is special."""
        from shardwise.loading import find_model
        from shardwise.models.templates import CHATML_TEMPLATE, CHATML_TOKENS

        name = os.path.expanduser(str(self.template))
        if os.path.isfile(name):
            try:
                return Path(name).read_text(encoding="utf-8-sig"), {}
            except (OSError, UnicodeError) as error:
                raise ConfigError(f"cannot read --chat-template {name}: {error}. Save it as UTF-8.") from error
        if name.lower() == "chatml":
            return CHATML_TEMPLATE, dict.fromkeys(CHATML_TOKENS, True)
        try:
            other = find_model(name, weights=False).tokenizer()
        except ShardwiseError as error:
            raise ConfigError(f"--chat-template {name} is no file, no model and not chatml. {error}") from error
        if not other.chat_template:
            raise ConfigError(f"{name} has no chat template. Give --chat-template a chat model, a file or chatml.")
        # Its own end token is the one that its turns end with, whatever ours is.
        template = other.get_chat_template(tools=[{}])
        if other.eos_token and re.search(r"\beos_token\b", template):
            template = f"{{%- set eos_token = {other.eos_token!r} %}}{template}"
        tokens = {token.content: token.special for token in other.added_tokens_decoder.values()}
        return template, {token: special for token, special in tokens.items() if token.strip() and token in template}


def _check_template(template: str, name: str, tokenizer: Any, special: set[str]) -> None:
    turns = [{"role": "user", "content": "Ask"}, {"role": "assistant", "content": "Zq7reply"}]
    try:
        text = tokenizer.apply_chat_template(turns, chat_template=template, tokenize=False)
    except Exception as error:  # a template is a program, and may raise anything
        raise ConfigError(f"--chat-template {name} fails on a question and its reply: {error}. Mend it.") from error
    if "Ask" not in text and "{" not in template:
        raise ConfigError(f"--chat-template {name} is no Jinja template. Give the template's own text in the file.")
    ending = _LOOKS_SPECIAL.search(text.partition("Zq7reply")[2])
    if ending and ending[0] not in special:
        missing = ",".join(token for token in dict.fromkeys(_LOOKS_SPECIAL.findall(text)) if token not in special)
        raise ConfigError(
            f"--chat-template {name} ends a reply with {ending[0]}, which is no token of this model, so it could not "
            f"stop there. Add --add-tokens '{missing}'."
        )
