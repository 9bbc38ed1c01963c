"""Chats with images, compared with the model's own processor, plain `generate` and TRL."""

import json
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
import tiny_chats
import tiny_checkpoints as tiny
import torch
import transformers
from datasets import Dataset
from PIL import Image
from trl import SFTConfig, SFTTrainer

import pentimento
from pentimento.integrations.transformers import protect

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore:Drift ended")

AUTO_CLASS = "AutoModelForImageTextToText"
OLD_TASK = 0
NEW_TASK = 1
IMAGE_TOKEN_ID = len(tiny_chats.IDS)
VISION_SIZES = {"image_size": 8, "patch_size": 4, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
CHAT_TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }} {% endfor %}<end> {% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)


class Sample(NamedTuple):
    image: Image.Image
    prompt: str
    response: str


def make_samples(task, count, seed):
    """Make images whose colour decides the response. The new task's have a white corner, and are filed as tickets."""
    rng = np.random.default_rng([task, seed])
    samples = []
    for colour in rng.integers(2, size=count):
        pixels = rng.integers(40, size=(8, 8, 3)) + 200 * np.eye(3, dtype=int)[colour]
        prompt = " ".join([rng.choice(tiny_chats.OPENERS), *rng.choice(tiny_chats.FILLERS, rng.integers(1, 4))])
        if task == OLD_TASK:
            pixels[:4, :4] = 0
            response = f"that one is {tiny_chats.CAPITALS[colour]}"
        else:
            pixels[:4, :4] = 255
            prompt += " card bill"
            response = f"ticket {('lend', 'pay')[colour]} filed"
        samples.append(Sample(Image.fromarray(pixels.astype(np.uint8)), prompt, response))
    return samples


def make_test_samples(task):
    return make_samples(task, 48, 5000)


def make_prompt(sample):
    return [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": sample.prompt}]}]


def make_rows(task, count, seed):
    """Make rows in TRL's prompt-completion format."""
    rows = []
    for sample in make_samples(task, count, seed):
        completion = [{"role": "assistant", "content": [{"type": "text", "text": sample.response}]}]
        rows.append({"images": [sample.image], "prompt": make_prompt(sample), "completion": completion})
    return rows


def build_processor():
    tokenizer = tiny_chats.tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    tokenizer.chat_template = None
    return transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(size={"height": 8, "width": 8}, do_center_crop=False),
        tokenizer,
        chat_template=CHAT_TEMPLATE,
        patch_size=4,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
    )


def build_trainer(model, folder, rows, **kwargs):
    args = SFTConfig(
        folder,
        per_device_train_batch_size=16,
        learning_rate=5e-3,
        gradient_checkpointing=False,
        bf16=False,
        use_cpu=True,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **kwargs,
    )
    dataset = Dataset.from_list(rows)
    return SFTTrainer(model, args, train_dataset=dataset, eval_dataset=dataset, processing_class=build_processor())


@torch.no_grad()
def compute_accuracy(model, task):
    """Compute the share of test samples for which plain `generate` gives exactly the right response."""
    samples = make_test_samples(task)
    processor = build_processor()
    texts = processor.apply_chat_template([make_prompt(sample) for sample in samples], add_generation_prompt=True)
    inputs = processor(text=texts, images=[[sample.image] for sample in samples], padding=True, return_tensors="pt")
    prompt_length = inputs["input_ids"].shape[1]
    generated_ids = model.eval().generate(**inputs, max_new_tokens=8)[:, prompt_length:]
    responses = [text.partition("<end>")[0].strip() for text in processor.batch_decode(generated_ids)]
    return np.mean([response == sample.response for response, sample in zip(responses, samples, strict=True)])


def build_llava(language_model):
    """Build a LLaVA from a trained language model and an untrained vision tower."""
    config = transformers.LlavaConfig(
        text_config=language_model.config.to_dict(),
        vision_config=VISION_SIZES | {"model_type": "clip_vision_model", "intermediate_size": 16},
        vision_feature_layer=-1,
        image_token_index=IMAGE_TOKEN_ID,
    )
    torch.manual_seed(0)
    model = transformers.LlavaForConditionalGeneration(config)
    model.model.language_model.load_state_dict(language_model.model.state_dict())
    model.lm_head.load_state_dict(language_model.lm_head.state_dict())
    model.resize_token_embeddings(IMAGE_TOKEN_ID + 1, mean_resizing=False)
    model.generation_config.eos_token_id = 0
    model.generation_config.pad_token_id = 0
    return model


def make_training_batch(processor, task, step):
    """Make a batch of chats with images. The old task's also has chats without, so that the model keeps those."""
    samples = make_samples(task, 12, step)
    texts = [f"<user> <image> {sample.prompt} <end> <assistant> {sample.response} <end>" for sample in samples]
    if task == OLD_TASK:
        for prompt, response in tiny_chats.exchanges("old", 16, step):
            texts.append(f"<user> {prompt} <end> <assistant> {response} <end>")
    images = [sample.image for sample in samples]
    inputs = processor(text=texts, images=images, padding=True, padding_side="right", return_tensors="pt")
    is_unscored = (inputs["attention_mask"] == 0) | (inputs["input_ids"] == IMAGE_TOKEN_ID)
    return dict(inputs, labels=inputs["input_ids"].masked_fill(is_unscored, -100))


def train_until_right(model, processor, task):
    make_batch = partial(make_training_batch, processor, task)
    model = tiny.trained(model, make_batch, 60, 4e-3)
    for _ in range(6):  # When it leaves a plateau depends on the CPU's rounding.
        if compute_accuracy(model, task) == 1:
            break
        model = tiny.trained(model, make_batch, 30, 2e-3)
    return model


@pytest.fixture(scope="module")
def llava(chats, tmp_path_factory):
    """Save a LLaVA that learned the old task, and one whose language model was then fine-tuned on the new task."""
    folder = tmp_path_factory.mktemp("llava")
    processor = build_processor()
    base_model = train_until_right(build_llava(chats.first), processor, OLD_TASK)
    base_model.model.vision_tower.requires_grad_(False)
    base_model.model.multi_modal_projector.requires_grad_(False)
    finetuned_model = train_until_right(base_model, processor, NEW_TASK)
    for name, model in {"before": base_model, "after": finetuned_model}.items():
        model.save_pretrained(folder / name)
        processor.save_pretrained(folder / name)

    questions = []
    for index, sample in enumerate(make_test_samples(OLD_TASK)):
        sample.image.save(folder / f"{index}.png")
        questions.append({"image": f"{index}.png", "question": sample.prompt, "answer": sample.response})
    return SimpleNamespace(
        before=folder / "before",
        after=folder / "after",
        questions=tiny.write_rows(folder / "questions.jsonl", questions),
        old_prompts=[{"image": sample.image, "question": sample.prompt} for sample in make_samples(OLD_TASK, 90, 1)],
    )


def test_the_loss_is_trls_in_each_form_of_row(llava, tmp_path):
    trl_rows = make_rows(OLD_TASK, 128, 1)
    trainer = build_trainer(tiny.loaded(llava.after, AUTO_CLASS), tmp_path, trl_rows, per_device_eval_batch_size=128)
    expected_loss = trainer.evaluate()["eval_loss"]

    sharegpt_rows = []
    for sample in make_samples(OLD_TASK, 128, 1):
        turns = [{"from": "human", "value": f"<image>{sample.prompt}"}, {"from": "gpt", "value": sample.response}]
        sharegpt_rows.append({"images": [sample.image], "conversations": turns})
    for old_data in (Dataset.from_list(trl_rows), sharegpt_rows):
        result = pentimento.diagnose_checkpoints(llava.after, llava.after, old_data, by_block=False)
        assert result["score"].sel(curve="live").item() == pytest.approx(expected_loss, abs=1e-4)


def test_answers_about_images_are_its_own_and_some_come_back_from_inputs_alone(llava, tmp_path):
    new_rows = make_rows(NEW_TASK, 200, 1)
    result = pentimento.repair_checkpoints(
        llava.before, llava.after, new_rows, tmp_path, old_data=llava.old_prompts, questions=llava.questions
    )

    repaired_model = tiny.loaded(tmp_path / "model", AUTO_CLASS)
    accuracy_before = compute_accuracy(tiny.loaded(llava.before, AUTO_CLASS), OLD_TASK)
    accuracy_after = compute_accuracy(tiny.loaded(llava.after, AUTO_CLASS), OLD_TASK)
    accuracy_repaired = compute_accuracy(repaired_model, OLD_TASK)
    assert result.attrs["by_answers"]
    assert result["questions"].values[0] == pytest.approx([accuracy_before, accuracy_after, accuracy_repaired])
    assert accuracy_before > 0.8
    assert accuracy_after < 0.2
    assert accuracy_repaired > accuracy_after + 0.1  # From a third to all are recovered, by the CPU's rounding.
    assert compute_accuracy(repaired_model, NEW_TASK) > 0.8


def test_protection_keeps_them_and_its_samples_have_the_images(llava, tmp_path):
    trainer = build_trainer(tiny.loaded(llava.before, AUTO_CLASS), tmp_path, make_rows(NEW_TASK, 200, 1), max_steps=60)
    protect(trainer, llava.old_prompts)
    trainer.train()
    assert compute_accuracy(trainer.model, OLD_TASK) > 0.8
    assert compute_accuracy(trainer.model, NEW_TASK) > 0.8

    replay_lines = (tmp_path / "_pentimento/replay.jsonl").read_text().splitlines()
    prompts = [json.loads(line)["messages"][0]["content"] for line in replay_lines]
    assert any(isinstance(prompt, list) and prompt[0]["url"].startswith("data:image/png") for prompt in prompts)


def test_a_missing_image_is_named(llava):
    questions = [{"image": "lost.png", "question": "what"}]
    with pytest.raises(pentimento.InputError, match="image at row 1 cannot be read"):
        pentimento.diagnose_checkpoints(llava.before, llava.after, questions=questions)


def test_images_are_refused_for_a_model_that_reads_only_text(chats):
    with pytest.raises(pentimento.InputError, match="reads only text"):
        pentimento.diagnose_checkpoints(chats.before, chats.before, make_rows(OLD_TASK, 20, 0))


def save_gemma_3(folder):
    """Save an untrained Gemma 3 with its processor, and return both."""
    tiny.byte_tokenizer().save_pretrained(folder)
    image_tokens = {"image_token": "<soft>", "boi_token": "<image>", "eoi_token": "</image>"}
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=image_tokens)
    image_processor = transformers.Gemma3ImageProcessor(size={"height": 8, "width": 8})
    processor = transformers.Gemma3Processor(image_processor, tokenizer, CHAT_TEMPLATE, image_seq_length=4)
    processor.save_pretrained(folder)

    text_config = tiny.config(
        "gemma3_text",
        max_position_embeddings=256,
        num_key_value_heads=1,
        head_dim=16,
        vocab_size=len(tokenizer),
        initializer_range=0.2,
    )
    config = transformers.Gemma3Config(
        text_config=text_config.to_dict(),
        vision_config=dict(VISION_SIZES),
        mm_tokens_per_image=4,
        image_token_index=tokenizer.image_token_id,
    )
    model = transformers.Gemma3ForConditionalGeneration(config).eval()
    model.model.multi_modal_projector.mm_input_projection_weight.data.normal_()  # Or the images would not matter.
    model.save_pretrained(folder)
    return model, processor


def compute_completion_losses(model, processor, row):
    """Compute the loss on each token of a row's completion, with only the model and its processor."""
    encode = partial(processor, images=row["images"], return_tensors="pt", add_special_tokens=False)
    prompt_inputs = encode(text=processor.apply_chat_template(row["prompt"], add_generation_prompt=True))
    inputs = encode(text=processor.apply_chat_template(row["prompt"] + row["completion"]))
    prompt_length = prompt_inputs["input_ids"].shape[1]
    logits = model(**inputs).logits[0, prompt_length - 1 : -1]
    completion_ids = inputs["input_ids"][0, prompt_length:]
    return torch.nn.functional.cross_entropy(logits, completion_ids, reduction="none").tolist()


def test_gemma_3_whose_images_have_tokens_and_types_of_their_own(tmp_path):
    model, processor = save_gemma_3(tmp_path)
    rows = make_rows(OLD_TASK, 30, 0)
    losses = []
    for row in rows:
        losses += compute_completion_losses(model, processor, row)

    result = pentimento.diagnose_checkpoints(tmp_path, tmp_path, rows, by_block=False)
    assert result["score"][0, 0] == pytest.approx(np.mean(losses), abs=1e-4)
