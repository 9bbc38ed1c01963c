"""Checks on the arguments that say which models are loaded, and how. They can run before PyTorch is imported."""

from pathlib import Path

from pentimento.common import InputError, PathLike

LOADING_ARGUMENTS = ("device", "max_memory", "quantise", "adapter_base", "same_classes")
"""The arguments of the public calls that `CheckpointPair.find` takes."""

BITSANDBYTES_OPTIONS: dict[str, dict[str, object]] = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    "fp4": {"load_in_4bit": True},
    "int8": {"load_in_8bit": True},
}
"""The arguments of `BitsAndBytesConfig` for each value of the user's `quantise` option."""


def validate_quantise(quantise: object) -> str | None:
    """Validate the user's `quantise` option."""
    if quantise is None:
        return None
    if quantise not in BITSANDBYTES_OPTIONS:
        raise InputError(f"--quantise (quantise=) must be nf4, fp4 or int8, not {quantise!r}.")
    return str(quantise)


def check_model_location(name_or_path: PathLike) -> None:
    """Refuse a model's location if it is not a folder, and cannot be a name on the Hub either."""
    path = Path(name_or_path).expanduser()
    if path.is_dir():
        return
    if path.exists():
        raise InputError(
            f"{name_or_path} is a file. Give the folder that holds the model's config.json and its weights."
        )
    repo_id = path.as_posix().partition("@")[0]
    is_local_path = path.is_absolute() or repo_id.count("/") > 1 or str(name_or_path).startswith(".")
    if is_local_path:
        raise InputError(f"There is no folder {name_or_path}.")
