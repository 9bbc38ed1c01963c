"""A reader can check the headline's arithmetic from its own figures."""

import re

import numpy as np
import pytest
from planted import bend, sequence

import pentimento
from pentimento.common.report.kinds import make_report


def test_true_forgetting_and_the_probes_edge_follow_from_the_scores_that_are_printed(tmp_path):
    run = sequence(lambda x, phase: bend(x, phase) if phase > 1 else x, train=200, test=300)
    run["t0/weight"] = np.roll(run["t0/weight"], 1, axis=1) + run["t0/weight"]  # Only this head trails the probe.
    result = pentimento.diagnose(run, repair=False, resamples=20)
    headline = make_report(result).answer()[1]
    lost, onset, end, _, forgotten, probe_onset, probe_end, edge = map(float, re.findall(r"\d+\.?\d*", headline))
    assert lost == pytest.approx(onset - end, abs=0.15)
    assert forgotten == pytest.approx(probe_onset - probe_end, abs=0.15)
    assert edge == pytest.approx(probe_onset - onset, abs=0.15)
    assert edge > 1
    leads = (result["diagnostic"] - result["continual"]).squeeze()
    assert edge == pytest.approx(50 * (leads.sel(task="t0", phase=1) + leads.sel(task="t1", phase=2)).item(), abs=0.05)

    pentimento.write_report(result, tmp_path / "report.html")
    assert f"lead over the head is {edge} points" in (tmp_path / "report.html").read_text(encoding="utf-8")
