"""A plugin that records an Avalanche run."""

# ruff: noqa: E402

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from pentimento.common import InputError, require

require("avalanche", "avalanche")

import torch
from avalanche.benchmarks.scenarios import DatasetExperience, OnlineCLExperience
from avalanche.benchmarks.utils import AvalancheDataset
from avalanche.core import SupervisedPlugin
from avalanche.models import IncrementalClassifier, MultiHeadClassifier, TrainEvalModel
from avalanche.models.cosine_layer import CosineIncrementalClassifier
from avalanche.models.utils import avalanche_forward, is_multi_task_module
from avalanche.training import JointTraining
from avalanche.training.plugins import BiCPlugin, CoPEPlugin
from avalanche.training.templates import SupervisedTemplate
from avalanche.training.templates.problem_type import SupervisedProblem
from torch import distributed, nn
from torch.utils.data import DataLoader

from pentimento.common import PathLike
from pentimento.common.pytorch.state import observing, preserve_rng_state
from pentimento.continual.pytorch.reading.calling import Forward
from pentimento.continual.pytorch.reading.examples import Data, Part
from pentimento.continual.pytorch.reading.features import OUTPUT, Pool, find_module
from pentimento.continual.pytorch.reading.heads import Head, linear_of
from pentimento.continual.pytorch.recorded_repair import RecordedRepair
from pentimento.continual.pytorch.recording.recorder import Recorder, for_trainer
from pentimento.integrations.masked_head import masked_head

_BATCH = 128


class _Test(NamedTuple):
    dataset: AvalancheDataset
    task_label: int


class RecorderPlugin(SupervisedPlugin):
    """Records every training experience as a task, for `diagnose`, `realign` and `compare`.

    >>> strategy = Naive(..., plugins=[RecorderPlugin("runs/mine", benchmark.test_stream)])

    Training goes exactly as it would without the plugin, even if it repairs.

    Args:
        test_stream: The test experience for each training experience, or a single one for all.
        train_stream: If given, its experiences are recorded from the start, which gives forward transfer.
            That needs a head which has the coming classes.
        head: The name of the classifier module. By default it is Avalanche's own, or the last `nn.Linear`.
            Its input is always recorded.
        layers: Further layers to record.
        pool, max_examples, shared_head, resume, allow_overlap: As for `Recorder`.
        repair: When `train` returns, leave in the model the heads that `realign` would save, given `exemplars`.
            The trained ones come back when training goes on.
    """

    _repair: RecordedRepair | None = None  # Checkpoints of earlier releases have none.
    _ahead: Sequence[DatasetExperience] = ()
    _watched: Sequence[int] = ()

    def __init__(
        self,
        path: PathLike,
        test_stream: Sequence[DatasetExperience],
        *,
        train_stream: Sequence[DatasetExperience] = (),
        head: str | None = None,
        layers: str | Sequence[str] = (),
        pool: Pool = "mean",
        max_examples: int | None = 10_000,
        shared_head: bool | None = None,
        resume: bool = False,
        repair: bool = False,
        exemplars: int = 0,
        allow_overlap: bool = False,
    ) -> None:
        super().__init__()
        self.path = Path(path)
        self._tests = {
            test.current_experience: _Test(test.dataset, int(min(getattr(test, "task_labels", [0]))))
            for test in test_stream
        }
        if not self._tests:
            raise InputError("test_stream has no experiences.")
        if shared_head is None and len({test.task_label for test in self._tests.values()}) > 1:
            shared_head = False
        self._head, self._layers = head, [layers] if isinstance(layers, str) else list(layers)
        self._options: dict[str, Any] = {"pool": pool, "max_examples": max_examples, "shared_head": shared_head}
        self._options["allow_overlap"] = allow_overlap
        self._resume, self._ahead = resume, [*train_stream]
        self._repair = RecordedRepair.if_asked(repair, self.path, exemplars)
        self._current: int | None = None  # The experience in training,
        self._parts, self._complete = 0, False  # and how far an online stream has got through it.

    # Other plugins reset the model before an experience, or correct its head afterwards. So this one goes
    # first, and ends a task only when the next begins or `train` returns.

    def before_training(self, strategy: SupervisedTemplate, *args: object, **kwargs: object) -> None:
        strategy.plugins.remove(self)
        strategy.plugins.insert(0, self)
        if self._repair:
            self._check_repairable(strategy)
            self._repair.put_back(strategy.model)

    def before_train_dataset_adaptation(self, strategy: SupervisedTemplate, *args: object, **kwargs: object) -> None:
        if self._complete or self._current != _origin(strategy.experience).current_experience:
            self._end(strategy)
        cosines = (each for each in strategy.model.modules() if isinstance(each, CosineIncrementalClassifier))
        unbuilt = any(each.fc is None for each in cosines)
        if not (unbuilt or is_multi_task_module(strategy.model)):
            self._begin(strategy)

    def before_training_exp(self, strategy: SupervisedTemplate, *args: object, **kwargs: object) -> None:
        self._begin(strategy)  # Only now can a multi-task model, or a new cosine head, run the task.

    def after_training_exp(self, strategy: SupervisedTemplate, *args: object, **kwargs: object) -> None:
        part, self._parts = strategy.experience, self._parts + 1
        is_whole = not isinstance(part, OnlineCLExperience)
        self._complete = is_whole or part.is_last_subexp or self._parts == part.sub_stream_length

    def after_training(self, strategy: SupervisedTemplate, *args: object, **kwargs: object) -> None:
        if self._complete and (recorder := self._end(strategy)) and self._repair:
            self._repair.repair(recorder, self._modules(strategy, recorder.learned))

    def _check_repairable(self, strategy: SupervisedTemplate) -> None:
        if isinstance(strategy, JointTraining):
            raise InputError("Joint training forgets nothing, so leave out repair=True.")
        if self._classifier(strategy) is None:
            raise InputError("repair=True needs a linear or cosine head. If this strategy has one, name it with head=.")
        for plugin in strategy.plugins:
            if isinstance(plugin, BiCPlugin | CoPEPlugin):
                raise InputError(
                    f"{type(plugin).__name__} corrects the logits outside the model, so a new head cannot be checked "
                    "against what the strategy predicts. Leave out repair=True."
                )

    def _begin(self, strategy: SupervisedTemplate) -> None:
        if self._current is not None or not _is_rank_zero():
            return
        learning = _learning(strategy)
        for each in learning:
            self._watch(strategy, each)
        self._current, ahead, self._ahead = learning[0].current_experience, self._ahead, ()
        if is_multi_task_module(strategy.model) or self._growing_cosine(strategy):
            return  # Such a model cannot answer a task before it comes.
        for each in (each for each in ahead if each.current_experience != self._current):
            self._watch(strategy, each, head=self._readout(strategy, each.current_experience))
            self._watched = [*self._watched, each.current_experience]

    def _watch(self, strategy: SupervisedTemplate, experience: DatasetExperience, head: Head | None = None) -> None:
        number = experience.current_experience
        test, label = self._test(number)
        if is_multi_task_module(strategy.model) and (labels := set(experience.task_labels)) != {label}:
            raise InputError(
                f"Experience {number} has the task labels {sorted(labels)} and its test experience {label}. "
                "Recording a multi-task model needs one label for both."
            )
        shown: Data = _loader(test)
        if len(self._tests) == 1:
            classes = set(map(int, experience.classes_in_this_experience))
            rows = [at for at, target in enumerate(test.targets) if int(target) in classes]
            shown = Part(_loader(test.subset(rows)), rows)
        name, forward = f"experience {number}", self._forward(strategy, number)
        self._recorder(strategy).watch(name, _loader(experience.dataset), shown, head=head, forward=forward)

    def _end(self, strategy: SupervisedTemplate) -> Recorder | None:
        if self._current is None:
            return None
        joint = isinstance(strategy, JointTraining)
        numbers = [each.current_experience for each in _learning(strategy)] if joint else [self._current]
        recorder = self._recorder(strategy)
        for number in {*map(_number, recorder.learned), *numbers, *self._watched}:
            name, forward = f"experience {number}", self._forward(strategy, number)
            if cosine := self._growing_cosine(strategy):
                recorder.watch(name, None, None, head=cosine.fc, classes=cosine.class_order, forward=forward)
            elif (head := self._readout(strategy, number)) is not None:
                recorder.watch(name, None, None, head=head, forward=forward)
            else:
                recorder.watch(name, None, None, classes=self._output_classes(strategy, number), forward=forward)
        recorder.finish(*(f"experience {number}" for number in numbers))
        self._current, self._parts, self._complete = None, 0, False
        return recorder

    def _modules(self, strategy: SupervisedTemplate, tasks: Sequence[str]) -> dict[str, nn.Module]:
        """The module that holds each task's head."""
        classifier, cosine = self._classifier_module(strategy), self._growing_cosine(strategy)
        modules = dict.fromkeys(tasks, cosine.fc if cosine else classifier)
        if isinstance(classifier, MultiHeadClassifier):
            modules = {task: classifier.classifiers[str(self._test(_number(task)).task_label)] for task in tasks}
        return {
            task: each.classifier if isinstance(each, IncrementalClassifier) else each for task, each in modules.items()
        }

    def _recorder(self, strategy: SupervisedTemplate) -> Recorder:
        """A new one each time, since a strategy may replace its model, and checkpoints pickle the plugin."""
        head = self._classifier(strategy)
        layers = [*self._layers, OUTPUT if head is None else f"{head}:input"]
        settings = {"strategy": type(strategy).__name__}
        options: dict[str, Any] = self._options | {"layers": layers, "resume": self._resume, "settings": settings}
        recorder = Recorder(strategy.model, self.path, **options)
        self._resume = True
        return for_trainer(recorder, carried_on=True)

    def _classifier(self, strategy: SupervisedTemplate) -> str | None:
        if self._head is not None:
            return self._head
        if _classifies_itself(strategy):
            return None
        if isinstance(strategy.model, TrainEvalModel):
            return "eval_classifier"
        for kind in (MultiHeadClassifier, IncrementalClassifier, CosineIncrementalClassifier, nn.Linear):
            if names := [name for name, module in strategy.model.named_modules() if isinstance(module, kind)]:
                return names[-1] or OUTPUT
        return None

    def _classifier_module(self, strategy: SupervisedTemplate) -> nn.Module:
        name = self._classifier(strategy) or OUTPUT
        return strategy.model if name == OUTPUT else find_module(strategy.model, name)

    def _growing_cosine(self, strategy: SupervisedTemplate) -> CosineIncrementalClassifier | None:
        """Its rows are in the order that the classes came, and its logits are then sorted and padded."""
        classifier = self._classifier_module(strategy)
        return classifier if isinstance(classifier, CosineIncrementalClassifier) else None

    def _readout(self, strategy: SupervisedTemplate, number: int) -> Head | None:
        """The head that scores experience `number` now, or None if it is neither linear nor a cosine head."""
        name, arrays = self._classifier(strategy), None
        if name is not None:
            inputs = self._first_inputs(strategy, number)
            classifier = self._classifier_module(strategy)
            arrays = masked_head(strategy.model, classifier, partial(self._forward(strategy, number), inputs))
            if arrays is None and _is_cosine(classifier):
                return classifier
        if arrays is None:
            return None
        return lambda: arrays

    def _output_classes(self, strategy: SupervisedTemplate, number: int) -> list[int] | None:
        """List the class of each column of the strategy's output, from which Avalanche computes its accuracy."""
        with observing(strategy.model):
            output = self._forward(strategy, number)(self._first_inputs(strategy, number))
        if not isinstance(output, torch.Tensor) or output.ndim != 2:
            return None
        return list(range(output.shape[1]))

    def _first_inputs(self, strategy: SupervisedTemplate, number: int) -> torch.Tensor:
        with preserve_rng_state():
            return next(iter(_loader(self._test(number).dataset)))[0].to(strategy.device)

    def _forward(self, strategy: SupervisedTemplate, number: int) -> Forward:
        label, cosine = self._test(number).task_label, self._growing_cosine(strategy)

        def forward(x: torch.Tensor) -> object:
            task_labels = torch.full((len(x),), label, device=x.device)
            if _classifies_itself(strategy) and self._head is None:
                return _strategy_forward(strategy, x, task_labels)
            logits = avalanche_forward(strategy.model, x, task_labels)
            return logits[:, cosine.class_order] if cosine and torch.is_tensor(logits) else logits

        return forward

    def _test(self, number: int) -> _Test:
        if len(self._tests) == 1:
            return next(iter(self._tests.values()))
        if number not in self._tests:
            raise InputError(f"test_stream has no experience {number}, which is being trained.")
        return self._tests[number]


def _number(task: str) -> int:
    return int(task.split()[-1])


def _classifies_itself(strategy: SupervisedTemplate) -> bool:
    """Tell whether the strategy, and not its model, makes the predictions, as in streaming LDA."""
    return type(strategy).forward is not SupervisedProblem.forward


def _strategy_forward(strategy: SupervisedTemplate, inputs: torch.Tensor, task_labels: torch.Tensor) -> object:
    batch = strategy.mbatch
    strategy.mbatch = [inputs, torch.zeros_like(task_labels), task_labels]
    try:
        return strategy.forward()
    finally:
        strategy.mbatch = batch


def _is_cosine(classifier: nn.Module) -> bool:
    widths = [each.shape[1] for each in classifier.parameters() if each.ndim == 2]
    try:
        return linear_of(classifier, widths[:1]).form.normalised
    except InputError:
        return False


def _is_rank_zero() -> bool:
    """In distributed training all ranks have the same model, so the first records for all."""
    return not (distributed.is_available() and distributed.is_initialized()) or distributed.get_rank() == 0


def _learning(strategy: SupervisedTemplate) -> list[DatasetExperience]:
    """Joint training learns all its experiences while it names the first."""
    return strategy._experiences if isinstance(strategy, JointTraining) else [_origin(strategy.experience)]


def _origin(experience: DatasetExperience) -> DatasetExperience:
    """The whole experience that a part of an online stream was cut from."""
    if isinstance(experience, OnlineCLExperience) and (experience := experience.origin_experience) is None:
        raise InputError("This online stream was not cut from experiences, so it has no tasks to record.")
    return experience


def _loader(dataset: AvalancheDataset) -> DataLoader[object]:
    return DataLoader(dataset.eval(), batch_size=_BATCH, collate_fn=dataset.collate_fn)
