"""Looking into a run's folder."""

from pentimento.runs.store import Store


def arrays_in(folder, layer):
    """One layer's arrays, under the keys of the `.npz` format."""
    arrays = Store(folder).layer(layer)
    return {str(key): arrays[key] for key in arrays}
