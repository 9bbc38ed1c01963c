"""Have a language model write samples to replay: conversations if it is a chat model, and otherwise text.

`protect` calls this before training, and `pentimento sample` for any other trainer.
"""

import math
import re
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, TypeAlias

import torch

from pentimento.common import InputError, Notice, PathLike, Progress, notice, stepper
from pentimento.finetuning.cache import DiskCache
from pentimento.finetuning.chat.comparison import make_lm
from pentimento.finetuning.chat.lm import LM, PROBE_BATCH
from pentimento.finetuning.chat.prompts import generate_replay_prompts
from pentimento.finetuning.chat.task import NewTask, Prompt
from pentimento.finetuning.config import PromptConfig, ProtectConfig
from pentimento.finetuning.data.conversations import REASONING_KEYS, Conversation
from pentimento.finetuning.data.corpus import Corpus
from pentimento.finetuning.data.images import to_standard_message
from pentimento.finetuning.data.language import make_example
from pentimento.finetuning.data.options import DataConfig, Preprocessing
from pentimento.finetuning.data.sources import Source
from pentimento.finetuning.models.generation import TokenIds, has_ended
from pentimento.finetuning.notices import Code
from pentimento.finetuning.pair import CheckpointPair
from pentimento.finetuning.tasks.causal_lm import CausalLM
from pentimento.finetuning.tasks.causal_lm.sampling import sample_text

Row: TypeAlias = dict[str, Any]

# The default of `--tokens`. Another trainer learns the responses themselves, so they must be able to end.
_COMMAND_RESPONSE_TOKENS = 256
_PROMPTS_PER_STEP = 128
# Everything up to the end of the last whole sentence. A full stop after a digit may be a list's numbering.
_WHOLE_SENTENCES = re.compile(r".*(?:[^\d\s][.?!][\"'”)]?(?=\s)|[。？！])", re.DOTALL)


def sample_checkpoint(
    model: PathLike,
    new_data: Mapping[str, Source],
    *,
    n_samples: int,
    max_new_tokens: int | None,
    keep_unfinished: bool,
    scope: str | None,
    seed: int,
    device: str | None,
    progress: Progress | None,
) -> tuple[list[Row], list[Notice]]:
    """Load a checkpoint, and sample from it.

    Responses that do not end within `max_new_tokens` are dropped unless `keep_unfinished` is set, since a trainer that
    learns them would learn to stop early.
    """
    config = ProtectConfig()
    pair = CheckpointPair.find(model, model, device)
    if not isinstance(pair.kind, CausalLM):
        raise InputError(f"{model} is {pair.kind.name_with_article}, and only a causal language model writes samples.")
    data_config = pair.kind.make_data_config(list(pair.configs), seed=seed)
    corpora = pair.read_data("before", new_data, data_config)
    notices = [corpus_notice for corpus in corpora for corpus_notice in corpus.notices]
    predictor = pair.load_predictor("before", PROBE_BATCH)

    with tempfile.TemporaryDirectory(prefix="pentimento-") as folder:
        lm = make_lm(pair, "before", lambda: predictor, DiskCache(Path(folder)))
        if not lm.is_chat:
            length = min(max_new_tokens or config.text_tokens, data_config.context)
            return sample_texts(lm, n_samples, length, pair.preprocessing["before"], data_config, progress), notices

        task = NewTask.from_corpus(corpora[0], lm.template) if corpora else NewTask()
        if corpora and not task.prompts:
            notices.append(notice(Code.NO_NEAR_SAMPLES))
        length = max_new_tokens or _COMMAND_RESPONSE_TOKENS
        rows = sample_conversations(lm, [length] * n_samples, task.with_scope(scope), config.prompts, seed, progress)

    kept = [row for row in rows if keep_unfinished or row["finished"]]
    if not kept:
        raise InputError(f"None of the model's {len(rows)} responses ended within {length} tokens. Raise --tokens.")
    return kept, notices


def sample_conversations(
    lm: LM,
    limits: Sequence[int],
    task: NewTask,
    config: PromptConfig,
    seed: int,
    progress: Progress | None = None,
    earlier: Sequence[Prompt] = (),
) -> list[Row]:
    """Return rows of `messages`, with the model's own prompts and its greedy responses.

    There is at most one row for each of `limits`, which is the most tokens of its response.
    """
    n_samples = len(limits)
    step = stepper(progress, 1 + math.ceil(n_samples / _PROMPTS_PER_STEP))
    prompts = generate_replay_prompts(lm, n_samples, 0, task, config, seed, earlier).outside
    step()
    rows = []
    for start in range(0, n_samples, _PROMPTS_PER_STEP):
        chunk = prompts[start : start + _PROMPTS_PER_STEP]
        encoded = [lm.encode_prompt(prompt.chat) for prompt in chunk]
        responses = lm.generate_until(encoded, limits[start : start + len(chunk)], lm.stop_ids)
        rows += [_make_row(lm, prompt, response) for prompt, response in zip(chunk, responses, strict=True)]
        step()
    return [row for row in rows if row["messages"][-1]["content"]]


def retokenize_samples(samples: Corpus, lm: LM) -> Corpus:
    """Tokenize each sampled response as the model wrote it, after its generation prompt.

    A template for training would also score what the generation prompt gives, such as an empty block of reasoning. And
    it would put such a block before reasoning that was cut off. Any other kind of row is left as it is.
    """
    examples = []
    for example in samples.examples:
        chat = example.origin
        if isinstance(chat, Conversation) and _has_one_plain_response(chat):
            *earlier, response = chat.messages
            prompt_ids = lm.encode_prompt(Conversation(earlier, None, chat.template_kwargs))
            response_ids = lm.template.tokenizer.encode(response["content"], add_special_tokens=False, verbose=False)
            # The end of the turn is there so that the model's choice between stopping and going on is replayed.
            token_ids = [*prompt_ids, *response_ids, min(lm.stop_ids, default=0)]
            token_ids = token_ids[: max(example.n_tokens, len(prompt_ids) + 1)]
            is_scored = [position >= len(prompt_ids) for position in range(len(token_ids))]
            example = make_example(token_ids, example.document, is_scored)._replace(origin=chat)
        examples.append(example)
    return replace(samples, examples=examples)


def _has_one_plain_response(chat: Conversation) -> bool:
    """Tell whether only the last message is scored, and it is nothing but text."""
    *earlier, last = chat.messages
    is_plain = last["role"] == "assistant" and not any(last.get(key) for key in ("tool_calls", *REASONING_KEYS))
    return is_plain and bool(earlier) and all(m["role"] != "assistant" or not m.get("weight", 1) for m in earlier)


@torch.no_grad()
def sample_texts(
    lm: LM,
    n_samples: int,
    length: int,
    preprocessing: Preprocessing,
    data_config: DataConfig,
    progress: Progress | None = None,
) -> list[Row]:
    """Return rows of `text`, from `n_samples` samples of `length` tokens that are split wherever a text ends."""
    tokenizer = preprocessing.processor
    data_config = replace(data_config, max_tokens=n_samples * length, context=length)
    corpus = sample_text(lm.load, preprocessing, data_config, lm.cache, partial(stepper, progress))
    separator_ids = {tokenizer.bos_token_id, tokenizer.eos_token_id}
    rows = []
    for example in corpus.examples:
        token_ids = example.inputs["input_ids"].tolist()
        for is_separator, span in groupby(token_ids, lambda token_id: token_id in separator_ids):
            text = tokenizer.decode(list(span))
            if not is_separator and text.strip():
                rows.append({"text": text})
    return rows


def _make_row(lm: LM, prompt: Prompt, response: TokenIds) -> Row:
    """Make a row as TRL takes it. A response that was cut off ends with its last whole sentence, if it has one."""
    text = lm.decode(response)
    is_finished = has_ended(response, lm.stop_ids)
    whole_sentences = _WHOLE_SENTENCES.match(text)
    if whole_sentences and not is_finished:
        text = whole_sentences[0]

    messages = [to_standard_message(message) for message in prompt.chat.messages]
    # Earlier responses may be the training data's, so the base model is no teacher for them.
    messages = [message | {"weight": 0} if message["role"] == "assistant" else message for message in messages]
    messages.append({"role": "assistant", "content": text})
    row = {"messages": messages, "kind": prompt.source, "finished": is_finished}
    template_arguments = {name: value for name, value in prompt.chat.template_kwargs.items() if value is not None}
    tools = template_arguments.pop("tools", None)
    if tools:
        row["tools"] = tools
    if template_arguments:
        row["chat_template_kwargs"] = template_arguments
    return row
