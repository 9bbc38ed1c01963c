"""Locating a checkpoint's files, on disk or on the Hugging Face Hub, and checking that they are safe to load."""

import json
import re
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

from huggingface_hub import constants, snapshot_download
from huggingface_hub.file_download import repo_folder_name
from transformers import CONFIG_MAPPING

from pentimento.common import InputError, PathLike, format_list
from pentimento.finetuning.models.arguments import check_model_location
from pentimento.finetuning.models.tensor_files import have_same_weights

# The files that the tokenizers of Transformers read, apart from JSON and text files.
VOCABULARY_PATTERNS = ["*.model", "*.spm", "*.codes", "*.tokenizer"]

# Only these files are downloaded. Repositories often hold the same weights again as pickles or in other formats.
_CHECKPOINT_PATTERNS = [
    "*.json",
    "*.txt",
    "*.jinja",
    *VOCABULARY_PATTERNS,
    "model*.safetensors",
    "adapter_model.safetensors",
    "[0-9]_*/model.safetensors",  # An embedder's modules after its pooling.
]

# Sentence Transformers records here whether a model is an embedder or a cross-encoder.
_SENTENCE_TRANSFORMERS_CONFIG = "config_sentence_transformers.json"

# ms-swift puts each run in a subfolder of its output folder, named by a number, the date and the time.
_SWIFT_RUN_NAME = re.compile(r"v\d+-\d{8}-\d{6}")

# The message for any model that would need `trust_remote_code=True`.
REMOTE_CODE_MESSAGE = (
    "{name} is of the type {family!r}, for which this version of Transformers has no code. "
    "A checkpoint's own code is never run."
)


class UnknownBaseError(InputError):
    """An error for an adapter whose base model cannot be identified with certainty."""


@dataclass(frozen=True)
class Checkpoint:
    """The location of a saved model, or of a saved adapter and its base model.

    Attributes:
        name: The path or Hub name that the user gave, for messages.
        folder: The folder with the config and the full weights. For an adapter, that is its base model's folder.
        adapter: The folder of a PEFT adapter, which is merged into the weights on loading.
        same_classes: The user's statement of whether a fine-tuned classifier's head has the base model's classes.
    """

    name: str
    folder: Path
    adapter: Path | None
    same_classes: bool | None = None

    @property
    def folders(self) -> list[Path]:
        """The folders to search for a file. An adapter's files take precedence over those of its base model."""
        if self.adapter:
            return [self.adapter, self.folder]
        return [self.folder]

    @property
    def is_cross_encoder(self) -> bool:
        """Whether Sentence Transformers saved the model as a `CrossEncoder`."""
        folder = self.find_folder_with(_SENTENCE_TRANSFORMERS_CONFIG)
        if folder is None:
            return False
        return read_json(folder / _SENTENCE_TRANSFORMERS_CONFIG).get("model_type") == "CrossEncoder"

    def list_files(self) -> list[Path]:
        """List the files that loading may read."""
        patterns = [*_CHECKPOINT_PATTERNS, "[0-9]_*/config.json"]
        files: set[Path] = set()
        for folder in self.folders:
            for pattern in patterns:
                files.update(folder.glob(pattern))
        return sorted(files)

    def find_folder_with(self, *patterns: str) -> Path | None:
        """Find the first of the checkpoint's folders in which a file matches any of the glob patterns."""
        for folder in self.folders:
            for pattern in patterns:
                if any(folder.glob(pattern)):
                    return folder
        return None


def find_checkpoint(
    name_or_path: PathLike, base: PathLike | None = None, before: Checkpoint | None = None
) -> Checkpoint:
    """Locate a checkpoint, downloading it if necessary, and check that it is safe to load.

    Args:
        name_or_path: A model's or an adapter's folder, a `Trainer`'s output folder, or a name on the Hub, which may
            end in `@revision`.
        base: The base model of an adapter, overriding the one that the adapter's config names.
        before: The model from before fine-tuning. Unless `base` is given, an adapter's base must be this model.
    """
    name = str(name_or_path)
    folder = _resolve_folder(name_or_path)
    if not is_checkpoint(folder):
        folder = _find_final_checkpoint(name, folder)

    is_adapter = (folder / "adapter_config.json").exists()
    if not is_adapter:
        _check_model_folder(name, folder)
        return Checkpoint(name, folder, adapter=None)

    _check_safetensors(name, folder, "adapter_model")
    if base is None:
        return Checkpoint(name, _find_adapter_base(name, folder, before), adapter=folder)
    base_checkpoint = find_checkpoint(base)
    if base_checkpoint.adapter:
        raise InputError(f"--adapter-base (adapter_base=) must have full weights, and {base} is an adapter. Merge it.")
    return Checkpoint(name, base_checkpoint.folder, adapter=folder)


def is_checkpoint(folder: Path) -> bool:
    """Return whether a folder holds a model or an adapter."""
    return (folder / "config.json").exists() or (folder / "adapter_config.json").exists()


def list_cached_revisions(name: str) -> list[Path]:
    """List the folders of all downloaded revisions of a model on the Hub."""
    repository = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=name, repo_type="model"))
    return sorted(folder for folder in repository.glob("snapshots/*") if is_checkpoint(folder))


def find_step_checkpoints(run_folder: Path) -> dict[int, Path]:
    """Find the checkpoints in a `Trainer`'s output folder, keyed by training step in ascending order."""
    step_folders = []
    for folder in _resolve_swift_run(run_folder).glob("checkpoint-*"):
        step = folder.name.removeprefix("checkpoint-")
        if step.isdecimal() and is_checkpoint(folder):
            step_folders.append((int(step), folder))
    return dict(sorted(step_folders))


def read_quantisation_config(folder: Path) -> dict[str, Any]:
    """Read a model's `quantization_config`, which is empty if the model was saved unquantised."""
    return read_json(folder / "config.json").get("quantization_config") or {}


def read_json(path: Path) -> Any:
    """Read a JSON file, and raise an `InputError` if that fails."""
    try:
        return json.loads(path.read_bytes())
    except (ValueError, OSError) as error:
        raise InputError(f"{path} is not readable JSON: {error}") from error


def _resolve_folder(name_or_path: PathLike, allow_patterns: list[str] = _CHECKPOINT_PATTERNS) -> Path:
    """Return a local folder as it is, or download the files that match `allow_patterns` from the Hub."""
    check_model_location(name_or_path)
    path = Path(name_or_path).expanduser()
    if path.is_dir():
        return path

    repo_id, _, revision = path.as_posix().partition("@")
    try:
        return Path(snapshot_download(repo_id, revision=revision or None, allow_patterns=allow_patterns))
    except Exception as error:  # The Hub's client lets through the errors of whichever HTTP library it uses.
        cause = " ".join(str(error).split())[:600]
        raise InputError(f"{name_or_path} is neither a folder nor a model available on the Hub: {cause}") from error


def _resolve_swift_run(output_folder: Path) -> Path:
    """Return the one run with checkpoints in an output folder of ms-swift. Return any other folder as it is."""
    if any(output_folder.glob("checkpoint-*")):
        return output_folder
    runs = {folder.parent for folder in output_folder.glob("v*/checkpoint-*") if is_checkpoint(folder)}
    swift_runs = sorted(run for run in runs if _SWIFT_RUN_NAME.fullmatch(run.name))
    if len(swift_runs) > 1:
        names = ", ".join(run.name for run in swift_runs)
        raise InputError(f"{output_folder} holds several runs of ms-swift. Give the folder of one of them: {names}.")
    return swift_runs[0] if swift_runs else output_folder


def _find_final_checkpoint(name: str, run_folder: Path) -> Path:
    """Find the checkpoint with which a `Trainer` ended.

    The trainer's state does not say whether the best checkpoint was loaded at the end, so the user has to choose if
    the best is not the latest.
    """
    step_folders = find_step_checkpoints(run_folder)
    if not step_folders:
        raise InputError(f"{name} has no config.json or adapter_config.json, so it is not a checkpoint.")
    latest = step_folders[max(step_folders)]

    state_file = latest / "trainer_state.json"
    state = read_json(state_file) if state_file.exists() else {}
    best = state.get("best_model_checkpoint")
    if best and _get_basename(best) != latest.name:
        raise InputError(
            f"The run in {name} has a best checkpoint that is not its latest. Give the one that you mean: "
            f"{latest.parent / _get_basename(best)} or {latest}."
        )
    return latest


def _find_adapter_base(name: str, adapter: Path, before: Checkpoint | None) -> Path:
    """Find the base model that an adapter's config names, and check that it is the model `before` fine-tuning."""
    advice = "Give the model that it was trained on as --adapter-base (adapter_base=)."
    config = read_json(adapter / "adapter_config.json")
    base_name = str(config.get("base_model_name_or_path") or "")
    if not base_name:
        if before is None:
            raise UnknownBaseError(f"{name} is an adapter that names no base. {advice}")
        return before.folder

    location = base_name
    if config.get("revision") and not Path(base_name).exists():
        location = f"{base_name}@{config['revision']}"
    try:
        # The config comes first, so that weights that cannot be compared with `before` are never downloaded.
        base_quantisation = read_quantisation_config(_resolve_folder(location, ["config.json"]))
        is_comparable = before is None or base_quantisation == read_quantisation_config(before.folder)
        base_folder = _resolve_folder(location) if is_comparable else None
    except InputError as error:
        if before is not None and _get_basename(base_name) == _get_basename(before.name):
            return before.folder  # The adapter was trained on another machine, where the model had another path.
        raise UnknownBaseError(
            f"{name} is an adapter for {base_name!r}, which cannot be found. {advice} {error}"
        ) from error

    if base_folder is None:
        assert before is not None
        raise UnknownBaseError(
            f"{name} is an adapter for {base_name!r}, which is not quantised in the same way as {before.name}. {advice}"
        )
    _check_model_folder(base_name, base_folder)
    if before is not None and not have_same_weights(base_folder, before.folder):
        raise UnknownBaseError(
            f"{name} is an adapter for {base_name!r}, whose weights differ from those of {before.name}. {advice}"
        )
    return base_folder


def _get_basename(name_or_path: str) -> str:
    """Return the last part of a name on the Hub, or of a path that any operating system wrote."""
    without_revision = name_or_path.partition("@")[0]
    return PureWindowsPath(without_revision).name  # It splits at both kinds of slash.


def _check_model_folder(name: str, folder: Path) -> None:
    """Reject a model that needs remote code, has an unsupported quantisation, or is not saved as safetensors."""
    config = read_json(folder / "config.json")
    model_type = config.get("model_type")
    if model_type not in CONFIG_MAPPING:
        raise InputError(REMOTE_CODE_MESSAGE.format(name=name, family=model_type))
    quant_method = read_quantisation_config(folder).get("quant_method", "bitsandbytes")
    if quant_method != "bitsandbytes":
        raise InputError(f"{name} is quantised by {quant_method}. Give the checkpoint from which it was made.")
    _check_safetensors(name, folder, "model", config.get("transformers_weights"))


def _check_safetensors(name: str, folder: Path, stem: str, weights_override: str | None = None) -> None:
    """Check that all the weight files exist and are safetensors files.

    An index, or the config's `transformers_weights` (`weights_override`), can name any file as weights, and
    Transformers would unpickle that file.
    """
    filenames: set[str] = set()
    index_file = folder / f"{stem}.safetensors.index.json"
    if index_file.exists():
        filenames = set(read_json(index_file).get("weight_map", {}).values())
    if (folder / f"{stem}.safetensors").exists():
        filenames = {f"{stem}.safetensors"}  # Transformers prefers the single file to an index.

    are_all_safetensors = all(filename.endswith(".safetensors") for filename in filenames)
    if not filenames or not are_all_safetensors or weights_override:
        raise InputError(
            f"{name} has no weights as {stem}.safetensors or its shards. Pickles, such as .bin files, are never "
            "opened: if you trust this one, load it yourself and save it again with save_pretrained."
        )
    missing = sorted(filename for filename in filenames if not (folder / filename).exists())
    if missing:
        raise InputError(f"{name} lacks {format_list(missing)}, which its index names.")
