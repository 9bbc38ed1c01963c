"""The report of a diagnosis."""

import pandas as pd
import xarray as xr

from pentimento.common.report import Block, CollapsedTable, Plot, Report, Section
from pentimento.common.report.decomposition import decomposition_records
from pentimento.common.terms import get_terms
from pentimento.continual.report import advice, classes, pairs, tables
from pentimento.continual.report import figures as draw
from pentimento.continual.report.headline import summarize_diagnosis
from pentimento.continual.report.verdict import count_examples, describe_repetitions, give_verdict

_BY_CLASS = ("classes", "destinations", "lost_examples")


class RunDiagnosis(Report):
    title = "What the model forgot, and what can be recovered"
    headline = (
        *("final_split", "mean_split", "shared_split", "head_change", "final_accuracy", "metrics", "floor"),
        *("probe_before", "learning_added", "learning_kept", "repaired", "live_all_classes", "repaired_all_classes"),
        "forward_transfer",
    )
    files = (*Report.files, *((f"{name}.csv", name) for name in _BY_CLASS))

    @property
    def main(self) -> xr.Dataset:
        return tables.select_readout_layer(self.result)

    def answer(self) -> list[str]:
        result = self.result
        return [
            give_verdict(result),
            *summarize_diagnosis(result),
            *count_examples(result),
            *describe_repetitions(result),
        ]

    def terminal_tables(self) -> list[pd.DataFrame]:
        result = self.result
        shown = [tables.main_split(self.result)]
        if result.sizes["layer"] > 1:
            shown.append(tables.layer_table(result).drop(columns=["probe at onset", "probe at the end"]))
        return [*shown, advice.budget_table(result).iloc[:, :5]] if "repaired" in result else shown

    def sections(self) -> list[Section]:
        result = self.result
        sections = [_curves_section(result), _split_section(result), *classes.sections(result)]
        if result.sizes["layer"] > 1:
            caption = (
                "A gap between the two lines means that the layer has lost information that a linear probe could use."
            )
            plot = Plot("layers", draw.plot_layers(result), caption)
            sections.append(Section("Layer by layer", [plot, tables.layer_table(result)]))
        return [
            *sections,
            _geometry_section(result),
            _tasks_section(result),
            _matrix_section(result),
            *pairs.sections(result),
            *advice.sections(result),
        ]

    def next_steps(self) -> list[Block]:
        return advice.next_steps(self.result)

    def tables(self) -> dict[str, pd.DataFrame]:
        records = tables.records(self.result)
        by_class = classes.tables(self.result)
        return {"records": records, **by_class, "split": decomposition_records(self.main)}

    def record(self) -> dict[str, object]:
        main = self.main
        all_tables = self.tables()
        all_tables["records"] = all_tables["records"][["run", "layer", "task", "phase", *main["curve"].values]]
        by_label = {"final": "final_split", "mean": "mean_split", "metrics": "metrics", "shared_head": "shared_split"}
        numbers = ("edge", "head_change", "floor", "probe_before", "learning_added", "learning_kept")
        return (
            {name: table.to_dict("records") for name, table in all_tables.items()}
            | {key: main[name].to_series().to_dict() for key, name in by_label.items() if name in main}
            | {name: float(main[name]) for name in numbers}
            | {"forward_transfer": float(main.get("forward_transfer", "nan"))}
            | {"layer": main.attrs["readout_layer"]}
        )


def _curves_section(result: xr.Dataset) -> Section:
    runs = result.sizes["run"]
    unit = get_terms(result).unit
    bands = f"standard errors over {runs} repetitions" if runs > 1 else tables.describe_intervals(result)
    caption = (
        f"Test {unit} in layer '{result.attrs['readout_layer']}', averaged over tasks after aligning them to their "
        f"onset. Points far from zero average over fewer tasks. The bands are {bands}."
    )
    if "shared_split" in result:
        caption += (
            " The live head and the probe over all classes are not given the task at test time, but the other curves "
            "are."
        )
    return Section(f"{unit[0].upper()}{unit[1:]} over time", [Plot("curves", draw.plot_curves(result), caption)])


def _split_section(result: xr.Dataset) -> Section:
    edge = get_terms(result).format_change(tables.compute_probe_edge(tables.select_readout_layer(result)))
    caption = "The parts add up to the loss. A part is negative if the step that should recover it lowered the score."
    text = (
        f"Brackets give {tables.describe_intervals(result)}. Each curve's loss is measured from its own value at "
        f"onset, when the task had just been learned. At onset the probe's lead over the head is {edge}, which is not "
        "counted in any part."
    )
    if "shared_split" in result:
        text += (
            " An example is confused between tasks when the shared head gets it right among its own task's classes "
            "but prefers a class of another task. The other parts are measured among the task's own classes."
        )
    plot = Plot("split", draw.plot_split(result), caption)
    return Section("Where the loss went", [plot, tables.main_split(result), text])


def _geometry_section(result: xr.Dataset) -> Section:
    caption = (
        f"The plot shows the mean features of each {get_terms(result).group}, projected by classical multidimensional "
        "scaling. Each of the first two tasks has a row of panels, which share one projection. Grey marks show where "
        "the means were at onset."
    )
    return Section(f"How the {get_terms(result).subject} moved", [Plot("mds", draw.plot_mds(result), caption)])


def _tasks_section(result: xr.Dataset) -> Section:
    text = (
        f"The table describes the last phase, and gives the parts in {get_terms(result).measure}. CKA and the "
        "Procrustes distance compare a task's features with those at onset. Unchanged features have a CKA of 1 and a "
        "distance of 0."
    )
    by_task = tables.task_tables(result).items()
    folded = [CollapsedTable(f"{name}, phase by phase", tables.format_scores(table, result)) for name, table in by_task]
    return Section("Task by task", [text, tables.last_phase_table(result), *folded])


def _matrix_section(result: xr.Dataset) -> Section:
    unit = get_terms(result).unit
    which = ", in the first run" if result.sizes["run"] > 1 else ""
    caption = f"The matrix shows the model's own {unit} on each task after each phase{which}."
    plot = Plot("matrix", draw.plot_matrix(result), caption)
    return Section(f"The {unit} matrix", [plot, tables.metric_table(result)])
