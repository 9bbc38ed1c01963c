"""Results are plain `xarray.Dataset`s, so it is an accessor that lets a notebook show them."""

from contextlib import suppress

import xarray as xr

from pentimento.common import InputError
from pentimento.common.results import is_complete_result


@xr.register_dataset_accessor("_repr_mimebundle_")
class _Shown:
    """A whole result shows its answer and main figure. Any other dataset, or a piece of a result, shows as usual."""

    def __init__(self, dataset: xr.Dataset) -> None:
        self._dataset = dataset

    def __call__(self, include: object = None, exclude: object = None) -> dict[str, str]:
        if is_complete_result(self._dataset):
            from pentimento.common.report.kinds import make_report

            with suppress(InputError, KeyError, AttributeError):  # Variables have been dropped from it.
                return {"text/html": make_report(self._dataset).page().brief(self._dataset._repr_html_())}
        return {}
