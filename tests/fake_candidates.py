"""Stand-ins for the models of a repair, with scores that a test sets, to try the search and the rule of selection."""

from types import SimpleNamespace

from pentimento.finetuning import SelectionConfig
from pentimento.finetuning.data.corpus import Corpus
from pentimento.finetuning.data.language import make_example
from pentimento.finetuning.distill.scoring import Split
from pentimento.finetuning.distill.select import Selector


def make_selector(score, n_examples, score_generation=None):
    """`score(name, blend)` gives the old corpus's scores and the new one's. `keep` is 0.97."""
    corpus = Corpus("", [make_example([1, 2], document) for document in range(n_examples)])
    selector = Selector(Split([corpus], corpus, None, 0), score, 0.97, SelectionConfig())
    selector.score_generation = score_generation
    return selector


def make_distiller():
    """Every method gives the version "fitted". `rounds` and `starts` record each round's config and weights."""
    rounds = []
    starts = []

    def distil(start, _number, config):
        starts.append(start)
        rounds.append(config)
        return {"fitted": 1.0}

    return SimpleNamespace(
        merge=lambda _max_tokens=None: {"fitted": 1.0},
        regress=lambda: None,
        distil=distil,
        fit_round_to_data=lambda config: config,
        trainable_layers=["a layer"],
        budget=1.0,
        rounds=rounds,
        starts=starts,
    )
