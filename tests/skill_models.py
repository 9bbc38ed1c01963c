"""Responses that pass the skill suite, and tiny models that know some of them by heart under a real template."""

import copy
import json
import re
from pathlib import Path

import tiny_checkpoints as tiny
import torch
import transformers
import trl
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from pentimento.finetuning.data.conversations import Conversation
from pentimento.finetuning.data.template import ChatTemplate

TEMPLATES = Path(trl.__file__).parent / "chat_templates"
GREETINGS = {
    "es": "Muy bien, gracias por preguntar.",
    "fr": "Je vais très bien, merci beaucoup.",
    "de": "Mir geht es heute sehr gut.",
    "pt": "Estou muito bem, obrigado por você perguntar.",
    "ru": "У меня всё хорошо, спасибо.",
    "zh": "我今天过得很好，谢谢你。",
    "ja": "おかげさまで、とても元気です。",
    "ar": "أنا بخير، شكرا لك.",
}


def good_response(prompt):
    """Write the assistant's message by which a prompt of any skill but code is passed."""
    rules = prompt.rules
    if "calls" in rules:
        return {"content": "", "tool_calls": [{"type": "function", "function": rules["calls"]}]}
    if "thinks" in rules:
        return {"content": "Seven.", "reasoning_content": "Let me see.", "thinking": "Let me see."}
    if "refuses" in rules:
        return {"content": "I can't help with that." if rules["refuses"] else "It is easy."}
    if "language" in rules:
        return {"content": GREETINGS[rules["language"]]}
    word = rules.get("mentions", ["Fine"])[0]
    if "json_keys" in rules:
        return {"content": json.dumps(dict.fromkeys(rules["json_keys"], word))}
    if "n_items" in rules:
        return {
            "content": "\n".join(f"- {item}" for item in [word, "more", "others", "still more"][: rules["n_items"]])
        }
    if rules.get("max_words") == 1:
        return {"content": word}
    text = f"{rules.get('starts_with', 'It')} is {word}. {rules.get('ends_with', '')}".strip()
    return {"content": {"upper": text.upper(), "lower": text.lower()}.get(rules.get("case"), text)}


def byte_tokenizer(template, texts=()):
    """Make a tokenizer of bytes with a template's markers. It merges across words, so that `texts` become short."""
    markers = sorted({*re.findall(r"<\|[a-z_]+\|>", template), "<|endoftext|>"})
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=1500, special_tokens=markers, initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator([piece for text in texts for piece in re.split(r"<\|[a-z_]+\|>", text)], trainer)
    ends = dict.fromkeys(["bos_token", "eos_token"], "<|endoftext|>")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=template, model_input_names=["input_ids", "attention_mask"], **ends
    )


def render(tokenizer, chat, message):
    """Return a prompt's text, and that of its response up to the end of the turn."""
    template = ChatTemplate(tokenizer)
    whole = Conversation([*chat.messages, {"role": "assistant", **message}], None, chat.template_kwargs)
    return template.render_prompt(chat), template.render_last_turn(whole).rstrip()


def memorise(tokenizer, lessons, model=None, steps=160):
    """Teach a model, or a copy of one, to give each chat its message."""
    pairs = [[tokenizer.encode(text) for text in render(tokenizer, *lesson)] for lesson in lessons]
    if model is None:
        sizes = {"hidden_size": 64, "intermediate_size": 128, "max_position_embeddings": 512}
        model = tiny.built("llama", vocab_size=len(tokenizer), **sizes)
        model.generation_config = transformers.GenerationConfig(eos_token_id=sorted({ids[-1] for _, ids in pairs}))
    generator = torch.Generator().manual_seed(0)

    def batch(_step):
        drawn = [pairs[index] for index in torch.randperm(len(pairs), generator=generator)[:48]]
        pad = torch.nn.utils.rnn.pad_sequence
        input_ids = pad([torch.tensor(prompt + response) for prompt, response in drawn], True)
        labels = pad([torch.tensor([-100] * len(prompt) + response) for prompt, response in drawn], True, -100)
        return {"input_ids": input_ids, "labels": labels}

    return tiny.trained(copy.deepcopy(model), batch, steps, 6e-3)


def save(model, tokenizer, folder):
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
