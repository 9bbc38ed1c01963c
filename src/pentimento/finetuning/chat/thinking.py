"""A chat template's switch for thinking.

With thinking off, Qwen3's template ends the prompt with an empty block of reasoning. It puts the same block into every
training response that has no reasoning. Such rows teach a model to write that block itself, and so never to think.
"""

from dataclasses import dataclass, replace

import torch

from pentimento.finetuning.chat.lm import LM
from pentimento.finetuning.chat.task import Prompt
from pentimento.finetuning.data.conversations import THINKING_SWITCHES, make_single_turn
from pentimento.finetuning.data.corpus import IGNORE_INDEX, Corpus, Example
from pentimento.finetuning.models.generation import TokenIds

# Data teaches a model not to think if at least this share of its rows have the empty block in a response.
_MIN_SHARE_WITHOUT_REASONING = 0.9
_TRIAL_CHAT = make_single_turn("Hello!")


def find_thinking_switches(lm: LM) -> list[str]:
    """Return the arguments that change the prompt of this model's template."""

    def render(switch: str, is_on: bool) -> str:
        return lm.template.render_prompt(replace(_TRIAL_CHAT, template_kwargs={switch: is_on}))

    return [switch for switch in THINKING_SWITCHES if render(switch, True) != render(switch, False)]


def set_thinking(prompt: Prompt, switches: list[str], is_on: bool) -> Prompt:
    """Return a prompt with thinking turned on or off."""
    arguments = prompt.chat.template_kwargs | dict.fromkeys(switches, is_on)
    return prompt._replace(chat=replace(prompt.chat, template_kwargs=arguments))


@dataclass(frozen=True)
class ThinkingOff:
    """A way to read a task as one that is asked with thinking off. `empty_block` then belongs to the prompt."""

    switches: list[str]
    empty_block: TokenIds

    @classmethod
    def find(cls, new_data: Corpus, lm: LM) -> "ThinkingOff | None":
        """Return it if the template has such a block, and the new data's responses are scored on it."""
        switches = find_thinking_switches(lm)
        with_thinking, without_thinking = (
            lm.encode_prompt(replace(_TRIAL_CHAT, template_kwargs=dict.fromkeys(switches, is_on)))
            for is_on in (True, False)
        )
        empty_block = without_thinking[len(with_thinking) :]
        if not empty_block or without_thinking != with_thinking + empty_block:
            return None
        found = cls(switches, empty_block)
        n_with_block = sum(bool(found._find_blocks(example)) for example in new_data.examples)
        return found if n_with_block >= _MIN_SHARE_WITHOUT_REASONING * len(new_data) else None

    def apply_to_prompt(self, prompt: Prompt) -> Prompt:
        """Turn a prompt's thinking off."""
        return set_thinking(prompt, self.switches, is_on=False)

    def apply_to_corpus(self, corpus: Corpus) -> Corpus:
        """Stop scoring the empty blocks."""
        return replace(corpus, examples=list(map(self._apply_to_example, corpus.examples)))

    def _apply_to_example(self, example: Example) -> Example:
        targets = example.targets.clone()
        for start in self._find_blocks(example):
            targets[start : start + len(self.empty_block)] = IGNORE_INDEX
        if (targets == IGNORE_INDEX).all():  # A row that was cut short may have nothing else to score.
            return example
        rejected = self._apply_to_example(example.rejected) if example.rejected else None
        return example._replace(targets=targets, rejected=rejected)

    def _find_blocks(self, example: Example) -> list[int]:
        """Return the positions from which an example's targets are the empty block."""
        if len(example.targets) < len(self.empty_block):
            return []
        windows = example.targets.unfold(0, len(self.empty_block), 1)  # (positions, tokens of the block)
        return (windows == torch.tensor(self.empty_block)).all(1).nonzero()[:, 0].tolist()
