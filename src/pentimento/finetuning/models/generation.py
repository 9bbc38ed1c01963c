"""Having a language model go on from many prompts, through Transformers' `generate`."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from inspect import signature
from itertools import groupby
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList
from trl.data_utils import common_prefix_length

from pentimento.common import InputError
from pentimento.common.errors import is_out_of_memory
from pentimento.finetuning.data.chat_images import find_image_tokens, image_inputs
from pentimento.finetuning.models.hooks import MODEL_ERRORS, replace_forwards
from pentimento.finetuning.models.loading import max_positions, silence_libraries, vocab_size
from pentimento.finetuning.models.precision import autocast_bf16, cached_bf16_weights
from pentimento.finetuning.models.predictor import Predictor, to_model_device

TokenIds: TypeAlias = list[int]
Pick: TypeAlias = Callable[[Tensor, Tensor], Tensor]
"""From the tokens that each row has gained, and its logits, to its next token."""

_ROWS, MAX_CACHED_TOKENS = 192, 16_384
"""The most prompts in a batch, and the most tokens whose keys and values are held."""
_FIRST_STRETCH = 32
"""Tokens after which the rows that have ended are dropped. Each further stretch ends at three times the length."""
_LAYOUTS: WeakKeyDictionary[Any, str] = WeakKeyDictionary()


@dataclass(frozen=True)
class Speaker:
    """Greedy, with the model's own penalty on repeats. A row ends with the first of `stops`, which is kept."""

    predictor: Predictor
    stops: Collection[int]

    @property
    def model(self) -> Any:
        return self.predictor.model

    def continued(
        self, prompts: Sequence[TokenIds], limits: int | Sequence[int], pick: Pick | None = None
    ) -> list[TokenIds]:
        """What follows each prompt, in at most so many tokens, and within the model's positions."""
        room = max_positions(self.model.config)
        asked = [limits] * len(prompts) if isinstance(limits, int) else limits
        most = [min(limit, room - len(prompt)) for limit, prompt in zip(asked, prompts, strict=True)]
        said: list[TokenIds] = [[] for _ in prompts]
        layout, stops = self._layout, self.stops
        with cached_bf16_weights(self.predictor, max(map(len, prompts), default=0)), self._quick_head():
            while going := [at for at, ids in enumerate(said) if len(ids) < most[at] and not has_ended(ids, stops)]:
                done = min(len(said[at]) for at in going)
                until = min(max(3 * done, _FIRST_STRETCH) if pick is None else room, max(most[at] for at in going))
                for places in self._plan({at: prompts[at] + said[at] for at in going}, until - done):
                    rows = [prompts[at] + said[at] for at in places]
                    count = min(until - done, room - max(map(len, rows)))
                    for at, more in zip(places, self._generated(rows, count, pick, layout), strict=True):
                        said[at] = self._cut(said[at] + more)[: most[at]]
        return said

    def _cut(self, said: TokenIds) -> TokenIds:
        return said[: next((at + 1 for at, each in enumerate(said) if each in self.stops), None)]

    def _plan(self, rows: dict[int, TokenIds], more: int) -> Iterator[list[int]]:
        order = sorted(rows, key=lambda at: -len(rows[at]))
        for _, group in groupby(order, lambda at: len(rows[at]) if self._layout == "unpadded" else 0):
            left = [*group]
            while left:
                most = max(min(_ROWS, MAX_CACHED_TOKENS // (len(rows[left[0]]) + more)), 1)
                size = -(-len(left) // -(-len(left) // most))  # Batches of even sizes.
                yield left[:size]
                left = left[size:]

    @property
    def _layout(self) -> str:
        if self.model not in _LAYOUTS:
            _LAYOUTS[self.model] = self._checked_layout()
        return _LAYOUTS[self.model]

    def _checked_layout(self) -> str:
        """The quickest way to batch prompts of unlike lengths with which the model gives each one's own logits."""
        tokens = probe_token_ids(self.model)
        rows = [tokens, tokens[:5] + tokens[:2]]

        def logits(some: list[TokenIds], layout: str) -> Tensor:
            seen: list[Tensor] = []

            def pick(_said: Tensor, scores: Tensor) -> Tensor:
                seen.append(scores.float().clone())
                return torch.full((len(scores),), tokens[3], device=scores.device)

            Speaker(self.predictor, ())._generated(some, 2, pick, layout, exact=True)
            return seen[-1][-1] - seen[-1][-1].mean()

        try:
            alone = logits(rows[1:], "unpadded")
        except MODEL_ERRORS as error:
            if is_out_of_memory(error):
                raise
            raise InputError(f"Transformers cannot generate with this model: {error!s:.300}") from error
        for layout in ("shared", "padded"):
            with suppress(*MODEL_ERRORS):
                if agree_within_rounding(logits(rows, layout), alone, self.model.dtype):
                    return layout
        return "unpadded"

    @torch.no_grad()
    def _generated(
        self, rows: list[TokenIds], count: int, pick: Pick | None, layout: str, exact: bool = False
    ) -> list[TokenIds]:
        """If "shared", the rows' common opening is run once, and the padding comes after it."""
        model, width, marks = self.model, max(map(len, rows)), [*find_image_tokens(rows)]
        shares = layout == "shared" and len(rows) > 1 and not marks and width + count <= attention_span(model)
        shared = common_prefix_length(min(rows), max(rows)) if shares else 0
        shared = min(shared, min(map(len, rows)) - 1)
        padded = torch.tensor([each[:shared] + [-1] * (width - len(each)) + each[shared:] for each in rows])
        mask, padded = (padded >= 0).long().to(model.device), padded.to(model.device)
        ids = padded.where(padded >= 0, padded[:, -1:])  # A row's own token, which adds no penalty on repeats.

        def picked(so_far: Tensor, scores: Tensor) -> Tensor:
            assert pick is not None
            chosen = pick(so_far[:, width:], scores)
            return torch.zeros_like(scores).scatter_(1, chosen[:, None], 1.0)

        options: dict[str, Any] = {"logits_processor": LogitsProcessorList([picked] if pick else [])}
        options |= to_model_device(model, image_inputs(marks, ids))
        with self._settings(count, penalised=pick is None), silence_libraries(), autocast_bf16(model, not exact):
            if shared:
                name = "cache" if "cache" in signature(model.forward).parameters else "past_key_values"
                options[name] = model(ids[:1, :shared], use_cache=True)[name]
                options[name].batch_repeat_interleave(len(rows))
            return model.generate(ids, attention_mask=mask, **options)[:, width:].tolist()

    def _quick_head(self) -> AbstractContextManager[None]:
        """Unless something else stands in for it already."""
        layer = self.predictor.layer
        return replace_forwards({} if "forward" in vars(layer) else {layer: self.predictor.head.outputs})

    @contextmanager
    def _settings(self, count: int, *, penalised: bool) -> Iterator[None]:
        """In place of the model's own, which may sample, or search."""
        own, stops = self.model.generation_config, sorted(self.stops)
        settings = GenerationConfig(
            max_new_tokens=count, eos_token_id=stops or None, pad_token_id=min(stops, default=0)
        )
        settings.repetition_penalty = own.repetition_penalty if penalised else None
        self.model.generation_config = settings
        try:
            yield
        finally:
            self.model.generation_config = own


def has_ended(said: TokenIds, stops: Collection[int]) -> bool:
    return bool(said) and said[-1] in stops


def sample_tokens(odds: Tensor, random: torch.Generator) -> Tensor:
    """A token for each row, in proportion to its `odds`. It is five times as quick as `torch.multinomial`."""
    totals = odds.cumsum(1)
    marks = torch.rand(len(odds), 1, generator=random).to(odds.device) * totals[:, -1:]
    return torch.searchsorted(totals, marks, right=True)[:, 0].clamp(max=odds.shape[1] - 1)


def probe_token_ids(model: Any) -> TokenIds:
    """Twelve, from all over its vocabulary."""
    return torch.linspace(0, vocab_size(model.config) - 1, 14).long()[1:-1].tolist()


def attention_span(model: Any) -> int:
    """How far back every layer sees. Beyond that, a mask of our own would differ from the model's."""
    config = model.config.get_text_config()
    spans = (getattr(config, key, None) for key in ("sliding_window", "attention_chunk_size", "window_size"))
    return min((each for each in spans if isinstance(each, int) and each > 0), default=2**20)


def agree_within_rounding(ours: Tensor, theirs: Tensor, dtype: torch.dtype) -> bool:
    """Whether two ways to compute something differ by no more than rounding."""
    return bool((ours - theirs).norm() <= max(1e-4, 4 * torch.finfo(dtype).eps) * theirs.norm())
