"""Compare Pentimento's reader of JSON Lines, CSV and Parquet files with the `datasets` library.

    python benchmarks/reading_rows.py

Each reader draws a random sample from a file that is sorted by row number. `datasets` is tried in both of its modes:
converted to an Arrow cache, and streamed through a shuffle buffer. The first table gives what a sample costs, each in a
fresh process. The second shows what each reader makes of awkward files.
"""

import argparse
import csv
import json
import multiprocessing
import os
import random
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path

READERS = ("pentimento", "datasets, cached", "datasets, streamed")
BUILDERS = {".jsonl": "json", ".csv": "csv", ".parquet": "parquet"}

# A row has about 1 kB, so these files have about 1 MB and 100 MB.
FILE_ROWS = (1_000, 100_000)
SAMPLE_ROWS = 500

# This is ten times the default of `datasets`.
SHUFFLE_BUFFER_ROWS = 10_000


def import_reader(reader):
    """Import a reader's library, and return a function from a path and a cache folder to shuffled rows."""
    if reader == "pentimento":
        from pentimento.finetuning.data.records import Records

        def shuffle_with_pentimento(path, cache):
            records = Records.read(path, path.name)
            return (row for _, row in records.iter_shuffled(records.columns, seed=0))

        return shuffle_with_pentimento

    import datasets

    datasets.disable_progress_bars()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)
    streaming = reader == "datasets, streamed"

    def shuffle_with_datasets(path, cache):
        dataset = datasets.load_dataset(
            BUILDERS[path.suffix], data_files=str(path), split="train", cache_dir=cache, streaming=streaming
        )
        if streaming:
            return dataset.shuffle(seed=0, buffer_size=SHUFFLE_BUFFER_ROWS)
        return dataset.shuffle(seed=0)

    return shuffle_with_datasets


def write_sorted_files(folder, n_rows):
    """Write the same numbered rows of random words in each format, and return the paths."""
    import pandas as pd

    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=9)) for _ in range(50_000)]
    texts = [" ".join(rng.choices(words, k=100)) for _ in range(n_rows)]
    table = pd.DataFrame({"number": range(n_rows), "text": texts})
    stem = folder / str(n_rows)
    table.to_json(stem.with_suffix(".jsonl"), orient="records", lines=True)
    table.to_csv(stem.with_suffix(".csv"), index=False)
    table.to_parquet(stem.with_suffix(".parquet"))
    return [stem.with_suffix(suffix) for suffix in BUILDERS]


def measure_sampling(reader, path, n_rows):
    """Draw one sample, and return the cells of the table of costs. Times are CPU seconds."""
    start = time.process_time()
    shuffle = import_reader(reader)
    import_seconds = time.process_time() - start
    with tempfile.TemporaryDirectory() as cache:
        sample = list(islice(shuffle(path, cache), SAMPLE_ROWS))
        total_seconds = time.process_time() - start
        cache_bytes = sum(file.stat().st_size for file in Path(cache).rglob("*") if file.is_file())

    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if sys.platform != "darwin":  # Linux counts in kibibytes.
        peak_bytes *= 1024
    second_half_share = sum(int(row["number"]) >= n_rows / 2 for row in sample) / len(sample)
    return [
        f"{total_seconds:.1f}",
        f"{total_seconds - import_seconds:.2f}",
        f"{peak_bytes / 1e6:.0f}",
        f"{cache_bytes / 1e6:.0f}",
        f"{second_half_share:.0%}",
    ]


def write_awkward_files(folder):
    """Write valid files that are easy to misread, and two broken ones.

    Returns:
        By description, the path of each file and the rows that it holds, or None if it is broken.
    """
    import pandas as pd

    # `datasets` infers the columns of JSON from its first 10 MB, and those of CSV from its first 10,000 rows.
    long_rows = [{"text": "word " * 2_000}] * 1_200
    tool_calls = [{"call": {"city": "Oslo"}}, {"call": {"year": 1999}}]
    valid_files = {
        "a column that first appears after 12 MB": ("late.jsonl", [*long_rows, {"text": "a", "system": "b"}]),
        "texts that look like dates": ("dates.jsonl", [{"text": "1969-07-20"}, {"text": "1989-11-09"}]),
        "tool calls with different arguments": ("calls.jsonl", tool_calls),
        "the texts 007, 1.50 and None": ("cells.csv", [{"text": "007"}, {"text": "1.50"}, {"text": "None"}]),
        "10,000 numbers and then a word": ("types.csv", [{"text": "1"}] * 10_000 + [{"text": "one"}]),
        "tool calls, written by pandas": ("calls.parquet", [{"call": {"city": "Oslo"}}, {"call": {"name": "Ada"}}]),
        "brackets in the file's name": ("rows[1].parquet", [{"text": "a"}]),
    }
    files = {}
    for description, (name, rows) in valid_files.items():
        path = folder / name
        if path.suffix == ".jsonl":
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        elif path.suffix == ".csv":
            pd.DataFrame(rows).to_csv(path, index=False, quoting=csv.QUOTE_ALL)
        else:
            pd.DataFrame(rows).to_parquet(path)
        files[description] = (path, rows)

    broken_json = folder / "broken.jsonl"
    broken_json.write_text("".join(json.dumps(row) + "\n" for row in long_rows) + '{"text": oops}\n')
    files["invalid JSON on line 1,201"] = (broken_json, None)
    broken_csv = folder / "broken.csv"
    broken_csv.write_text("text,label\n" + "a,b\n" * 200 + "a,b,c\n")
    files["a cell too many on line 202"] = (broken_csv, None)
    return files


def describe_reading(reader, files):
    """Read each awkward file whole, and say whether its rows came back unchanged, or what the error was."""
    shuffle = import_reader(reader)
    outcomes = []
    for path, expected_rows in files.values():
        with tempfile.TemporaryDirectory() as cache:
            try:
                rows = list(shuffle(path, cache))
            except Exception as error:
                # `datasets` wraps the parser's message in one that says only that something went wrong.
                cause = error if reader == "pentimento" else error.__cause__ or error
                outcomes.append("error: " + " ".join(str(cause).split())[:80])
                continue
        changed_rows = [row for row in rows if row not in (expected_rows or [])]
        outcomes.append(f"changed: {changed_rows[0]!r:.60}" if changed_rows else "read exactly")
    return outcomes


def run_in_fresh_process(function, *args):
    """Call a function in a new process, so that its imports and its peak memory are its own."""
    with ProcessPoolExecutor(max_workers=1, mp_context=multiprocessing.get_context("spawn")) as executor:
        return executor.submit(function, *args).result()


def print_row(*cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def print_header(*names):
    print()
    print_row(*names)
    print_row(*["---"] * len(names))


def main():
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    with tempfile.TemporaryDirectory() as folder_name:
        folder = Path(folder_name)
        # Unless it is offline, `load_dataset` reports each use to a server, even for a local file.
        os.environ["HF_HUB_OFFLINE"] = "1"
        os.environ["HF_HOME"] = str(folder / "huggingface")

        print_header("file", "reader", "s with import", "s without", "peak MB", "cache MB", "from the second half")
        for n_rows in FILE_ROWS:
            for path in run_in_fresh_process(write_sorted_files, folder, n_rows):
                file_label = f"{path.suffix}, {path.stat().st_size / 1e6:.0f} MB"
                for reader in READERS:
                    print_row(file_label, reader, *run_in_fresh_process(measure_sampling, reader, path, n_rows))

        files = run_in_fresh_process(write_awkward_files, folder)
        outcomes = [run_in_fresh_process(describe_reading, reader, files) for reader in READERS]
        print_header("file", *READERS)
        for (description, (path, _)), *cells in zip(files.items(), *outcomes, strict=True):
            print_row(f"{path.suffix}: {description}", *cells)


if __name__ == "__main__":
    main()
