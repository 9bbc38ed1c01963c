"""The tuned constants of drift compensation."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class SharedHeadConfig:
    """The constants for one head over all tasks' classes.

    A field that `CompensationConfig` also has means the same here. `benchmarks/tuning.py` measures each field's effect
    on real features.

    Attributes:
        own_covariance: The share of a task's own covariance in the one that its rows are solved with.
        drift_weight_scale: How much a class's row grows with the variance that its drift maps left unexplained.
        drift_bias_penalty: How much a class's logit is lowered for that variance.
    """

    shrinkage: float = 0.9
    logit_covariance_weight: float = 0.9
    old_head_share: float = 0.12
    row_equalization: float = 0.85
    mean_distance_scale: float = 0.6
    own_covariance: float = 0.35
    drift_weight_scale: float = 0.4
    drift_bias_penalty: float = 0.9
    prior_variance: float = 3.0


@dataclass(frozen=True, kw_only=True)
class CompensationConfig:
    """The constants of `DriftCompensation`.

    They were tuned on a few runs, and the manual reports on others. For most of them,
    `tests/continual/heads/test_tuning.py` has a problem that is repaired worse without it.

    Attributes:
        sqrt_feature_scale: The size of the square-root feature that is added for each unit. See `expand_features`.
        min_examples_to_expand: With fewer examples, the drift map does not read the square-root features, because it
            would extrapolate wildly.
        confidence_penalty: How much less weight the drift map gives to examples that show their own class strongly.
        exemplar_weight: How much more weight it gives to an exemplar.
        between_class_share: The share of the variance between the current classes that it is fitted to.
        median_shift: How far its shift moves from that of the mean example to that of the median class.
        residual_share: How much of its residual covariance is added to the covariance within groups.
        max_reuse_error: A head that reproduces the logits at onset with at most this error is used as it is. The error
            is a share of those logits' variance.
        full_rebuild_error: From this error on, the head is wholly rebuilt. Between the two, the heads are blended.
        shrinkage: The share of the mean variance that discriminant analysis adds in every direction.
        full_shrinkage_distance: The distance of an old task from the current data at which all of `shrinkage` is used.
            Where the drift map was fitted, the class means are more accurate and need only a tenth.
        logit_covariance_weight: The weight of the old logits' covariance with the features, beside the class means.
        row_equalization: How much of the differences in the scales of the rows' logits is removed, for rectified
            features.
        mean_distance_scale: What the distances between the class means of rectified features are multiplied by. A
            chain of drift maps overstates them.
        old_head_share: How much of the old head is added to the rebuilt one, if its logits are still wholly right.
        temperature: What the rebuilt logits are multiplied by, before they are refined on the exemplars.
        prior_variance: How far the exemplars may move a typical example's logit.
        prior_shrinkage: Like `shrinkage`, for the covariance that says in which directions they may move it.
        logit_weight: The weight of the exemplars' logits at onset, beside that of their labels.
        output_shrinkage: Like `shrinkage`, for rebuilding a head whose rows are not classes.
        output_residual_share: Like `residual_share`, for such a head. A regression needs more, not to overshoot.
        blend_distance: If an old task is farther than this from the current data, the new head is blended with the old.
        max_distance: If it is farther than this, the old head is kept.
        min_trust: The new head's smallest share in such a blend.
        half_trust_exemplars: Where rows are not classes, how many exemplars restore half of the share that the new head
            lost in the blend.
        shared: The constants for one head over all tasks' classes.
    """

    sqrt_feature_scale: float = 2.0
    min_examples_to_expand: float = 2000
    confidence_penalty: float = 1.5
    exemplar_weight: float = 0.017
    between_class_share: float = 0.5
    median_shift: float = 1.0
    residual_share: float = 0.25
    max_reuse_error: float = 0.005
    full_rebuild_error: float = 0.05
    shrinkage: float = 1.1
    full_shrinkage_distance: float = 1.5
    logit_covariance_weight: float = 1.7
    row_equalization: float = 0.5
    mean_distance_scale: float = 0.55
    old_head_share: float = 0.22
    temperature: float = 0.5
    prior_variance: float = 1.0
    prior_shrinkage: float = 5.0
    logit_weight: float = 0.06
    output_shrinkage: float = 0.001
    output_residual_share: float = 0.5
    blend_distance: float = 3.0
    max_distance: float = 40.0
    min_trust: float = 0.3
    half_trust_exemplars: float = 20.0
    shared: SharedHeadConfig = SharedHeadConfig()
