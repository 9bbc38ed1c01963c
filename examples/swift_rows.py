"""Write a data set as ms-swift trains on it, and check that the tokenizer's chat template gives the same tokens.

Run it in ms-swift's environment, with the options for the model, template and data that `swift sft` gets:

    python examples/swift_rows.py rows.jsonl --model MODEL --dataset train.jsonl --system "Be brief."
"""

import json
import sys
from copy import deepcopy
from pathlib import Path
from typing import Any

from swift import BaseArguments
from swift.utils import parse_args

N_CHECKED_ROWS = 100


def make_row(swift_row: dict[str, Any], default_system: str | None) -> dict[str, Any]:
    """Drop a row's empty cells, and write out the system prompt that ms-swift would add."""
    row = {column: cell for column, cell in swift_row.items() if cell}
    if default_system and row["messages"][0]["role"] != "system":
        row["messages"] = [{"role": "system", "content": default_system}, *row["messages"]]
    return row


def is_plain_chat(row: dict[str, Any]) -> bool:
    """Tell whether a row has no tools or media, which a tokenizer takes in another format than ms-swift does."""
    has_plain_roles = all(message["role"] in ("system", "user", "assistant") for message in row["messages"])
    return has_plain_roles and row.keys().isdisjoint(["tools", "images", "videos", "audios"])


def check_tokens(row: dict[str, Any], template: Any) -> None:
    """Exit if the two templates differ in more than the white space after the last turn."""
    tokenizer = template.tokenizer
    swift_text = tokenizer.decode(template.encode(deepcopy(row))["input_ids"])
    own_text = tokenizer.decode(tokenizer.apply_chat_template(row["messages"], return_dict=False))
    if swift_text.rstrip() != own_text.rstrip():
        sys.exit(f"The templates differ.\nms-swift:  {swift_text!r}\ntokenizer: {own_text!r}")


def main(out: str, *swift_options: str) -> None:
    args, unknown_options = parse_args(BaseArguments, list(swift_options))
    if unknown_options:
        sys.exit(f"These options are not about the model, the template or the data: {' '.join(unknown_options)}")
    template = args.get_template()
    template.set_mode("train")
    dataset, _ = args.load_dataset()
    rows = [make_row(row, template.template_meta.default_system) for row in dataset]

    checked_rows = [row for row in rows if is_plain_chat(row)][:N_CHECKED_ROWS]
    for row in checked_rows:
        check_tokens(row, template)
    with Path(out).open("x", encoding="utf-8") as file:
        file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    print(f"Wrote {len(rows)} rows to {out}. The templates agree on the {len(checked_rows)} that were checked.")


if __name__ == "__main__":
    main(*sys.argv[1:])
