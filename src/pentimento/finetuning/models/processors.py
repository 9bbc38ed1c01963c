"""Loading the tokenizers or processors of two checkpoints, and checking that they agree.

A checkpoint that was saved without one uses the other checkpoint's.
"""

from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image

from pentimento.common import InputError
from pentimento.finetuning.models.checkpoint import VOCABULARY_PATTERNS, Checkpoint, read_json
from pentimento.finetuning.models.loading import as_input_error, silence_libraries

# A folder has a tokenizer if it has any of these files.
_TOKENIZER_PATTERNS = ("tokenizer.json", "vocab.json", "vocab.txt", *VOCABULARY_PATTERNS)


def load_tokenizers(base: Checkpoint, finetuned: Checkpoint) -> tuple[Any, Any]:
    """Load both tokenizers. One that has no chat template gets the other's.

    Fine-tuning may have added tokens, but every token of the base vocabulary must have kept its id.
    """
    base_tokenizer, finetuned_tokenizer = _load_both(
        transformers.AutoTokenizer, base, finetuned, _TOKENIZER_PATTERNS, "tokenizer"
    )
    _check_token_ids_match(base_tokenizer, finetuned_tokenizer)

    templates = [
        base_tokenizer.chat_template,
        finetuned_tokenizer.chat_template,
        _read_processor_chat_template(finetuned),
        _read_processor_chat_template(base),
    ]
    fallback_template = next((template for template in templates if template), None)
    for tokenizer in (base_tokenizer, finetuned_tokenizer):
        if not tokenizer.chat_template:
            tokenizer.chat_template = fallback_template
    return base_tokenizer, finetuned_tokenizer


def load_image_processors(base: Checkpoint, finetuned: Checkpoint) -> tuple[Any, Any]:
    """Load both image processors, and check that they give the same pixel values for a test image."""
    base_processor, finetuned_processor = _load_both(
        transformers.AutoImageProcessor, base, finetuned, ("preprocessor_config.json",), "image processor"
    )
    # The image is neither square nor uniform, so that a difference in resizing or cropping shows.
    image = Image.radial_gradient("L").resize((96, 64)).convert("RGB")
    base_pixels = base_processor(image, return_tensors="pt")["pixel_values"]
    finetuned_pixels = finetuned_processor(image, return_tensors="pt")["pixel_values"]
    if base_pixels.shape != finetuned_pixels.shape or not torch.allclose(base_pixels, finetuned_pixels, atol=1e-3):
        raise InputError("The models do not match: their image processors give different pixels.")
    return base_processor, finetuned_processor


def make_processor_loader(auto_class: Any, checkpoint: Checkpoint, fallback: Checkpoint) -> Callable[[], Any]:
    """Make a function that returns a checkpoint's processor for images or sound, loading it on the first call."""

    @cache
    def load_processor() -> Any:
        processor, _ = _load_both(auto_class, checkpoint, fallback, ("*processor_config.json",), "processor")
        return processor

    return load_processor


def _check_token_ids_match(base_tokenizer: Any, finetuned_tokenizer: Any) -> None:
    finetuned_vocab = finetuned_tokenizer.get_vocab()
    # Added tokens are exempt, since fine-tuning may rename a reserved one.
    added_tokens = base_tokenizer.get_added_vocab()
    for token, token_id in base_tokenizer.get_vocab().items():
        if token not in added_tokens and finetuned_vocab.get(token) != token_id:
            raise InputError(
                f"The models do not match: their tokenizers differ, for example on {token!r}. "
                "Losses on different tokens cannot be compared."
            )


def _read_processor_chat_template(checkpoint: Checkpoint) -> str | None:
    """Read the chat template that a vision-language model may keep in a file that only its processor loads."""
    folder = checkpoint.find_folder_with("chat_template.json")
    if folder is None:
        return None
    return read_json(folder / "chat_template.json").get("chat_template")


def _load_both(
    auto_class: Any, first: Checkpoint, second: Checkpoint, patterns: tuple[str, ...], description: str
) -> tuple[Any, Any]:
    """Load a tokenizer or processor for each checkpoint. They share one object unless each has its own files.

    Args:
        auto_class: The Auto class that loads it.
        first, second: The two checkpoints.
        patterns: Glob patterns, of which any shows that a folder has one.
        description: What error messages call it.
    """
    second_folder = second.find_folder_with(*patterns)
    first_folder = first.find_folder_with(*patterns) or second_folder
    if first_folder is None:
        raise InputError(f"Neither {first.name} nor {second.name} has a {description}. Save it beside one.")
    first_processor = _load_processor(auto_class, first_folder, description)
    if second_folder is None or second_folder == first_folder:
        return first_processor, first_processor
    return first_processor, _load_processor(auto_class, second_folder, description)


def _load_processor(auto_class: Any, folder: Path, description: str) -> Any:
    try:
        with silence_libraries(), as_input_error(f"The {description} in {folder}"):
            return auto_class.from_pretrained(folder, trust_remote_code=False)
    except InputError as error:
        # Without the library, Transformers may say only that it does not recognise the model's config.
        is_sentencepiece = description == "tokenizer" and any([*folder.glob("*.spm"), *folder.glob("*.model")])
        if is_sentencepiece and find_spec("sentencepiece") is None:
            raise InputError(
                f"The tokenizer in {folder} needs sentencepiece. Run: pip install sentencepiece"
            ) from error
        raise
