"""Diagnosis and repair under a cap on memory that is below the model's size: offloaded, and quantised.

    python benchmarks/large.py PLAYS OLD-DATA FOLDER [--cap MB] [--only JOB ...]

SmolLM2-360M gets a short QLoRA fine-tune on PLAYS. Each job is the command, in a process that is killed once it holds
more than the cap. As in a container, pages of files do not count, since the system can drop them. It needs Linux.
"""

import argparse
import json
import re
import subprocess
import sys
import time
from pathlib import Path

import peft
import torch
import transformers as tf

BASE, ROOM, TOKENS, CONTEXT = "HuggingFaceTB/SmolLM2-360M-Instruct", "200MB", 2048, 64
JOBS = {
    "whole": ["diagnose", "--no-by-block"],
    "offloaded": ["diagnose", "--max-memory", ROOM],
    "quantised": ["diagnose", "--no-by-block", "--quantise", "nf4"],
    "offloaded-repair": ["repair", "--max-memory", ROOM],
    "quantised-repair": ["repair", "--quantise", "nf4"],
}


def finetune(plays, folder):
    settings = tf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype="bfloat16")
    base = tf.AutoModelForCausalLM.from_pretrained(BASE, quantization_config=settings, device_map={"": "cpu"})
    torch.manual_seed(0)
    model = peft.get_peft_model(base, peft.LoraConfig("CAUSAL_LM", lora_alpha=32, target_modules="all-linear")).train()
    ids = torch.tensor(tf.AutoTokenizer.from_pretrained(BASE)(plays.read_text()[:40_000], verbose=False)["input_ids"])
    optimiser = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], 1e-3)
    for batch in ids[: 20 * 4 * CONTEXT].view(20, 4, CONTEXT):
        model(batch, labels=batch).loss.backward()
        optimiser.step(), optimiser.zero_grad()
    model.save_pretrained(folder)


def capped(command, cap, printed):
    """Its peak in MB, its seconds, and whether it ended well."""
    start, peak = time.perf_counter(), 0
    with printed.open("w") as out, subprocess.Popen(map(str, command), stdout=out) as process:
        while process.poll() is None:
            if held := re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                peak = max(peak, int(held[1]) * 1024 / 1e6)
            if peak > cap:
                process.kill()
            time.sleep(0.01)
    return peak, time.perf_counter() - start, process.returncode == 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("plays", "old", "folder"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--cap", type=int, default=1400)
    parser.add_argument("--only", nargs="*", default=list(JOBS), choices=list(JOBS))
    options = parser.parse_args()
    if not (adapter := options.folder / "adapter").exists():
        finetune(options.plays, adapter)
    for name in options.only:
        (verb, *flags), printed = JOBS[name], options.folder / f"{name}.json"
        flags += ["--new-data", options.plays, "--out", options.folder / name] if verb == "repair" else []
        flags += ["--old-data", options.old, "--max-tokens", TOKENS, "--context", CONTEXT, "--device", "cpu", "--json"]
        peak, seconds, done = capped(
            [sys.executable, "-m", "pentimento", verb, BASE, adapter, *flags], options.cap, printed
        )
        found = json.loads(printed.read_text()) if done else {}
        shown = {key: found[key] for key in ("live", "won_back", "kept") if key in found} or "killed, or failed"
        print(f"{name}: {peak:,.0f} MB, {seconds:.0f} s; {shown}", flush=True)
