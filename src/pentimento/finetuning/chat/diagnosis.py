"""The diagnosis of a language model's answers, with one of the two models in memory at a time."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import xarray as xr

from pentimento.common import InputError, Notice, notice
from pentimento.finetuning.cache import DiskCache, Tensors
from pentimento.finetuning.chat.hearing import PROBE, Heard, Hearing
from pentimento.finetuning.chat.interview import LENGTH, Asking
from pentimento.finetuning.chat.respondent import packed
from pentimento.finetuning.choice.scoring import EXACT, is_exact, scored
from pentimento.finetuning.data.corpus import Corpus
from pentimento.finetuning.decompose.summary import new_summary
from pentimento.finetuning.metrics.loss import Loss
from pentimento.finetuning.models.loading import count_added_tokens, release_model
from pentimento.finetuning.models.predictor import Predictor
from pentimento.finetuning.notices import Code
from pentimento.finetuning.pair import Job

_WRITTEN, _LEAST_WRITTEN = 128, 16
_NEW_TOKENS = 12_288
"""Of the new data, for its exact match; and for its loss, if no old data is given."""
NEEDS_OLD_DATA = "Give --old-data (old_data=): a file of what the model did well on before it was fine-tuned"


@dataclass(frozen=True)
class AnswerDiagnosis:
    """What the old model said. `on_new` has its scores on the sample `new`, unless it cannot read that."""

    heard: Heard
    new: Corpus | None
    on_new: Tensors | None

    @classmethod
    def begun(cls, job: Job, asking: Asking, step: Callable[[], None]) -> "AnswerDiagnosis | None":
        """None if there is nothing to ask. It takes two steps."""
        old = functools.cache(partial(job.pair.predictor, "before", PROBE))
        hearing = Hearing(job, asking, old)
        written = hearing.written(_WRITTEN)
        written = written if len(written) >= _LEAST_WRITTEN else []
        step()
        if not written and not asking and not job.old:
            raise InputError(f"{job.pair.before.name} does not write conversations. {NEEDS_OLD_DATA}; or --questions.")
        found = None
        if written or asking:
            heard = hearing.begin(hearing.interview(written, asking, asking.length or LENGTH), probes_written=True)
            new = next((each.take_tokens(_NEW_TOKENS) for each in job.new if each.chats or not job.old), None)
            reads = new is not None and count_added_tokens(*job.pair.configs) <= 0
            found = cls(heard, new, _scores(old, new, job.cache / "before") if new and reads else None)
        release_model(old)
        step()
        return found

    def of(self, job: Job, cache: DiskCache, *, probing: bool) -> xr.Dataset:
        """`job` has the fine-tuned model. With `probing`, it is also asked what that still knows."""
        predictor = functools.cache(partial(job.pair.predictor, "after", PROBE))
        result = self.heard.summary(
            self.heard.hearing.respondent("after", predictor, cache / "answers/after"), probing=probing
        )
        if new := self.new:
            before, after = self.on_new, _scores(predictor, new, cache / "after")
            if is_exact(after):
                result["exact"] = "model", [float(each[EXACT].mean()) if each else np.nan for each in (before, after)]
            if before and not job.old:
                old_losses, new_losses = (each[Loss.key].numpy() for each in (before, after))
                result.update(new_summary(old_losses, new_losses, new, Loss(), job.data_config.seed))
        release_model(predictor)
        return result

    def notices(self, job: Job) -> list[Notice]:
        unread = self.new is not None and self.on_new is None and not job.old
        return self.heard.notices() + [notice(Code.GAIN_UNKNOWN)] * unread


def _scores(predictor: Callable[[], Predictor], new: Corpus, cache: DiskCache) -> Tensors:
    return cache.get_or_compute("on the new task", lambda: scored(predictor(), packed(new, predictor()), [Loss()]))
