"""Save the repair as a LoRA adapter, for the base model that the fine-tuned adapter was made for.

Where a linear layer of a block differs from the base model's, the difference is factorised. Any other module that
differs is saved whole, as one of PEFT's `modules_to_save`.
"""

import json
import math
import shutil
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from huggingface_hub import ModelCard
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from pentimento.common import InputError, notice
from pentimento.common.pytorch.state import preserve_rng_state
from pentimento.finetuning.models.checkpoint import Checkpoint, read_json
from pentimento.finetuning.models.generation_config import add_eos_tokens, load_generation_config
from pentimento.finetuning.models.loading import load_model, release_model, silence_libraries
from pentimento.finetuning.models.low_rank import FACTORS_SUFFIX
from pentimento.finetuning.models.placement import Placement, build_empty_model, is_float_weight, materialise_tensor
from pentimento.finetuning.models.weights import WeightVersions, get_float_tensors
from pentimento.finetuning.notices import Code
from pentimento.finetuning.pair import CheckpointPair
from pentimento.finetuning.save.processor import save_processor
from pentimento.finetuning.save.writers import Outcome, Writer

_SKETCH_SIZES = (40, 120, 264)
"""The sizes of the randomised SVDs that are tried in turn. An update of a higher rank is saved whole."""

_RANK_MULTIPLE = 8
"""The adapter's rank is rounded up to a multiple of this, as ranks usually are."""

_CLASSIFIER_TASK_TYPES = ("SEQ_CLS", "TOKEN_CLS")
"""For these task types, PEFT adds the head to `modules_to_save` by itself."""

_CLASSIFIER_HEAD_NAMES = ("classifier", "score")
"""The names by which it finds that head."""

_SAVED_MODULE_INFIX = ".modules_to_save.default."
"""What PEFT puts in the name of each tensor of a module that it saves whole."""

_MIN_ROUNDING_ERROR = 3e-5
"""The relative error that is put down to rounding in any dtype. In float32, errors add up to far more than epsilon."""

_RELOAD_TOLERANCE = 4
"""How far a reloaded tensor may be from the repaired one, in multiples of the rounding error."""


class LoraFactors(NamedTuple):
    """The two matrices of a LoRA layer, whose update is `lora_b @ lora_a`."""

    lora_a: Tensor  # (rank, in_features)
    lora_b: Tensor  # (out_features, rank)


class AdapterWriter(Writer):
    """The writer of the repaired adapter."""

    name = "adapter"
    label = "Adapter"

    def may_write(self, kind: str, pair: CheckpointPair) -> bool:
        return kind == "checkpoint_repair" and pair.after.adapter is not None

    def applies(self, outcome: Outcome) -> bool:
        return outcome.weights is not None and outcome.job.pair.after.adapter is not None

    def write(self, outcome: Outcome, path: Path) -> None:
        """Save the adapter and check it. If the merged model has been saved, a failure here is only a warning."""
        _get_weights(outcome).free_model()  # Make room for the base model. The repaired tensors are read from disk.
        try:
            with silence_libraries(), preserve_rng_state(), warnings.catch_warnings(action="ignore"), torch.no_grad():
                torch.manual_seed(0)
                _save_adapter(outcome, path)
            release_model()
            _check_saved_adapter(outcome, path)
        except ValueError as error:
            if outcome.job.pair.placement.keep_lora_unmerged:  # There is no merged model to fall back on.
                raise InputError(f"The repair could not be saved as an adapter. {error}") from error
            outcome.notices.append(notice(Code.NO_ADAPTER, reason=str(error)))
            shutil.rmtree(path, ignore_errors=True)


def _save_adapter(outcome: Outcome, folder: Path) -> None:
    pair = outcome.job.pair
    finetuned_adapter = pair.after.adapter
    assert finetuned_adapter is not None
    task_type = read_json(finetuned_adapter / "adapter_config.json").get("task_type")

    model = _load_base_model(pair)
    factors, whole_modules = _find_differences(outcome, model)
    lora_config = _make_lora_config(factors, whole_modules, task_type, _get_weights(outcome).max_rank)
    base_name, revision = _get_hub_name(pair.after)
    model.config.name_or_path = base_name  # PEFT writes this in the adapter's config and in its model card.

    # PEFT is only needed to name and write the adapter's tensors, so it is given a model without weights.
    model = build_empty_model(type(model), model.config, torch.float32)
    peft_model = get_peft_model(model, lora_config)
    _set_lora_weights(model, factors, lora_config.r)
    _set_whole_modules(model, outcome)
    peft_model.peft_config["default"].revision = revision
    peft_model.save_pretrained(str(folder), save_embedding_layers=False)

    if not base_name:
        _remove_base_model_from_card(folder)
    save_processor(pair, folder)
    _copy_model_config(finetuned_adapter, folder)
    if model.can_generate():
        _save_generation_config(outcome, folder)


def _load_base_model(pair: CheckpointPair) -> Any:
    """Load the fine-tuned adapter's base model. Unless it is held with low-rank updates, it is exact and on the CPU."""
    kind = pair.finetuned_kind
    checkpoint = replace(pair.after, adapter=None)
    placement = pair.placement if pair.placement.keep_lora_unmerged else Placement("cpu", torch.float32)
    may_be_missing = ("",)  # Any weight: the base model may lack a head that only the adapter has.
    return load_model(
        checkpoint, kind.get_auto_class(*pair.checkpoints), kind.load_config(pair.after), placement, may_be_missing
    )


def _find_differences(outcome: Outcome, base_model: Any) -> tuple[dict[str, LoraFactors], list[str]]:
    """Compare the repaired weights with the base model's.

    Returns:
        The factors of each layer whose update has a low rank, and the names of the other modules that differ.
    """
    weights = _get_weights(outcome)
    block_prefixes = tuple(f"{block}." for block in weights.predictor.blocks)
    factors: dict[str, LoraFactors] = {}
    is_large_by_whole_module: dict[str, bool] = {}

    for name, tensor in base_model.state_dict(keep_vars=True).items():
        update = weights.get_low_rank_update(name)
        if update is not None:  # The update is held as factors already, as it is beside a quantised layer.
            down, up = update.split_factors(update.compress_factors(_load_repaired_tensor(outcome, name)))
            if down.numel():
                factors[name.removesuffix(FACTORS_SUFFIX)] = LoraFactors(down.T, up)
            continue
        if not is_float_weight(base_model, name, tensor):
            continue

        base = materialise_tensor(base_model, name, tensor).cpu()
        repaired = _load_repaired_tensor(outcome, name)
        if torch.equal(base.to(outcome.job.pair.dtype).float(), repaired):
            continue

        module_name, _, parameter_name = name.rpartition(".")
        module = base_model.get_submodule(module_name)
        is_in_block = name.startswith(block_prefixes)
        layer_factors = None
        if is_in_block and parameter_name == "weight" and type(module) in (nn.Linear, Conv1D):
            layer_factors = _factorise_layer(outcome, module, base, repaired)
        if layer_factors is None:
            is_large_by_whole_module[module_name] = is_in_block and base.ndim > 1
        else:
            factors[module_name] = layer_factors

    n_large_modules = sum(is_large_by_whole_module.values())
    if n_large_modules:
        outcome.notices.append(notice(Code.LARGE_ADAPTER, count=n_large_modules))

    # A layer whose bias changed is saved whole, so it needs no factors.
    whole_modules = list(is_large_by_whole_module)
    for module_name in whole_modules:
        factors.pop(module_name, None)
    return factors, whole_modules


def _factorise_layer(outcome: Outcome, layer: nn.Module, base: Tensor, repaired: Tensor) -> LoraFactors | None:
    """Factorise the update of one linear layer's weight, up to the highest rank that the user allows."""
    update = repaired - base
    if isinstance(layer, Conv1D):  # It stores its weight transposed.
        update = update.T
    factors = _factorise_update(update, tolerance=_get_rounding_error(outcome) * float(repaired.norm()))
    if factors is None:
        return None
    max_rank = _get_weights(outcome).max_rank
    return LoraFactors(factors.lora_a[:max_rank], factors.lora_b[:, :max_rank])


def _factorise_update(update: Tensor, tolerance: float) -> LoraFactors | None:
    """Factorise an update, leaving out its rounding errors. Return None if its rank is too high.

    Rounding errors are spread evenly over all directions, so only the singular values that stand out are kept.

    Args:
        update: Shape (out_features, in_features).
        tolerance: A bound on the Frobenius norm of the rounding errors.
    """
    out_features, in_features = update.shape
    full_rank = min(out_features, in_features)
    # About the largest singular value of a random matrix with that norm.
    noise_level = tolerance * (out_features**-0.5 + in_features**-0.5)

    for sketch_size in _SKETCH_SIZES:
        n_values = min(sketch_size, full_rank)
        u, singular_values, v = torch.svd_lowrank(update, n_values, niter=2)
        if singular_values[-1] <= noise_level or n_values == full_rank:
            rank = max(int((singular_values > noise_level).sum()), 1)
            scale = singular_values.sqrt()
            return LoraFactors(lora_a=(v * scale)[:, :rank].T, lora_b=(u * scale)[:, :rank])
    return None


def _make_lora_config(
    factors: dict[str, LoraFactors], whole_modules: list[str], task_type: str | None, max_rank: int | None
) -> LoraConfig:
    """Make a config with one rank for all layers, since servers differ in how they scale a layer that has its own."""
    highest_rank = max((len(layer_factors.lora_a) for layer_factors in factors.values()), default=1)
    rank = _RANK_MULTIPLE * math.ceil(highest_rank / _RANK_MULTIPLE)
    if max_rank:
        rank = min(rank, max_rank)

    config = LoraConfig(r=rank, lora_alpha=rank, target_modules=list(factors), task_type=task_type)
    if task_type in _CLASSIFIER_TASK_TYPES:
        whole_modules = [name for name in whole_modules if not name.startswith(_CLASSIFIER_HEAD_NAMES)]
    config.modules_to_save = whole_modules
    return config


def _set_lora_weights(model: Any, factors: dict[str, LoraFactors], rank: int) -> None:
    """Put the factors in PEFT's layers, padded to the common rank.

    As in a new adapter, the padding of A is random and that of B is zero. So it changes nothing, but can be trained.
    """
    for name, (lora_a, lora_b) in factors.items():
        layer = model.get_submodule(name)
        n_padding = rank - len(lora_a)
        random_rows = torch.randn(n_padding, lora_a.shape[1]) / 100
        layer.lora_A["default"].weight = nn.Parameter(torch.cat([lora_a, random_rows]))
        layer.lora_B["default"].weight = nn.Parameter(nn.functional.pad(lora_b, (0, n_padding)))


def _set_whole_modules(model: Any, outcome: Outcome) -> None:
    """Put the repaired tensors in PEFT's copies of the modules that it saves whole."""
    state_dict = {}
    for name, tensor in model.state_dict().items():
        if _SAVED_MODULE_INFIX in name and tensor.is_floating_point():
            state_dict[name] = _load_repaired_tensor(outcome, name.replace(_SAVED_MODULE_INFIX, "."))
    model.load_state_dict(state_dict, strict=False, assign=True)


def _get_hub_name(finetuned: Checkpoint) -> tuple[str, str | None]:
    """Return the name and revision of an adapter's base model. A local folder's name is empty, to keep it private."""
    assert finetuned.adapter is not None
    # The hub's cache keeps a model in models--OWNER--NAME/snapshots/COMMIT.
    snapshot = finetuned.folder
    repository = snapshot.parent.parent
    if snapshot.parent.name != "snapshots" or not repository.name.startswith("models--"):
        return "", None

    name = repository.name.removeprefix("models--").replace("--", "/")
    main_ref = repository / "refs/main"
    is_main = main_ref.exists() and main_ref.read_text().strip() == snapshot.name
    was_pinned = read_json(finetuned.adapter / "adapter_config.json").get("revision")
    revision = None if is_main and not was_pinned else snapshot.name
    return name, revision


def _remove_base_model_from_card(folder: Path) -> None:
    """Take the base model's empty name out of PEFT's model card, since the hub would reject it."""
    card = ModelCard.load(folder / "README.md")
    card.data.base_model = None
    card.data.tags = [tag for tag in card.data.tags or () if not tag.startswith("base_model:")]
    card.save(folder / "README.md")


def _copy_model_config(source_folder: Path, folder: Path) -> None:
    """Copy any model config that was saved with the fine-tuned adapter, without the local path that it may hold."""
    if (source_folder / "config.json").exists():
        config = read_json(source_folder / "config.json")
        config.pop("_name_or_path", None)
        (folder / "config.json").write_text(json.dumps(config, indent=2))


def _save_generation_config(outcome: Outcome, folder: Path) -> None:
    """Save the generation config that the repair was judged with. The base model's may not stop where a turn ends."""
    job = outcome.job
    config = add_eos_tokens(load_generation_config(job.pair.after), job.new_data[0].stop_token_ids)
    vars(config).pop("_name_or_path", None)
    config.to_json_file(folder / "generation_config.json")


def _check_saved_adapter(outcome: Outcome, folder: Path) -> None:
    """Load the saved adapter, and compare each tensor with the repaired one as it was before rounding."""
    pair = outcome.job.pair
    saved_pair = replace(pair, after=replace(pair.after, name="The repaired adapter", adapter=folder))
    model = saved_pair.load_predictor("after", outcome.job.old_data[0].make_trial_batch()).model
    for name, tensor in get_float_tensors(model).items():
        loaded = materialise_tensor(model, name, tensor).float().cpu()
        expected = _load_repaired_tensor(outcome, name)
        update = _get_weights(outcome).get_low_rank_update(name)
        if update is not None:  # Factors are not unique, so their products are compared.
            loaded = update.to_dense(loaded)
            expected = update.to_dense(expected)
        tolerance = _RELOAD_TOLERANCE * _get_rounding_error(outcome) * expected.norm()
        error = expected.sub_(loaded).norm()  # In place, since the embeddings can be much of a small model.
        if error > tolerance:
            raise InputError(f"After reloading, its {name} differs from the repaired model's.")


def _get_weights(outcome: Outcome) -> WeightVersions:
    assert outcome.weights is not None
    return outcome.weights


def _load_repaired_tensor(outcome: Outcome, name: str) -> Tensor:
    return _get_weights(outcome).compute_blend_for_saving(outcome.blend, name)


def _get_rounding_error(outcome: Outcome) -> float:
    """Return the error that rounding causes in a tensor, relative to its norm."""
    return max(torch.finfo(outcome.job.pair.dtype).eps / 2, _MIN_ROUNDING_ERROR)
