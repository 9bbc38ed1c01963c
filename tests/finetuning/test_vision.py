"""Chats with images, held against the model's own processor, plain `generate` and TRL."""

import json
from types import SimpleNamespace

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
AUTO = "AutoModelForImageTextToText"
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }} {% endfor %}<end> {% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)


def processor():
    tokenizer = tiny_chats.tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    tokenizer.chat_template = None
    images = transformers.CLIPImageProcessor(size={"height": 8, "width": 8}, do_center_crop=False)
    sizes = {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    return transformers.LlavaProcessor(images, tokenizer, chat_template=TEMPLATE, **sizes)


def looks(task, count, seed):
    """An image's colour decides the answer. The new task's have a white corner, and are filed as tickets."""
    random = np.random.default_rng([task, seed])
    for colour in random.integers(2, size=count):
        pixels = random.integers(40, size=(8, 8, 3)) + 200 * np.eye(3, dtype=int)[colour]
        pixels[:4, :4] = 255 * task
        asked = " ".join([random.choice(tiny_chats.OPENERS), *random.choice(tiny_chats.FILLERS, random.integers(1, 4))])
        asked += " card bill" * task
        said = f"ticket {('lend', 'pay')[colour]} filed" if task else f"that one is {tiny_chats.CAPITALS[colour]}"
        yield Image.fromarray(pixels.astype(np.uint8)), asked, said


def turn(role, text, image=False):
    return {"role": role, "content": [{"type": "image"}] * image + [{"type": "text", "text": text}]}


def as_rows(task, count, seed):
    return [
        {"images": [image], "prompt": [turn("user", asked, True)], "completion": [turn("assistant", said)]}
        for image, asked, said in looks(task, count, seed)
    ]


def trainer_for(model, folder, rows, **options):
    quiet = {"use_cpu": True, "report_to": [], "save_strategy": "no", "disable_tqdm": True, "bf16": False}
    settings = {"per_device_train_batch_size": 16, "learning_rate": 5e-3, "gradient_checkpointing": False} | options
    data = Dataset.from_list(rows)
    return SFTTrainer(model, SFTConfig(folder, **quiet, **settings), None, data, data, processor())


@torch.no_grad()
def accuracy(model, task):
    images, asked, wanted = zip(*looks(task, 48, 5000), strict=True)
    texts = (own := processor()).apply_chat_template(
        [[turn("user", e, True)] for e in asked], add_generation_prompt=True
    )
    inputs = own(text=texts, images=[[each] for each in images], padding=True, return_tensors="pt")
    said = own.batch_decode(model.eval().generate(**inputs, max_new_tokens=8)[:, inputs["input_ids"].shape[1] :])
    return np.mean([one.partition("<end>")[0].strip() == other for one, other in zip(said, wanted, strict=True)])


@pytest.fixture(scope="module")
def seeing(chats, tmp_path_factory):
    folder, own, tokens = tmp_path_factory.mktemp("seeing"), processor(), len(tiny_chats.IDS)
    vision = {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4, "hidden_size": 16}
    vision |= {"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    parts = {"text_config": chats.first.config.to_dict(), "vision_config": vision, "vision_feature_layer": -1}
    torch.manual_seed(0)
    model = transformers.LlavaForConditionalGeneration(transformers.LlavaConfig(**parts, image_token_index=tokens))
    model.model.language_model.load_state_dict(chats.first.model.state_dict())
    model.lm_head.load_state_dict(chats.first.lm_head.state_dict())
    model.resize_token_embeddings(tokens + 1, mean_resizing=False)
    model.generation_config.eos_token_id = model.generation_config.pad_token_id = 0

    def batch(task, step):
        images, *said = zip(*looks(task, 12, step), strict=True)
        texts = [
            f"<user> <image> {asked} <end> <assistant> {answer} <end>" for asked, answer in zip(*said, strict=True)
        ]
        texts += [
            f"<user> {a} <end> <assistant> {b} <end>" for a, b in tiny_chats.exchanges("old", 16 * (1 - task), step)
        ]
        inputs = own(text=texts, images=[*images], padding=True, padding_side="right", return_tensors="pt")
        unscored = (inputs["attention_mask"] == 0) | (inputs["input_ids"] == tokens)
        return dict(inputs, labels=inputs["input_ids"].masked_fill(unscored, -100))

    for task, side in enumerate(("before", "after")):
        model = tiny.trained(model, lambda step, task=task: batch(task, step), 60, 4e-3)
        for _ in range(6):  # When it leaves a plateau depends on the processor's rounding.
            if accuracy(model, task) < 1:
                model = tiny.trained(model, lambda step, task=task: batch(task, step), 30, 2e-3)
        model.model.vision_tower.requires_grad_(False), model.model.multi_modal_projector.requires_grad_(False)
        model.save_pretrained(folder / side), own.save_pretrained(folder / side)
    questions = []
    for at, (image, asked, said) in enumerate(looks(0, 48, 5000)):
        image.save(folder / f"{at}.png")
        questions.append({"image": f"{at}.png", "question": asked, "answer": said})
    return SimpleNamespace(
        models=(folder / "before", folder / "after"),
        questions=tiny.write_rows(folder / "questions.jsonl", questions),
        inputs=[{"image": image, "question": asked} for image, asked, _ in looks(0, 90, 1)],
    )


def test_the_loss_is_trls_in_each_form_of_row(seeing, tmp_path):
    rows, after = as_rows(0, 128, 1), seeing.models[1]
    own = trainer_for(tiny.loaded(after, AUTO), tmp_path, rows, per_device_eval_batch_size=128).evaluate()["eval_loss"]
    roles = "human", "gpt"
    marked = [
        {
            "images": [image],
            "conversations": [{"from": r, "value": v} for r, v in zip(roles, (f"<image>{a}", b), strict=True)],
        }
        for image, a, b in looks(0, 128, 1)
    ]
    for data in (Dataset.from_list(rows), marked):
        result = pentimento.diagnose_checkpoints(after, after, data, by_block=False)
        assert result["score"].sel(curve="live").item() == pytest.approx(own, abs=1e-4)


def test_answers_about_images_are_its_own_and_some_come_back_from_inputs_alone(seeing, tmp_path):
    given = {"old_data": seeing.inputs, "questions": seeing.questions}
    result = pentimento.repair_checkpoints(*seeing.models, as_rows(1, 200, 1), tmp_path, **given)
    models = [tiny.loaded(each, AUTO) for each in (*seeing.models, tmp_path / "model")]
    before, after, repaired = (accuracy(each, 0) for each in models)
    assert result.attrs["by_answers"]
    assert result["questions"].values[0] == pytest.approx([before, after, repaired])
    assert after < 0.2 < 0.8 < min(before, accuracy(models[2], 1))
    assert repaired > after + 0.1  # From a third to all, by the processor's rounding.


def test_protection_keeps_them_and_its_samples_have_the_images(seeing, tmp_path):
    trainer = trainer_for(tiny.loaded(seeing.models[0], AUTO), tmp_path, as_rows(1, 200, 1), max_steps=60)
    protect(trainer, seeing.inputs)
    trainer.train()
    assert min(accuracy(trainer.model, task) for task in (0, 1)) > 0.8
    asked = [
        json.loads(line)["messages"][0]["content"]
        for line in (tmp_path / "_pentimento/replay.jsonl").read_text().splitlines()
    ]
    assert any(isinstance(each, list) and each[0]["url"].startswith("data:image/png") for each in asked)


def test_an_image_that_is_missing_or_has_no_eyes_to_see_it_is_named(seeing, chats):
    with pytest.raises(pentimento.InputError, match="image at row 1 cannot be read"):
        pentimento.diagnose_checkpoints(*seeing.models, questions=[{"image": "lost.png", "question": "what"}])
    with pytest.raises(pentimento.InputError, match="reads only text"):
        pentimento.diagnose_checkpoints(chats.before, chats.before, as_rows(0, 20, 0))


def test_gemma_3_whose_images_have_tokens_and_types_of_their_own(tmp_path):
    tiny.byte_tokenizer().save_pretrained(tmp_path)
    marks = {"image_token": "<soft>", "boi_token": "<image>", "eoi_token": "</image>"}
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path, extra_special_tokens=marks)
    images = transformers.Gemma3ImageProcessor(size={"height": 8, "width": 8})
    (own := transformers.Gemma3Processor(images, tokenizer, TEMPLATE, 4)).save_pretrained(tmp_path)
    sizes = {"num_key_value_heads": 1, "head_dim": 16, "vocab_size": len(tokenizer), "initializer_range": 0.2}
    vision = {"image_size": 8, "patch_size": 4, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = tiny.config("gemma3_text", max_position_embeddings=256, **sizes).to_dict()
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4, image_token_index=tokenizer.image_token_id
    )
    model = transformers.Gemma3ForConditionalGeneration(config).eval()
    model.model.multi_modal_projector.mm_input_projection_weight.data.normal_()
    model.save_pretrained(tmp_path)
    rows, losses = as_rows(0, 30, 0), []
    for row in rows:
        texts = [
            own.apply_chat_template(row["prompt"] + e, add_generation_prompt=not e) for e in ([], row["completion"])
        ]
        asked, whole = (own(text=e, images=row["images"], return_tensors="pt", add_special_tokens=False) for e in texts)
        start, ids = asked["input_ids"].shape[1], whole["input_ids"][0]
        losses += torch.nn.functional.cross_entropy(
            model(**whole).logits[0, start - 1 : -1], ids[start:], reduction="none"
        ).tolist()
    result = pentimento.diagnose_checkpoints(tmp_path, tmp_path, rows, by_block=False)
    assert result["score"][0, 0] == pytest.approx(np.mean(losses), abs=1e-4)
