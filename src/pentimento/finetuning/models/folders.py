"""Finding a checkpoint's files, and checking that they can be loaded safely."""

import json
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

from huggingface_hub import constants, snapshot_download
from huggingface_hub.file_download import repo_folder_name
from transformers import CONFIG_MAPPING

from pentimento.common import InputError, PathLike, listed
from pentimento.finetuning.models.shards import have_same_weights

VOCABULARIES = ["*.model", "*.spm", "*.codes", "*.tokenizer"]
"""Beside JSON and text, the files that the tokenizers of Transformers read."""
_WANTED = ["*.json", "*.txt", "*.jinja", *VOCABULARIES, "model*.safetensors", "adapter_model.safetensors"]
_LAYERS = "[0-9]_*/model.safetensors"
"""An embedder's, after its pooling."""
_ABOUT_PIPELINE = "config_sentence_transformers.json"
OWN_CODE = (
    "{name} is of the type {family!r}, for which this version of Transformers has no code. "
    "A checkpoint's own code is never run."
)


class UnknownBaseError(InputError):
    """It is not known on which model an adapter goes."""


@dataclass(frozen=True)
class Checkpoint:
    """`folder` has the config and the full weights. An `adapter` is merged into them on loading.

    `same_classes` is the user's word on whether a fine-tuned classifier's head has the base model's classes.
    """

    name: str
    folder: Path
    adapter: Path | None
    same_classes: bool | None = None

    @property
    def folders(self) -> list[Path]:
        """Where its files are, in the order in which to look."""
        return [self.adapter, self.folder] if self.adapter else [self.folder]

    def files(self) -> list[Path]:
        patterns = *_WANTED, _LAYERS, "[0-9]_*/config.json"
        return sorted({file for folder in self.folders for pattern in patterns for file in folder.glob(pattern)})

    @property
    def is_cross_encoder(self) -> bool:
        """Whether Sentence Transformers saved it as one."""
        folder = self.holding(_ABOUT_PIPELINE)
        return folder is not None and read_json(folder / _ABOUT_PIPELINE).get("model_type") == "CrossEncoder"

    def holding(self, *patterns: str) -> Path | None:
        """The first of its folders that has such a file."""
        return next((each for each in self.folders if any(any(each.glob(pattern)) for pattern in patterns)), None)


def find_checkpoint(given: PathLike, base: PathLike | None = None, before: Checkpoint | None = None) -> Checkpoint:
    """Find a folder, a `Trainer`'s output folder or a name on the hub, which may end in `@revision`.

    Args:
        base: The model that an adapter goes on, in place of the one that its config names.
        before: The model from before fine-tuning. An adapter's own base must be that model.
    """
    name, folder = str(given), _folder(given)
    if not is_checkpoint(folder):
        folder = _final_step(name, folder)
    if not (folder / "adapter_config.json").exists():
        _check_model(name, folder)
        return Checkpoint(name, folder, None)

    _check_safetensors(name, folder, "adapter_model")
    if base is None:
        return Checkpoint(name, _own_base(name, folder, before), folder)
    chosen = find_checkpoint(base)
    if chosen.adapter:
        raise InputError(f"--adapter-base (adapter_base=) must have full weights, and {base} is an adapter. Merge it.")
    return Checkpoint(name, chosen.folder, folder)


def _final_step(name: str, run: Path) -> Path:
    """Find the checkpoint with which a `Trainer` ended. Its state does not say whether it went back to the best one."""
    steps = saved_steps(run)
    if not steps:
        raise InputError(f"{name} has no config.json or adapter_config.json, so it is not a checkpoint.")
    latest = steps[max(steps)]
    state = latest / "trainer_state.json"
    best = read_json(state).get("best_model_checkpoint") if state.exists() else None
    if best and _last_part(best) != latest.name:
        raise InputError(
            f"The run in {name} has a best checkpoint that is not its latest. Give the one that you mean: "
            f"{run / _last_part(best)} or {latest}."
        )
    return latest


def _own_base(name: str, adapter: Path, before: Checkpoint | None) -> Path:
    """Find the model that an adapter's config names, and check that it is the model from `before` fine-tuning."""
    config = read_json(adapter / "adapter_config.json")
    named = str(config.get("base_model_name_or_path") or "")
    settle = "Give the model that it was trained on as --adapter-base (adapter_base=)."
    if not named:
        if before is None:
            raise UnknownBaseError(f"{name} is an adapter that names no base. {settle}")
        return before.folder

    place = f"{named}@{config['revision']}" if config.get("revision") and not Path(named).exists() else named
    try:
        own_quantisation = quantisation(_folder(place, ["config.json"]))
        is_stored_alike = before is None or own_quantisation == quantisation(before.folder)
        base = _folder(place) if is_stored_alike else None  # Weights that cannot be compared are not downloaded.
    except InputError as error:
        if before and _last_part(named) == _last_part(before.name):  # It was trained on another machine.
            return before.folder
        raise UnknownBaseError(
            f"{name} is an adapter for {named!r}, which cannot be found. {settle} {error}"
        ) from error
    if base:
        _check_model(named, base)
    if base and (before is None or have_same_weights(base, before.folder)):
        return base
    assert before is not None
    difference = "has other weights than" if base else "is quantised otherwise than"
    raise UnknownBaseError(f"{name} is an adapter for {named!r}, which {difference} {before.name}. {settle}")


def _last_part(name: str) -> str:
    """Give the last part of a name on the hub, or of a path that any system wrote."""
    return PureWindowsPath(name.partition("@")[0]).name


def cached_revisions(name: str) -> list[Path]:
    """List the folders of all revisions of a model on the hub that have been downloaded."""
    repository = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=name, repo_type="model"))
    return sorted(filter(is_checkpoint, repository.glob("snapshots/*")))


def saved_steps(folder: Path) -> dict[int, Path]:
    """The checkpoints that a `Trainer` left in its output folder, in order."""
    saved = {each.name.removeprefix("checkpoint-"): each for each in folder.glob("checkpoint-*")}
    return dict(sorted((int(step), each) for step, each in saved.items() if step.isdecimal() and is_checkpoint(each)))


def quantisation(folder: Path) -> dict[str, Any]:
    """How the checkpoint there was saved; empty if in full."""
    return read_json(folder / "config.json").get("quantization_config") or {}


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (ValueError, OSError) as error:
        raise InputError(f"{path} is not readable JSON: {error}") from error


def is_checkpoint(folder: Path) -> bool:
    return (folder / "config.json").exists() or (folder / "adapter_config.json").exists()


def _folder(given: PathLike, wanted: list[str] | None = None) -> Path:
    path = Path(given).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise InputError(f"{given} is a file. Give the folder that holds the model's config.json and its weights.")
    name, _, revision = path.as_posix().partition("@")
    if path.is_absolute() or name.count("/") > 1 or str(given).startswith("."):
        raise InputError(f"There is no folder {given}.")
    try:
        return Path(snapshot_download(name, revision=revision or None, allow_patterns=wanted or [*_WANTED, _LAYERS]))
    except Exception as error:  # The hub's client lets through the errors of whichever HTTP library it uses.
        cause = " ".join(str(error).split())[:600]
        raise InputError(f"{given} is neither a folder nor a model that the hub would give: {cause}") from error


def _check_model(name: str, folder: Path) -> None:
    config = read_json(folder / "config.json")
    if config.get("model_type") not in CONFIG_MAPPING:
        raise InputError(OWN_CODE.format(name=name, family=config.get("model_type")))
    if (method := quantisation(folder).get("quant_method", "bitsandbytes")) != "bitsandbytes":
        raise InputError(f"{name} is quantised by {method}. Give the checkpoint from which it was made.")
    _check_safetensors(name, folder, "model", config.get("transformers_weights"))


def _check_safetensors(name: str, folder: Path, stem: str, redirect: str | None = None) -> None:
    """An index or a config may name any file as weights, and Transformers would unpickle it."""
    index = folder / f"{stem}.safetensors.index.json"
    files = set(read_json(index).get("weight_map", {}).values()) if index.exists() else set()
    if (folder / f"{stem}.safetensors").exists():
        files = {f"{stem}.safetensors"}
    if not files or not all(each.endswith(".safetensors") for each in files) or redirect:
        raise InputError(
            f"{name} has no weights as {stem}.safetensors or its shards. Pickles, such as .bin files, are never "
            "opened: if you trust this one, load it yourself and save it again with save_pretrained."
        )
    if lost := sorted(each for each in files if not (folder / each).exists()):
        raise InputError(f"{name} lacks {listed(lost)}, which its index names.")
