"""Causal language models, including those that also take images."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import transformers
import xarray as xr
from torch import Tensor
from transformers.models.auto import modeling_auto

from pentimento.common import Steps
from pentimento.finetuning.cache import DiskCache
from pentimento.finetuning.data.corpus import IGNORE_INDEX, Corpus, Example
from pentimento.finetuning.data.language import make_example, read_language_data
from pentimento.finetuning.data.options import DataConfig, Preprocessing
from pentimento.finetuning.data.sources import Source
from pentimento.finetuning.data.template import ChatTemplate, collect_stop_token_ids
from pentimento.finetuning.metrics.predictions import Predictions
from pentimento.finetuning.models.adapters import read_adapter_shapes
from pentimento.finetuning.models.checkpoint import Checkpoint, read_json
from pentimento.finetuning.models.generation import BatchGenerator, TokenIds
from pentimento.finetuning.models.generation_config import get_eos_token_ids
from pentimento.finetuning.models.loading import get_max_positions
from pentimento.finetuning.models.predictor import Predictor
from pentimento.finetuning.models.processors import make_processor_loader
from pentimento.finetuning.tasks.base import PredictorKind
from pentimento.finetuning.tasks.causal_lm.sampling import sample_text

# Transformers' table of vision-language models, from each model type to the name of its class.
_VISION_LANGUAGE_ARCHITECTURES = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

# With fewer documents, a corpus cannot be split into parts to fit on and to score on.
_MIN_DOCUMENTS = 12

# With fewer scored tokens, those parts are too small to score.
_MIN_SCORED_TOKENS = 500

# The same for prompts that have no responses yet, each of which will bring several scored tokens.
_MIN_PROMPTS = 24

# The base model generates at most so many tokens for a prompt that has no response.
_MAX_RESPONSE_TOKENS = 32

# Whether a model was trained on the end token is judged from the ends of so many texts.
_N_TEXTS_TO_CHECK_EOS = 32

# It counts as trained on the end token if it gives that token this mean probability at the end of a text.
_MIN_EOS_PROBABILITY = 0.1

# A diagnosis lists so many of the passages, and of the tokens, on which the loss rose most.
_N_WORST = 10

# A listed passage is cut off after so many characters.
_MAX_PASSAGE_CHARACTERS = 300

# Passages are ranked as if they had at least so many tokens. Otherwise the shortest would lead by chance.
_MIN_PASSAGE_TOKENS = 16


class CausalLM(PredictorKind):
    """A causal language model. It is scored by its loss on each next token."""

    name = "causal language model"
    auto_class = "AutoModelForCausalLM"
    architectures = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    peft_task_type = "CAUSAL_LM"
    diagnosis_max_tokens = 32_768
    repair_max_tokens = 16_384
    default_max_length = 4096
    supported_options = ("context", "text_column", "score", "end_token")

    def get_architectures(self, model_type: str) -> tuple[str, ...]:
        class_names = super().get_architectures(model_type)
        if model_type in _VISION_LANGUAGE_ARCHITECTURES:
            class_names += (_VISION_LANGUAGE_ARCHITECTURES[model_type],)
        return class_names

    def get_auto_class(self, before: Checkpoint, after: Checkpoint) -> Any:
        """Return the Auto class. A vision-language model is loaded whole, unless only its language model was tuned."""
        if _is_vision_language(before) and _is_vision_language(after):
            return transformers.AutoModelForImageTextToText
        return super().get_auto_class(before, after)

    def get_media_loader(self, checkpoint: Checkpoint, other: Checkpoint) -> Callable[[], Any] | None:
        if _is_vision_language(checkpoint) and _is_vision_language(other):
            return make_processor_loader(transformers.AutoProcessor, checkpoint, other)
        return None

    def get_max_length(self, config: Any) -> int:
        return get_max_positions(config)

    def read(self, source: Source, name: str, data_config: DataConfig, preprocessing: Preprocessing) -> Corpus:
        corpus = read_language_data(source, name, preprocessing, data_config)
        if corpus.has_labels:
            corpus.check_size(_MIN_DOCUMENTS, _MIN_SCORED_TOKENS, "scored tokens")
        else:
            corpus.check_size(_MIN_DOCUMENTS, _MIN_PROMPTS, "prompts")
        preprocessing.check_tokens(corpus)
        return corpus

    def generate_replay_data(
        self,
        load_base_model: Callable[[], Predictor],
        preprocessing: Preprocessing,
        data_config: DataConfig,
        cache: DiskCache,
        steps: Steps,
    ) -> Corpus:
        return sample_text(load_base_model, preprocessing, data_config, cache, steps)

    def fill_labels(
        self,
        corpus: Corpus,
        load_base_model: Callable[[], Predictor],
        preprocessing: Preprocessing,
        data_config: DataConfig,
        cache: DiskCache,
    ) -> Corpus:
        """Complete a corpus of bare prompts with the base model's responses, which are then the scored tokens."""
        if corpus.has_labels:
            return corpus
        template = ChatTemplate(preprocessing.processor, preprocessing.load_media_processor)
        prompts = [template.tokenize_prompt(example.origin) for example in corpus.examples]

        def generate_responses() -> list[TokenIds]:
            base_model = load_base_model()
            stop_ids = collect_stop_token_ids(template, get_eos_token_ids(base_model.model.generation_config))
            generator = BatchGenerator(base_model, stop_ids, tokenizer=template.tokenizer)
            return generator.generate(prompts, _MAX_RESPONSE_TOKENS)

        responses = cache.get_or_compute_json("answers", generate_responses)
        examples = []
        for example, prompt_ids, response_ids in zip(corpus.examples, prompts, responses, strict=True):
            if response_ids:
                is_scored = [False] * len(prompt_ids) + [True] * len(response_ids)
                examples.append(make_example(prompt_ids + response_ids, example.document, is_scored))
        return replace(corpus, examples=examples, has_labels=True)

    def add_inferred_targets(
        self, new_data: Corpus, finetuned_model: Predictor, preprocessing: Preprocessing, data_config: DataConfig
    ) -> Corpus:
        """Score the end token after each plain text, if the fine-tuned model expects it there.

        Some trainers append that token and others do not. If the user gave `end_token`, nothing is inferred.
        """
        eos_token_id = preprocessing.processor.eos_token_id
        if data_config.end_token is not None or eos_token_id is None:
            return new_data
        if not _expects_eos(finetuned_model, new_data, eos_token_id):
            return new_data
        examples = [
            _set_last_target(example, eos_token_id) if example.ends_text else example for example in new_data.examples
        ]
        return replace(new_data, examples=examples, stop_token_ids=[*new_data.stop_token_ids, eos_token_id])

    def compute_details(self, before: Predictions, after: Predictions, preprocessing: Preprocessing) -> xr.Dataset:
        """List, along the dimension "rank", the passages and the tokens that got worst. Gains are not listed."""
        tokenizer = preprocessing.processor
        # For each target, how much worse its score became: (n_targets,)
        loss_increases = before.metric.terms.sign * (before.concatenate("scores") - after.concatenate("scores"))
        variables = _find_worst_passages(before, loss_increases, tokenizer)
        variables |= _find_worst_tokens(before, loss_increases, tokenizer)
        return xr.Dataset({name: ("rank", values) for name, values in variables.items()})


def _is_vision_language(checkpoint: Checkpoint) -> bool:
    """Tell whether a checkpoint is a whole vision-language model, as opposed to a language model alone."""
    config = read_json(checkpoint.folder / "config.json")
    model_type = config["model_type"]
    if model_type not in _VISION_LANGUAGE_ARCHITECTURES:
        return False
    if model_type not in CausalLM.architectures:
        return True

    # This model type can be loaded either way. The saved class says which it was, and so do the names of an adapter's
    # weights: only in the language model alone do they begin with "model.layers.".
    vision_language_class = _VISION_LANGUAGE_ARCHITECTURES[model_type]
    was_saved_whole = any(name.endswith(vision_language_class) for name in config.get("architectures") or ())
    adapts_language_model_alone = any(
        name.startswith("model.layers.") for name in read_adapter_shapes(checkpoint.adapter)
    )
    return was_saved_whole and not adapts_language_model_alone


def _expects_eos(predictor: Predictor, corpus: Corpus, eos_token_id: int) -> bool:
    """Tell whether a model predicts the end token after those texts of a corpus that end without one."""
    final_examples = [example for example in corpus.examples if example.ends_text]
    if not final_examples:
        return False
    eos_examples = []
    for example in final_examples[:_N_TEXTS_TO_CHECK_EOS]:
        unscored_example = example._replace(targets=torch.full_like(example.targets, IGNORE_INDEX))
        eos_examples.append(_set_last_target(unscored_example, eos_token_id))

    eos_corpus = replace(corpus, examples=eos_examples)
    eos_losses = torch.cat([predictor.losses(batch) for batch in eos_corpus.iter_batches()])
    mean_probability = torch.exp(-eos_losses).mean()
    return bool(mean_probability >= _MIN_EOS_PROBABILITY)


def _set_last_target(example: Example, token_id: int) -> Example:
    """Make `token_id` the token to predict after an example's last."""
    return example._replace(targets=torch.cat([example.targets[:-1], torch.tensor([token_id])]))


def _find_worst_passages(before: Predictions, loss_increases: np.ndarray, tokenizer: Any) -> dict[str, np.ndarray]:
    """Find the examples whose mean loss rose most. Return their texts, mean losses before, and mean increases."""
    corpus = before.corpus
    example_increases = before.sum_by_example(loss_increases)  # (n_examples,)
    worst_indices = _select_worst(example_increases / np.maximum(corpus.n_targets, _MIN_PASSAGE_TOKENS))
    passages = [_decode_for_report(_get_scored_passage(corpus.examples[index]), tokenizer) for index in worst_indices]
    mean_losses_before = before.compute_example_sums() / corpus.n_targets
    mean_increases = example_increases / corpus.n_targets
    return {
        "passage": _pad_ranking(passages, ""),
        "passage_before": _pad_ranking(mean_losses_before[worst_indices], np.nan),
        "passage_rise": _pad_ranking(mean_increases[worst_indices], np.nan),
    }


def _find_worst_tokens(before: Predictions, loss_increases: np.ndarray, tokenizer: Any) -> dict[str, np.ndarray]:
    """Find the tokens that add most to the whole rise in loss. Return their texts, counts and mean increases."""
    target_ids = before.concatenate("targets")
    total_increases = np.bincount(target_ids, weights=loss_increases)  # Indexed by token id, as are the counts.
    counts = np.bincount(target_ids)
    worst_ids = _select_worst(total_increases)
    tokens = [_decode_for_report([token_id], tokenizer) for token_id in worst_ids]
    return {
        "token": _pad_ranking(tokens, ""),
        "token_count": _pad_ranking(counts[worst_ids].astype(float), np.nan),
        "token_rise": _pad_ranking(total_increases[worst_ids] / counts[worst_ids], np.nan),
    }


def _select_worst(increases: np.ndarray) -> np.ndarray:
    """Return the indices of the largest increases, largest first, leaving out any that are not positive."""
    indices = np.argsort(-increases, kind="stable")[:_N_WORST]
    return indices[increases[indices] > 0]


def _pad_ranking(values: list[str] | np.ndarray, fill_value: str | float) -> np.ndarray:
    """Pad a ranking to the fixed length of the dimension "rank"."""
    padding = [fill_value] * (_N_WORST - len(values))
    return np.array([*values, *padding])


def _get_scored_passage(example: Example) -> Tensor:
    """Return an example's tokens from the first position that has a target, which leaves out most of a prompt."""
    first_scored_position = int((example.targets >= 0).nonzero()[0])
    return example.inputs["input_ids"][first_scored_position:]


def _decode_for_report(token_ids: Any, tokenizer: Any) -> str:
    """Decode tokens as a text that is short enough to show, and can be stored."""
    text = tokenizer.decode(token_ids).replace("\0", "␀")  # NetCDF ends a text at a null character.
    if len(text) > _MAX_PASSAGE_CHARACTERS:
        return text[:_MAX_PASSAGE_CHARACTERS] + "…"
    return text
