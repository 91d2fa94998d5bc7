import subprocess
import sys
from pathlib import Path


def test_the_gpu_command_checks_accuracy_and_times_a_job():
    command = [sys.executable, "-m", "bench.gpu", "ridge", "--scale", "0.01"]
    run = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "Largest errors: float32" in run.stdout
    assert "ridge: from the host" in run.stdout
    assert "failed" not in run.stdout
