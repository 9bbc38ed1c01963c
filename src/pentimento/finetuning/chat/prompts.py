"""Prompts that the base model writes itself: general ones, and in-domain ones that resemble the training data.

Given its chat template up to the start of the user's turn, a chat model writes that turn too (Magpie; Xu et al. 2024).
Given also the first words of a training prompt, it writes one that looks like the new task and is about something else.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import compress, takewhile
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn.feature_extraction.text import TfidfVectorizer
from torch import Tensor

from pentimento.finetuning.chat.lm import LM
from pentimento.finetuning.chat.matching import normalised_words
from pentimento.finetuning.config import PromptConfig
from pentimento.finetuning.data.conversations import Completion, Conversation, make_single_turn
from pentimento.finetuning.data.corpus import Corpus, Example
from pentimento.finetuning.data.template import ChatTemplate
from pentimento.finetuning.models.generation import BatchGenerator, TokenIds, sample_tokens

# The two sources of the model's own prompts, as results and `replay.jsonl` store them.
GENERAL = "general"
IN_DOMAIN = "near"

_SENTENCE_END = re.compile(r"[.?!。？！؟\n]")
# A mark this early is more likely part of an abbreviation or a number than the end of a sentence.
_MIN_SENTENCE_CHARACTERS = 12
# In a script without spaces, a training prompt's "first word" would be all of it.
_MAX_OPENING_CHARACTERS = 24


class Prompt(NamedTuple):
    """A conversation that ends with the user's turn, `text`. `source` is `GENERAL`, `IN_DOMAIN` or a file's name."""

    text: str
    source: str
    chat: Conversation


class NewTask(NamedTuple):
    """The prompts of the training data, with their system prompts and tools, and its responses."""

    prompts: Sequence[Prompt] = ()
    responses: Sequence[str] = ()

    @classmethod
    def from_corpus(cls, corpus: Corpus, template: ChatTemplate) -> "NewTask":
        """Read the first turn of each conversation."""
        return cls._from_turns([_first_turn(example, template) for example in corpus.examples], corpus.name)

    @classmethod
    def from_token_ids(cls, rows: Iterable[TokenIds], template: ChatTemplate) -> "NewTask":
        """Read every turn of rows that went through the template. A packed row holds several conversations."""
        return cls._from_turns([turn for token_ids in rows for turn in template.parse_exchanges(token_ids)], "")

    @classmethod
    def _from_turns(cls, turns: Sequence[tuple[Conversation, str]], source: str) -> "NewTask":
        prompts = [Prompt(chat.messages[-1]["content"], source, chat) for chat, _ in turns]
        responses = [response for _, response in turns if response]
        return cls([prompt for prompt in prompts if prompt.text], responses)


def read_first_exchange(example: Example, template: ChatTemplate) -> Conversation:
    """Return a row up to its second prompt: any system prompt, the first prompt, and all that responds to that."""
    row = example.origin
    if isinstance(row, Conversation):
        prompt_positions = [position for position, message in enumerate(row.messages) if message["role"] == "user"]
        end = prompt_positions[1] if len(prompt_positions) > 1 else None
        return Conversation(row.messages[:end], None, row.template_kwargs)
    chat, response = _first_turn(example, template)
    return replace(chat, messages=[*chat.messages, {"role": "assistant", "content": response}])


def _first_turn(example: Example, template: ChatTemplate) -> tuple[Conversation, str]:
    """Return a row's first prompt and its response."""
    row = example.origin
    if isinstance(row, Completion):
        return make_single_turn(row.prompt.strip()), row.response
    if not isinstance(row, Conversation):  # It went through the template already, so it is read from its text.
        turns = template.parse_exchanges(example.inputs["input_ids"].tolist())
        return next(turns, (make_single_turn(""), ""))

    roles = [message["role"] for message in row.messages]
    n_prompt_messages = roles.index("user") + 1 if "user" in roles else 0
    responses = [message["content"] for message in row.messages[n_prompt_messages:] if message["role"] == "assistant"]
    chat = (
        Conversation(row.messages[:n_prompt_messages], None, row.template_kwargs)
        if n_prompt_messages
        else make_single_turn("")
    )
    return chat, responses[0] if responses else ""


class TaskSimilarity:
    """The similarity of a text to the training prompts, from 0 to 1.

    It is the mean cosine with the nearest ones, by TF-IDF of the character n-grams that the training prompts have.
    """

    def __init__(self, task: NewTask, config: PromptConfig) -> None:
        self._config = config
        self._vectorizer = TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 5), sublinear_tf=True)
        distinct_texts = list(dict.fromkeys(prompt.text for prompt in task.prompts))
        self._task_vectors = self._vectorizer.fit_transform(distinct_texts)

    def __call__(self, prompts: Sequence[Prompt]) -> np.ndarray:
        vectors = self._vectorizer.transform([prompt.text for prompt in prompts])
        return self._sorted_cosines(vectors)[:, : self._config.n_neighbours].mean(1)

    @property
    def task_threshold(self) -> float:
        """The similarity from which a prompt may well belong to the new task."""
        if self._task_vectors.shape[0] == 1:  # With nothing to compare the one prompt with, only near copies count.
            return 0.9
        # Each training prompt's nearest neighbour is itself, which is skipped.
        neighbours = self._sorted_cosines(self._task_vectors)[:, 1 : self._config.n_neighbours + 1]
        return float(np.quantile(neighbours.mean(1), self._config.task_quantile))

    def _sorted_cosines(self, vectors: Any) -> np.ndarray:
        cosines = (vectors @ self._task_vectors.T).toarray()  # (texts, training prompts)
        return -np.sort(-cosines, 1)


def generate_prompts(lm: LM, n_prompts: int, task: NewTask, config: PromptConfig, seed: int) -> list[Prompt]:
    """Have a chat model write up to `n_prompts` different prompts that lie outside the new task, in a random order."""

    def generate() -> list[object]:
        prompts = PromptGenerator(lm, task, config, seed).generate(n_prompts)
        return [(prompt.text, prompt.source, prompt.chat.messages, prompt.chat.template_kwargs) for prompt in prompts]

    rows = lm.cache.get_or_compute_json(f"prompts {n_prompts}", generate)
    return [Prompt(text, source, Conversation(messages, None, arguments)) for text, source, messages, arguments in rows]


@dataclass(frozen=True)
class PromptGenerator:
    """A chat model that writes the user's turn.

    A repair must learn to tell its prompts from the training prompts by what they ask for. So nothing else may tell
    them apart: not their length, words, case, punctuation or system prompt.
    """

    lm: LM
    task: NewTask
    config: PromptConfig
    seed: int

    def generate(self, n_prompts: int) -> list[Prompt]:
        config = self.config
        rng = np.random.default_rng(self.seed)
        n_in_domain = round(config.in_domain_share * n_prompts) if self.task.prompts else 0
        n_unbiased = int(n_in_domain * (1 - config.familiar_share))

        # Each in-domain prompt begins with the first one or two words of a training prompt.
        indices = rng.integers(max(len(self.task.prompts), 1), size=n_in_domain)
        originals = [self.task.prompts[index] for index in indices]
        openings = []
        for original in originals:
            first_words = original.text.split()[: rng.integers(1, 3)]
            openings.append(" ".join(first_words)[:_MAX_OPENING_CHARACTERS])

        general_texts = self._complete([""] * (n_prompts - n_in_domain), self.seed, favour_task_words=False)
        in_domain_texts = self._complete(openings[:n_unbiased], self.seed + 1, favour_task_words=False)
        in_domain_texts += self._complete(openings[n_unbiased:], self.seed + 2, favour_task_words=True)

        by_text = {text: Prompt(text, GENERAL, make_single_turn(text)) for text in general_texts if text}
        for text, original in zip(in_domain_texts, originals, strict=True):
            if not text:
                continue
            text = self._vary_typing(text, rng)
            keeps_context = rng.random() < config.context_share
            chat = _replace_last_turn(original.chat, text) if keeps_context else make_single_turn(text)
            by_text[text] = Prompt(text, IN_DOMAIN, chat)

        prompts = drop_task_prompts(list(by_text.values()), self.task, config)
        return [prompts[index] for index in rng.permutation(len(prompts))]

    def _complete(self, openings: list[str], seed: int, *, favour_task_words: bool) -> list[str]:
        """Complete each opening to one sentence. Those that come out too short to be a prompt are empty."""
        config = self.config
        template = self.lm.template
        generator = torch.Generator().manual_seed(seed)
        mark_ids = [token_id for token, token_id in template.tokenizer.get_vocab().items() if token in (".", "?", "!")]
        end_ids = [*self.lm.stop_ids, *mark_ids]
        favoured_ids = sorted(self._task_token_ids() - set(mark_ids)) if favour_task_words else []

        def sample_next(generated: Tensor, logits: Tensor) -> Tensor:
            n_generated = generated.shape[1]
            if n_generated == 0 and not any(openings):
                lowest_kept = logits.topk(min(config.n_first_tokens, logits.shape[1])).values[:, -1:]
                logits = logits.masked_fill(logits < lowest_kept, -torch.inf)
                return sample_tokens((logits / config.first_token_temperature).softmax(1), generator)
            logits = logits / config.temperature
            logits[:, favoured_ids] += config.familiar_bias
            if n_generated >= config.min_tokens:
                logits[:, end_ids] += config.end_bias
            return sample_tokens(logits.softmax(1), generator)

        prefixes = [template.tokenize_prompt_start(opening) for opening in openings]
        batch_generator = BatchGenerator(self.lm.load(), self.lm.stop_ids, sampler=sample_next)
        continuations = batch_generator.generate(prefixes, config.max_tokens)
        n_template_tokens = len(template.tokenize_prompt_start(""))
        return [
            self._first_sentence(prefix[n_template_tokens:], continuation)
            for prefix, continuation in zip(prefixes, continuations, strict=True)
        ]

    def _first_sentence(self, opening: TokenIds, continuation: TokenIds) -> str:
        """Decode the user's turn up to the end of its first sentence. One that was cut off loses its last word."""
        template = self.lm.template
        special_ids = {*template.tokenizer.all_special_ids, *self.lm.stop_ids}
        turn = list(takewhile(lambda token_id: token_id not in special_ids, continuation))
        end_of_turn_text = template.user_delimiters[1].strip() or "\0"
        text, end_of_turn, _ = template.tokenizer.decode(opening + turn).strip().partition(end_of_turn_text)

        sentence_end = _SENTENCE_END.search(text, _MIN_SENTENCE_CHARACTERS)
        was_cut_off = not end_of_turn and len(turn) == len(continuation)
        if sentence_end:
            text = text[: sentence_end.end()]
        elif was_cut_off:
            text = text.rsplit(" ", 1)[0]
        text = text.strip()
        return text if len(text.split()) > 1 or len(text) > 5 else ""

    def _task_token_ids(self) -> set[int]:
        """Return the tokens of the training prompts, both as typed and as names are written."""
        token_ids = set()
        for prompt in self.task.prompts:
            for text in (prompt.text, prompt.text.title()):
                token_ids.update(self.lm.template.tokenizer.encode(f" {text}", add_special_tokens=False, verbose=False))
        return token_ids

    def _vary_typing(self, text: str, rng: np.random.Generator) -> str:
        """Vary the case and the last punctuation mark, as people do."""
        spellings = [text, text.lower(), text[0].upper() + text[1:]]
        text = spellings[rng.integers(len(spellings))]
        if rng.random() < self.config.unpunctuated_share:
            return text.rstrip(".?!") or text
        return text


def drop_task_prompts(prompts: list[Prompt], task: NewTask, config: PromptConfig) -> list[Prompt]:
    """Drop the prompts that may belong to the new task, since replaying those would undo it.

    Varied training data is so unlike itself that any prompt would pass for part of it. So a prompt is dropped only if
    it is also more similar to that data than most general prompts are, or is one of the training prompts.
    """
    if not prompts or not task.prompts:
        return prompts
    similarity = TaskSimilarity(task, config)
    similarities = similarity(prompts)
    general_similarities = similarities[[prompt.source == GENERAL for prompt in prompts]]
    is_outside_task = similarities < similarity.task_threshold
    if len(general_similarities):
        is_outside_task |= similarities <= np.quantile(general_similarities, config.general_quantile)

    trained_on = {tuple(normalised_words(prompt.text)) for prompt in task.prompts}
    outside_task = compress(prompts, is_outside_task)
    return [prompt for prompt in outside_task if tuple(normalised_words(prompt.text)) not in trained_on]


def _replace_last_turn(chat: Conversation, text: str) -> Conversation:
    """Replace the text of the user's last turn, and keep its images."""
    message: dict[str, Any] = {"role": "user", "content": text}
    images = [part for part in chat.messages[-1].get("parts", ()) if part["type"] == "image"]
    if images:
        message["parts"] = [*images, {"type": "text", "text": text}]
    return replace(chat, messages=[*chat.messages[:-1], message])
