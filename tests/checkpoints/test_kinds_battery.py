"""The checks that every kind of checkpoint passes. A new kind needs only its row in `kind_examples.py`."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import transformers
import xarray as xr
from kind_examples import EXAMPLES

import pentimento
from pentimento.checkpoints.kinds import KINDS
from pentimento.checkpoints.kinds.base import PredictorKind
from pentimento.checkpoints.pair import Pair
from pentimento.integrations.transformers import ForgettingCallback

PREDICTORS = [kind for kind in KINDS if isinstance(kind, PredictorKind)]
for_predictors = pytest.mark.parametrize("kind", PREDICTORS, ids=lambda kind: kind.name)


@pytest.fixture(params=KINDS, ids=lambda kind: kind.name)
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def made():
    return {}


@pytest.fixture
def case(kind, made, tmp_path_factory):
    if kind.name not in made:
        folder = tmp_path_factory.mktemp("kind")
        score, models = EXAMPLES[kind.name](folder), (folder / "before", folder / "after")
        old, new = (next(folder.glob(f"{name}.*")) for name in ("old", "new"))
        result = pentimento.diagnose_checkpoints(*models, old, new_data=new)
        sign = kind.measures[0].terms.sign
        made[kind.name] = SimpleNamespace(models=models, old=old, new=new, score=score, result=result, sign=sign)
    return made[kind.name]


def test_it_is_recognised_and_its_scores_are_its_own_librarys(kind, case):
    assert json.loads(case.result.settings)["model"] == kind.name
    found = [case.result["score"].sel(curve=["before", "live"]).values[0], case.result["new_score"].values]
    np.testing.assert_allclose(found, [[case.score(each, task) for each in case.models] for task in (0, 1)], atol=2e-5)


def test_the_parts_add_up_to_a_clear_loss(case):
    split = pentimento.tables(case.result)["split"].set_index("part")
    before, after = (case.score(each, 0) for each in case.models)
    parts = split.loc[["head_change", "rigid", "deformation", "forgotten"], "value"]
    assert parts.sum() == pytest.approx(case.sign * (before - after), abs=2e-5)
    assert 0 < split.loc["total", "low"] - 1e-9 < parts.sum() < split.loc["total", "high"] + 1e-9


def test_against_itself_it_has_lost_nothing_and_compares_as_the_better(case):
    same = pentimento.diagnose_checkpoints(case.models[0], case.models[0], case.old)
    assert abs(same["final_split"]).max() < 1e-5
    compared = pentimento.compare({"tuned": case.result, "untouched": same}).sel(measure="total", pair=0)
    assert compared["paired"]
    np.testing.assert_allclose(
        -compared["difference_high"], case.result["final_split_low"].sel(part="total"), atol=1e-5
    )


def test_a_killed_diagnosis_goes_on_and_out_changes_no_number(case, tmp_path, monkeypatch):
    def stop(done, total):
        if done == total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        pentimento.diagnose_checkpoints(*case.models, case.old, new_data=case.new, out=tmp_path, progress=stop)
    load, sides = Pair.load, []
    monkeypatch.setattr(Pair, "load", lambda pair, side: sides.append(side) or load(pair, side))
    result = pentimento.diagnose_checkpoints(*case.models, case.old, new_data=case.new, out=tmp_path)
    xr.testing.assert_equal(result, case.result)
    assert "before" not in sides


def test_too_little_data_is_refused_by_name(case):
    with pytest.raises(pentimento.InputError, match=f"{case.old.name}.* too little"):
        pentimento.diagnose_checkpoints(*case.models, case.old, max_tokens=50)


@for_predictors
def test_a_repair_loads_in_its_own_library_forgets_less_and_keeps_the_gain(case, tmp_path):
    result = pentimento.repair_checkpoints(*case.models, case.new, tmp_path, old_data=case.old)
    models = (*case.models, tmp_path / "model")
    (_, after, repaired), (start, tuned, kept) = ([case.sign * case.score(each, t) for each in models] for t in (0, 1))
    assert repaired > after if result.attrs["repaired"] else repaired == after
    assert kept - start > 0.9 * (tuned - start)
    again = pentimento.diagnose_checkpoints(tmp_path / "model", tmp_path / "model", case.old, by_block=False)
    assert again["score"].sel(curve="live").item() == pytest.approx(case.sign * repaired, abs=2e-5)  # Its processor.


@for_predictors
def test_the_callback_gives_the_commands_split(case, tmp_path):
    pair = Pair.find(*case.models, "cpu")
    trainer = transformers.Trainer(pair.load("before"), transformers.TrainingArguments(tmp_path, report_to=[]))
    callback, found = ForgettingCallback(trainer, case.old, tokenizer=pair.takes["before"].processor), {}
    trainer.model.load_state_dict(pair.load("after").state_dict())
    callback.on_evaluate(trainer.args, trainer.state, trainer.control, metrics=found)
    split = case.result["final_split"].to_series()
    assert [found[f"eval_forgetting_{part}"] for part in split.index] == pytest.approx(split.tolist(), abs=1e-4)
