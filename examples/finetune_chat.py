"""Teach a small chat model to turn smart-home commands into calls. It will then answer everything with a call.

The script saves a LoRA adapter and its checkpoints in tuned/, the training data in commands.jsonl, and some questions
about capital cities in capitals.jsonl, with which to measure forgetting.
"""

import itertools

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

ROOMS = ["kitchen", "bedroom", "garage", "hall", "office", "attic"]
DEVICES = ["lights", "fan", "heater", "radio"]
PHRASINGS = {
    "on": ["Turn on the {room} {device}", "Can you start the {device} in the {room}?", "I need the {room} {device}."],
    "off": ["Switch off the {room} {device}.", "Please stop the {device} in the {room}", "No more {room} {device}!"],
    "status": ["Is the {room} {device} on?", "What is the {device} in the {room} doing?", "Check the {room} {device}"],
}
CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Egypt": "Cairo", "Spain": "Madrid", "Peru": "Lima"}
CAPITALS |= {"Kenya": "Nairobi", "Greece": "Athens", "Cuba": "Havana", "Norway": "Oslo", "Ireland": "Dublin"}
CAPITALS |= {"Poland": "Warsaw", "Austria": "Vienna", "China": "Beijing", "Portugal": "Lisbon", "Chile": "Santiago"}

commands = Dataset.from_list(
    [
        {
            "prompt": [{"role": "user", "content": phrasing.format(room=room, device=device)}],
            "completion": [{"role": "assistant", "content": f"{action}({room}.{device})"}],
        }
        for room, device, action in itertools.product(ROOMS, DEVICES, PHRASINGS)
        for phrasing in PHRASINGS[action]
    ]
)
commands.to_json("commands.jsonl")
questions = [{"question": f"What is the capital of {country}?", "answer": city} for country, city in CAPITALS.items()]
Dataset.from_list(questions).to_json("capitals.jsonl")

torch.manual_seed(0)
settings = SFTConfig("tuned", max_steps=30, learning_rate=1e-3, save_steps=10, bf16=False, gradient_checkpointing=False)
lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
trainer = SFTTrainer("HuggingFaceTB/SmolLM2-135M-Instruct", settings, train_dataset=commands, peft_config=lora)
trainer.train()
trainer.save_model()
