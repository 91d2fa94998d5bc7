import os
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

# The same examples on every run; JAXFOUND_EXAMPLES=1000 searches at random, and for longer.
_examples = os.environ.get("JAXFOUND_EXAMPLES")
settings.register_profile(
    "jaxfound",
    max_examples=int(_examples or 25),
    derandomize=_examples is None,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("jaxfound")
jax.config.update("jax_num_cpu_devices", 4)
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # workers share one GPU
os.environ["MPLBACKEND"] = "agg"


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(scope="module", autouse=True)
def _forget_compiled_programs():
    """Each one holds memory mappings, of which a process may have only so many."""
    yield
    jax.clear_caches()


@pytest.fixture
def public_data():
    directory = Path(__file__).parents[2] / "shared" / "data"
    if not directory.is_dir():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{directory} is absent")
    return directory


def pytest_report_header():
    return f"jax {jax.__version__} on {jax.default_backend()}"
