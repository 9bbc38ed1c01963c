"""Finding a checkpoint's files, and checking that they can be loaded safely."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from transformers import CONFIG_MAPPING

from pentimento.checkpoints.notices import Code
from pentimento.core import InputError, Notice, PathLike, listed, notice
from pentimento.core.errors import is_out_of_memory

_WANTED = ["*.json", "*.txt", "*.jinja", "*.model", "model*.safetensors", "adapter_model.safetensors"]
_LAYERS = "[0-9]_*/model.safetensors"
"""An embedder's, after its pooling."""
_ABOUT_PIPELINE = "config_sentence_transformers.json"
OWN_CODE = (
    "{name} is of the type {family!r}, for which this version of Transformers has no code. "
    "A checkpoint's own code is never run."
)


@dataclass(frozen=True)
class Checkpoint:
    """`folder` has the config and the full weights. An `adapter` is merged into them on loading."""

    name: str
    folder: Path
    adapter: Path | None
    notices: tuple[Notice, ...] = ()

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


def find_checkpoint(given: PathLike, fallback: Checkpoint | None = None) -> Checkpoint:
    """A folder, a `Trainer`'s output folder or a name on the hub, which may end in `@revision`.

    `fallback` stands in for an adapter's base, if that is lost, or is not quantised as it is.
    """
    name, folder = str(given), _folder(given)
    notices = []
    if not _is_checkpoint(folder):
        if not (steps := saved_steps(folder)):
            raise InputError(f"{name} has no config.json or adapter_config.json, so it is not a checkpoint.")
        folder = steps[max(steps)]
        notices.append(notice(Code.LATEST_CHECKPOINT, name=name, chosen=folder.name))
    if not (folder / "adapter_config.json").exists():
        _check_model(name, folder)
        return Checkpoint(name, folder, None, tuple(notices))

    adapter = read_json(folder / "adapter_config.json")
    _check_safetensors(name, folder, "adapter_model")
    named = str(adapter.get("base_model_name_or_path") or "")
    try:
        place = f"{named}@{adapter['revision']}" if adapter.get("revision") and not Path(named).exists() else named
        base = _folder(place, ["config.json"]) if named else folder
        if fallback and quantisation(base) != quantisation(fallback.folder):
            code, base = Code.ON_QUANTISED if quantisation(fallback.folder) else Code.QUANTISED_BASE, fallback.folder
            notices.append(notice(code, name=name, base=named))
        elif not (base / "config.json").exists():
            raise InputError(f"{base} has no config.json.")
        elif named:
            base = _folder(place)
    except InputError as error:
        if fallback is None:
            raise InputError(f"{name} is an adapter for {named!r}, which cannot be found. {error}") from error
        base = fallback.folder
        notices.append(notice(Code.BASE_NOT_FOUND, name=name, base=named))
    _check_model(named or name, base)
    return Checkpoint(name, base, folder, tuple(notices))


def saved_steps(folder: Path) -> dict[int, Path]:
    """The checkpoints that a `Trainer` left in its output folder, in order."""
    saved = {each.name.removeprefix("checkpoint-"): each for each in folder.glob("checkpoint-*")}
    return dict(sorted((int(step), each) for step, each in saved.items() if step.isdecimal() and _is_checkpoint(each)))


def quantisation(folder: Path) -> dict[str, Any]:
    """How the checkpoint there was saved; empty if in full."""
    return read_json(folder / "config.json").get("quantization_config") or {}


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (ValueError, OSError) as error:
        raise InputError(f"{path} is not readable JSON: {error}") from error


def opened(path: Path) -> Any:
    """A safetensors file."""
    try:
        return safe_open(path, "pt")
    except (SafetensorError, OSError) as error:
        if is_out_of_memory(error):
            raise
        raise InputError(f"{path} is not a readable safetensors file: {error}") from error


def _is_checkpoint(folder: Path) -> bool:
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
        cause = str(error).strip().partition("\n")[0]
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
