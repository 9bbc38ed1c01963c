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
from pentimento.common.pytorch.state import inspection_mode, preserve_rng_state
from pentimento.continual.pytorch.reading.examples import Data, DataSubset
from pentimento.continual.pytorch.reading.features import OUTPUT, Pool, find_module
from pentimento.continual.pytorch.reading.forward import Forward
from pentimento.continual.pytorch.reading.heads import Head, extract_linear_map
from pentimento.continual.pytorch.recorded_repair import RecordedRepair
from pentimento.continual.pytorch.recording.recorder import Recorder, adapt_to_trainer
from pentimento.integrations.masked_head import extract_masked_head

# The batch size in which an experience's examples are read. It has no effect on training.
_BATCH_SIZE = 128


class _Test(NamedTuple):
    """The data of a test experience, and the task label that the model is given with it."""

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

    # Avalanche's checkpoints pickle the plugin, so its attributes cannot be renamed. Older checkpoints lack these.
    _repair: RecordedRepair | None = None
    _ahead: Sequence[DatasetExperience] = ()  # The experiences of `train_stream`, until their recording starts.
    _watched: Sequence[int] = ()  # The numbers of the experiences that are recorded before they are learned.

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
        self._tests: dict[int, _Test] = {}
        for experience in test_stream:
            task_label = int(min(getattr(experience, "task_labels", [0])))
            self._tests[experience.current_experience] = _Test(experience.dataset, task_label)
        if not self._tests:
            raise InputError("test_stream has no experiences.")
        task_labels = {test.task_label for test in self._tests.values()}
        if shared_head is None and len(task_labels) > 1:
            shared_head = False  # The model is told each example's task.

        self._head = head
        self._layers = [layers] if isinstance(layers, str) else list(layers)
        self._options: dict[str, Any] = {
            "pool": pool,
            "max_examples": max_examples,
            "shared_head": shared_head,
            "allow_overlap": allow_overlap,
        }
        self._resume = resume
        self._ahead = list(train_stream)
        self._repair = RecordedRepair.from_arguments(repair, self.path, exemplars)

        self._current: int | None = None  # The number of the experience in training.
        self._parts = 0  # How many of its parts an online stream has trained on.
        self._complete = False  # Whether that was all of them.

    # Other plugins reset the model before an experience, or correct its head afterwards. So this one goes
    # first, and ends a task only when the next begins or `train` returns.

    def before_training(self, strategy: SupervisedTemplate, *args: object, **kwargs: object) -> None:
        """Move to the front of the plugins, and undo the last repair."""
        strategy.plugins.remove(self)
        strategy.plugins.insert(0, self)
        if self._repair:
            self._check_repairable(strategy)
            self._repair.put_back(strategy.model)

    def before_train_dataset_adaptation(self, strategy: SupervisedTemplate, *args: object, **kwargs: object) -> None:
        """Finish the previous task, and begin the next one if the model can already run it."""
        if self._complete or self._current != _get_origin(strategy.experience).current_experience:
            self._finish_task(strategy)
        if not _has_unbuilt_cosine_head(strategy.model) and not is_multi_task_module(strategy.model):
            self._begin_task(strategy)

    def before_training_exp(self, strategy: SupervisedTemplate, *args: object, **kwargs: object) -> None:
        """Begin the task, unless that is done. A multi-task model or a new cosine head cannot run it any earlier."""
        self._begin_task(strategy)

    def after_training_exp(self, strategy: SupervisedTemplate, *args: object, **kwargs: object) -> None:
        """Note whether the whole experience has been trained on, which takes several calls in an online stream."""
        experience = strategy.experience
        self._parts += 1
        if isinstance(experience, OnlineCLExperience):
            self._complete = experience.is_last_subexp or self._parts == experience.sub_stream_length
        else:
            self._complete = True

    def after_training(self, strategy: SupervisedTemplate, *args: object, **kwargs: object) -> None:
        """Finish the task if it is complete, and repair the heads if that was asked for."""
        if not self._complete:
            return
        recorder = self._finish_task(strategy)
        if recorder is not None and self._repair:
            self._repair.repair(recorder, self._get_head_modules(strategy, recorder.learned))

    def _check_repairable(self, strategy: SupervisedTemplate) -> None:
        if isinstance(strategy, JointTraining):
            raise InputError("Joint training forgets nothing, so leave out repair=True.")
        if self._find_classifier_name(strategy) is None:
            raise InputError("repair=True needs a linear or cosine head. If this strategy has one, name it with head=.")
        for plugin in strategy.plugins:
            if isinstance(plugin, BiCPlugin | CoPEPlugin):
                raise InputError(
                    f"{type(plugin).__name__} corrects the logits outside the model, so a new head cannot be checked "
                    "against what the strategy predicts. Leave out repair=True."
                )

    def _begin_task(self, strategy: SupervisedTemplate) -> None:
        """Record the features before training. The first call also starts to record the rest of `train_stream`."""
        if self._current is not None or not _is_rank_zero():
            return
        experiences = _get_experiences_in_training(strategy)
        for experience in experiences:
            self._watch_experience(strategy, experience)
        self._current = experiences[0].current_experience

        future_experiences = self._ahead
        self._ahead = ()
        if is_multi_task_module(strategy.model) or self._get_cosine_classifier(strategy):
            return  # Such a model cannot predict for a task before it comes.
        for experience in future_experiences:
            number = experience.current_experience
            if number != self._current:
                self._watch_experience(strategy, experience, head=self._extract_head(strategy, number))
                self._watched = [*self._watched, number]

    def _watch_experience(
        self, strategy: SupervisedTemplate, experience: DatasetExperience, head: Head | None = None
    ) -> None:
        """Add an experience to the run, with its training and test data."""
        number = experience.current_experience
        test = self._get_test(number)
        if is_multi_task_module(strategy.model):
            train_labels = set(experience.task_labels)
            if train_labels != {test.task_label}:
                raise InputError(
                    f"Experience {number} has the task labels {sorted(train_labels)} and its test experience "
                    f"{test.task_label}. Recording a multi-task model needs one label for both."
                )

        test_data: Data
        if len(self._tests) == 1:  # One test set serves all experiences, so each takes its own classes from it.
            classes = {int(label) for label in experience.classes_in_this_experience}
            rows = [row for row, target in enumerate(test.dataset.targets) if int(target) in classes]
            test_data = DataSubset(_make_loader(test.dataset.subset(rows)), rows)
        else:
            test_data = _make_loader(test.dataset)

        forward = self._make_forward(strategy, number)
        recorder = self._make_recorder(strategy)
        recorder.watch(_to_task_name(number), _make_loader(experience.dataset), test_data, head=head, forward=forward)

    def _finish_task(self, strategy: SupervisedTemplate) -> Recorder | None:
        """Record all tasks as a new phase, and return the recorder. Return None if no task is in training."""
        if self._current is None:
            return None
        if isinstance(strategy, JointTraining):
            finished = [experience.current_experience for experience in _get_experiences_in_training(strategy)]
        else:
            finished = [self._current]

        recorder = self._make_recorder(strategy)
        learned = [_to_experience_number(name) for name in recorder.learned]
        for number in {*learned, *finished, *self._watched}:
            self._update_head(strategy, recorder, number)
        recorder.finish(*[_to_task_name(number) for number in finished])

        self._current = None
        self._parts = 0
        self._complete = False
        return recorder

    def _update_head(self, strategy: SupervisedTemplate, recorder: Recorder, number: int) -> None:
        """Give the recorder an experience's head as it is now, and the function that runs the model on it."""
        head: Head | None
        forward = self._make_forward(strategy, number)
        cosine_classifier = self._get_cosine_classifier(strategy)
        if cosine_classifier:
            head = cosine_classifier.fc
            classes = cosine_classifier.class_order
        else:
            head = self._extract_head(strategy, number)
            # Without a head, the recorder scores the strategy's own output, whose columns it has to be told.
            classes = self._list_output_classes(strategy, number) if head is None else None
        recorder.watch(_to_task_name(number), train=None, test=None, head=head, classes=classes, forward=forward)

    def _make_recorder(self, strategy: SupervisedTemplate) -> Recorder:
        """Make a new recorder. None is kept, because a strategy may replace its model, and the plugin is pickled."""
        classifier_name = self._find_classifier_name(strategy)
        last_layer = OUTPUT if classifier_name is None else f"{classifier_name}:input"
        recorder = Recorder(
            strategy.model,
            self.path,
            layers=[*self._layers, last_layer],
            resume=self._resume,
            settings={"strategy": type(strategy).__name__},
            **self._options,
        )
        self._resume = True
        return adapt_to_trainer(recorder, continues_run=True)

    def _find_classifier_name(self, strategy: SupervisedTemplate) -> str | None:
        """Find the name of the module that makes the logits. Return None if the model has no such module."""
        if self._head is not None:
            return self._head
        if _has_own_forward(strategy):
            return None
        if isinstance(strategy.model, TrainEvalModel):
            return "eval_classifier"
        # The earlier types contain the later ones, and the outermost module is wanted.
        for classifier_type in (MultiHeadClassifier, IncrementalClassifier, CosineIncrementalClassifier, nn.Linear):
            names = [name for name, module in strategy.model.named_modules() if isinstance(module, classifier_type)]
            if names:
                return names[-1] or OUTPUT  # The name is empty if the model itself is the classifier.
        return None

    def _get_classifier(self, strategy: SupervisedTemplate) -> nn.Module:
        """Return the module that makes the logits, or else the whole model."""
        name = self._find_classifier_name(strategy) or OUTPUT
        return strategy.model if name == OUTPUT else find_module(strategy.model, name)

    def _get_cosine_classifier(self, strategy: SupervisedTemplate) -> CosineIncrementalClassifier | None:
        """Return the classifier if it is Avalanche's growing cosine head.

        That head has its rows in the order in which the classes came, and then sorts and pads its logits.
        """
        classifier = self._get_classifier(strategy)
        return classifier if isinstance(classifier, CosineIncrementalClassifier) else None

    def _get_head_modules(self, strategy: SupervisedTemplate, tasks: Sequence[str]) -> dict[str, nn.Module]:
        """Return the module that holds each task's weights, for repair to write to."""
        classifier = self._get_classifier(strategy)
        modules = {}
        for task in tasks:
            if isinstance(classifier, MultiHeadClassifier):
                task_label = self._get_test(_to_experience_number(task)).task_label
                module = classifier.classifiers[str(task_label)]
            elif isinstance(classifier, CosineIncrementalClassifier):
                module = classifier.fc
            else:
                module = classifier
            modules[task] = module.classifier if isinstance(module, IncrementalClassifier) else module
        return modules

    def _extract_head(self, strategy: SupervisedTemplate, number: int) -> Head | None:
        """Extract the head that scores experience `number` now. Return None if it is neither linear nor cosine."""
        if self._find_classifier_name(strategy) is None:
            return None
        inputs = self._load_first_inputs(strategy, number)
        classifier = self._get_classifier(strategy)
        forward = self._make_forward(strategy, number)
        weight_and_bias = extract_masked_head(strategy.model, classifier, partial(forward, inputs))
        if weight_and_bias is not None:
            return lambda: weight_and_bias
        return classifier if _is_cosine_head(classifier) else None

    def _list_output_classes(self, strategy: SupervisedTemplate, number: int) -> list[int] | None:
        """List the class of each column of the strategy's output, from which Avalanche computes its accuracy."""
        forward = self._make_forward(strategy, number)
        with inspection_mode(strategy.model):
            output = forward(self._load_first_inputs(strategy, number))
        if not isinstance(output, torch.Tensor) or output.ndim != 2:
            return None
        return list(range(output.shape[1]))

    def _load_first_inputs(self, strategy: SupervisedTemplate, number: int) -> torch.Tensor:
        """Load the inputs of an experience's first test batch, without changing any random state."""
        with preserve_rng_state():
            batch = next(iter(_make_loader(self._get_test(number).dataset)))
            return batch[0].to(strategy.device)

    def _make_forward(self, strategy: SupervisedTemplate, number: int) -> Forward:
        """Make the function that computes the logits of experience `number` from a batch of inputs."""
        task_label = self._get_test(number).task_label
        cosine_classifier = self._get_cosine_classifier(strategy)

        def forward(x: torch.Tensor) -> object:
            task_labels = torch.full((len(x),), task_label, device=x.device)
            if _has_own_forward(strategy) and self._head is None:
                return _run_strategy_forward(strategy, x, task_labels)
            logits = avalanche_forward(strategy.model, x, task_labels)
            if cosine_classifier and torch.is_tensor(logits):
                return logits[:, cosine_classifier.class_order]  # Back to the order of the head's rows.
            return logits

        return forward

    def _get_test(self, number: int) -> _Test:
        """Return the test experience that goes with training experience `number`."""
        if len(self._tests) == 1:
            return next(iter(self._tests.values()))
        if number not in self._tests:
            raise InputError(f"test_stream has no experience {number}, which is being trained.")
        return self._tests[number]


def _to_task_name(experience_number: int) -> str:
    return f"experience {experience_number}"


def _to_experience_number(task_name: str) -> int:
    return int(task_name.split()[-1])


def _has_own_forward(strategy: SupervisedTemplate) -> bool:
    """Tell whether the strategy, and not its model, makes the predictions, as in streaming LDA."""
    return type(strategy).forward is not SupervisedProblem.forward


def _run_strategy_forward(strategy: SupervisedTemplate, inputs: torch.Tensor, task_labels: torch.Tensor) -> object:
    """Call the strategy's own `forward`, which takes no arguments and reads the strategy's current batch."""
    original_batch = strategy.mbatch
    placeholder_targets = torch.zeros_like(task_labels)
    strategy.mbatch = [inputs, placeholder_targets, task_labels]
    try:
        return strategy.forward()
    finally:
        strategy.mbatch = original_batch


def _has_unbuilt_cosine_head(model: nn.Module) -> bool:
    """Tell whether the model has a cosine head that gets its weights only when Avalanche first adapts it."""
    return any(isinstance(module, CosineIncrementalClassifier) and module.fc is None for module in model.modules())


def _is_cosine_head(classifier: nn.Module) -> bool:
    """Tell, by calling it, whether a module is linear in features that it first scales to length one."""
    input_sizes = [parameter.shape[1] for parameter in classifier.parameters() if parameter.ndim == 2]
    try:
        return extract_linear_map(classifier, input_sizes[:1]).form.normalised
    except InputError:
        return False


def _is_rank_zero() -> bool:
    """Tell whether this process records. In distributed training all ranks have the same model, so the first does."""
    is_distributed = distributed.is_available() and distributed.is_initialized()
    return not is_distributed or distributed.get_rank() == 0


def _get_experiences_in_training(strategy: SupervisedTemplate) -> list[DatasetExperience]:
    """Return the whole experiences that the strategy is learning now."""
    if isinstance(strategy, JointTraining):
        return strategy._experiences  # It learns all of them, while `strategy.experience` is the first.
    return [_get_origin(strategy.experience)]


def _get_origin(experience: DatasetExperience) -> DatasetExperience:
    """Return the whole experience that a part of an online stream was cut from, or else the experience itself."""
    if not isinstance(experience, OnlineCLExperience):
        return experience
    if experience.origin_experience is None:
        raise InputError("This online stream was not made by splitting experiences, so it has no tasks to record.")
    return experience.origin_experience


def _make_loader(dataset: AvalancheDataset) -> DataLoader[object]:
    """Make a loader that applies the dataset's evaluation transforms, and so no augmentation."""
    return DataLoader(dataset.eval(), batch_size=_BATCH_SIZE, collate_fn=dataset.collate_fn)
