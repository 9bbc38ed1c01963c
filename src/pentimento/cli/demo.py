"""`pentimento demo`."""

from pathlib import Path
from typing import Annotated

import typer

from pentimento.cli.common import Json, folder_option, show
from pentimento.common.output_folder import check_output_folder


def command(
    out: Annotated[Path, folder_option("Folder for the report and the demo's run.")] = Path("out/demo"),
    seed: Annotated[int, typer.Option(min=0)] = 0,
    as_json: Json = False,
) -> None:
    """Explain, diagnose and repair forgetting on bundled digits, offline."""
    check_output_folder(out, "diagnosis")
    from pentimento.papers.demo import run_demo
    from pentimento.papers.report.demo import build_demo_page

    theory, diagnosis = run_demo(out, seed)
    show(diagnosis, out, as_json, build_demo_page(theory, diagnosis))
