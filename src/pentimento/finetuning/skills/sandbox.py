"""Test the Python function in a response.

A model's code is never run by this interpreter. Monty runs it in a worker process, with no access to files, the
environment or the network, and with limits on time and memory.
"""

import ast
import re
from collections.abc import Sequence

from pydantic_monty import CollectString, Monty, MontyError, ResourceLimits

# The suite's functions take microseconds. These limits end a loop or an allocation that runs away.
_LIMITS = ResourceLimits(max_feed_duration_secs=1.0, max_memory=2**26)

_FENCED_BLOCK = re.compile(r"```[^\n]*\n(.*?)```", re.DOTALL)
# Without a fence: imports and definitions, with the lines that are indented under them.
_BARE_CODE = re.compile(r"^(?:(?:def|import|from) .*\n(?:[ \t].*\n|\n)*)+", re.MULTILINE)


def passes_tests(response: str, tests: Sequence[str]) -> bool:
    """Tell whether all `tests`, which are Python expressions, are true for the functions that a response defines."""
    definitions = _extract_definitions(response)
    if not definitions:
        return False
    program = f"{definitions}\nall([{', '.join(tests)}])"
    with Monty() as pool, pool.checkout(limits=_LIMITS) as sandbox:
        try:
            return sandbox.feed_run(program, print_callback=CollectString()) is True
        except MontyError:
            return False


def _extract_definitions(response: str) -> str:
    """Return the first block of code that has a function, without its examples of use. It is empty if invalid."""
    blocks = _FENCED_BLOCK.findall(response) or _BARE_CODE.findall(response + "\n")
    code = next((block for block in blocks if "def " in block), "")
    try:
        statements = ast.parse(code).body
    except (SyntaxError, ValueError, RecursionError):
        return ""
    kept = [node for node in statements if isinstance(node, ast.FunctionDef | ast.Import | ast.ImportFrom)]
    return "\n".join(map(ast.unparse, kept))
