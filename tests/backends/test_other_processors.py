"""The kernels' vectors and machine code depend on the processor."""

import os
import subprocess
import sys
from pathlib import Path

RUN_WITH_VECTOR_WIDTH = """
import sys, pytest
from pinglab.backends.torch.fused.cpu import simd
kernels = {name: module for name, module in sys.modules.items() if ".fused." in name}
importers = [name for name, module in kernels.items() if "VECTOR_BYTES" in vars(module)]
assert importers == [simd.__name__], importers  # A copy would keep the processor's width.
simd.VECTOR_BYTES = int(sys.argv[1])
sys.exit(pytest.main(sys.argv[2:]))
"""


def assert_fused_matches_eager(vector_bytes, **environment):
    tests = Path(__file__).with_name("test_fused_engine.py")
    selection = "(any_size and varied) or volleys or rank_one_gradient or huge"
    command = [sys.executable, "-c", RUN_WITH_VECTOR_WIDTH, str(vector_bytes)]
    command += ["-q", "-x", tests, "-k", selection]
    process = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr


def test_a_baseline_processor():
    # Numba then targets the architecture's oldest processor, with no optional instructions.
    assert_fused_matches_eager(64, NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="")


def test_vectors_as_wide_as_with_avx512(tmp_path):
    # The kernels' usual cache would not tell the widths apart.
    assert_fused_matches_eager(256, NUMBA_CACHE_DIR=str(tmp_path))
