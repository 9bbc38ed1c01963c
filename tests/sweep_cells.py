"""Cells for the sweep tests, in a module that worker processes can import."""

import os
import signal
import uuid
from pathlib import Path

import numpy as np
import xarray as xr
from threadpoolctl import threadpool_info

from pentimento.common.errors import InputError
from pentimento.common.sweep import stored_as


@stored_as("tests", "cell")
def cell(settings, scale=1.0):
    if "log" in settings:
        Path(settings["log"], f"{settings['seed']}-{uuid.uuid4().hex}").touch()
    fault = settings.get("fault")
    if fault == "input":
        raise InputError("The rate must be positive.")
    if fault == "bug":
        raise ZeroDivisionError("no luck")
    if fault == "die" or (fault == "die once" and calls(settings["log"], settings["seed"]) == 1):
        os.kill(os.getpid(), signal.SIGKILL)
    matrix = np.random.default_rng(settings["seed"]).normal(size=(40, 40))
    threads = max(pool["num_threads"] for pool in threadpool_info())
    return xr.Dataset(
        {"value": ("unit", scale * (matrix @ matrix)[0, :2]), "threads": threads},
        coords={"unit": ["a", "b"]},
        attrs={"kind": "mine"},
    )


def calls(log, seed="*"):
    return len(list(Path(log).glob(f"{seed}-*")))
