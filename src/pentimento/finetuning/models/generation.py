"""Batched text generation, through Transformers' `generate`.

Two things are added to plain `generate`, and `benchmarks/generation.py` times both. A prefix that prompts share, such
as a system prompt, is computed once. And every few tokens, the rows that have finished are dropped from the batch.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from inspect import signature
from typing import Any, Literal, TypeAlias
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList
from trl.data_utils import common_prefix_length

from pentimento.common import InputError
from pentimento.common.errors import is_out_of_memory
from pentimento.finetuning.data.images import compute_image_inputs, find_image_tokens
from pentimento.finetuning.models.generation_batches import group_by_length, group_by_prefix, split_into_batches
from pentimento.finetuning.models.generation_config import is_positional, make_greedy, use_generation_config
from pentimento.finetuning.models.hooks import MODEL_ERRORS, replace_forwards
from pentimento.finetuning.models.loading import (
    get_max_positions,
    get_short_rope_length,
    get_vocab_size,
)
from pentimento.finetuning.models.precision import autocast_bf16, cached_bf16_weights
from pentimento.finetuning.models.predictor import Predictor, to_model_device

TokenIds: TypeAlias = list[int]
# Takes the tokens generated so far, (rows, length), and the logits, (rows, vocabulary). Returns each row's next token.
TokenSampler: TypeAlias = Callable[[Tensor, Tensor], Tensor]
# Takes a prompt's index and the tokens generated so far. Tells whether no more are needed.
EndRule: TypeAlias = Callable[[int, TokenIds], bool]
# How prompts of unlike lengths share a batch: padded after their common prefix, padded on the left, or not at all.
# The first also means that rows of the model's cache can be repeated and dropped.
Layout: TypeAlias = Literal["shared", "padded", "unpadded"]

# Batches leave room for this many new tokens at first. Most responses end early, so room for the longest possible one
# would make the batches needlessly small. The rows that are left are then regrouped, with room for more.
_FIRST_HORIZON = 64
_HORIZON_GROWTH = 4
# Finished rows are dropped after every so many tokens.
_TOKENS_PER_CALL = 4

_layout_by_model: WeakKeyDictionary[Any, Layout] = WeakKeyDictionary()


@dataclass
class _Row:
    """A prompt and its continuation so far."""

    index: int
    prompt: TokenIds
    limit: int
    output: TokenIds = field(default_factory=list)
    is_done: bool = False

    @property
    def token_ids(self) -> TokenIds:
        return self.prompt + self.output


@dataclass(frozen=True)
class BatchGenerator:
    """A generator of continuations. Each ends with its first token from `stop_ids`, which is kept.

    Attributes:
        config: The generation config, if it is not the model's own. Its sampling and its limits are not used.
        tokenizer: It is needed only for a config with `stop_strings` or `token_healing`.
        sampler: Chooses each next token, in place of the config.
        should_end: Ends a continuation before its limit, and without a stop token.
    """

    predictor: Predictor
    stop_ids: Collection[int]
    config: Any = None
    tokenizer: Any = None
    sampler: TokenSampler | None = None
    should_end: EndRule | None = None

    @property
    def model(self) -> Any:
        return self.predictor.model

    @torch.no_grad()
    def generate(self, prompts: Sequence[TokenIds], max_new_tokens: int | Sequence[int]) -> list[TokenIds]:
        """Continue each prompt, within the model's context length. Give one limit for all, or one for each."""
        context_length = get_max_positions(self.model.config)
        if isinstance(max_new_tokens, int):
            max_new_tokens = [max_new_tokens] * len(prompts)
        rows = []
        for index, (prompt, limit) in enumerate(zip(prompts, max_new_tokens, strict=True)):
            room = min(limit, context_length - len(prompt))
            rows.append(_Row(index, prompt, room, is_done=room <= 0))

        config = self._make_config()
        can_resume = not is_positional(config)
        layout = self.layout if can_resume else "unpadded"
        horizon = _FIRST_HORIZON if can_resume else _FIRST_HORIZON * _HORIZON_GROWTH
        if self.sampler:  # A sampler counts the tokens so far, so its rows are not regrouped.
            horizon = context_length
        longest_prompt = max(map(len, prompts), default=0)

        with (
            cached_bf16_weights(self.predictor, longest_prompt),
            self._use_bf16_head(),
            use_generation_config(self.model, config),
            autocast_bf16(self.model),
        ):
            while not all(row.is_done for row in rows):
                unfinished = [row for row in rows if not row.is_done]
                if not can_resume:
                    for row in unfinished:
                        row.output = []
                for batch in self._plan_batches(unfinished, horizon, layout):
                    self._generate_batch(batch, horizon, layout, _TOKENS_PER_CALL)
                horizon *= _HORIZON_GROWTH
        return [row.output for row in rows]

    @property
    def layout(self) -> Layout:
        """The fastest way to batch prompts that does not change this model's logits."""
        if self.model not in _layout_by_model:
            _layout_by_model[self.model] = self._find_layout()
        return _layout_by_model[self.model]

    def _make_config(self) -> Any:
        config = GenerationConfig() if self.sampler else make_greedy(self.config or self.model.generation_config)
        config.eos_token_id = sorted(self.stop_ids) or None
        config.pad_token_id = min(self.stop_ids, default=0)
        return config

    def _plan_batches(self, rows: list[_Row], horizon: int, layout: Layout) -> Iterator[list[_Row]]:
        """Group the rows into batches, in which none changes another's continuation."""
        final_lengths = [len(row.prompt) + min(row.limit, horizon) for row in rows]
        short_rope_length = get_short_rope_length(self.model.config)
        padded = {}
        by_shape: dict[tuple[int, int], list[int]] = {}
        for position, row in enumerate(rows):
            if layout == "unpadded" or final_lengths[position] > short_rope_length:
                by_shape.setdefault((len(row.token_ids), final_lengths[position]), []).append(position)
            else:
                padded[position] = row.token_ids

        groups = list(by_shape.values())
        for group in group_by_prefix(padded) if padded and layout == "shared" else [list(padded)]:
            if self.model.device.type == "cpu":  # On a GPU, padding costs less than the steps of one more batch.
                groups += group_by_length({position: len(padded[position]) for position in group})
            else:
                groups.append(group)
        for group in groups:
            for batch in split_into_batches({position: final_lengths[position] for position in group}):
                yield [rows[position] for position in batch]

    def _generate_batch(self, rows: list[_Row], horizon: int, layout: Layout, tokens_per_call: int) -> None:
        """Continue some rows until each is done, or has `horizon` new tokens."""
        model = self.model
        prompts = [row.token_ids for row in rows]
        width = max(map(len, prompts))
        images = list(find_image_tokens(prompts))
        final_width = self._find_final_width(rows, horizon)

        can_select_rows = layout == "shared" and not images
        longest_with_sharing = min(attention_span(model), get_short_rope_length(model.config))
        n_shared = 0
        if can_select_rows and len(rows) > 1 and final_width <= longest_with_sharing:
            # The first and the last row in sorted order share the least. Every row keeps one token of its own.
            n_shared = min(common_prefix_length(min(prompts), max(prompts)), min(map(len, prompts)) - 1)
        input_ids, is_token = _pad_after_prefix(prompts, n_shared, model.device)

        options: dict[str, Any] = to_model_device(model, compute_image_inputs(images, input_ids))
        cache_name = "cache" if "cache" in signature(model.forward).parameters else "past_key_values"
        if n_shared:
            options[cache_name] = model(input_ids[:1, :n_shared], use_cache=True, logits_to_keep=1)[cache_name]
            options[cache_name].batch_repeat_interleave(len(rows))

        while rows and input_ids.shape[1] < final_width:
            n_new = final_width - input_ids.shape[1]
            if can_select_rows:
                n_new = min(n_new, tokens_per_call)
            attention_mask = torch.ones_like(input_ids)
            attention_mask[:, :width] = is_token
            output = self._call_generate(input_ids, attention_mask, n_new, width, options)
            for row, new_ids in zip(rows, output.sequences[:, input_ids.shape[1] :].tolist(), strict=True):
                # Only a stop string ends a row early without a stop token. The other rows have padding after theirs.
                padding = [model.generation_config.pad_token_id] * (n_new - len(new_ids))
                self._extend(row, new_ids + padding)
            if not can_select_rows:
                return

            kept = [position for position, row in enumerate(rows) if not row.is_done]
            options[cache_name] = output[cache_name]
            if 0 < len(kept) < len(rows):
                options[cache_name].batch_select_indices(torch.tensor(kept, device=model.device))
            rows = [rows[position] for position in kept]
            input_ids = output.sequences[kept]
            is_token = is_token[kept]

    def _find_final_width(self, rows: list[_Row], horizon: int) -> int:
        """Return the width to which a batch may grow. A short row that needs more room goes on in a later batch."""
        widths = {len(row.token_ids) for row in rows}
        n_tokens = max(min(row.limit, horizon) - len(row.output) for row in rows)
        max_width = get_max_positions(self.model.config)
        short_rope_length = get_short_rope_length(self.model.config)
        if len(widths) > 1 and max(widths) < short_rope_length:
            max_width = min(max_width, short_rope_length)
        return min(max(widths) + n_tokens, max_width)

    def _call_generate(
        self, input_ids: Tensor, attention_mask: Tensor, n_tokens: int, prompt_width: int, options: dict[str, Any]
    ) -> Any:
        def force_sampled_token(token_ids: Tensor, logits: Tensor) -> Tensor:
            assert self.sampler is not None
            next_ids = self.sampler(token_ids[:, prompt_width:], logits)
            return torch.zeros_like(logits).scatter_(1, next_ids[:, None], 1.0)

        return self.model.generate(
            input_ids,
            attention_mask=attention_mask,
            max_new_tokens=n_tokens,
            logits_processor=LogitsProcessorList([force_sampled_token] if self.sampler else []),
            tokenizer=self.tokenizer,
            return_dict_in_generate=True,
            **options,
        )

    def _extend(self, row: _Row, new_ids: TokenIds) -> None:
        """Append tokens to a row, until it is done."""
        for token_id in new_ids:
            row.output.append(token_id)
            has_stopped = token_id in self.stop_ids or len(row.output) >= row.limit
            if has_stopped or (self.should_end and self.should_end(row.index, row.output)):
                row.is_done = True
                return

    @torch.no_grad()
    def _find_layout(self) -> Layout:
        """Try each layout on two probe prompts, and compare the shorter one's logits with those that it has alone."""
        probe_ids = probe_token_ids(self.model)
        short_prompt = probe_ids[:5] + probe_ids[:2]

        def last_logits(layout: Layout) -> Tensor:
            steps: list[Tensor] = []

            def record(_generated: Tensor, logits: Tensor) -> Tensor:
                steps.append(logits.float().clone())
                return torch.full((len(logits),), probe_ids[3], device=logits.device)

            longer_rows = [] if layout == "unpadded" else [_Row(0, probe_ids, 1)]
            generator = replace(self, stop_ids=(), sampler=record, should_end=None)
            with use_generation_config(self.model, generator._make_config()):
                generator._generate_batch([*longer_rows, _Row(1, short_prompt, 2)], 2, layout, tokens_per_call=1)
            logits = steps[-1][-1]
            return logits - logits.mean()

        try:
            expected = last_logits("unpadded")
        except MODEL_ERRORS as error:
            if is_out_of_memory(error):
                raise
            raise InputError(f"Transformers cannot generate with this model: {error!s:.300}") from error
        layouts: tuple[Layout, ...] = ("shared", "padded")
        for layout in layouts:
            with suppress(*MODEL_ERRORS):
                if agree_within_rounding(last_logits(layout), expected, self.model.dtype):
                    return layout
        return "unpadded"

    def _use_bf16_head(self) -> AbstractContextManager[None]:
        """Run the head through `LinearHead`, which is accurate in bfloat16, unless something replaces it already."""
        layer = self.predictor.head_layer
        if "forward" in vars(layer):
            return nullcontext()
        return replace_forwards({layer: self.predictor.head.apply_linear})


def _pad_after_prefix(prompts: list[TokenIds], n_shared: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the token ids and their mask, both (rows, width), with the padding after the first `n_shared` tokens."""
    width = max(map(len, prompts))
    rows = [ids[:n_shared] + [-1] * (width - len(ids)) + ids[n_shared:] for ids in prompts]
    padded = torch.tensor(rows, device=device)
    is_token = padded >= 0
    # The padding repeats a row's own last token, which adds no repetition penalty.
    return padded.where(is_token, padded[:, -1:]), is_token


def has_ended(token_ids: TokenIds, stop_ids: Collection[int]) -> bool:
    """Tell whether a response ends with a stop token, and so was not cut off."""
    return bool(token_ids) and token_ids[-1] in stop_ids


def sample_tokens(weights: Tensor, generator: torch.Generator) -> Tensor:
    """Draw a token for each row, in proportion to its weight. This is five times as fast as `torch.multinomial`."""
    cumulative = weights.cumsum(1)  # (rows, vocabulary)
    thresholds = torch.rand(len(weights), 1, generator=generator).to(weights.device) * cumulative[:, -1:]
    token_ids = torch.searchsorted(cumulative, thresholds, right=True)[:, 0]
    return token_ids.clamp(max=weights.shape[1] - 1)


def probe_token_ids(model: Any) -> TokenIds:
    """Return twelve tokens from all over a model's vocabulary."""
    return torch.linspace(0, get_vocab_size(model.config) - 1, 14).long()[1:-1].tolist()


def attention_span(model: Any) -> int:
    """Return how far back every layer sees. Beyond that, a mask of our own would differ from the model's."""
    config = model.config.get_text_config()
    spans = [getattr(config, key, None) for key in ("sliding_window", "attention_chunk_size", "window_size")]
    return min((span for span in spans if isinstance(span, int) and span > 0), default=2**20)


def agree_within_rounding(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """Tell whether two ways to compute something differ by no more than rounding."""
    tolerance = max(1e-4, 4 * torch.finfo(dtype).eps)
    return bool((actual - expected).norm() <= tolerance * expected.norm())
