"""What is saved comes back exactly, now and in later releases."""

import dataclasses
import json
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

import jaxfound as jf
from jaxfound import _storage
from tests.reference import make_data

SAMPLES, KEY = Path(__file__).parent / "format1", jax.random.key(0)
ROWS = np.arange(24)
X = pd.DataFrame({"<b>": np.sin(ROWS), 7: np.cos(ROWS**2), ("é", 1.5): ROWS % 5})
Y = pd.DataFrame({"up": np.sin(ROWS) + np.cos(3 * ROWS), "down": np.sin(ROWS**3)})
RESULTS = {
    "model": lambda: jf.ridge(X.astype("f4"), Y.astype("f4"), 1),
    "path": lambda: jf.ridge_path(X, Y.up, [1, 2]),
    "cv": lambda: jf.ridge_cv(X, Y, per_target=True, scoring="r2", return_predictions=True),
    "polynomial": lambda: jf.polynomial_ridge_cv(X, Y.up, [1, 2]),
    "learner": lambda: jf.cross_validate(jf.ridge, X, Y.up, {"alpha": [1.0, 2.0]}),
    "moments": lambda: jf.moments(X, Y, fold=np.where(ROWS % 3, "a", "b")),
    "banded": lambda: jf.banded_ridge_cv(X, Y, ["a", "a", "b"], [1], candidates=3, per_target=True),
    "factored": lambda: jf.LinearModel(jf.Factored(X.to_numpy(), np.eye(3)), np.ones(3)),
    "nested": lambda: jf.nested_cv(X, Y),
    "huber": lambda: jf.huber_regression(X, Y.up),
    "descent": lambda: jf.gradient_descent(X, Y.up, return_iterates=True),
    "inference": lambda: jf.inference(X, Y.up, groups=ROWS // 3),
    "diagnosis": lambda: jf.diagnose(X),
    "bootstrap": lambda: jf.bootstrap(X, Y.up, [1], key=KEY, rounds=3),
    "bias_variance": lambda: jf.bias_variance(X, Y.up, X, Y.up, [1], key=KEY, rounds=3),
    "curve": lambda: jf.learning_curve(X, Y.up, 1),
    "risk": lambda: jf.ridge_risk(X, Y.up, [1], noise_std=1),
    "search": lambda: jf.grid_search(lambda p: p["a"] ** 2, {"a": [1.0, -0.5]}),
    "minimize": lambda: jf.minimize(lambda p: (p[0] - 1) ** 2, [0.0]),
    "standardizer": lambda: jf.features.standardizer(X),
    "radial": lambda: jf.features.radial(X, 3),
    "fourier": lambda: jf.features.random_fourier(X, 3, key=KEY),
}


@pytest.mark.parametrize("name", RESULTS)
def test_results_come_back_exactly_from_a_new_file_and_from_format_1(tmp_path, name):
    result = RESULTS[name]()
    jf.save(tmp_path / "file", result)
    assert [path.name for path in tmp_path.iterdir()] == ["file"]
    for path, tolerance in (tmp_path / "file", 0), (SAMPLES / f"{name}.npz", 1e-5):
        loaded = jf.load(path)
        assert jax.tree.structure(loaded) == jax.tree.structure(result)
        for actual, expected in zip(jax.tree.leaves(loaded), jax.tree.leaves(result), strict=True):
            assert (type(actual), actual.dtype, actual.shape) == (
                type(expected),
                expected.dtype,
                expected.shape,
            )
            if name != "inference" or not tolerance:  # its eigenvectors may have either sign
                np.testing.assert_allclose(actual, expected, tolerance, tolerance)
        if name == "inference":
            np.testing.assert_allclose(loaded.mean_interval(X), result.mean_interval(X))


@pytest.fixture
def saved(rng, tmp_path):
    jf.save(path := tmp_path / "fit.npz", jf.ridge_cv(*make_data(rng, 30, 3)))
    return path


def test_jax_arrays_load_as_numpy(rng, saved):
    fit = jf.ridge(*jax.device_put(make_data(rng, 30, 3)), 1)
    jf.save(saved, fit)
    assert type(jf.load(saved).coef) is np.ndarray
    assert (jf.load(saved).coef == fit.coef).all()


def test_damage_never_gives_another_result(rng, saved):
    whole, expected = saved.read_bytes(), jax.tree.leaves(jf.load(saved))
    refused = 0
    for position in rng.integers(0, len(whole), 200):
        saved.write_bytes(whole[:position] + bytes([whole[position] ^ 4]) + whole[position + 1 :])
        try:
            actual = jax.tree.leaves(jf.load(saved))
        except jf.InputError:
            refused += 1
        else:
            assert all((a == b).all() for a, b in zip(actual, expected, strict=True))
    assert refused > 100
    for length in 0, 100, len(whole) - 1:
        saved.write_bytes(whole[:length])
        with pytest.raises(jf.InputError, match="is damaged"):
            jf.load(saved)


def test_foreign_newer_and_pickled_files_are_refused(saved):
    entries = dict(np.load(saved))
    for changed, message in [
        ({"coef": np.ones(3)}, "did not write"),
        ({"jaxfound": np.bytes_(json.dumps({"format": 2}))}, "upgrade jaxfound"),
        (entries | {"0": np.array([print], object)}, "damaged"),
    ]:
        np.savez(saved, **changed)
        with pytest.raises(jf.InputError, match=message):
            jf.load(saved)


def test_a_failed_save_leaves_the_old_file(saved, monkeypatch):
    before, fit = saved.read_bytes(), jf.load(saved)
    for value in np.ones(3), dataclasses.replace(fit, feature_names=(pd.Timestamp(0), 1, 2)):
        with pytest.raises(jf.InputError, match="cannot be saved"):
            jf.save(saved, value)

    def fill_the_disk(file, **_):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(_storage.np, "savez", fill_the_disk)
    with pytest.raises(OSError, match=r"No space.*fit\.npz"):
        jf.save(saved, fit)
    assert list(saved.parent.iterdir()) == [saved]
    assert saved.read_bytes() == before


def test_damage_to_the_header_of_a_long_array(rng, saved):
    jf.save(saved, jf.LinearModel(rng.normal(size=2000), np.zeros(())))
    saved.write_bytes(saved.read_bytes().replace(b"(2000,)", b"(1000,)"))
    with pytest.raises(jf.InputError, match="is damaged"):
        jf.load(saved)


def test_every_field_of_a_stored_class_has_a_key():
    for schema in _storage._SCHEMAS.values():
        names = getattr(schema.cls, "_fields", None) or schema.cls.__dataclass_fields__
        assert set(schema.fields.values()) == set(names) - {"_unbatched_ndim"}, schema.cls


def test_files_do_not_depend_on_class_or_field_names(tmp_path, monkeypatch):
    @dataclasses.dataclass
    class Renamed:
        slopes: np.ndarray
        intercept: np.ndarray
        feature_names: tuple
        target_names: tuple

    expected = jf.load(SAMPLES / "model.npz")
    schema = _storage._SCHEMAS["LinearModel"]._replace(cls=Renamed, renamed={"coef": "slopes"})
    with monkeypatch.context() as patch:
        patch.setitem(_storage._SCHEMAS, "LinearModel", schema)
        patch.setitem(_storage._TAGS, Renamed, "LinearModel")
        renamed = jf.load(SAMPLES / "model.npz")
        jf.save(tmp_path / "file", renamed)
    np.testing.assert_array_equal(renamed.slopes, expected.coef)
    np.testing.assert_array_equal(jf.load(tmp_path / "file").coef, expected.coef)
