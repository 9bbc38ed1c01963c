"""A causal language model behind its chat template: generate responses, and score given ones."""

import json
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from itertools import takewhile
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from pentimento.common import InputError
from pentimento.common.results import escape_null_characters
from pentimento.finetuning.cache import DiskCache
from pentimento.finetuning.chat.parsing import THINK_END, THINK_START, ResponseParser
from pentimento.finetuning.data.conversations import Conversation, make_single_turn
from pentimento.finetuning.data.corpus import IMAGE_TOKEN_KEY, Corpus
from pentimento.finetuning.data.images import find_image_tokens, find_images
from pentimento.finetuning.data.language import make_example
from pentimento.finetuning.data.options import Preprocessing
from pentimento.finetuning.data.packing import MAX_ROW_LENGTH, PACKED_LENGTH, PackedCorpus
from pentimento.finetuning.data.template import ChatTemplate, collect_stop_token_ids
from pentimento.finetuning.models.generation import (
    BatchGenerator,
    EndRule,
    TokenIds,
    agree_within_rounding,
    attention_span,
    has_ended,
    probe_token_ids,
)
from pentimento.finetuning.models.generation_config import get_eos_token_ids
from pentimento.finetuning.models.hidden_states import compute_hidden_states, get_or_compute_hidden_states
from pentimento.finetuning.models.hooks import MODEL_ERRORS, replace_forwards
from pentimento.finetuning.models.loading import get_max_positions, get_short_rope_length
from pentimento.finetuning.models.precision import autocast_bf16
from pentimento.finetuning.models.predictor import Predictor
from pentimento.finetuning.processes import get_processes

# What comes before each question that is put as plain text.
PLAIN_QUESTION = "Question:"
# Responses are written to the cache after this many prompts.
_PROMPTS_PER_WRITE = 1024
# Scores are written after this many tokens, whose hidden states are all in memory at once.
_SCORED_TOKENS_PER_WRITE = 32_768
# FlashAttention reads a packed row's mask out of bounds, which on CUDA ends the process. So only these are tried.
_ATTENTION_WITH_ANY_MASK = ("eager", "sdpa")
# Complete exchanges, after which a chat model should end its turn.
_COMPLETE_EXCHANGES = {
    "Say hello.": "Hello!",
    "What is 2 + 2?": "2 + 2 = 4.",
    "Thanks, bye!": "You're welcome. Goodbye!",
}
_TRIAL_RESPONSE_TOKENS = 12
# A model counts as a chat model if it gives the end of its turn this probability at least once.
_MIN_END_OF_TURN_PROBABILITY = 0.1

_supports_packing: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()


class ResponseScore(NamedTuple):
    """How likely a model finds a response. A token's margin is its logit less that of the likeliest other token."""

    loss: float
    margins: list[float]


@dataclass(frozen=True)
class LM:
    """A language model that takes conversations. Its outputs are cached on disk, so it is loaded only for new inputs.

    Attributes:
        load: Returns the model, with the right weights loaded.
        generation_config: The checkpoint's own. Responses follow all of it but its sampling and its limits.
        is_chat: If false, a question is put as plain text.
        readout: A function from final hidden states to logits, which replaces the model's own head.
    """

    load: Callable[[], Predictor]
    template: ChatTemplate
    generation_config: Any
    is_chat: bool
    cache: DiskCache
    readout: Callable[[Tensor], Tensor] | None = None

    @classmethod
    def create(
        cls,
        load: Callable[[], Predictor],
        preprocessing: Preprocessing,
        generation_config: Any,
        cache: DiskCache,
        is_chat: bool | None = None,
    ) -> "LM":
        """Wrap a model. Unless `is_chat` is given, it is found by trying the model."""
        template = ChatTemplate(preprocessing.processor, preprocessing.load_media_processor)
        lm = cls(load, template, generation_config, True, cache)
        if is_chat is None:
            is_chat = cache.get_or_compute_json("is chat", lm._ends_its_turn)
        return replace(lm, is_chat=is_chat)

    @cached_property
    def eos_ids(self) -> frozenset[int]:
        """The tokens at which the checkpoint's own `generate` stops."""
        return get_eos_token_ids(self.generation_config)

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        """The tokens that end the model's turn. A faulty generation config lacks some of them."""
        return collect_stop_token_ids(self.template, self.eos_ids)

    @cached_property
    def parser(self) -> ResponseParser:
        return ResponseParser.find(self.template)

    def encode_prompt(self, chat: Conversation) -> TokenIds:
        """Return the tokens after which the model responds."""
        if self.is_chat or find_images(chat.messages):
            return self.template.tokenize_prompt(chat)
        labels = {"user": PLAIN_QUESTION + " ", "assistant": "Answer: "}
        lines = [labels.get(message["role"], "") + message["content"] for message in chat.messages]
        return self.template.tokenizer("\n".join([*lines, "Answer:"]), verbose=False)["input_ids"]

    def decode(self, response: TokenIds) -> str:
        """Return a response's text, without its stop token."""
        if has_ended(response, self.stop_ids):
            response = response[:-1]
        return escape_null_characters(self.template.tokenizer.decode(response)).strip()

    def generate(self, prompts: Sequence[TokenIds], max_new_tokens: int) -> list[TokenIds]:
        """Generate greedy responses up to the end of the turn. Each includes the token that ended it, if any did."""
        return self.generate_until(prompts, [max_new_tokens] * len(prompts), self.stop_ids)

    def generate_until(
        self,
        prompts: Sequence[TokenIds],
        limits: Sequence[int],
        stop_ids: frozenset[int],
        should_end: EndRule | None = None,
        rule_key: Sequence[object] = (),
    ) -> list[TokenIds]:
        """Generate greedy responses. `rule_key` tells one `should_end` from another in the cache."""

        def generate(predictor: Predictor, indices: Sequence[int]) -> list[TokenIds]:
            generator = BatchGenerator(predictor, stop_ids, self.generation_config, self.template.tokenizer)
            if should_end:
                generator = replace(generator, should_end=lambda row, ids: should_end(indices[row], ids))
            with replace_forwards({predictor.head_layer: self.readout} if self.readout else {}):
                return generator.generate([prompts[index] for index in indices], [limits[index] for index in indices])

        def generate_chunk(start: int) -> list[TokenIds]:
            indices = range(len(prompts))[start : start + _PROMPTS_PER_WRITE]
            predictor = self.load()
            self._check_context_length(predictor, [[*prompts[index], 0] for index in indices])  # One token must fit.
            return get_processes().map(partial(generate, predictor), indices)

        key = cache_key([prompts, limits, sorted(stop_ids), rule_key])
        responses = []
        for start in range(0, len(prompts), _PROMPTS_PER_WRITE):
            responses += self.cache.get_or_compute_json(f"responses {key} {start}", partial(generate_chunk, start))
        return responses

    def loglikelihood(self, prompts: Sequence[TokenIds], responses: Sequence[TokenIds]) -> list[ResponseScore]:
        """Score a given response to each prompt."""
        chunk_numbers = np.cumsum([len(response) for response in responses]) // _SCORED_TOKENS_PER_WRITE
        scores = []
        for chunk_number in np.unique(chunk_numbers):
            indices = np.flatnonzero(chunk_numbers == chunk_number).tolist()
            chunk = [[prompts[index] for index in indices], [responses[index] for index in indices]]
            scores += self.cache.get_or_compute_json(f"scores {cache_key(chunk)}", partial(self._loglikelihood, *chunk))
        return [ResponseScore(*score) for score in scores]

    def score_choices(self, prompts: Sequence[TokenIds], choices: Sequence[Sequence[str]]) -> list[np.ndarray]:
        """Return the loss per character of each prompt's choices. The lowest is chosen, as for `acc_norm`."""
        separator = "" if self.is_chat else " "
        repeated_prompts = []
        responses = []
        for prompt, options in zip(prompts, choices, strict=True):
            for option in options:
                repeated_prompts.append(prompt)
                responses.append(self.template.tokenizer(separator + option, add_special_tokens=False)["input_ids"])

        scores = iter(self.loglikelihood(repeated_prompts, responses))
        return [np.array([next(scores).loss / max(len(option), 1) for option in options]) for options in choices]

    def hidden_states(self, prompts: Sequence[TokenIds], responses: Sequence[TokenIds]) -> list[Tensor]:
        """Return the final hidden states from which each response is predicted, as (tokens, hidden size)."""
        name = f"hidden states {cache_key([prompts, responses])}"
        corpus = make_response_corpus("", prompts, responses)
        return get_or_compute_hidden_states(self.cache, name, self.load, corpus, pack_if_supported)

    @torch.no_grad()
    def _loglikelihood(self, prompts: Sequence[TokenIds], responses: Sequence[TokenIds]) -> list[ResponseScore]:
        predictor = self.load()
        rows = [prompt + response for prompt, response in zip(prompts, responses, strict=True)]
        self._check_context_length(predictor, rows)
        head = predictor.head
        corpus = pack_if_supported(make_response_corpus("", prompts, responses), predictor)

        losses = np.zeros(len(prompts))
        margins: list[list[float]] = [[] for _ in prompts]
        for batch, hidden_states in compute_hidden_states(predictor, corpus):
            with autocast_bf16(predictor.model):
                if self.readout:
                    logits = head.scale_and_softcap(self.readout(hidden_states).float())
                else:
                    logits = head.logits(hidden_states)  # (tokens, vocabulary)
            labels = batch.targets.to(logits.device)[:, None]  # (tokens, 1)
            label_logits = logits.gather(1, labels)[:, 0]
            np.add.at(losses, batch.example_indices, (logits.logsumexp(1) - label_logits).cpu().numpy())
            best_other_logits = logits.scatter_(1, labels, -torch.inf).amax(1)
            for index, margin in zip(batch.example_indices, (label_logits - best_other_logits).tolist(), strict=True):
                margins[index].append(margin)
        return list(map(ResponseScore, losses.tolist(), margins))

    @cached_property
    def context_length(self) -> int:
        """The most tokens that the model takes. This loads the model."""
        return get_max_positions(self.load().model.config)

    def _check_context_length(self, predictor: Predictor, rows: list[TokenIds]) -> None:
        longest = max(rows, key=len)
        context_length = get_max_positions(predictor.model.config)
        if len(longest) > context_length:
            raise InputError(
                f"A question takes {len(longest):,} tokens with the start of its response, and the model takes "
                f"{context_length:,}. It ends: {self.template.tokenizer.decode(longest[-24:-1])!r}"
            )

    @torch.no_grad()
    def _ends_its_turn(self) -> bool:
        """Tell whether this is a chat model. A pretrained model may well have a chat template, and not follow it."""
        template = self.template
        if not template.source:
            return False
        head = self.load().head
        end_ids = list(self.stop_ids) if template.end_of_turn_token_id is None else [template.end_of_turn_token_id]
        if not end_ids or max(end_ids) >= len(head.weight):
            return False
        try:
            prompts = [template.tokenize_prompt(make_single_turn(prompt)) for prompt in _COMPLETE_EXCHANGES]
            own_responses = self.generate(prompts, _TRIAL_RESPONSE_TOKENS)
            complete = [self._encode_turn(prompt, response) for prompt, response in _COMPLETE_EXCHANGES.items()]
        except InputError:  # The template wants more than one prompt, or the model cannot generate.
            return False

        # The turn may end after a complete response, or anywhere in one of the model's own.
        responses = own_responses + [[*response, end_ids[0]] for response in complete]
        hidden_states = torch.cat(self.hidden_states(prompts + prompts, responses))
        probabilities = head.logits(hidden_states.to(head.weight.device)).softmax(1)
        return bool(probabilities[:, end_ids].sum(1).max() >= _MIN_END_OF_TURN_PROBABILITY)

    def _encode_turn(self, prompt: str, response: str) -> TokenIds:
        """Return a response's tokens as the template writes them, up to the end of the turn."""
        chat = make_single_turn(prompt)
        text = self.template.render_last_turn(
            Conversation([*chat.messages, {"role": "assistant", "content": response}])
        )
        if self.template.render_prompt(chat).rstrip().endswith(THINK_START) and THINK_END not in text:
            text = f"{THINK_END}\n\n{text}"  # A model that always thinks ends no turn before it has thought.
        token_ids = self.template.tokenizer.encode(text, add_special_tokens=False)
        return list(takewhile(lambda token_id: token_id not in self.stop_ids, token_ids))


def make_response_corpus(name: str, prompts: Sequence[TokenIds], responses: Sequence[TokenIds]) -> Corpus:
    """Make a corpus with one document for each prompt, in which only the response is scored."""
    examples = []
    for document, (prompt, response) in enumerate(zip(prompts, responses, strict=True)):
        is_scored = [False] * len(prompt) + [True] * len(response)
        examples.append(make_example(prompt + response, document, is_scored))
    return Corpus(name, examples)


# A few tokens that any language model has, on which to check that a model was loaded rightly.
PROBE_BATCH = make_response_corpus("", [[0, 1]], [[2, 3]]).make_trial_batch()


def pack_if_supported(corpus: Corpus, predictor: Predictor, row_length: int = PACKED_LENGTH) -> Corpus:
    """Pack several examples into each row, if the model then computes what it does for each example alone.

    No row is longer than the model can see.
    """
    model = predictor.model
    contents = {field.name: getattr(corpus, field.name) for field in fields(Corpus)}
    if model.config.get_text_config()._attn_implementation not in _ATTENTION_WITH_ANY_MASK:
        return Corpus(**contents)
    if model not in _supports_packing:
        _supports_packing[model] = _try_packing(predictor)

    # Some models count their window by position in the row, so a whole packed row must fit it.
    span = min(attention_span(model), get_short_rope_length(model.config))
    has_images = any(IMAGE_TOKEN_KEY in example.inputs for example in corpus.examples)
    if span < PACKED_LENGTH or has_images or not _supports_packing[model]:
        return Corpus(**contents)
    max_row_length = max(min(MAX_ROW_LENGTH, span, get_max_positions(model.config)), PACKED_LENGTH)
    return PackedCorpus(**contents, max_packed_length=row_length, max_row_length=max_row_length)


@torch.no_grad()
def _try_packing(predictor: Predictor) -> bool:
    """Tell whether an example's hidden states stay the same when it is packed behind another."""
    token_ids = probe_token_ids(predictor.model)
    first, second = token_ids[:2]
    corpus = make_response_corpus("", [token_ids[:-1], [first, second, second, first]], [token_ids[-1:], token_ids[:2]])
    try:
        packed = predictor.hidden_states(PackedCorpus("", corpus.examples).make_batch([0, 1]))[1:]
    except MODEL_ERRORS:
        return False
    alone = predictor.hidden_states(corpus.make_batch([1]))
    return agree_within_rounding(packed.float(), alone.float(), predictor.model.dtype)


def cache_key(content: Sequence[Any]) -> str:
    """Return a short key for nested lists of tokens, and any images among them. It is stored with `replay.jsonl`."""
    image_urls = [url for token in find_image_tokens(content) for url in token.images]
    text = "".join([json.dumps(content), *image_urls]).encode()
    return f"{len(text)}-{zlib.crc32(text):08x}"
