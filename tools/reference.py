"""Print `docs/reference.md`, from the docstrings of the public interface. `make reference` runs it."""

import ast
import dataclasses
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import get_args

import pentimento
import pentimento.finetuning
from pentimento.integrations.lightning import RecorderCallback
from pentimento.integrations.transformers import ForgettingCallback, protect

CHAPTERS = {
    "Record": ["Recorder", "RecorderCallback", "RecorderPlugin"],
    "Diagnose": ["diagnose", "diagnose_finetuning", "compare", "procrustes_map"],
    "Repair": ["realign", "save_heads", "Realigner"],
    "Hugging Face checkpoints": ["diagnose_checkpoints", "repair_checkpoints", "protect", "ForgettingCallback"],
    "Configs for Hugging Face checkpoints": [
        "DiagnosisConfig",
        "RepairConfig",
        "ProtectConfig",
        "PromptConfig",
        "ScopeConfig",
        "JudgeConfig",
        "ChatRepairConfig",
        "RegMeanConfig",
        "RegressionConfig",
        "DistillationConfig",
        "LossConfig",
        "DriftConfig",
        "OptimizerConfig",
        "SelectionConfig",
        "SkillConfig",
    ],
    "Neural recordings": ["diagnose_trials", "repair_trials", "decode_trials", "trial_table"],
    "Explain": ["simulate", "optimise", "Experiment", "mix", "MixingSettings"],
    "Results and errors": ["save_result", "load_result", "write_report", "figures", "tables", "summary", "InputError"],
}
OPENING = """# API reference

Everything that is public in Python. `RecorderCallback` is in `pentimento.integrations.lightning`, `RecorderPlugin` in
`pentimento.integrations.avalanche`, `protect` and `ForgettingCallback` in `pentimento.integrations.transformers`,
the configs in `pentimento.finetuning`, and the rest in `pentimento`.
`make reference` writes this page from the docstrings."""


def public() -> dict[str, object]:
    """Every public function, class, method and property, by name. The integrations' hooks are for their frameworks."""
    found = {name: getattr(pentimento, name) for name in pentimento.__all__ if name != "__version__"}
    found |= {name: getattr(pentimento.finetuning, name) for name in pentimento.finetuning.__all__}
    for owner in (pentimento.Recorder, pentimento.Realigner):
        members = {name: each for name, each in vars(owner).items() if not name.startswith("_")}
        found |= {f"{owner.__name__}.{name}": each for name, each in members.items()}
    found |= {"RecorderCallback": RecorderCallback, "RecorderCallback.set_task": RecorderCallback.set_task}
    return found | {"RecorderPlugin": _avalanche_plugin(), "ForgettingCallback": ForgettingCallback, "protect": protect}


def arguments(member: object) -> list[str] | None:
    """In order, as `name` or `name=default`, with `*` before those that need a keyword. None if it is not called."""
    if isinstance(member, property) or member is pentimento.InputError:
        return None
    listed = []
    for each in inspect.signature(member).parameters.values():
        if each.kind is each.KEYWORD_ONLY and "*" not in listed:
            listed.append("*")
        if each.kind is each.VAR_KEYWORD:
            listed += [f"{name}=None" for name in get_args(each.annotation)[0].__annotations__]
        elif each.name != "self":
            listed.append(each.name if each.default is each.empty else f"{each.name}={_default(each.default)}")
    return listed


def _default(value: object) -> str:
    """Write a default value. A config shows only the fields that differ from its own defaults."""
    if dataclasses.is_dataclass(value):
        fields = [(field.name, getattr(value, field.name), field.default) for field in dataclasses.fields(value)]
        changed = [f"{name}={_default(given)}" for name, given, default in fields if given != default]
        return f"{type(value).__name__}({', '.join(changed)})"
    return repr(round(value, 4)) if isinstance(value, float) and abs(value) > 0.01 else repr(value)


def page() -> str:
    """The whole page, as Markdown."""
    members, blocks = public(), [OPENING]
    for chapter, owners in CHAPTERS.items():
        blocks.append(f"## {chapter}")
        for name in (name for owner in owners for name in members if name.partition(".")[0] == owner):
            blocks += [f"{'####' if '.' in name else '###'} `{name}`", *_entry(name, members[name])]
    return "\n\n".join(blocks) + "\n"


def _avalanche_plugin() -> object:
    """The plugin's signature and docstring, read from its source because Avalanche is too heavy to import."""
    source = (Path(pentimento.__file__).parent / "integrations/avalanche.py").read_text(encoding="utf-8")
    (plugin,) = [node for node in ast.parse(source).body if getattr(node, "name", "") == "RecorderPlugin"]
    (constructor,) = [node for node in plugin.body if getattr(node, "name", "") == "__init__"]
    for node in ast.walk(constructor.args):
        node.annotation = None
    stand_in = eval(f"lambda {ast.unparse(constructor.args)}: None")
    stand_in.__doc__ = ast.get_docstring(plugin)
    return stand_in


def _entry(name: str, member: object) -> Iterator[str]:
    if (listed := arguments(member)) is not None:
        call = textwrap.fill(f"{name}({', '.join(listed)})", 100, subsequent_indent="    ", break_on_hyphens=False)
        yield f"```text\n{call}\n```"
    for paragraph in inspect.getdoc(member).split("\n\n"):
        title, _, body = paragraph.partition("\n")
        if title.startswith(">>>"):
            yield "```text\n" + re.sub(r"^(>>>|\.\.\.) ", "", paragraph, flags=re.MULTILINE) + "\n```"
        elif title in ("Args:", "Attributes:"):
            items = (" ".join(item.split()).partition(": ") for item in re.split(r"\n(?= {4}\S)", body))
            yield "\n".join(f"- `{names}`: {text}" for names, _, text in items)
        elif title in ("Returns:", "Raises:"):
            yield f"**{title[:-1]}.** {textwrap.dedent(body)}"
        else:
            yield paragraph


if __name__ == "__main__":
    print(page(), end="")
