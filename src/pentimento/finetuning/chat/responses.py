"""Get whole responses from a model, as its own `generate` gives them, and say which were cut off."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from pentimento.finetuning.chat.lm import LM, PLAIN_QUESTION
from pentimento.finetuning.chat.parsing import ParsedMessage
from pentimento.finetuning.data.conversations import Conversation
from pentimento.finetuning.models.generation import TokenIds, has_ended

# Greedy decoding hardly ever leaves a loop once it has gone round this many times, over this many tokens in all.
_MIN_LOOP_REPEATS = 3
_MIN_LOOP_TOKENS = 48
# Whether a response has ended is costly to tell from its text, so that is done only after every so many tokens.
_CHECK_EVERY = 8


class Request(NamedTuple):
    """A prompt, and how far its response may go.

    Attributes:
        max_new_tokens: The most tokens of the response, apart from its reasoning.
        max_reasoning_tokens: The most tokens of reasoning on top of those.
        prefix: Tokens that the response is given to begin with. They count towards the limits.
        is_multiline: Whether a model that does not chat may take several lines. Otherwise its first is the response.
        ends_at_loop: Whether to cut the response off as soon as it only repeats itself.
    """

    chat: Conversation
    max_new_tokens: int
    max_reasoning_tokens: int = 0
    prefix: Sequence[int] = ()
    is_multiline: bool = False
    ends_at_loop: bool = False


class Response(NamedTuple):
    """A model's response.

    Attributes:
        token_ids: Its tokens, with any prefix, up to the one that ends the turn.
        text: All that was generated, as a user would see it.
        content, reasoning, tool_calls: Its parts, as in `ParsedMessage`.
        is_whole: Whether the model ended its turn, so that the response can be judged.
        stopped: Whether generation stopped by itself too. It does not if the generation config lacks the stop token.
    """

    token_ids: TokenIds
    text: str
    content: str
    reasoning: str = ""
    tool_calls: tuple[dict[str, Any], ...] = ()
    is_whole: bool = True
    stopped: bool = True


def respond(lm: LM, requests: Sequence[Request]) -> list[Response]:
    """Generate a greedy response to each request, under the checkpoint's own generation config."""
    prompts = [[*lm.encode_prompt(request.chat), *request.prefix] for request in requests]
    limits = [request.max_new_tokens + request.max_reasoning_tokens - len(request.prefix) for request in requests]
    rule_key = [(request.max_new_tokens, request.is_multiline, request.ends_at_loop) for request in requests]

    def should_end(index: int, generated: TokenIds) -> bool:
        return _should_end(lm, requests[index], generated)

    outputs = lm.generate_until(prompts, limits, lm.eos_ids, should_end, rule_key)
    return [
        read_response(lm, request, [*request.prefix, *output])
        for request, output in zip(requests, outputs, strict=True)
    ]


def read_response(lm: LM, request: Request, token_ids: TokenIds) -> Response:
    """Read the tokens of a response, which begin with the request's prefix."""
    n_tokens = next((end for end, token_id in enumerate(token_ids, 1) if token_id in lm.stop_ids), len(token_ids))
    turn = token_ids[:n_tokens]
    is_whole = has_ended(turn, lm.stop_ids)
    if not lm.is_chat:
        text, has_end = _cut_plain_text(lm, request, turn)
        return Response(turn, text, text, is_whole=is_whole or has_end, stopped=is_whole or has_end)
    message = _parse(lm, request, turn)
    return Response(turn, lm.decode(token_ids), *message, is_whole, has_ended(token_ids, lm.eos_ids))


def _should_end(lm: LM, request: Request, generated: TokenIds) -> bool:
    """Tell whether a response that has not stopped is complete, or is to be cut off."""
    n_tokens = len(request.prefix) + len(generated)
    if n_tokens % _CHECK_EVERY and n_tokens != request.max_new_tokens:
        return False
    token_ids = [*request.prefix, *generated]
    if request.ends_at_loop and is_looping(token_ids):
        return True
    if not lm.is_chat:
        return n_tokens >= request.max_new_tokens or _cut_plain_text(lm, request, token_ids)[1]
    if n_tokens < request.max_new_tokens:
        return False
    message = _parse(lm, request, token_ids)
    if not message.reasoning:
        return True
    return len(lm.template.tokenizer.encode(message.content, verbose=False)) >= request.max_new_tokens


def _parse(lm: LM, request: Request, turn: TokenIds) -> ParsedMessage:
    tokenizer = lm.template.tokenizer
    message = lm.parser.parse(tokenizer.decode(turn), request.chat)
    if not has_ended(turn, lm.stop_ids):
        return message
    stop_text = tokenizer.decode(turn[-1:]).strip()  # The response template may not know this model's stop token.
    return message._replace(content=message.content.removesuffix(stop_text).strip())


def _cut_plain_text(lm: LM, request: Request, token_ids: TokenIds) -> tuple[str, bool]:
    """Cut a text where its answer ends, and tell whether it has that end."""
    separator = f"\n{PLAIN_QUESTION}" if request.is_multiline else "\n"
    answer = lm.decode(token_ids).partition(separator)[0].strip()
    return answer, separator in lm.template.tokenizer.decode(token_ids).lstrip()


def is_looping(token_ids: TokenIds) -> bool:
    """Tell whether the last tokens are one sequence, again and again."""
    for period in range(1, len(token_ids) // _MIN_LOOP_REPEATS + 1):
        length = max(_MIN_LOOP_REPEATS * period, _MIN_LOOP_TOKENS)
        if length > len(token_ids) or token_ids[-1] != token_ids[-1 - period]:
            continue
        if token_ids[-length:-period] == token_ids[-length + period :]:
            return True
    return False
