"""Text from a model: for some prompts at once, or turn by turn."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from shardwise.comm import get_mesh
from shardwise.errors import ConfigError, ModelError
from shardwise.infer import init_inference
from shardwise.infer.generate import PrefixCache, context_of
from shardwise.launch.events import Note, Output, Progress, Report
from shardwise.models import ModelSource
from shardwise.recipes.generate.flags import GenerateFlags
from shardwise.recipes.generate.replies import Replies
from shardwise.recipes.tokenizing import check_ids

# The command gives one reply to a prompt, of its own length, whatever the model's generation_config says.
_UNSET = ("max_length", "num_beams", "num_return_sequences", "early_stopping", "length_penalty")
_EXTRA_OUTPUTS = ("return_dict_in_generate", "output_scores", "output_logits", "output_attentions")


class ContextFull(ConfigError):
    """A prompt leaves no room for a reply."""


@dataclass(frozen=True)
class Generate:
    """A checked request, ready for every rank to run."""

    request: GenerateFlags
    source: ModelSource
    tokenizer: Any

    @property
    def has_template(self) -> bool:
        return not self.request.raw and bool(self.tokenizer.chat_template)

    def __call__(self, report: Report) -> dict[str, Any]:
        prompts = [self.encode([prompt]) for prompt in self.request.prompts]
        writer, streams = Writer(self, report), self.request.streams and len(prompts) == 1
        replies = writer.write(prompts, lambda piece: report(Output(piece)) if streams else None)
        if streams:
            report(Output("\n"))
        if note := writer.why_cut(replies):
            report(Note(note))
        result = writer.result([replies])
        speed, reason = result["decode_tokens_per_second"], result["path_reason"]
        where = f"in the model's own code, as {reason}" if reason else "in the fused decoder"
        report(Note(f"{result['new_tokens']:,} tokens{f' at {speed:,.1f} a second' if speed else ''}, {where}."))
        return result

    def encode(self, turns: Sequence[str]) -> list[int]:
        """`turns` are the user's and the model's by turns, and end with the user's."""
        tokenizer, system = self.tokenizer, self.request.system
        if not self.has_template:
            lines = (f"\n{turn}" if place and not place % 2 else turn for place, turn in enumerate(turns))
            tokens = tokenizer.encode("".join(lines), verbose=False)
            if not tokens and tokenizer.bos_token_id is None:
                raise ConfigError("The prompt is empty, and the model has no token to start from. Give some text.")
            return tokens or [tokenizer.bos_token_id]
        messages = [] if system is None else [{"role": "system", "content": system}]
        messages += [{"role": ("user", "assistant")[place % 2], "content": turn} for place, turn in enumerate(turns)]
        try:
            text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        except Exception as error:  # a template is a program, and may raise anything
            remedy = "Add --raw to skip it." if system is None else "Drop --system, or use --raw."
            raise ConfigError(f"The chat template of {self.request.model} fails: {error} {remedy}") from error
        return tokenizer.encode(text, add_special_tokens=False, verbose=False)


class Writer:
    """The loaded model. Collective."""

    def __init__(self, job: Generate, report: Report) -> None:
        request, source, self._job = job.request, job.source, job
        report(Progress("Loading the model"))
        mesh = get_mesh()
        config = {"tensor_parallel": {"tp_size": mesh.world_size}, "enable_cuda_graph": mesh.device.type == "cuda"}
        self._engine = engine = init_inference(source, config=config, dtype=request.dtype or "auto")
        if not engine.can_generate() or engine.config.is_encoder_decoder:
            raise ModelError(
                f"{request.model} is a {type(engine.module).__name__}, and this command takes causal language models. "
                "Use shardwise.init_inference in a script of your own."
            )
        config, ending = engine.generation_config, job.tokenizer.eos_token_id
        self._stops = [config.eos_token_id] if isinstance(config.eos_token_id, int) else [*(config.eos_token_id or ())]
        if ending is not None and ending not in self._stops and (job.has_template or not self._stops):
            self._stops.append(ending)  # a tuned model's config often lacks the token that ends a turn
        self._stops += [token for token in source.companions.tuning.stop_ids if token not in self._stops]
        tokens = {"eos_token_id": self._stops or None, "pad_token_id": next(iter(self._stops), None)}
        vars(config).update(dict.fromkeys(_UNSET + _EXTRA_OUTPUTS) | tokens | request.sampling.settings())
        self._context, self._prompt_tokens, self._room = context_of(engine.module), 0, 0
        if request.sampling.seed is not None:
            torch.manual_seed(request.sampling.seed)

    def write(
        self,
        prompts: list[list[int]],
        show: Callable[[str], None],
        kept: PrefixCache | None = None,
        is_interrupted: Callable[[], bool] | None = None,
    ) -> Replies:
        engine, tokenizer, width = self._engine, self._job.tokenizer, max(map(len, prompts))
        self._check(prompts)
        most = self._job.request.max_new_tokens
        replies = Replies(tokenizer, [[] if self._job.has_template else each for each in prompts], self._stops, show)
        tokens = torch.tensor([[0] * (width - len(each)) + each for each in prompts], device=engine.device)
        mask = torch.tensor([[0] * (width - len(each)) + [1] * len(each) for each in prompts], device=engine.device)
        self._room = min(most, self._context - width) if self._context else most
        options: dict[str, Any] = {"max_new_tokens": self._room}
        if kept is not None:
            options["cache"] = kept
        if is_interrupted is not None:
            options["stopping_criteria"] = [lambda ids, _: ids.new_full((len(ids),), is_interrupted()).bool()]
        engine.generate(tokens, attention_mask=mask, streamer=replies, tokenizer=tokenizer, **options)
        self._prompt_tokens += sum(map(len, prompts)) - (kept.reused if kept else 0)
        return replies

    def why_cut(self, replies: Replies) -> str | None:
        most = self._job.request.max_new_tokens
        if all(replies.stopped) or max(replies.counts) < self._room:
            return None
        if self._room == most:
            return f"The text ends here because --max-new-tokens is {most:,}."
        return f"The text ends here because the model's context of {self._context:,} tokens is full."

    def result(self, calls: list[Replies]) -> dict[str, Any]:
        texts, path = [text for replies in calls for text in replies.texts], self._engine.last_path
        decoded, seconds = sum(each.decoded for each in calls), sum(each.decode_seconds for each in calls)
        waited = sum(each.prompt_seconds for each in calls)
        return {
            "text": next(iter(texts), ""),
            "texts": texts,
            "prompt_tokens": self._prompt_tokens,
            "new_tokens": sum(sum(each.counts) for each in calls),
            "prompt_tokens_per_second": self._prompt_tokens / waited if waited else None,
            "decode_tokens_per_second": decoded / seconds if decoded else None,
            "path": path and path.name,
            "path_reason": path and path.reason,
        }

    def _check(self, prompts: list[list[int]]) -> None:
        name, longest = self._job.request.model, max(map(len, prompts))
        check_ids(self._engine.config, name, max(map(max, prompts)), "Give --tokenizer its own.")
        if self._context and longest >= self._context:
            raise ContextFull(
                f"A prompt of {longest:,} tokens leaves no room in the context of {name}, which holds "
                f"{self._context:,}. Shorten it."
            )
