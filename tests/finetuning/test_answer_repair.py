"""The repair of answers, judged by plain `generate` on the saved files; and adapters, by PEFT."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import tiny_chats
import tiny_checkpoints as tiny
import torch
import xarray as xr
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from scipy.stats import binom

import pentimento
from pentimento.common.report.kinds import report_of
from pentimento.common.results import warnings_of
from pentimento.finetuning.chat.search import AnswerSearch
from pentimento.finetuning.choice.scoring import AFTER, BEFORE, EXACT, HeldOut, share_of
from pentimento.finetuning.choice.search import Search
from pentimento.finetuning.data.corpus import Corpus
from pentimento.finetuning.data.language import make_example
from pentimento.finetuning.distill.corrections import imitation
from pentimento.finetuning.models.head import LinearHead
from pentimento.finetuning.save.adapter import _factorised


@pytest.fixture(scope="module")
def repaired(chats, tmp_path_factory):
    out = tmp_path_factory.mktemp("mended")
    return pentimento.repair_checkpoints(chats.before, chats.after, chats.new, out, questions=chats.questions), out


def weights(out):
    return load_file(out / "model/model.safetensors")


def test_the_saved_model_and_adapter_have_the_old_answers_and_the_new(chats, repaired):
    result, out = repaired
    assert tiny_chats.accuracy(chats.second, "old") < 0.1
    for model in (tiny.loaded(out / "model"), PeftModel.from_pretrained(tiny.loaded(chats.before), out / "adapter")):
        assert tiny_chats.accuracy(model, "old") >= 0.95
        assert tiny_chats.accuracy(model, "new") >= 0.98 * tiny_chats.accuracy(chats.second, "new") > 0.9
    config = json.loads((out / "adapter/adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["r"] <= 24) == (None, True)
    rows = pentimento.tables(result)["answers"]
    assert rows["repaired"].tolist() == tiny_chats.answers(tiny.loaded(out / "model"), rows["request"].tolist(), 24)
    found = report_of(result).record()
    assert [*found["questions"]["capitals.jsonl"]] == ["before", "after", "repaired", "still_known"]
    changed = found["answers"]["changed"]
    assert found["won_back"] == pytest.approx(1 - changed["repaired"] / changed["after"])
    assert found["by_answers"]
    assert warnings_of(result) == []


def test_a_full_finetune_with_old_data_through_the_command(chats, cli, tmp_path):
    second = tiny_chats.taught(chats.first, "new", 140, 1e-3)
    old = tiny.write_rows(tmp_path / "old.jsonl", tiny_chats.rows("old", 200, 7))
    files = "--new-data", chats.new, "--old-data", old, "--out", tmp_path / "out"
    outcome = cli("repair", chats.before, tiny_chats.saved(second, tmp_path / "after"), *files)
    assert "of the gain in exact match" in outcome.out
    model = tiny.loaded(tmp_path / "out/model")
    assert tiny_chats.accuracy(second, "old") < 0.3 < 0.9 < tiny_chats.accuracy(model, "old")
    assert tiny_chats.accuracy(model, "new") >= 0.98 * tiny_chats.accuracy(second, "new") > 0.8
    assert not (tmp_path / "out/adapter").exists()


def test_questions_change_nothing_and_nor_do_kills(chats, repaired, tmp_path):
    for point in (20, 40, 65, 90):

        def stop(done, total, point=point):
            if 100 * done >= point * total:
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            pentimento.repair_checkpoints(chats.before, chats.after, chats.new, tmp_path, progress=stop)
    result = pentimento.repair_checkpoints(chats.before, chats.after, chats.new, tmp_path)
    torch.testing.assert_close(weights(tmp_path), weights(repaired[1]), rtol=0, atol=0)
    xr.testing.assert_equal(result[["tried", "share"]], repaired[0][["tried", "share"]])


def test_a_chat_model_tuned_on_plain_text_has_its_responses_checked(chats, tmp_path):
    rows = [{"text": f"{asked} {answer}"} for asked, answer in tiny_chats.exchanges("new", 200, 1)]
    result = pentimento.repair_checkpoints(chats.before, chats.after, rows, tmp_path, max_tokens=1024, context=16)
    rows = pentimento.tables(result)["answers"]
    assert len(rows) > 30
    assert rows["repaired"].tolist() == tiny_chats.answers(tiny.loaded(tmp_path / "model"), [*rows["request"]], 24)
    said = " ".join(report_of(result).answer())
    assert "Only this loss was checked, and no generated response." in said
    assert "keeps" not in said


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["q_proj"]},
        {"target_modules": ["v_proj", "lm_head"], "use_dora": True},
        {"target_modules": ["embed_tokens", "up_proj"]},
    ],
)
def test_an_adapter_for_text_computes_what_the_merged_model_does(pair, tmp_path, options):
    torch.manual_seed(0)
    tuned = get_peft_model(tiny.loaded(pair.before), LoraConfig(r=4, task_type="CAUSAL_LM", **options))
    tiny.speaking(tuned, 1, 30, 1e-2).save_pretrained(tmp_path / "after")
    result = pentimento.repair_checkpoints(
        pair.before, tmp_path / "after", pair.new, tmp_path, max_tokens=1500, context=24
    )
    adapted, ids = PeftModel.from_pretrained(tiny.loaded(pair.before), tmp_path / "adapter"), tiny.chains(0, 4, 9)
    assert result.attrs["repaired"]
    torch.testing.assert_close(adapted(ids).logits, tiny.loaded(tmp_path / "model")(ids).logits, atol=5e-3, rtol=0)


def test_a_classifiers_adapter_keeps_its_head(classifiers, tmp_path):
    auto = "AutoModelForSequenceClassification"
    tuned = get_peft_model(tiny.loaded(classifiers.before, auto), LoraConfig(r=4, task_type="SEQ_CLS"))
    tiny.classifying(tuned, 1, 60, 1e-2).save_pretrained(tmp_path / "after")
    pentimento.repair_checkpoints(
        classifiers.before, tmp_path / "after", classifiers.new, tmp_path, old_data=classifiers.old, same_classes=True
    )
    adapted, ids = (
        PeftModel.from_pretrained(tiny.loaded(classifiers.before, auto), tmp_path / "adapter"),
        tiny.labelled(1, 8, 9)[0],
    )
    torch.testing.assert_close(
        adapted(ids).logits, tiny.loaded(tmp_path / "model", auto)(ids).logits, atol=5e-3, rtol=0
    )


def test_a_small_update_is_factorised_whole_through_the_rounding_of_bfloat16():
    random = torch.Generator().manual_seed(0)
    base, down, up = (torch.randn(*shape, generator=random) for shape in ((512, 384), (8, 384), (512, 8)))
    update = 0.002 * up * torch.linspace(1, 0.3, 8) @ down
    rounded, tolerance = (base + update).bfloat16().float() - base, 2**-8 * float(base.norm())
    down, up = _factorised(rounded, tolerance)
    assert len(down) == 8
    assert (up @ down - update).norm() < 0.1 * update.norm() < 0.3 * (rounded - update).norm()
    assert _factorised(0.1 * base, tolerance) is None


def search_among(candidates, kind=Search, **more):
    """Each has an old loss, a new loss and an exact match, on 100 examples whose losses vary a little."""
    corpus, random = Corpus("", [make_example([1, 2], at) for at in range(100)]), np.random.default_rng(0)
    table = {BEFORE: (1, 3, 0), AFTER: (2, 0.03, 0.9)} | candidates

    def score(name, _blend):
        old, new, exact = table.get(name, (2, 3, 0))
        losses = [{"loss": each + 0.001 * random.normal(size=100)} for each in (old, new)]
        return [losses[0], losses[1] | {EXACT: np.arange(100) < round(100 * exact)}]

    return kind(HeldOut([corpus], corpus, None, 0), score, 0.97, **more)


def test_exact_match_is_kept_as_well_as_loss():
    candidates = {"loses answers": (1.0, 0.05, 0.68), "keeps them": (1.1, 0.06, 0.89)}
    assert search_among(candidates).run((name, {}) for name in candidates).name == "keeps them"


def test_no_new_skill_is_traded_for_next_to_nothing():
    candidates = {"first": (1.056, 0.03, 0.9), "second": (1.05, 0.11, 0.9)}
    assert search_among(candidates).run((name, {}) for name in candidates).name == "first"


def test_nothing_more_is_made_once_a_candidate_is_enough():
    def fitted():
        yield "cheap", {}
        pytest.fail("Another was asked for.")

    assert search_among({"cheap": (1.02, 0.04, 0.9)}).run(fitted()).name == "cheap"


def test_each_round_of_mending_leans_to_the_task_that_fell_short():
    names = [f"realigned and mended{each}" for each in ("", " in 2 rounds", " in 3 rounds")]
    candidates = dict(zip(names, [(1.0, 0.05, 0.7), (1.2, 0.04, 0.9), (1.3, 0.04, 0.9)], strict=True))
    changed, leanings = dict(zip([BEFORE, AFTER, *names], [0, 40, 2, 30, 4], strict=True)), []

    def hear(name, _blend):
        return SimpleNamespace(scores=1.0 * (np.arange(40) >= changed[name]), formed=np.zeros(40))

    search = search_among(candidates, AnswerSearch, hear=hear)
    assert search.mended(lambda _, *leaning: leanings.append(leaning) or {}).name == names[2]
    assert leanings == [(1, False), (0.5, True), (1, False)]


def test_a_round_that_is_good_enough_is_taken_over_one_that_was_not():
    """So few answers cannot tell the two apart surely, and the first has the lower new loss."""
    names = [f"realigned and mended{each}" for each in ("", " in 2 rounds")]
    candidates = dict(zip(names, [(1.1, 0.03, 0.9), (1.0, 0.04, 0.9)], strict=True))
    formed = dict(zip([BEFORE, AFTER, *names], [0, 33, 5, 3], strict=True))

    def hear(name, _blend):
        return SimpleNamespace(scores=1.0 * (np.arange(33) >= formed[name]), formed=np.arange(33) < formed[name])

    assert search_among(candidates, AnswerSearch, hear=hear).mended(lambda *_: {}).name == names[1]


def test_mending_stops_when_leaning_to_the_new_task_does_not_help_and_goes_on_from_the_best():
    names = [f"realigned and mended{each}" for each in ("", " in 2 rounds")]
    candidates, rounds = dict(zip(names, [(1.0, 0.5, 0.5), (1.0, 0.6, 0.4)], strict=True)), []
    heard = SimpleNamespace(scores=np.zeros(40), formed=np.zeros(40))
    search = search_among(candidates, AnswerSearch, hear=lambda *_: heard)
    search.mended(lambda number, *_: rounds.append(number) or {})
    assert rounds == [1, 2]
    assert [*search.tried][-1].startswith(f"{names[0]}, then")


@pytest.mark.parametrize("sure", [None, 0.5])
def test_imitation_has_the_gradient_of_its_cross_entropy(sure):
    random = torch.Generator().manual_seed(0)
    states, taught, weight = (torch.randn(rows, 6, generator=random) for rows in (300, 300, 9))
    head, emphasis = LinearHead(weight, None), torch.rand(300, generator=random)
    own = torch.nn.functional.one_hot(targets := head.logits(taught).argmax(1), 9)
    lead = head.logits(taught).double().softmax(1).amax(1, keepdim=True).logit().float()
    lowered = 0 if sure is None else own * (lead - sure).relu()
    wanted = 0.7 * (head.logits(taught) - lowered).softmax(1) + 0.3 * own
    losses = torch.nn.functional.cross_entropy(head.logits(states.requires_grad_()) - lowered, wanted, reduction="none")
    found = imitation(states, head, head, taught, targets, 0.3, emphasis, sure)
    torch.testing.assert_close(found, torch.autograd.grad(losses @ emphasis, states)[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("truth", [0.5, 0.9, 0.98])
def test_the_interval_of_a_share_of_answers_covers_it(truth):
    ends = np.array([share_of(1.0 * (np.arange(60) < right), np.ones(60))[1:] for right in range(61)])
    assert binom.pmf(range(61), 60, truth) @ ((ends[:, 0] <= truth) & (truth <= ends[:, 1])) > 0.92
