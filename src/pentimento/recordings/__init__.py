"""Representational drift in neural recordings: a table of trials in, the split of the lost accuracy out."""

from pentimento.recordings.diagnose import diagnose_trials

__all__ = ["diagnose_trials"]
