"""Importing is light, and the reference is complete. `.ci/installs` checks real installations."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import jaxfound as jf
import jaxfound.sklearn

ROOT = Path(__file__).parents[1]


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=ROOT)


def test_importing_loads_nothing_heavy():
    code = (
        "import sys, jax; old = set(sys.modules); import jaxfound; print(*set(sys.modules) - old)"
    )
    loaded = {name.split(".")[0] for name in python(code).stdout.split()}
    assert "jaxfound" in loaded
    assert not loaded & {"sklearn", "matplotlib", "pandas", "narwhals", "scipy", "optax", "tqdm"}


@pytest.mark.parametrize(
    ("package", "use", "extra"),
    [
        ("sklearn", "import jaxfound.sklearn", "sklearn"),
        ("matplotlib", "jf.plot.cv_curve(jf.ridge_cv([[1], [2], [4]], [1, 2, 3], cv=3))", "plot"),
    ],
)
def test_a_missing_extra_names_its_install_command(package, use, extra):
    code = f"import sys; sys.modules[{package!r}] = None; import jaxfound as jf; {use}"
    assert f'pip install "jaxfound[{extra}]"' in python(code).stderr.splitlines()[-1]


def test_the_reference_has_every_public_name_with_its_arguments():
    page = (ROOT / "docs" / "api.md").read_text("utf-8")
    listed = dict(re.findall(r"`(\w+)(\([^`]*\))?`", page)[::-1])
    for module in jf, jf.losses, jf.splits, jf.features, jf.plot, jaxfound.sklearn:
        assert set(module.__all__) <= set(listed)
        assert all(inspect.getdoc(getattr(module, name)) for name in module.__all__)
    for name, function in inspect.getmembers(jf, inspect.isfunction):
        parameters = inspect.signature(function).parameters.values()
        positional = [p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]
        assert listed[name] == f"({', '.join(positional)})"


def test_links_between_pages_lead_somewhere():
    for page in ROOT / "README.md", *ROOT.glob("docs/*.md"):
        for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
                assert anchor in [t.lower().replace(" ", "-") for t in titles], (page.name, anchor)
