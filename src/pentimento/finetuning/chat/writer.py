"""Have a chat model write the user's turn.

Given its chat template up to the start of that turn, a chat model writes it too (Magpie; Xu et al. 2024). Given also
the first words of a training prompt, it writes one that looks like the new task and is about something else. Given a
list of training prompts, it adds one that belongs to the task (as in Self-Instruct; Wang et al. 2023). Given one and
"In other words:", it rewords that one. Given a topic, it asks about that.
"""

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile

import numpy as np
import torch
from torch import Tensor

from pentimento.finetuning.chat.lm import LM
from pentimento.finetuning.config import PromptConfig
from pentimento.finetuning.models.generation import BatchGenerator, EndRule, TokenIds, TokenSampler, sample_tokens

_SENTENCE_END = re.compile(r"[.?!。？！؟\n]")
# A mark this early is more likely part of an abbreviation or a number than the end of a sentence.
_MIN_SENTENCE_CHARACTERS = 12
# In a script without spaces, a training prompt's "first word" would be all of it.
_MAX_OPENING_CHARACTERS = 24
# A list of training prompts has this heading, this many prompts of at most this length, and is continued this often.
_LIST_HEADING = "Here are some different messages from users:"
_PROMPTS_PER_LIST = 5
_MAX_LISTED_CHARACTERS = 200
_VARIANTS_PER_LIST = 16
# What stands between a training prompt and its rewording, and the ways in which a rewording begins.
_REWORDING_CUE = " In other words:"
_REWORDING_OPENINGS = ("I", "I'd like", "Can", "Tell me", "Do", "How", "Is", "Are", "Please", "What", "My", "Any")
_TOPIC_CUE = "Topic: {}\nQuestion: "
# The marks and spaces with which a prompt ends.
_ENDING = re.compile(r"[\s.?!]*$")


@dataclass(frozen=True)
class PromptWriter:
    """A writer of prompts' texts. A text that comes out too short to be a prompt is empty.

    A repair must learn to tell these from the training prompts by what they ask for. So nothing else may tell them
    apart: not their length, words, case or punctuation.
    """

    lm: LM
    config: PromptConfig
    rng: np.random.Generator

    def write_general(self, n_prompts: int) -> list[str]:
        """Write one sentence each, on any topic."""
        return self.complete([""] * n_prompts)

    def write_in_domain(self, originals: Sequence[str]) -> list[str]:
        """Write a prompt that begins with the first one or two words of each of these, and ends with its marks."""
        openings = list(map(self._take_first_words, originals))
        n_unbiased = int(len(openings) * (1 - self.config.familiar_share))
        texts = self.complete(openings[:n_unbiased])
        texts += self.complete(openings[n_unbiased:], favoured_ids=self._find_tokens(originals))
        return [self._vary_typing(text, original) for text, original in zip(texts, originals, strict=True)]

    def write_on_topics(self, topics: Sequence[str], originals: Sequence[str]) -> list[str]:
        """Write a prompt on each topic, which begins and ends like the training prompt beside it."""
        cues = [_TOPIC_CUE.format(topic) for topic in topics]
        texts = self.complete(list(map(self._take_first_words, originals)), cues=cues)
        return [self._vary_typing(text, original) for text, original in zip(texts, originals, strict=True)]

    def write_long(self, n_prompts: int) -> list[str]:
        """Write prompts of several sentences."""
        config = self.config
        prefixes = [self.lm.template.tokenize_prompt_start("")] * n_prompts
        max_tokens = min(config.long_tokens, self.lm.context_length // 2)
        sampler = self._make_sampler(config.temperature, varies_first_token=True, end_bias=0.0)
        return [self._read_turn([], tokens)[0] for tokens in self._sample(prefixes, max_tokens, sampler)]

    def extend_lists(self, task_texts: Sequence[str], n_prompts: int) -> list[str]:
        """Write prompts that belong to the task, as further items of lists of `task_texts`."""
        config = self.config
        sampler = self._make_sampler(config.variant_temperature, varies_first_token=False, end_bias=0.0)
        texts = []
        for _ in range(math.ceil(n_prompts / _VARIANTS_PER_LIST)):
            listed = self.rng.permutation(len(task_texts))[:_PROMPTS_PER_LIST]
            lines = [_shorten(task_texts[index]) for index in listed]
            prefix = self.lm.template.tokenize_prompt_start("\n- ".join([_LIST_HEADING, *lines]) + "\n-")
            for tokens in self._sample([prefix] * _VARIANTS_PER_LIST, config.max_tokens, sampler):
                turn, was_cut_off = self._read_turn([], tokens)
                line, line_break, _ = turn.partition("\n")
                texts.append(_finish(line, was_cut_off=was_cut_off and not line_break))
        return texts[:n_prompts]

    def write_rewordings(self, task_texts: Sequence[str], n_prompts: int) -> list[str]:
        """Reword training prompts, each from an opening that makes it leave their own wording."""
        originals = self.rng.integers(len(task_texts), size=n_prompts)
        cues = [_shorten(task_texts[index]) + _REWORDING_CUE + " " for index in originals]
        openings = self.rng.choice(_REWORDING_OPENINGS, n_prompts).tolist()
        return self.complete(openings, cues=cues)

    def complete(
        self, openings: Sequence[str], favoured_ids: Collection[int] = (), cues: Sequence[str] = ()
    ) -> list[str]:
        """Complete each opening to one sentence. Each follows its text from `cues`, if there are any."""
        config = self.config
        template = self.lm.template
        sampler = self._make_sampler(
            config.temperature,
            varies_first_token=not any(openings),
            end_bias=config.end_bias,
            favoured_ids=favoured_ids,
        )
        starts = map(str.__add__, cues, openings) if cues else openings
        prefixes = [template.tokenize_prompt_start(start) for start in starts]
        opening_ids = [template.tokenizer.encode(opening, add_special_tokens=False) for opening in openings]

        def read_sentence(index: int, tokens: TokenIds) -> tuple[str, bool]:
            turn, was_cut_off = self._read_turn(opening_ids[index], tokens)
            sentence_end = _SENTENCE_END.search(turn, _MIN_SENTENCE_CHARACTERS)
            return (turn[: sentence_end.end()], False) if sentence_end else (turn, was_cut_off)

        def has_ended(index: int, tokens: TokenIds) -> bool:
            return not read_sentence(index, tokens)[1]

        texts = []
        for index, tokens in enumerate(self._sample(prefixes, config.max_tokens, sampler, has_ended)):
            sentence, was_cut_off = read_sentence(index, tokens)
            texts.append(_finish(sentence, was_cut_off=was_cut_off))
        return texts

    def _take_first_words(self, text: str) -> str:
        first_words = text.split()[: self.rng.integers(1, 3)]
        return " ".join(first_words)[:_MAX_OPENING_CHARACTERS]

    def _make_sampler(
        self, temperature: float, *, varies_first_token: bool, end_bias: float, favoured_ids: Collection[int] = ()
    ) -> TokenSampler:
        config = self.config
        generator = torch.Generator().manual_seed(int(self.rng.integers(2**31)))
        end_ids = [*self.lm.stop_ids, *self._mark_ids]
        favoured = sorted(set(favoured_ids) - set(self._mark_ids))

        def sample_next(generated: Tensor, logits: Tensor) -> Tensor:
            n_generated = generated.shape[1]
            if n_generated == 0 and varies_first_token:
                lowest_kept = logits.topk(min(config.n_first_tokens, logits.shape[1])).values[:, -1:]
                logits = logits.masked_fill(logits < lowest_kept, -torch.inf)
                return sample_tokens((logits / config.first_token_temperature).softmax(1), generator)
            logits = logits / temperature
            logits[:, favoured] += config.familiar_bias
            if n_generated >= config.min_tokens:
                logits[:, end_ids] += end_bias
            return sample_tokens(logits.softmax(1), generator)

        return sample_next

    def _sample(
        self, prefixes: Sequence[TokenIds], max_tokens: int, sampler: TokenSampler, should_end: EndRule | None = None
    ) -> list[TokenIds]:
        generator = BatchGenerator(self.lm.load(), self.lm.stop_ids, sampler=sampler, should_end=should_end)
        return generator.generate(prefixes, max_tokens)

    def _read_turn(self, opening: TokenIds, continuation: TokenIds) -> tuple[str, bool]:
        """Decode the user's turn, and tell whether it was cut off."""
        template = self.lm.template
        special_ids = {*template.tokenizer.all_special_ids, *self.lm.stop_ids}
        turn = list(takewhile(lambda token_id: token_id not in special_ids, continuation))
        end_of_turn_text = template.user_delimiters[1].strip() or "\0"
        text, end_of_turn, _ = template.tokenizer.decode(opening + turn).strip().partition(end_of_turn_text)
        return text.strip(), not end_of_turn and len(turn) == len(continuation)

    @cached_property
    def _mark_ids(self) -> list[int]:
        """The tokens that end a sentence."""
        vocabulary = self.lm.template.tokenizer.get_vocab()
        return [vocabulary[mark] for mark in ".?!" if mark in vocabulary]

    def _find_tokens(self, texts: Sequence[str]) -> set[int]:
        """Return the tokens of some texts, both as typed and as names are written."""
        token_ids = set()
        for text in texts:
            for spelling in (text, text.title()):
                token_ids.update(
                    self.lm.template.tokenizer.encode(f" {spelling}", add_special_tokens=False, verbose=False)
                )
        return token_ids

    def _vary_typing(self, text: str, original: str) -> str:
        """Vary the case and the last punctuation mark, as people do. Otherwise the text ends as `original` does."""
        spellings = [text, text.lower(), text[:1].upper() + text[1:]]
        text = _ENDING.sub("", spellings[self.rng.integers(len(spellings))])
        if not text or self.rng.random() < self.config.unpunctuated_share:
            return text
        return text + original.removeprefix(_ENDING.sub("", original)).rstrip()


def _shorten(text: str) -> str:
    """Put a training prompt on one line of limited length."""
    return " ".join(text.split())[:_MAX_LISTED_CHARACTERS]


def _finish(text: str, *, was_cut_off: bool) -> str:
    """Drop the last word of a text that was cut off, and all of one that is too short to be a prompt."""
    if was_cut_off:
        text = text.rsplit(" ", 1)[0]
    text = text.strip()
    return text if len(text.split()) > 1 or len(text) > 5 else ""
