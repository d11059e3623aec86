import json
import subprocess
import sys
from pathlib import Path

import pytest

from support.sandbox import with_no_route_out

SCRIPT = Path(__file__).parents[2] / "scripts/benchmarks/accelerator.py"


@pytest.mark.slow
@with_no_route_out
def test_the_accelerator_benchmark_runs_small_without_tensorflow(tmp_path, monkeypatch):
    (tmp_path / "tensorflow.py").write_text("raise ImportError")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("XLA_FLAGS", "")
    subprocess.run([sys.executable, SCRIPT, "--small"], cwd=tmp_path, check=True)
    found = json.loads((tmp_path / "accelerator.json").read_text())
    assert found["kernels"]["causal"] == "agrees" and found["resume"]["same_bits"]
    assert found["reformer"]["tokens_per_second"] > 0 and found["speed_over_flax"] > 0
    assert found["decoder"]["parameters"] == found["flax"]["parameters"]
