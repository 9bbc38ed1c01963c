"""Looking into a run's folder."""

from pentimento.continual.heads.online_run import OnlineRun
from pentimento.continual.heads.tracker import Tracker
from pentimento.continual.runs.sources import open_runs
from pentimento.continual.runs.store import Store


def arrays_in(folder, layer):
    """One layer's arrays, under the keys of the `.npz` format."""
    arrays = Store(folder).layer(layer)
    return {str(key): arrays[key] for key in arrays}


def within_budget(run, exemplars=0):
    """Each old task's new head as `[weight, bias]`, before any check on old examples."""
    readouts = OnlineRun(open_runs(run)[0][0]).follow(Tracker(exemplars)).readouts()
    return {name: [each.weight, each.bias] for name, each in readouts.items()}
