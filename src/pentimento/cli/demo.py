"""`pentimento demo`."""

from pathlib import Path
from typing import Annotated

import typer

from pentimento.cli.common import Json, folder_option, show
from pentimento.common.output_folder import check_output_folder


def command(
    out: Annotated[Path, folder_option("The folder for the report and the recorded run.")] = Path("out/demo"),
    seed: Annotated[int, typer.Option(min=0, help="The random seed of the data and the network.")] = 0,
    as_json: Json = False,
) -> None:
    """Show forgetting and its repair on a small example.

    This trains a small network on four tasks in turn, diagnoses what it forgot, and writes an HTML report. It uses the
    handwritten digits that come with scikit-learn, so it needs no download and no PyTorch.
    """
    check_output_folder(out, "diagnosis")
    from pentimento.papers.demo import run_demo
    from pentimento.papers.report.demo import build_demo_page

    theory, diagnosis = run_demo(out, seed)
    show(diagnosis, out, as_json, build_demo_page(theory, diagnosis))
