"""The constants of our repair method."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class SharedTuning:
    """For one head over all tasks' classes. Those that `Tuning` has too mean the same.

    Attributes:
        own_covariance: The share of a task's own covariance in the one that its rows are solved for.
        steepening, handicap: How much steeper and lower a class's logit is made, for all that the maps which
            carried it left unexplained.
    """

    shrinkage: float = 0.9
    carried_head: float = 0.9
    old_head_share: float = 0.12
    evening: float = 0.85
    spread: float = 0.6
    own_covariance: float = 0.35
    steepening: float = 0.4
    handicap: float = 0.9
    prior_variance: float = 3.0


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """They were chosen on a few runs, and the manual reports on others. `tests/repair/test_tuning.py` has, for most,
    a problem that is repaired worse without it. `benchmarks/tuning.py` measures the `shared` ones on real features.

    Attributes:
        lift: The size of each unit's concave copy.
        min_lifted_examples: From fewer examples, a map that reads the copies extrapolates wildly.
        doubt: How much less the map heeds examples that show their own class strongly.
        stored_weight: How much more it heeds a stored example.
        between: The share of the differences between the current classes that it is fitted to.
        median_shift: How far its shift goes from that of the mean example to that of the median class.
        residual_share: How much of its residual covariance is added to the groups'.
        trusted, distrusted: Errors in the old logits, as shares of their variance. Up to the first, a head that
            gives them is used. From the second on, a rebuilt one is.
        shrinkage: The share of the mean variance that discriminant analysis adds in every direction.
        unfamiliar: The reach from which all of that is added. Where the map was fitted, carried means need a tenth.
        carried_head: The weight of the old logits' covariance with the features, beside that of the class means.
        evening: How much of the differences in the sizes of the rows' logits is removed, for rectified features.
        spread: What the distances between their class means are multiplied by. Chained maps overstate them.
        old_head_share: How much of the old head is added to the rebuilt one, if it is still wholly right.
        temperature: What the rebuilt logits are multiplied by, before stored examples refine them.
        prior_variance: How far the stored examples may move a typical example's logit.
        metric_padding: Like `shrinkage`, for the covariance that says in which directions they may.
        logit_weight: The weight of their logits at onset, beside that of their labels.
        output_shrinkage: Like `shrinkage`, for rebuilding a head whose rows are not classes.
        output_residual_share: Like `residual_share`, for such a head. A regression needs more, not to overshoot.
        near, far: Distances of an old task from the current data. Beyond the first, the new head is blended with the
            old. Beyond the second, the old is kept.
        least_trust: The new head's smallest share in such a blend.
        enough_stored: Where rows are not classes, how many stored examples win back half of the lost share.
    """

    lift: float = 2.0
    min_lifted_examples: float = 2000
    doubt: float = 1.5
    stored_weight: float = 0.017
    between: float = 0.5
    median_shift: float = 1.0
    residual_share: float = 0.25
    trusted: float = 0.005
    distrusted: float = 0.05
    shrinkage: float = 1.1
    unfamiliar: float = 1.5
    carried_head: float = 1.7
    evening: float = 0.5
    spread: float = 0.55
    old_head_share: float = 0.22
    temperature: float = 0.5
    prior_variance: float = 1.0
    metric_padding: float = 5.0
    logit_weight: float = 0.06
    output_shrinkage: float = 0.001
    output_residual_share: float = 0.5
    near: float = 3.0
    far: float = 40.0
    least_trust: float = 0.3
    enough_stored: float = 20.0
    shared: SharedTuning = SharedTuning()
