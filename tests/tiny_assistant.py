"""A tiny chat model that holds conversations, and is tuned to file requests about money under a system prompt."""

import numpy as np
import tiny_chats
import tiny_checkpoints as tiny
import torch

SYSTEM = {"role": "system", "content": "now that one"}


def conversation(tasks, seed, system=None):
    """Make a conversation with an exchange for each of the tasks, "old" or "new"."""
    messages = [system] if system else []
    for turn, task in enumerate(tasks):
        ((prompt, response),) = tiny_chats.exchanges(task, 1, 10 * seed + turn)
        messages += [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}]
    return messages


def rows(count=300):
    return [{"messages": conversation(["new"] * (1 + seed % 2), 10**6 + seed, SYSTEM)} for seed in range(count)]


def _encode(conversations, is_scored):
    tokenizer = tiny_chats.tokenizer()
    rows = []
    for messages in conversations:
        token_ids, labels = [], []
        for message in messages:
            turn = tokenizer.encode(f"<{message['role']}> {message['content']} <end>")
            token_ids += turn
            labels += [-100] + (turn[1:] if is_scored(message) else [-100] * (len(turn) - 1))
        rows.append((torch.tensor(token_ids), torch.tensor(labels)))
    pad = torch.nn.utils.rnn.pad_sequence
    return {"input_ids": pad([ids for ids, _ in rows], True), "labels": pad([labels for _, labels in rows], True, -100)}


def base_model():
    """It gives capitals in any turn. It has heard of money too, and has nothing to say about it."""

    def batch(step):
        rng = np.random.default_rng(step)
        conversations = []
        for seed in range(20 * step, 20 * step + 20):
            tasks = [rng.choice(["old", "new"]), "old"] if seed % 2 else [rng.choice(["old"] * 5 + ["new"])]
            messages = conversation(tasks, seed, SYSTEM if rng.random() < 0.3 else None)
            if tasks[0] == "new" and rng.random() < 0.8:  # The other times teach its frozen head the new words.
                messages[1 + (messages[0] is SYSTEM)]["content"] = "now"
            conversations.append(messages)
        return _encode(conversations, lambda _: True)

    sizes = {"hidden_size": 48, "intermediate_size": 96, "max_position_embeddings": 256}
    return tiny.trained(tiny.built("llama", vocab_size=len(tiny_chats.IDS), **sizes), batch, 400, 5e-3)


def finetune(model):
    conversations = [row["messages"] for row in rows()]

    def batch(step):
        drawn = np.random.default_rng(step).permutation(len(conversations))[:32]
        return _encode([conversations[index] for index in drawn], lambda message: message["role"] == "assistant")

    lora = {"r": 8, "lora_alpha": 16, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
    model = tiny.trained(tiny.add_lora(model, **lora), batch, 120, 1e-2)
    if accuracy(model, ["new"], SYSTEM) < 1:  # This depends on the initial weights, which differ between versions.
        model = tiny.trained(model, batch, 120, 5e-3)
    return model


@torch.no_grad()
def accuracy(model, tasks, system=None):
    """Return the share of right responses in the last turn."""
    conversations = [conversation(tasks, 10**7 + seed, system) for seed in range(64)]
    responses = tiny_chats.respond(model, [messages[:-1] for messages in conversations])
    return np.mean([text == messages[-1]["content"] for text, messages in zip(responses, conversations, strict=True)])
