import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfound as jf
from tests.reference import assert_close


def test_textbook_values():
    X, y = np.zeros((4, 1)), [1, 2, 3, 4]

    def squares(level):
        return 8 * jf.losses.mse(jf.LinearModel(np.zeros(1), level), X, y)

    result = jf.grid_search(squares, range(1, 6), return_surface=True)
    assert result.surface.tolist() == [14, 6, 6, 14, 30]
    assert (result.params, result.loss) == (2, 6)

    X, y = np.zeros((5, 1)), [1, 2, 3, 4, 20]
    for loss, expected in (jf.losses.mse, 6), (jf.losses.mae, 3):
        best = jf.grid_search(lambda b: loss(jf.LinearModel([0], b), X, y), np.arange(21))  # noqa: B023
        assert best.params == expected


def test_a_list_of_axes_gives_vectors():
    X, y, axis = np.array([[-1], [1], [-1]]), [2, -1, 1.5], np.arange(-2, 2, 1 / 64)
    result = jf.grid_search(
        lambda b: jf.losses.mse(jf.LinearModel(b[1:], b[0]), X, y), [axis, axis]
    )
    assert result.params.tolist() == [0.375, -1.375] == axis[result.index].tolist()
    assert result.surface is None


def test_a_surface_of_several_batches_keeps_the_order_of_a_dict(rng):
    z, a = rng.normal(size=301), rng.normal(size=107)
    result = jf.grid_search(
        lambda p: jnp.sin(p["z"]) * p["a"], {"z": z, "a": a}, return_surface=True
    )
    expected = np.outer(np.sin(z), a)
    assert_close(result.surface, expected, 1e-15)
    i, j = np.unravel_index(expected.argmin(), expected.shape)
    assert result.params == {"z": z[i], "a": a[j]}


def test_nan_never_wins():
    assert jf.grid_search(jnp.sqrt, np.arange(-40_000, 3)).params == 0
    assert jf.grid_search(lambda x: x, [np.nan, np.inf]).params == np.inf
    with pytest.raises(jf.NumericalError, match="NaN at every point"):
        jf.grid_search(jnp.sqrt, [-1, -2])
    sweep = jax.vmap(lambda c: jf.grid_search(lambda x: jnp.sqrt(c - x), [1, 2]))(jnp.array([0, 5]))
    assert sweep.status.tolist() == [jf.Status.FAILED, jf.Status.OK]


def test_memory_does_not_grow_with_the_grid():
    def working_bytes(points):
        def search(y, axis):
            return jf.grid_search(lambda b: jnp.sort(abs(y - b[0] * b[1]))[9], [axis, axis]).loss

        compiled = jax.jit(search).lower(jnp.ones(50_000), jnp.ones(points)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert working_bytes(1000) < 1.2 * working_bytes(30) < 10**8


@pytest.mark.parametrize(
    ("objective", "grid", "message"),
    [
        (jnp.sum, [range(100)] * 10, "100,000,000,000,000,000,000 points"),
        (lambda p: (jnp.ones(10**7) - p[0]).sum(), [range(1000)] * 3, "1,000,000,000 points"),
        (jnp.sum, [[1], []], "flat list"),
        (jnp.sum, {}, "flat list"),
        (jnp.sum, 5, "list of axes"),
        (jnp.square, [[1], [2]], "one number"),
    ],
)
def test_refusals(objective, grid, message):
    with pytest.raises(jf.InputError, match=message):
        jf.grid_search(objective, grid)
