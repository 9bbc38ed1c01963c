"""Check that `diagnose` finds the skills that five fine-tunes lost, and time it beside plain `generate` and Soup.

    python -m benchmarks.assistants.diagnosis DATA FOLDER [NAME ...] [--soup PATH]

FOLDER is what `finetunes.py` made. PATH is the `soup` command of `soup-cli`, which takes only adapters. Finished work
is kept, and the tables are printed at the end.
"""

import argparse
import json
import resource
import shutil
import subprocess
import time
from pathlib import Path

import pandas as pd

import pentimento
from benchmarks.assistants.finetunes import RECIPES, find_base
from benchmarks.assistants.plain import PlainModel, score_public_prompts
from pentimento.cli.allocator import keep_freed_memory
from pentimento.finetuning.cache import DiskCache
from pentimento.finetuning.chat.comparison import make_lm
from pentimento.finetuning.chat.responses import Request, read_response
from pentimento.finetuning.config import JudgeConfig, SkillConfig
from pentimento.finetuning.pair import CheckpointPair
from pentimento.finetuning.skills.checks import score_response
from pentimento.finetuning.skills.suite import SKILLS, load_suite


def load_or_compute(path, compute):
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(compute()))
    return json.loads(path.read_text())


def run_diagnosis(base, after, result_path):
    start = time.process_time()
    result = pentimento.diagnose_checkpoints(base, after)
    seconds = time.process_time() - start
    pentimento.save_result(result, result_path)
    return {"seconds": seconds, "own_prompts": result["request"].values.tolist()}


def run_plain(base, name, own_prompts, data):
    """Generate from the diagnosis's prompts, in one batch for each skill, and score the responses."""
    start = time.process_time()
    model = PlainModel(base, name)
    loading_seconds = time.process_time() - start
    pair = CheckpointPair.find(base, name, "cpu")
    reader = make_lm(pair, "after", None, DiskCache.temporary(pair), is_chat=True)
    limit = SkillConfig().max_new_tokens

    scores = {"stopping": []}
    for skill in SKILLS:
        prompts = [prompt for prompt in load_suite() if prompt.skill == skill]
        if skill == "tools" and "tools" not in model.tokenizer.chat_template:
            continue
        outputs = model.generate([(prompt.chat.messages, prompt.chat.template_kwargs) for prompt in prompts], limit)
        for prompt, token_ids in zip(prompts, outputs, strict=True):
            response = read_response(reader, Request(prompt.chat, limit), token_ids)
            scores["stopping"].append(response.stopped)
            if skill != "stopping":
                scores.setdefault(skill, []).append(score_response(prompt, response))
    model.respond(own_prompts, JudgeConfig().max_new_tokens, {})
    return {
        "seconds": loading_seconds + model.seconds,
        "suite": {skill: pd.Series(values, dtype=float).mean() for skill, values in scores.items()},
        "public": score_public_prompts(model, data),
    }


def run_soup(command, base, folder):
    """Run `soup diagnose` in the fine-tune's folder, since it reads and writes only there."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    options = ["--base-model", base, "--adapter", "after", "--device", "cpu", "--output", "soup-report.json"]
    subprocess.run([shutil.which(command), "diagnose", "run", *options], cwd=folder, check=False)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return {"seconds": seconds, "report": json.loads((folder / "soup-report.json").read_text())}


def measure(name, data, folder, soup):
    """Return a row for each skill of one fine-tune, and a row of times."""
    base = find_base(name, folder)
    after = str(folder / name / "after")
    result_path = folder / name / "diagnosis.nc"
    ours = load_or_compute(folder / name / "diagnosis.json", lambda: run_diagnosis(base, after, result_path))
    plain_before = load_or_compute(
        folder / f"plain {Path(base).name}.json", lambda: run_plain(base, base, ours["own_prompts"], data)
    )
    plain_after = load_or_compute(
        folder / name / "plain.json", lambda: run_plain(base, after, ours["own_prompts"], data)
    )

    times = {
        "fine-tune": name,
        "diagnose": ours["seconds"],
        "generate": plain_before["seconds"] + plain_after["seconds"],
    }
    if soup and RECIPES[name].uses_lora:
        theirs = load_or_compute(folder / name / "soup.json", lambda: run_soup(soup, base, folder / name))
        verdicts = {probe: score["verdict"] for probe, score in theirs["report"]["scores"].items()}
        times |= {"soup": theirs["seconds"], "soup's findings": {k: v for k, v in verdicts.items() if v != "OK"}}

    skills = pentimento.tables(pentimento.load_result(result_path))["skills"].drop(columns=["setting", "count"])
    for source in ("suite", "public"):
        falls = pd.Series(plain_before[source]) - pd.Series(plain_after[source])
        skills[f"fall on {source} prompts, by generate"] = skills["skill"].map(falls)
    skills.insert(0, "fine-tune", name)
    return skills, times


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=list(RECIPES))
    parser.add_argument("--soup")
    options = parser.parse_args()
    keep_freed_memory()  # As the command does.
    rows = [measure(name, options.data, options.folder.resolve(), options.soup) for name in options.names]
    print(pd.concat(skills for skills, _ in rows).round(2).to_string(index=False))
    print(pd.DataFrame(times for _, times in rows).round().to_string(index=False))
