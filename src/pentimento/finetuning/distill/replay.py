"""The data of a repair, in train, validation and test splits.

A chat model that was fine-tuned on chats replays its own conversations, beside any old data that the user gave. Any
other model replays the user's old data; or, if it is a causal language model and there is none, its own sampled text.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from pentimento.common import InputError
from pentimento.finetuning.chat.lm import LM, make_response_corpus, pack_if_supported
from pentimento.finetuning.chat.prompts import add_small_talk, generate_replay_prompts
from pentimento.finetuning.chat.task import NewTask, Prompt
from pentimento.finetuning.chat.thinking import ThinkingOff
from pentimento.finetuning.config import RepairConfig
from pentimento.finetuning.data.corpus import Corpus
from pentimento.finetuning.distill.margins import MarginCheck
from pentimento.finetuning.distill.scoring import Split, Splits
from pentimento.finetuning.models.generation import TokenIds
from pentimento.finetuning.pair import Job

# What results call the base model's own conversations.
_CONVERSATIONS_NAME = "the old model's answers"
# The sizes of the train, validation and test splits of a user's data.
_SPLIT_RATIOS = (2, 1, 1)


def split_plain_data(job: Job, old: Sequence[Corpus], new: Corpus) -> Splits:
    """Split each data set by document, for a model that replays no conversations."""
    if new.has_prompts:  # More was read, in case the base model was a chat model.
        new = new.take_tokens(job.data_config.max_tokens)
    return _make_splits(job, [corpus.split(*_SPLIT_RATIOS) for corpus in old], new.split(*_SPLIT_RATIOS))


@dataclass(frozen=True)
class ChatReplay:
    """The base model's own conversations.

    Attributes:
        prompts: By split.
        responses: By split, the start of each response. In a held-out split only the first few prompts have one,
            since it serves only to measure the loss.
        task_prompts: The prompts that it wrote inside the new task. The fine-tuned model is their teacher.
        borderline_prompts: Those that are somewhat like the task's, under its system prompt. It teaches them too.
        validation: Tells which responses to the validation prompts a candidate changes.
        is_task_varied: Whether the training prompts are hard to tell from any others.
    """

    prompts: Mapping[str, list[Prompt]]
    responses: Mapping[str, list[TokenIds]]
    task_prompts: list[Prompt]
    borderline_prompts: list[Prompt]
    validation: MarginCheck
    is_task_varied: bool
    config: RepairConfig

    @classmethod
    def generate(
        cls, job: Job, base_lm: LM, task: NewTask, max_new_tokens: int | None, config: RepairConfig, budget: float
    ) -> "ChatReplay | None":
        """Have the base model write prompts and respond. If it writes too few, return None to use old data alone."""
        chat_config = config.chat
        seed = job.data_config.seed
        # The budget scales what is trained on. The held-out splits keep their sizes.
        held_out_share = chat_config.validation_share + chat_config.test_share
        scale = held_out_share + budget * (1 - held_out_share)
        n_prompts = round(scale * chat_config.n_prompts)
        n_variants = round(scale * chat_config.n_variants)
        written, task_prompts, borderline, is_task_varied = generate_replay_prompts(
            base_lm, n_prompts, n_variants, task, config.prompts, seed, topic_share=chat_config.topic_share
        )
        if len(written) < chat_config.min_prompts:
            if job.old_data:
                return None
            raise InputError(
                f"{job.pair.before.name} wrote only {len(written)} different prompts of its own, and a repair needs "
                f"{chat_config.min_prompts}. Give --old-data (old_data=): conversations that it did well on, "
                "or prompts."
            )

        n_test = max(round(chat_config.test_share * len(written) / scale), 2)
        n_held_out = max(round(held_out_share * len(written) / scale), n_test + 2)
        prompts = {"train": written[n_held_out:], "validation": written[n_test:n_held_out], "test": written[:n_test]}

        with_small_talk = slice(None, None, chat_config.small_talk_every)
        rng = np.random.default_rng(seed)
        prompts["train"][with_small_talk] = add_small_talk(prompts["train"][with_small_talk], base_lm, rng)

        length = max_new_tokens or chat_config.response_tokens
        n_train = len(prompts["train"])
        first_test = n_train + len(prompts["validation"])
        to_generate = prompts["train"] + prompts["validation"] + prompts["test"][: chat_config.n_loss_prompts]
        limits = [length] * len(to_generate)
        for index in range(0, n_train, chat_config.long_every):
            limits[index] = max(length, chat_config.long_response_tokens)
        encoded = [base_lm.encode_prompt(prompt.chat) for prompt in to_generate]
        generated = base_lm.generate_until(encoded, limits, base_lm.stop_ids)
        validation = MarginCheck.create(
            base_lm, prompts["validation"], generated[n_train:first_test], chat_config.validation_odds_drop
        )
        responses = {
            "train": generated[:n_train],
            "validation": generated[n_train:first_test][: chat_config.n_loss_prompts],
            "test": generated[first_test:],
        }
        return cls(prompts, responses, task_prompts, borderline, validation, is_task_varied, config)

    def find_thinking_off(self, new: Corpus, lm: LM) -> ThinkingOff | None:
        """Return the means to keep the task with thinking off, if keeping it with thinking on would cost reasoning.

        A narrow task can go without reasoning while other prompts get it back. A varied one cannot.
        """
        return ThinkingOff.find(new, lm) if self.is_task_varied else None

    def split_data(self, job: Job, new: Corpus, lm: LM) -> Splits:
        """Split the user's data, and add the conversations as the last old corpus, in the chat template of `lm`."""
        predictor = lm.load()
        conversations = []
        for split_name in Splits._fields:
            responses = self.responses[split_name]
            prompts = [lm.encode_prompt(prompt.chat) for prompt in self.prompts[split_name][: len(responses)]]
            corpus = make_response_corpus(_CONVERSATIONS_NAME, prompts, responses)
            conversations.append(pack_if_supported(corpus, predictor))
        old_splits = [*(corpus.split(*_SPLIT_RATIOS) for corpus in job.old_data), conversations]

        thinking_off = self.find_thinking_off(new, lm)
        if thinking_off:
            new = thinking_off.apply_to_corpus(new)
        config = self.config.chat
        share = min(
            config.held_out_share, config.held_out_rows / len(new), config.held_out_tokens / new.n_targets.sum()
        )
        new_splits = [pack_if_supported(corpus, predictor) for corpus in new.split(1 - 2 * share, share, share)]
        return _make_splits(job, old_splits, new_splits)


def _make_splits(job: Job, old_splits: Sequence[Sequence[Corpus]], new_splits: Sequence[Corpus]) -> Splits:
    """Regroup each data set's three parts by split."""
    splits = []
    for index, name in enumerate(Splits._fields):
        old = [parts[index] for parts in old_splits]
        splits.append(Split(old, new_splits[index], job.cache / name, job.data_config.seed))
    return Splits(*splits)
