"""A checkpoint's generation config, as it is used for greedy responses."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

from transformers import GenerationConfig

from pentimento.common import InputError
from pentimento.finetuning.models.checkpoint import Checkpoint
from pentimento.finetuning.models.loading import as_input_error, silence_libraries

# These are reset. They say how long a response may be, how fast it is computed, or what is returned beside it.
_RESET_OPTIONS = (
    "max_length",
    "max_new_tokens",
    "max_time",
    "forced_eos_token_id",
    "cache_implementation",
    "cache_config",
    "use_cache",
    "prompt_lookup_num_tokens",
    "num_return_sequences",
    "return_dict_in_generate",
    "output_attentions",
    "output_hidden_states",
    "output_logits",
    "output_scores",
)

# These options count the tokens so far, read the ones before, or search. They would take padding for part of the
# prompt, and a response that was paused for a longer prompt. Each is given with the value that turns it off.
_POSITIONAL_OPTIONS: dict[str, Any] = {
    "num_beams": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "bad_words_ids": [],
    "sequence_bias": [],
    "begin_suppress_tokens": [],
    "forced_bos_token_id": None,
    "stop_strings": [],
    "guidance_scale": 1,
    "watermarking_config": None,
    "token_healing": False,
}


def load_generation_config(checkpoint: Checkpoint) -> Any:
    """Load a checkpoint's generation config. One that was saved with an adapter replaces its base model's."""
    folder = checkpoint.find_folder_with("generation_config.json")
    with silence_libraries(), as_input_error(f"The generation config of {checkpoint.name}"):
        if folder:
            return GenerationConfig.from_pretrained(folder)
        # Older checkpoints have these settings in their config, where `from_pretrained` also looks for them.
        return GenerationConfig.from_pretrained(checkpoint.folder, "config.json", _from_model_config=True)


def make_greedy(config: Any) -> Any:
    """Copy a generation config without its sampling and its limits, so that responses are repeatable and can finish."""
    greedy = deepcopy(config)
    defaults = GenerationConfig()
    for name in _RESET_OPTIONS:
        setattr(greedy, name, getattr(defaults, name))
    greedy.do_sample = False
    return greedy


@contextmanager
def use_generation_config(model: Any, config: Any) -> Iterator[None]:
    """Give a model a copy of a generation config.

    Passing the config to `generate` would not do: whatever it leaves unset would be filled in from the model's.
    """
    original = model.generation_config
    model.generation_config = deepcopy(config)
    try:
        with silence_libraries():
            yield
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"The model cannot generate under its generation config: {error!s:.600}") from error
    finally:
        model.generation_config = original


def is_positional(config: Any) -> bool:
    """Tell whether a config gives other responses if their prompts are padded, or if they are paused and resumed."""
    return any(getattr(config, name) not in (None, off) for name, off in _POSITIONAL_OPTIONS.items())


def get_eos_token_ids(config: Any) -> frozenset[int]:
    """Return the tokens at which `generate` stops."""
    return frozenset(_list_eos_token_ids(config))


def add_eos_tokens(config: Any, token_ids: Sequence[int]) -> Any:
    """Copy a generation config, so that it stops at these tokens too."""
    config = deepcopy(config)
    missing = [token_id for token_id in dict.fromkeys(token_ids) if token_id not in get_eos_token_ids(config)]
    if missing:
        config.eos_token_id = [*_list_eos_token_ids(config), *missing]
        config._from_model_config = False  # Otherwise Transformers may rebuild it from the model's config.
    return config


def _list_eos_token_ids(config: Any) -> list[int]:
    if config.eos_token_id is None:
        return []
    return config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
