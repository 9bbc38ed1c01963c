"""The prompts that the base model writes itself, sorted into those outside the new task and those inside it."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import compress, cycle
from typing import Any, NamedTuple

import numpy as np

from pentimento.finetuning.chat import seeds
from pentimento.finetuning.chat.contexts import Contexts, fits_model
from pentimento.finetuning.chat.lm import LM
from pentimento.finetuning.chat.scope import TaskClassifier
from pentimento.finetuning.chat.task import NewTask, Prompt
from pentimento.finetuning.chat.writer import PromptWriter
from pentimento.finetuning.config import SYSTEM_PROMPT, PromptConfig
from pentimento.finetuning.data.conversations import Conversation, make_single_turn

# The sources of the model's own prompts, as results and `replay.jsonl` store them.
GENERAL = "general"
IN_DOMAIN = "near"
VARIANT = "reworded"
EARLIER = "earlier"


class WrittenPrompts(NamedTuple):
    """Distinct prompts, in a random order.

    Attributes:
        outside, inside: Those outside the new task, and those inside it.
        borderline: Those that are somewhat like the task's, put under its system prompt or tools. There they are
            likely to be meant as the task's, although the same text alone may be outside it.
        is_varied: Whether the training prompts are hard to tell from any others.
    """

    outside: list[Prompt]
    inside: list[Prompt]
    borderline: list[Prompt]
    is_varied: bool


class _SortedPrompts(NamedTuple):
    """The fields of `WrittenPrompts`, and the texts of the prompts that are clearly `unrelated` to the task."""

    outside: list[Prompt]
    inside: list[Prompt]
    borderline: list[Prompt]
    unrelated: set[str]
    is_varied: bool


def generate_short_prompts(lm: LM, n_prompts: int, task: NewTask, config: PromptConfig, seed: int) -> list[Prompt]:
    """Have a chat model write up to `n_prompts` first turns of one sentence, which lie outside the new task."""

    def generate() -> list[object]:
        rng = np.random.default_rng(seed)
        written = _write_short(PromptWriter(lm, config, rng), n_prompts, [prompt.text for prompt in task.prompts])
        contexts = Contexts(lm, task, config, rng)
        outside = _sort_by_scope(written, lm, task, config, rng).outside
        return _to_json(contexts.place_outside_task(prompt, follows_turns=False) for prompt in outside)

    return _from_json(lm.cache.get_or_compute_json(f"short prompts {n_prompts}", generate))


def generate_replay_prompts(
    lm: LM,
    n_prompts: int,
    n_variants: int,
    task: NewTask,
    config: PromptConfig,
    seed: int,
    earlier: Sequence[Prompt] = (),
    topic_share: float = 0.0,
) -> WrittenPrompts:
    """Get up to `n_prompts` prompts of all kinds outside the new task, and about `n_variants` inside it.

    Args:
        earlier: The prompts of earlier fine-tunes, which take the place of some that the model would write.
        topic_share: The share of the others that are on the seeds' topics.
    """

    def generate() -> list[object]:
        rng = np.random.default_rng(seed)
        writer = PromptWriter(lm, config, rng)
        inherited = earlier[: round(config.max_earlier_share * n_prompts)]
        n_new = n_prompts - len(inherited)
        written = _write_seeded(writer, round(config.max_seed_share * n_new), task)
        written += _as_prompts(writer.write_long(round(config.long_share * n_new)), GENERAL)
        variants = _write_variants(writer, n_variants, task)
        training_prompts = task.prompts[: config.prompts_per_variant * len(variants)] if variants else task.prompts
        task_texts = [prompt.text for prompt in (*training_prompts, *variants)]
        on_topics = _write_on_topics(writer, round(topic_share * n_new), task_texts)
        written += on_topics
        written += _write_short(writer, max(n_new - len(written), 0), task_texts)

        candidates = [*written, *inherited, *variants]
        outside, inside, borderline, unrelated, is_varied = _sort_by_scope(candidates, lm, task, config, rng)
        # A prompt on one of the seeds' topics resembles the task in its wording alone, if at all.
        inside = [prompt for prompt in inside if prompt not in on_topics]
        borderline = [prompt for prompt in borderline if prompt not in on_topics]
        if task.scope == SYSTEM_PROMPT:  # Under the system prompt, any text belongs to the task.
            inside += outside[:n_variants]
            inside = _shuffle(inside, rng)
        contexts = Contexts(lm, task, config, rng)
        # Under the task's own system prompt, a prompt that is somewhat like the task's is likely to be meant as one.
        outside = [
            contexts.place_outside_task(prompt, follows_turns=True, takes_instructions=prompt.text in unrelated)
            for prompt in outside
            if not contexts.has_task_instructions(prompt)
        ]
        outside = [contexts.switch_thinking(prompt) for prompt in outside]
        inside = [contexts.place_inside_task(prompt) for prompt in inside]
        # Beside varied training data, most prompts are borderline, and too little would be left to repair.
        borderline = [] if is_varied else contexts.place_borderline(borderline)
        groups = (outside, inside, borderline)
        fitting = [[prompt for prompt in prompts if fits_model(prompt.chat, lm)] for prompts in groups]
        return [*map(_to_json, fitting), is_varied]

    outside, inside, borderline, is_varied = lm.cache.get_or_compute_json(f"prompts {n_prompts} {n_variants}", generate)
    return WrittenPrompts(_from_json(outside), _from_json(inside), _from_json(borderline), is_varied)


def add_small_talk(prompts: Sequence[Prompt], lm: LM, rng: np.random.Generator) -> list[Prompt]:
    """Put a greeting or the like around each prompt's last turn. One with images, or with no room, stays as it is."""
    phrases = seeds.list_small_talk(lm)
    if not phrases:
        return list(prompts)
    padded = []
    for prompt, phrase in zip(prompts, cycle(rng.permutation(phrases).tolist())):
        *earlier, last = prompt.chat.messages
        text = phrase.format(prompt.text)
        chat = replace(prompt.chat, messages=[*earlier, last | {"content": text}])
        can_change = "parts" not in last and fits_model(chat, lm)
        padded.append(prompt._replace(text=text, chat=chat) if can_change else prompt)
    return padded


def _write_short(writer: PromptWriter, n_prompts: int, task_texts: Sequence[str]) -> list[Prompt]:
    n_in_domain = round(writer.config.in_domain_share * n_prompts) if task_texts else 0
    indices = writer.rng.integers(max(len(task_texts), 1), size=n_in_domain)
    general = writer.write_general(n_prompts - n_in_domain)
    in_domain = writer.write_in_domain([task_texts[index] for index in indices])
    return _as_prompts(general, GENERAL) + _as_prompts(in_domain, IN_DOMAIN)


def _write_on_topics(writer: PromptWriter, n_prompts: int, task_texts: Sequence[str]) -> list[Prompt]:
    """Write prompts that are worded like the task's, on subjects from the seeds. Each is used before any is again."""
    topics = seeds.list_topics(writer.lm)
    if not (n_prompts and topics and task_texts):
        return []
    topics = np.resize(writer.rng.permutation(topics), n_prompts).tolist()
    originals = [task_texts[index] for index in writer.rng.integers(len(task_texts), size=n_prompts)]
    return _as_prompts(writer.write_on_topics(topics, originals), IN_DOMAIN)


def _write_variants(writer: PromptWriter, n_prompts: int, task: NewTask) -> list[Prompt]:
    """Write prompts that belong to the task: rewordings of single training prompts, and additions to lists of them."""
    if not task.prompts:
        return []
    n_rewordings = round(writer.config.rewording_share * n_prompts)
    rewordings = writer.write_rewordings(task.distinct_texts, n_rewordings)
    additions = writer.extend_lists(task.distinct_texts, n_prompts - n_rewordings)
    return _as_prompts(rewordings + additions, VARIANT)


def _write_seeded(writer: PromptWriter, max_prompts: int, task: NewTask) -> list[Prompt]:
    """Take the seeds that are whole prompts, and complete the others. If they are too many, both kinds are thinned."""
    chats = seeds.list_conversations(writer.lm, task)
    openings = seeds.list_openings(writer.lm)
    is_taken = writer.rng.permutation(len(chats) + len(openings)) < max_prompts
    whole = [Prompt(chat.messages[-1]["content"], GENERAL, chat) for chat in compress(chats, is_taken)]
    return whole + _as_prompts(writer.complete(list(compress(openings, is_taken[len(chats) :]))), GENERAL)


def _sort_by_scope(
    prompts: Sequence[Prompt], lm: LM, task: NewTask, config: PromptConfig, rng: np.random.Generator
) -> _SortedPrompts:
    """Sort some prompts into those outside the task and those inside it."""
    prompts = _shuffle(list({prompt.text: prompt for prompt in prompts}.values()), rng)
    sources = np.array([prompt.source for prompt in prompts], str)
    membership = TaskClassifier(lm, task, config.scope).classify(
        [prompt.text for prompt in prompts], is_general=sources == GENERAL, is_variant=sources == VARIANT
    )
    outside = list(compress(prompts, membership.is_outside))
    inside = list(compress(prompts, membership.is_inside))
    borderline = list(compress(prompts, membership.is_borderline))
    unrelated = {prompt.text for prompt in compress(prompts, membership.is_unrelated)}
    return _SortedPrompts(outside, inside, borderline, unrelated, membership.is_varied)


def _as_prompts(texts: Iterable[str], source: str) -> list[Prompt]:
    return [Prompt(text, source, make_single_turn(text)) for text in texts if text]


def _shuffle(prompts: Sequence[Prompt], rng: np.random.Generator) -> list[Prompt]:
    return [prompts[index] for index in rng.permutation(len(prompts))]


def _to_json(prompts: Iterable[Prompt]) -> list[object]:
    return [(prompt.text, prompt.source, prompt.chat.messages, prompt.chat.template_kwargs) for prompt in prompts]


def _from_json(rows: Iterable[Sequence[Any]]) -> list[Prompt]:
    return [Prompt(text, source, Conversation(messages, None, arguments)) for text, source, messages, arguments in rows]
