"""The fitted model."""

from __future__ import annotations

from collections.abc import Hashable

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jaxfound._backend.arrays import are_finite, get_namespace, matmul
from jaxfound._backend.types import Array, MatrixLike, Names
from jaxfound._backend.values import if_concrete
from jaxfound._data.blockwise import Matrix, multiply_rows
from jaxfound._data.factored import Factored
from jaxfound._data.frames import get_column_names
from jaxfound._data.results import Role, field, record, static
from jaxfound._data.validation import as_fitted_features, as_numbers, format_names, require_finite
from jaxfound._errors import InputError, Status


class _Rank(int):
    """A number of axes that does not make two pytree structures differ."""

    def __eq__(self, other: object) -> bool:
        return True

    def __hash__(self) -> int:
        return 0


@record
class LinearModel:
    """The model `X @ coef + intercept`: an immutable pytree, so `jax.grad` can take it.

    Attributes:
        coef: Shape (D,), or (D, T) for T targets. `Factored` if that is huge.
        intercept: Shape (), or (T,).
        feature_names: The columns of the data frame it was fitted on, if it was.
        target_names: The same for y.
    """

    coef: Float[Array, "D *T"] = field(Role.COEF | Role.FINITE)
    intercept: Float[Array, "*T"] = field(Role.INTERCEPT | Role.Y_LEVEL | Role.FINITE)
    feature_names: Names = static(default=None, kw_only=True)
    target_names: Names = static(default=None, kw_only=True)
    _unbatched_ndim: int = static(default=3, kw_only=True)
    """The fewest axes that `coef` has had. One more shows a batch that came out of `vmap`."""

    def __post_init__(self) -> None:
        ndim = getattr(self.coef, "ndim", 0) or self._unbatched_ndim
        object.__setattr__(self, "_unbatched_ndim", _Rank(min(ndim, self._unbatched_ndim)))

    @property
    def named_coef(self) -> dict[Hashable, Array]:
        """The coefficients by column name, or by x0, x1, ... if the columns have none."""
        names = self.feature_names or format_names(None, len(self._by_column))
        if len(set(names)) < len(names):
            raise InputError("Some columns share a name; pair feature_names with coef instead.")
        return dict(zip(names, self._by_column, strict=True))

    @property
    def _by_column(self) -> Array:
        return self.coef

    def predict(self, X: MatrixLike) -> Float[Array, "N *T"]:
        """Predictions for the rows of `X`. A data frame's columns are matched by name."""
        if isinstance(self.coef, Factored):
            return matmul(self._multiply(X, self.coef.left), self.coef.right) + self.intercept
        coef = as_numbers(self.coef, "coef")
        self._require_unbatched()
        if coef.ndim not in (1, 2) or np.shape(self.intercept) not in ((), (1,), coef.shape[1:]):
            raise InputError(
                f"coef has shape {coef.shape} and intercept {np.shape(self.intercept)}; "
                "they must be (D,) and (), or (D, T) and (T,). A batch of models from vmap "
                "predicts through vmap too."
            )
        if not jnp.issubdtype(coef.dtype, jnp.floating):  # integer products would wrap around
            coef = coef.astype(float)
        elif coef.dtype.itemsize < 4:
            coef = coef.astype("float32")
        return self._multiply(X, coef) + self.intercept

    def _require_unbatched(self) -> None:
        """Refuse a batch of models whose shapes would pass for those of one model."""
        shape = np.shape(self.coef)
        if len(shape) > self._unbatched_ndim and np.shape(self.intercept) == shape[:-1]:
            raise InputError(
                f"coef has shape {shape}, with a batch axis from vmap; call predict under vmap, "
                "as in jax.vmap(lambda model: model.predict(X))(models)."
            )

    def _multiply(self, X: MatrixLike, coef: Array) -> Array:
        features = self.features(X, len(coef))
        with np.errstate(invalid="ignore"):
            product = multiply_rows(features, coef)
        if get_column_names(X) is not None and if_concrete(
            lambda values: not are_finite(values), product
        ):
            require_finite(features, "X", self.feature_names or get_column_names(X))
        return product

    def features(self, X: MatrixLike, count: int) -> Matrix:
        """Return `X` as a matrix of `count` columns, in the order of the coefficients."""
        return as_fitted_features(X, self.feature_names, count)

    @property
    def status(self) -> Int[Array, "*T"]:
        """A `Status` for each intercept.

        It is derived, not stored, so that every leaf of the model stays differentiable.
        """
        xp = get_namespace(self.intercept)
        return xp.where(xp.isfinite(self.intercept), Status.OK.value, Status.FAILED.value)
