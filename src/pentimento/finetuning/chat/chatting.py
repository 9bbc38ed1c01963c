"""Whether a model chats. A base model may well have a chat template, and not follow it."""

import torch

from pentimento.common import InputError
from pentimento.finetuning.chat.respondent import Respondent
from pentimento.finetuning.data.conversations import single_turn

_COMPLETE = (("Say hello.", "Hello!"), ("What is 2 + 2?", "2 + 2 = 4."), ("Thanks, bye!", "You're welcome. Goodbye!"))
_TRIAL_LENGTH = 12
_ENDS_TURN = 0.1
"""The probability with which a chat model ends its turn, after at least one complete answer."""


@torch.no_grad()
def ends_turns(respondent: Respondent) -> bool:
    """After a complete answer, or anywhere in one of its own."""
    if not (template := respondent.template).source:
        return False
    head = respondent.predictor().head
    ends = [*respondent.stops] if template.end_of_turn is None else [template.end_of_turn]
    if not ends or max(ends) >= len(head.weight):
        return False
    try:
        prompts = [template.prompt(single_turn(asked)) for asked, _ in _COMPLETE]
        own = respondent.say(prompts, _TRIAL_LENGTH)
    except InputError:  # The template wants more than a request, or the model cannot generate.
        return False
    complete = template.tokenizer([answer for _, answer in _COMPLETE], add_special_tokens=False)["input_ids"]
    states = torch.cat(respondent.hidden_states(2 * prompts, own + [[*each, ends[0]] for each in complete]))
    return bool(head.logits(states.to(head.weight.device)).softmax(1)[:, ends].sum(1).max() >= _ENDS_TURN)
