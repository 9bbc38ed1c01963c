import copy
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from one_head import OneHeadNet, held_out, new_classes, new_inputs
from safetensors.torch import save_file
from torch import nn
from toy_models import Net, examples, fit

from pentimento import InputError, Realigner


def learn(model, realigner, tasks=range(3), data=new_classes, inside=False):
    for task in tasks:
        torch.manual_seed(task)
        model.grow(task * (not inside))
        with realigner.task(task, data(task), head="head" if inside else model.head) if realigner else nullcontext():
            model.grow(task * inside)
            model.learn(*data(task))
    return model


def same_weights(one, other):
    return all(torch.equal(a, b) for a, b in zip(one.parameters(), other.parameters(), strict=True))


@pytest.mark.parametrize(
    ("kind", "exemplars", "inside"),
    [("linear", 1, False), ("linear", 5, True), ("unbiased", 5, False), ("cosine", 5, False), ("parts", 5, False)],
)
def test_a_growing_head_is_rebuilt_and_learning_is_left_alone(kind, exemplars, inside):
    plain, model = learn(OneHeadNet(kind), None), OneHeadNet(kind)
    realigner = Realigner(model, layer="body", exemplars=exemplars)
    learn(model, realigner, inside=inside)
    assert model.accuracy(held_out()) > max(plain.accuracy(held_out()) + 0.2, 0.75)
    realigner.undo()
    assert same_weights(model, plain)


def test_rows_for_classes_yet_to_come_never_win():
    model = OneHeadNet("fixed")
    learn(model, Realigner(model, layer="head:input", exemplars=5))
    assert model.accuracy(held_out()) > 0.7
    assert model(30 * torch.randn(2000, 10)).argmax(1).max() == 8


def test_tasks_that_share_their_classes():
    plain, model = learn(OneHeadNet("fixed"), None, data=new_inputs), OneHeadNet("fixed")
    learn(model, Realigner(model, layer="body", exemplars=10), data=new_inputs)
    assert model.accuracy(held_out(new_inputs)) > plain.accuracy(held_out(new_inputs)) + 0.05


def test_without_examples_the_head_is_left_as_trained():
    plain, model = learn(OneHeadNet("fixed"), None), OneHeadNet("fixed")
    with pytest.warns(UserWarning, match="exemplars=0 stores no examples"):
        realigner = Realigner(model, layer="body", exemplars=0)
    learn(model, realigner)
    assert same_weights(model, plain)


def test_separate_heads_that_take_turns_in_one_place_stay_separate():
    model, heads = OneHeadNet("linear"), [nn.Linear(24, 3) for _ in range(3)]
    realigner = Realigner(model, layer="body", exemplars=5)
    for task, model.head in enumerate(heads):
        with realigner.task(task, new_inputs(task), head=model.head):
            model.learn(*new_inputs(task))
            trained = copy.deepcopy(model.head)
    assert same_weights(model.head, trained)
    model.head = heads[0]
    assert model.accuracy([new_inputs(0, 1)]) > 0.85


@pytest.mark.parametrize("kind", ["linear", "cosine"])
def test_a_resumed_run_ends_the_same(kind, tmp_path):
    whole, first = OneHeadNet(kind), OneHeadNet(kind)
    learn(whole, Realigner(whole, layer="body", exemplars=5))
    learn(first, realigner := Realigner(first, layer="body", exemplars=5), range(2))
    realigner.save(tmp_path / "state.safetensors")

    resumed = Realigner(second := copy.deepcopy(first), layer="body", exemplars=5)
    resumed.load(tmp_path / "state.safetensors")
    assert (resumed.learned, resumed.bytes_kept) == (("0", "1"), realigner.bytes_kept)
    assert same_weights(learn(second, resumed, [2]), whole)


def test_a_resumed_run_with_separate_heads_named_classes_and_forward_functions(tmp_path):
    def run(model, realigner, tasks):
        for task in tasks:
            torch.manual_seed(task)
            inputs, labels = examples(task)
            options = {"head": model.heads[task], "classes": list("xyz"), "forward": partial(model, task=task)}
            with realigner.task(task, (inputs, labels.numpy().choose(list("xyz"))), **options):
                fit(model, [(inputs, labels)], task)
        return model

    whole, first, file = Net(), Net(), tmp_path / "state"
    run(whole, Realigner(whole, layer="body", exemplars=1), range(3))
    run(first, realigner := Realigner(first, layer="body", exemplars=1), range(2))
    realigner.save(file)
    resumed = Realigner(second := copy.deepcopy(first), layer="body", exemplars=1)
    with pytest.raises(InputError, match="forwards="):
        resumed.load(file)
    resumed.load(file, forwards={task: partial(second, task=task) for task in range(2)})
    assert same_weights(run(second, resumed, [2]), whole)


def test_a_state_that_does_not_fit_is_refused(tmp_path):
    model, file = OneHeadNet("fixed"), tmp_path / "state"
    learn(model, realigner := Realigner(model, layer="body"), [0])
    realigner.save(file)
    with pytest.raises(InputError, match="exemplars=10, not 5"):
        Realigner(model, layer="body", exemplars=5).load(file)
    untrained = Realigner(other := OneHeadNet("fixed"), layer="body")
    untrained.load(file)
    with pytest.raises(InputError, match="not as it was"):
        learn(other, untrained, [1])
    with pytest.raises(InputError, match="between tasks"), realigner.task(1, new_classes(1), head="head"):
        realigner.save(file)
    for write, message in ((torch.save, "not a complete file"), (save_file, "not one that")):
        write(model.state_dict(), file)
        with pytest.raises(InputError, match=message):
            realigner.load(file)


def test_sharing_that_cannot_be_repaired_is_refused_before_training():
    for shared, second, message in ((False, 0, "one for each task"), (True, 1, "separate heads")):
        realigner = Realigner(model := Net(), layer="body", shared_head=shared)
        with realigner.task(0, examples(0), head=model.heads[0]):
            pass
        with pytest.raises(InputError, match=message), realigner.task(1, examples(1), head=model.heads[second]):
            pytest.fail("Training began.")
