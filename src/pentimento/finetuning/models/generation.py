"""Batched text generation, through Transformers' `generate`.

Two things are added to plain `generate`, and `benchmarks/generation.py` times both. The prefix that all prompts share,
such as a system prompt, is computed once. And rows that have finished are dropped from the batch, once that pays.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from inspect import signature
from itertools import groupby
from typing import Any, Literal, TypeAlias
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList
from trl.data_utils import common_prefix_length

from pentimento.common import InputError
from pentimento.common.errors import is_out_of_memory
from pentimento.finetuning.data.images import compute_image_inputs, find_image_tokens
from pentimento.finetuning.models.hooks import MODEL_ERRORS, replace_forwards
from pentimento.finetuning.models.loading import get_max_positions, get_vocab_size, silence_libraries
from pentimento.finetuning.models.precision import autocast_bf16, cached_bf16_weights
from pentimento.finetuning.models.predictor import Predictor, to_model_device

TokenIds: TypeAlias = list[int]
# Takes the tokens generated so far, (rows, length), and the logits, (rows, vocabulary). Returns each row's next token.
TokenSampler: TypeAlias = Callable[[Tensor, Tensor], Tensor]
# How prompts of unlike lengths share a batch: padded after their common prefix, padded on the left, or not at all.
Layout: TypeAlias = Literal["shared", "padded", "unpadded"]

MAX_BATCH_SIZE = 192
# The most tokens whose keys and values are in memory at once.
MAX_CACHED_TOKENS = 16_384
# Batches leave room for this many new tokens at first, and then for the length to triple. Most responses end early,
# so room for the longest possible one would make the batches needlessly small.
_FIRST_HORIZON = 96
# Dropping finished rows means computing the others' tokens again. It must promise to save this many times that cost.
_MIN_RESTART_GAIN = 2

_layout_by_model: WeakKeyDictionary[Any, Layout] = WeakKeyDictionary()


@dataclass(frozen=True)
class BatchGenerator:
    """A generator of continuations. Each ends with its first token from `stop_ids`, which is kept."""

    predictor: Predictor
    stop_ids: Collection[int]

    @property
    def model(self) -> Any:
        return self.predictor.model

    def generate(
        self, prompts: Sequence[TokenIds], max_new_tokens: int | Sequence[int], sampler: TokenSampler | None = None
    ) -> list[TokenIds]:
        """Generate a continuation of each prompt, within the model's context length.

        Args:
            max_new_tokens: One limit for all prompts, or one for each.
            sampler: Chooses each next token. Without it, decoding is greedy, with the model's own repetition penalty.
        """
        context_length = get_max_positions(self.model.config)
        if isinstance(max_new_tokens, int):
            max_new_tokens = [max_new_tokens] * len(prompts)
        limits = [min(limit, context_length - len(ids)) for limit, ids in zip(max_new_tokens, prompts, strict=True)]
        outputs: list[TokenIds] = [[] for _ in prompts]
        layout = self.layout
        longest_prompt = max(map(len, prompts), default=0)

        with cached_bf16_weights(self.predictor, longest_prompt), self._use_bf16_head():
            while True:
                unfinished = {
                    index: prompts[index] + output
                    for index, output in enumerate(outputs)
                    if len(output) < limits[index] and not has_ended(output, self.stop_ids)
                }
                if not unfinished:
                    return outputs

                n_generated = min(len(outputs[index]) for index in unfinished)
                target_length = max(limits[index] for index in unfinished)
                if sampler is None:  # A sampler counts the tokens so far, so it must not be interrupted.
                    target_length = min(target_length, max(3 * n_generated, _FIRST_HORIZON))
                n_tokens = target_length - n_generated

                for indices in self._plan_batches(unfinished, n_tokens):
                    rows = [unfinished[index] for index in indices]
                    room = context_length - max(map(len, rows))
                    row_limits = [min(limits[index] - len(outputs[index]), n_tokens, room) for index in indices]
                    continuations = self._generate_batch(rows, row_limits, sampler, layout)
                    for index, continuation, limit in zip(indices, continuations, row_limits, strict=True):
                        outputs[index] = self._cut_after_stop(outputs[index] + continuation[:limit])

    @property
    def layout(self) -> Layout:
        """The fastest way to batch prompts that does not change this model's logits."""
        if self.model not in _layout_by_model:
            _layout_by_model[self.model] = self._find_layout()
        return _layout_by_model[self.model]

    def _cut_after_stop(self, token_ids: TokenIds) -> TokenIds:
        for position, token_id in enumerate(token_ids):
            if token_id in self.stop_ids:
                return token_ids[: position + 1]
        return token_ids

    def _plan_batches(self, rows: dict[int, TokenIds], n_new_tokens: int) -> Iterator[list[int]]:
        """Group the rows' indices into batches of even sizes, with the longest rows first."""
        by_length = sorted(rows, key=lambda index: -len(rows[index]))
        groups = [by_length]
        if self.layout == "unpadded":
            groups = [list(group) for _, group in groupby(by_length, lambda index: len(rows[index]))]
        for remaining in groups:
            while remaining:
                row_length = len(rows[remaining[0]]) + n_new_tokens
                max_size = max(min(MAX_BATCH_SIZE, MAX_CACHED_TOKENS // row_length), 1)
                n_batches = math.ceil(len(remaining) / max_size)
                size = math.ceil(len(remaining) / n_batches)
                yield remaining[:size]
                remaining = remaining[size:]

    def _find_layout(self) -> Layout:
        """Try each layout on two probe prompts, and compare the shorter one's logits with those that it has alone."""
        probe_ids = probe_token_ids(self.model)
        short_row = probe_ids[:5] + probe_ids[:2]

        def last_logits(rows: list[TokenIds], layout: Layout) -> Tensor:
            steps: list[Tensor] = []

            def record(_generated: Tensor, logits: Tensor) -> Tensor:
                steps.append(logits.float().clone())
                return torch.full((len(logits),), probe_ids[3], device=logits.device)

            BatchGenerator(self.predictor, ())._generate_batch(rows, [2] * len(rows), record, layout, allow_bf16=False)
            logits = steps[-1][-1]
            return logits - logits.mean()

        try:
            expected = last_logits([short_row], "unpadded")
        except MODEL_ERRORS as error:
            if is_out_of_memory(error):
                raise
            raise InputError(f"Transformers cannot generate with this model: {error!s:.300}") from error
        layouts: tuple[Layout, ...] = ("shared", "padded")
        for layout in layouts:
            with suppress(*MODEL_ERRORS):
                if agree_within_rounding(last_logits([probe_ids, short_row], layout), expected, self.model.dtype):
                    return layout
        return "unpadded"

    @torch.no_grad()
    def _generate_batch(
        self,
        rows: list[TokenIds],
        limits: list[int],
        sampler: TokenSampler | None,
        layout: Layout,
        allow_bf16: bool = True,
    ) -> list[TokenIds]:
        """Call `generate` once, and return the new tokens of each row. Without a sampler it may return early."""
        model = self.model
        n_tokens = max(limits)
        width = max(map(len, rows))
        images = list(find_image_tokens(rows))

        n_shared = 0
        if layout == "shared" and len(rows) > 1 and not images and width + n_tokens <= attention_span(model):
            # The first and the last row in sorted order share the least. Every row keeps one token of its own.
            n_shared = min(common_prefix_length(min(rows), max(rows)), min(map(len, rows)) - 1)

        # The padding goes after the shared prefix. It repeats a row's own last token, which adds no repetition penalty.
        padded_rows = [row[:n_shared] + [-1] * (width - len(row)) + row[n_shared:] for row in rows]
        padded = torch.tensor(padded_rows, device=model.device)  # (rows, width)
        is_token = padded >= 0
        input_ids = padded.where(is_token, padded[:, -1:])

        def force_sampled_token(token_ids: Tensor, logits: Tensor) -> Tensor:
            assert sampler is not None
            next_ids = sampler(token_ids[:, width:], logits)
            return torch.zeros_like(logits).scatter_(1, next_ids[:, None], 1.0)

        options: dict[str, Any] = to_model_device(model, compute_image_inputs(images, input_ids))
        options["logits_processor"] = LogitsProcessorList([force_sampled_token] if sampler else [])
        if sampler is None:
            options["stopping_criteria"] = StoppingCriteriaList([self._make_restart_criterion(limits, width, n_shared)])
        greedy = self._use_greedy_config(n_tokens, penalise_repeats=sampler is None)
        with greedy, silence_libraries(), autocast_bf16(model, allow_bf16):
            if n_shared:
                cache_name = "cache" if "cache" in signature(model.forward).parameters else "past_key_values"
                key_values = model(input_ids[:1, :n_shared], use_cache=True)[cache_name]
                key_values.batch_repeat_interleave(len(rows))
                options[cache_name] = key_values
            output_ids = model.generate(input_ids, attention_mask=is_token.long(), **options)
        return output_ids[:, width:].tolist()

    def _make_restart_criterion(self, limits: list[int], width: int, n_shared: int) -> Callable[..., Tensor]:
        """Make a stopping criterion that ends the whole batch once it is cheaper to go on without its finished rows."""
        row_limits = torch.tensor(limits, device=self.model.device)
        stop_ids = torch.tensor(list(self.stop_ids), dtype=torch.long, device=self.model.device)

        def should_restart(token_ids: Tensor, _logits: Tensor, **_: Any) -> Tensor:
            generated = token_ids[:, width:]
            is_finished = torch.isin(generated, stop_ids).any(1) | (row_limits <= generated.shape[1])
            wasted_tokens = is_finished.sum() * (max(limits) - generated.shape[1])
            repeated_tokens = (~is_finished).sum() * (token_ids.shape[1] - n_shared)
            return (wasted_tokens >= _MIN_RESTART_GAIN * repeated_tokens).expand(len(limits))

        return should_restart

    def _use_bf16_head(self) -> AbstractContextManager[None]:
        """Run the head through `LinearHead`, which is accurate in bfloat16, unless something replaces it already."""
        layer = self.predictor.head_layer
        if "forward" in vars(layer):
            return nullcontext()
        return replace_forwards({layer: self.predictor.head.apply_linear})

    @contextmanager
    def _use_greedy_config(self, n_tokens: int, *, penalise_repeats: bool) -> Iterator[None]:
        """Replace the model's generation config, which may sample or search with beams."""
        original = self.model.generation_config
        stop_ids = sorted(self.stop_ids)
        greedy = GenerationConfig(
            max_new_tokens=n_tokens,
            eos_token_id=stop_ids or None,
            pad_token_id=min(stop_ids, default=0),
        )
        greedy.repetition_penalty = original.repetition_penalty if penalise_repeats else None
        self.model.generation_config = greedy
        try:
            yield
        finally:
            self.model.generation_config = original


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
