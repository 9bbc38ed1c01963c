"""What a method of recalibration is given, and what it gives back."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from pentimento.common.linear import Readout, varying
from pentimento.recordings.decode import widened

_KNEE = 0.5  # Of a channel's mean size. Above it, responses are read on a logarithmic scale.
_STRAY_SIGNS = 0.05


@dataclass(frozen=True)
class Problem:
    """The reference day's trials, and the later day's. Only the first of those have `given` targets."""

    reference: np.ndarray
    targets: np.ndarray
    later: np.ndarray
    given: np.ndarray

    @property
    def labelled(self) -> np.ndarray:
        """The later day's responses that go with `given`."""
        return self.later[: len(self.given)]


@dataclass(frozen=True)
class Decoder:
    """A linear readout of asinh(x / knee). A channel whose knee is 0 is read as it is."""

    readout: Readout
    knee: np.ndarray

    @classmethod
    def linear(cls, readout: Readout) -> "Decoder":
        """One that reads every channel as it is."""
        return cls(readout, np.zeros(readout.weight.shape[1]))

    def features(self, responses: np.ndarray) -> np.ndarray:
        """What the readout takes."""
        return compressed(responses, self.knee)

    def predict(self, responses: np.ndarray) -> np.ndarray:
        """Each trial's stimulus."""
        return self.readout.predict(self.features(responses))


def compressed(responses: np.ndarray, knee: np.ndarray) -> np.ndarray:
    """Nearly a logarithm for large responses, and defined for all."""
    return np.where(knee > 0, np.arcsinh(responses / np.where(knee > 0, knee, 1)), responses)


def on_a_log_scale(method: Callable[[Problem], Readout], problem: Problem) -> Decoder:
    """Run a method for stimuli on the channels that vary on both days, with the stimuli numbered from 0.

    Channels of one sign, such as rates and amplitudes, are compressed. A change of gain then becomes an offset, and
    strong responses are no noisier than weak ones. Other channels are standardised.
    """
    used = varying(problem.reference) & varying(problem.later)
    both = np.vstack([problem.reference, problem.later])
    one_sign = np.minimum((both > 0).mean(0), (both < 0).mean(0)) < _STRAY_SIGNS
    knee = _KNEE * np.abs(both).mean(0) * (one_sign & used)
    units = np.where(one_sign, 1, both.std(0))[used]
    reference, later = (compressed(day, knee)[:, used] / units for day in (problem.reference, problem.later))
    stimuli, numbers = np.unique(problem.targets, return_inverse=True)
    found = method(Problem(reference, numbers, later, stimuli.searchsorted(problem.given)))
    return Decoder(widened(replace(found, weight=found.weight / units, classes=stimuli), used), knee)
