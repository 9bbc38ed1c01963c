import re
import subprocess
import sys
from pathlib import Path

import pentimento

CALLEE = "from numba.extending import register_jitable\n@register_jitable\ndef value():\n    return {}\n"
CALLER = """
from pentimento.common.kernels import kernel
from toy.theory.integrals import value
@kernel()
def solve():
    return value()
"""
RUN = "from toy.theory.engines.ode import solve; print(solve(), sum(solve.stats.cache_hits.values()))"


def test_a_kernel_is_cached_until_a_file_that_it_calls_changes(tmp_path):
    (tmp_path / "toy/theory/engines").mkdir(parents=True)
    (tmp_path / "toy/theory/engines/ode.py").write_text(CALLER)

    def run(value):
        (tmp_path / "toy/theory/integrals.py").write_text(CALLEE.format(value))
        return subprocess.check_output([sys.executable, "-B", "-c", RUN], cwd=tmp_path, text=True).split()

    assert [run(1), run(1), run(2)] == [["1", "0"], ["1", "1"], ["2", "0"]]


def test_nothing_is_compiled_any_other_way():
    sources = Path(pentimento.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if re.search(r"\bn?jit\(", path.read_text(encoding="utf-8"))] == [
        "kernels.py"
    ]
