"""Protect a model while it is fine-tuned, by distilling the base model's predictions on replayed data.

Before training, `prepare_replay` samples from the base model and caches its predictions, so no copy of it is held.
During training, `ReplaySchedule` says when to replay, `ReplayData.draw` says what, and `measure_drift` checks on it.
`integrations/transformers/protection.py` connects these to a `Trainer`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pentimento.common import Notice, notice
from pentimento.finetuning.cache import DiskCache
from pentimento.finetuning.chat.judge import Judge
from pentimento.finetuning.chat.lm import LM, PROBE_BATCH, cache_key, pack_if_supported
from pentimento.finetuning.chat.task import NewTask, read_last_prompts
from pentimento.finetuning.config import SYSTEM_PROMPT, ProtectConfig
from pentimento.finetuning.data.corpus import BATCH_TOKENS, Batch, Corpus, concatenate
from pentimento.finetuning.data.language import read_language_data
from pentimento.finetuning.data.options import DataConfig, Preprocessing
from pentimento.finetuning.data.packing import PACKED_LENGTH
from pentimento.finetuning.data.sources import Source
from pentimento.finetuning.distill import history, replay_file
from pentimento.finetuning.distill.reference import Reference
from pentimento.finetuning.models.generation import TokenIds
from pentimento.finetuning.models.predictor import Predictor
from pentimento.finetuning.notices import Code
from pentimento.finetuning.sample import Row, retokenize_samples, sample_conversations, sample_texts
from pentimento.finetuning.tasks.base import PredictorKind
from pentimento.finetuning.tasks.causal_lm import CausalLM

# The most tokens that are read of the samples, and of training rows with images.
_MAX_READ_TOKENS = 2**19


class TrainingRun(NamedTuple):
    """What protection needs to know of the training that is to come.

    Attributes:
        rows: The tokens of the first training rows. Only a causal language model's are read.
        image_rows: Those of them that have images, as they were given, since their tokens do not hold the images.
        rows_per_step, total_rows: The number of rows in one step, over all processes; and in all steps.
        earlier_dirs: The folders of the trainers from which the model may have come.
    """

    rows: list[TokenIds]
    image_rows: list[Any]
    rows_per_step: int
    total_rows: int
    output_dir: Path
    seed: int
    earlier_dirs: list[Path]

    @property
    def mean_length(self) -> int:
        return round(np.mean([len(row) for row in self.rows]))


@dataclass(frozen=True)
class ReplayData:
    """The base model's predictions on its own samples and on any old data.

    Attributes:
        train, validation, test: The examples to replay, to check drift on during training, and to report on.
        can_truncate: For each train example, whether its first tokens will mostly do. That holds for the model's own
            conversations, but not for old data, nor for longer responses that the user added to the samples.
        probe: A batch on which to check the model.
        fingerprint, checksums: Tell the base model and the data from others, when training resumes.
    """

    train: Reference
    validation: Reference
    test: Reference
    is_chat: bool
    can_truncate: np.ndarray
    probe: Batch
    fingerprint: list[float]
    checksums: list[int]
    config: ProtectConfig

    @property
    def tokens_per_example(self) -> float:
        """The mean number of tokens that one example adds to a step's replay."""
        corpus = self.train.corpus
        truncated_share = 1 - 1 / self.config.whole_every
        cut_tokens = (corpus.n_targets[self.can_truncate] - self.config.prefix_tokens).clip(min=0).sum()
        return (corpus.n_tokens - truncated_share * cut_tokens) / len(corpus)

    def batch_size(self, tokens_per_step: float) -> int:
        """Return the number of examples to replay beside a training step of this many tokens."""
        config = self.config
        smallest = max(config.min_batch_size, config.whole_every) if self.is_chat else config.min_batch_size
        size = config.replay_share * tokens_per_step / self.tokens_per_example
        return int(np.clip(size, smallest, config.max_batch_size))

    def draw(self, n_drawn: int, batch_size: int, seed: int, *, whole: bool = False) -> Reference:
        """Return the next batch to replay, after `n_drawn` examples. Each pass over the data has its own order."""
        n_examples = len(self.train)
        passes = range(n_drawn // n_examples, (n_drawn + batch_size) // n_examples + 1)
        order = np.concatenate([np.random.default_rng([seed, number]).permutation(n_examples) for number in passes])
        indices = order[n_drawn % n_examples :][:batch_size]
        batch = self.train.select(indices)
        if whole:
            return batch
        is_truncated = self.can_truncate[indices] & (np.arange(batch_size) % self.config.whole_every > 0)
        return batch.truncate(np.where(is_truncated, self.config.prefix_tokens, batch.corpus.n_targets).tolist())


@dataclass
class ReplaySchedule:
    """Replay at a fixed period. While drift is above its limit, replay in every step and with more weight.

    Attributes:
        boost: The multiple of the usual weight while drift is too high, and otherwise None.
    """

    period: int
    drift_limit: float
    config: ProtectConfig
    boost: float | None = None

    def weight_factor(self, step: int) -> float:
        """Return a step's multiple of the usual replay weight, or 0."""
        if self.boost is not None:
            return self.boost
        return float(step % self.period == 0)

    @property
    def effort(self) -> float:
        """The mean of `weight_factor` over steps."""
        return self.boost or 1 / self.period

    def update(self, drift: float) -> None:
        """Respond to a check of drift."""
        ratio = drift / self.drift_limit
        if ratio > 1:
            self.boost = min((self.boost or 1) * ratio, self.config.max_weight_factor)
        elif self.boost is not None and ratio < self.config.safe_drift_share:
            lowered = self.boost * ratio
            self.boost = lowered if lowered > 1 else None


class ResponseCheck(NamedTuple):
    """A chat model's responses to the test prompts before training, and the means to ask it again afterwards."""

    judge: Judge
    base_lm: LM

    def count_changes(self, trained: Predictor) -> dict[str, float]:
        """Count the prompts, the responses that changed, and those that took the fine-tuning format."""
        self.base_lm.cache.discard("trained")  # The same trainer may train again.
        lm = replace(self.base_lm, load=lambda: trained, cache=self.base_lm.cache / "trained")
        result = self.judge.evaluate(lm, check_stopping=False)
        counts: dict[str, float] = {"requests": len(result.scores), "changed": int((result.scores == 0).sum())}
        if self.judge.format:
            counts["in_new_form"] = int((result.in_format > self.judge.base.in_format).sum())
        return counts


class _Samples(NamedTuple):
    """A causal language model's samples. A chat model's come with the means to check its responses after training."""

    corpus: Corpus
    is_chat: bool
    response_check: ResponseCheck | None
    notices: list[Notice]


@dataclass(frozen=True)
class ReplayPlan:
    """What is to be protected, and in which training run.

    Attributes:
        scope: What belongs to a chat model's new task, and so is not replayed; or None to infer that.
        check_responses: Whether a chat model can be asked to respond again after training.
    """

    kind: PredictorKind
    preprocessing: Preprocessing
    old_data: Mapping[str, Source]
    run: TrainingRun
    scope: str | None
    config: ProtectConfig
    check_responses: bool

    @cached_property
    def data_config(self) -> DataConfig:
        """Replayed text is as long as the training rows, or position would tell the two apart."""
        data_config = self.kind.make_data_config([self.preprocessing.config], seed=self.run.seed)
        if not isinstance(self.kind, CausalLM):
            return data_config
        context = min(max(self.run.mean_length, self.config.response_tokens), data_config.context)
        return replace(data_config, context=context)


def prepare_replay(
    model: Any, plan: ReplayPlan, cache: DiskCache, log: Callable[[str], None]
) -> tuple[ReplayData, ResponseCheck | None, list[Notice]]:
    """Get the data to replay, and cache the predictions of `model` on it. That is the trainer's, before training."""
    kind = plan.kind
    config = plan.config
    is_language_model = isinstance(kind, CausalLM)

    # Read the old data, and have the base model label any that has no labels.
    corpora = kind.read_all(plan.old_data, plan.data_config, plan.preprocessing)
    probe = PROBE_BATCH if is_language_model else corpora[0].make_trial_batch()
    base = Predictor.from_model(model, probe, "the model")
    for index, corpus in enumerate(corpora):
        old_cache = cache / f"old {index}"
        corpora[index] = kind.fill_labels(corpus, lambda: base, plan.preprocessing, plan.data_config, old_cache)
    fingerprint = replay_file.fingerprint_model(base, None if is_language_model else probe)

    # A causal language model writes samples too. They become the first corpus.
    samples = _get_samples(base, plan, fingerprint, cache, log) if is_language_model else None
    if samples:
        corpora.insert(0, samples.corpus)
    is_chat = bool(samples and samples.is_chat)

    train, validation, test = _compute_references(corpora, base, config, pack=is_language_model)
    n_conversations = len(_split(corpora[0], config)[0]) if is_chat else 0
    is_conversation = np.arange(len(train)) < n_conversations
    # A sampled response can grow by a few tokens, such as the end of the turn, when it is read back from its text.
    is_short = train.corpus.n_targets <= config.response_tokens + config.prefix_tokens
    checksums = [corpus.checksum for corpus in corpora]
    replay = ReplayData(
        train, validation, test, is_chat, is_conversation & is_short, probe, fingerprint, checksums, config
    )

    notices = list(samples.notices) if samples else []
    for corpus in corpora:  # Replay follows the base model's predictions, so it does not matter who gave the labels.
        notices += [found for found in corpus.notices if found.code is not Code.LABELLED_BY_OLD_MODEL]
    return replay, samples.response_check if samples else None, notices


def _get_samples(
    base: Predictor, plan: ReplayPlan, fingerprint: list[float], cache: DiskCache, log: Callable[[str], None]
) -> _Samples:
    """Read the samples in the trainer's folder, after having the base model write them if they are not there."""
    config = plan.config
    run = plan.run
    lm = LM.create(lambda: base, plan.preprocessing, base.model.generation_config, cache)
    task = _read_new_task(run, lm, plan.preprocessing, plan.data_config).with_scope(plan.scope)
    data_key = cache_key(run.rows)
    earlier_runs = history.read_earlier_runs([*run.earlier_dirs, run.output_dir], fingerprint, data_key)
    earlier = history.list_prompts(earlier_runs, run.seed)
    notices = []

    def sample(n_samples: int) -> list[Row]:
        file = run.output_dir / replay_file.FOLDER / replay_file.FILE_NAME
        log(f"The base model is writing up to {n_samples:,} samples to {file}.")
        if not lm.is_chat:
            length = min(plan.data_config.context, config.text_tokens)
            return sample_texts(lm, n_samples, length, plan.preprocessing, plan.data_config)
        if not task.prompts:
            notices.append(notice(Code.NO_NEAR_SAMPLES))
        if plan.scope is None and task.scope == SYSTEM_PROMPT:
            log('No sample uses your system prompt or tools. To keep old behaviour under them, give scope="similar".')
        if earlier_runs:
            log(f"They include prompts from earlier protected fine-tunes ({len(earlier_runs)}).")
        n_long = n_samples // config.long_every
        limits = [config.long_response_tokens] * n_long + [config.response_tokens] * (n_samples - n_long)
        return sample_conversations(lm, limits, task, config.prompts, run.seed, earlier=earlier)

    file = _find_or_write_samples(plan, lm.is_chat, fingerprint, sample)
    read_config = replace(plan.data_config, max_tokens=_MAX_READ_TOKENS)
    (corpus,) = plan.kind.read_all({replay_file.FILE_NAME: file}, read_config, plan.preprocessing)
    if not lm.is_chat:
        return _Samples(corpus, False, None, notices)

    corpus = retokenize_samples(corpus, lm)
    inherited_texts = {prompt.text for prompt in earlier}
    own_prompts = [prompt for prompt in read_last_prompts(corpus, lm.template) if prompt.text not in inherited_texts]
    this_run = history.RecordedRun.create(fingerprint, data_key, task.prompts, own_prompts)
    history.write_runs(run.output_dir, [*earlier_runs, this_run])

    test_prompts = read_last_prompts(_split(corpus, config)[2], lm.template)
    response_check = None
    if plan.check_responses and test_prompts:
        response_check = ResponseCheck(Judge(lm, test_prompts, task, config.judge), lm)
    return _Samples(corpus, True, response_check, notices)


def _read_new_task(run: TrainingRun, lm: LM, preprocessing: Preprocessing, data_config: DataConfig) -> NewTask:
    """Read the prompts and responses of a chat model's training rows."""
    if not lm.is_chat:
        return NewTask()
    if not run.image_rows:
        return NewTask.from_token_ids(run.rows, lm.template)
    read_config = replace(data_config, max_tokens=_MAX_READ_TOKENS)
    corpus = read_language_data(run.image_rows, "the training data", preprocessing, read_config)
    return NewTask.from_corpus(corpus, lm.template)


def _find_or_write_samples(
    plan: ReplayPlan, is_chat: bool, fingerprint: list[float], sample: Callable[[int], list[Row]]
) -> Path:
    run = plan.run
    config = plan.config
    n_wanted = run.total_rows if is_chat else run.total_rows // 2
    n_samples = int(np.clip(n_wanted, config.min_samples, config.max_samples))

    def sampling_settings(config: ProtectConfig) -> list[object]:
        lengths = [config.response_tokens, config.long_every, config.long_response_tokens, config.text_tokens]
        return [asdict(config.prompts), *lengths]

    # Default settings are left out of the key, so that stored samples stay valid when a release tunes those.
    depends_on: list[object] = [run.rows, run.seed, n_samples]
    if sampling_settings(config) != sampling_settings(ProtectConfig()):
        depends_on += sampling_settings(config)
    if plan.scope is not None:
        depends_on.append(plan.scope)
    run_key = cache_key(depends_on)
    return replay_file.find_or_write_samples(run.output_dir, fingerprint, run_key, lambda: sample(n_samples))


def _split(corpus: Corpus, config: ProtectConfig) -> list[Corpus]:
    """Split a corpus by document into train, validation and test."""
    documents = corpus.document_indices
    max_held_out = (documents.max() + 1) // 6
    n_validation = min(config.n_validation, max_held_out)
    n_held_out = n_validation + min(config.n_test, max_held_out)
    is_train = documents >= n_held_out
    is_validation = documents < n_validation
    return [corpus.select(np.flatnonzero(mask)) for mask in (is_train, is_validation, ~is_train & ~is_validation)]


def _compute_references(
    corpora: Sequence[Corpus], base: Predictor, config: ProtectConfig, *, pack: bool
) -> list[Reference]:
    """Cache the base model's predictions on the train, validation and test splits of all corpora."""
    # A GPU takes about as long over a short row as over a full batch.
    row_length = BATCH_TOKENS if base.model.device.type == "cuda" else PACKED_LENGTH
    references = []
    for parts in zip(*(_split(corpus, config) for corpus in corpora), strict=True):
        corpus = concatenate(parts)
        if pack:
            corpus = pack_if_supported(corpus, base, row_length)
        references.append(Reference.compute(corpus, base, config.top_k))
    # The held-out splits are too small to measure a variance on.
    return [replace(reference, score_variance=references[0].score_variance) for reference in references]
