"""One pass of mending over the data.

Realignment matches what each layer does, and this matches predictions: the old model's on old data, and the fine-tuned
model's on new data.
"""

from pentimento.common import Steps
from pentimento.finetuning.distill.base import Fitting
from pentimento.finetuning.distill.mend import Lesson, Mending, Round, Teaching
from pentimento.finetuning.models.weights import Blend

VERSION = "distilled"
_TEACHING = {"old": Teaching(tokens=256), "new": Teaching(tokens=256, labels=0.3)}
_OLD_WEIGHT = 2.0
_SHORTEST = Round(steps=32, pace=0.5)


class Distil:
    name, cost = "realigned and distilled", 28

    def candidate(self, fitting: Fitting, start: Blend, steps: Steps) -> Blend | None:
        if not Mending.layers(fitting.weights):
            return None
        count = max(
            _SHORTEST.steps, *(len(fitting.data[task].plan_batches(each.tokens)) for task, each in _TEACHING.items())
        )
        plan, cache = Round(count, _SHORTEST.pace * (_SHORTEST.steps / count) ** 0.5), fitting.cache / "distillation"
        if not cache.has("done"):
            lessons = {task: Lesson.of(fitting, task, fitting.data[task], each) for task, each in _TEACHING.items()}
            Mending(fitting, lessons).run(start, _OLD_WEIGHT, plan, VERSION, steps(count))
            cache.put("done", {})
        return {VERSION: 1.0}
