"""What a method of recalibration is given, and what it gives back."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from pentimento.common.linear import Readout, find_varying_columns
from pentimento.recordings.training import expand_to_all_channels

# Responses above this fraction of a channel's mean magnitude are read on a logarithmic scale.
_KNEE_FRACTION = 0.5
# A channel counts as having one sign if fewer than this fraction of its responses have the other.
_MAX_OPPOSITE_SIGN = 0.05


@dataclass(frozen=True)
class Problem:
    """All that a method of recalibration may know."""

    reference: np.ndarray  # The reference day's responses, (n_reference_trials, n_channels).
    reference_targets: np.ndarray
    later: np.ndarray  # The later day's responses, with the labelled trials first.
    later_targets: np.ndarray  # Only for those labelled trials.

    @property
    def labelled(self) -> np.ndarray:
        """The later day's responses that go with `later_targets`."""
        return self.later[: len(self.later_targets)]


@dataclass(frozen=True)
class Decoder:
    """A linear readout of asinh(x / knee). A channel whose knee is 0 is read as it is."""

    readout: Readout
    knee: np.ndarray

    @classmethod
    def linear(cls, readout: Readout) -> "Decoder":
        """Make a decoder that reads every channel as it is."""
        return cls(readout, np.zeros(readout.weight.shape[1]))

    def transform(self, responses: np.ndarray) -> np.ndarray:
        """Convert responses to the features that the readout takes."""
        return compress(responses, self.knee)

    def predict(self, responses: np.ndarray) -> np.ndarray:
        """Predict each trial's stimulus."""
        return self.readout.predict(self.transform(responses))


def compress(responses: np.ndarray, knee: np.ndarray) -> np.ndarray:
    """Apply asinh(x / knee) to channels that have a knee. It is nearly a logarithm for large x, and defined for all."""
    has_knee = knee > 0
    return np.where(has_knee, np.arcsinh(responses / np.where(has_knee, knee, 1)), responses)


def fit_on_log_scale(method: Callable[[Problem], Readout], problem: Problem) -> Decoder:
    """Run a method for stimuli on the channels that vary on both days, with the stimuli numbered from 0.

    Channels of one sign, such as rates and amplitudes, are compressed. A change of gain then becomes an offset, and
    strong responses are no noisier than weak ones. Other channels are standardised.
    """
    used = find_varying_columns(problem.reference) & find_varying_columns(problem.later)
    both_days = np.vstack([problem.reference, problem.later])
    has_one_sign = np.minimum((both_days > 0).mean(0), (both_days < 0).mean(0)) < _MAX_OPPOSITE_SIGN
    knee = np.where(has_one_sign & used, _KNEE_FRACTION * np.abs(both_days).mean(0), 0)
    scales = np.where(has_one_sign, 1, both_days.std(0))[used]
    stimuli, reference_labels = np.unique(problem.reference_targets, return_inverse=True)
    transformed = Problem(
        reference=compress(problem.reference, knee)[:, used] / scales,
        reference_targets=reference_labels,
        later=compress(problem.later, knee)[:, used] / scales,
        later_targets=stimuli.searchsorted(problem.later_targets),
    )
    readout = method(transformed)
    readout = replace(readout, weight=readout.weight / scales, classes=stimuli)
    return Decoder(expand_to_all_channels(readout, used), knee)
