"""Set up a virtual environment beside this file, then run a task in it.

Arguments after the task go to its command: `python3 run.py test -k ridge`.
"""

import argparse
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv-{}.{}".format(*sys.version_info)
PROGRAMS = ENVIRONMENT / ("Scripts" if os.name == "nt" else "bin")
TASKS = {  # the extra that each one needs, and its commands
    "demo": ("notebooks", ["python notebooks/1_quick_start.py"]),
    "test": ("test", ["pytest --numprocesses auto --maxprocesses 8"]),
    "lint": (
        "lint",
        [
            "ruff check",
            "ruff format --check",
            "mypy",
            "lint-imports",
            "python .ci/check_backend_boundary.py",
        ],
    ),
    "bench": ("bench", ["python -m bench"]),
}


def run(program, *arguments):
    if status := subprocess.call([PROGRAMS / program, *arguments], cwd=ROOT):
        sys.exit(status)


def install(extra):
    """Install the project with this extra, unless the same requirements are there already."""
    requirements, installed = (ROOT / "pyproject.toml").read_bytes(), ENVIRONMENT / f"{extra}.toml"
    if installed.exists() and installed.read_bytes() == requirements:
        return
    print(f"Installing jaxfound[{extra}] in {ENVIRONMENT.name} ...", flush=True)
    venv.create(ENVIRONMENT, with_pip=True, symlinks=os.name != "nt")
    run("python", "-m", "pip", "install", "--quiet", "--editable", f".[{extra}]")
    if extra == "bench":  # this peer is pure Python, but its metadata stop at Python 3.14
        run(
            "python",
            "-m",
            "pip",
            "install",
            "--quiet",
            "--ignore-requires-python",
            "--no-deps",
            "cvmatrix",
        )
    installed.write_bytes(requirements)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    request = parser.parse_args()
    if sys.version_info < (3, 15):
        parser.error("jaxfound requires Python 3.15 or later; run this with python3.15.")
    extra, commands = TASKS[request.task]
    install(extra)
    for command in commands:
        run(*command.split(), *request.arguments)
