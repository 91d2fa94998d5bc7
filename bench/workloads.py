"""The benchmark jobs: their data, contestants and goals."""

import dataclasses
from collections.abc import Callable

import numpy as np

from bench import assess, banded, exact, iterative


@dataclasses.dataclass(frozen=True)
class Workload:
    rows: int
    columns: int
    dtype: str
    contestants: dict[str, Callable]
    goals: dict[str, float]
    """How many times faster than each peer jaxfound should be."""
    first_call_goals: dict[str, float] = dataclasses.field(default_factory=dict)
    targets: int | None = None
    cv: int | str | None = None
    alphas: np.ndarray | None = None
    loss: Callable | None = None
    """For iterative jobs: how to judge an answer, since their coefficients need not agree."""
    loss_tolerance: float = 1e-4
    higher_is_better: bool = False
    """Whether the loss is a score, in which jaxfound may beat a peer by any amount."""
    own_data: Callable | None = None

    def data(self, seed=0):
        """Ten shared factors and a mean on top of independent columns; half of y is noise."""
        rng = np.random.default_rng(seed)
        if self.own_data is not None:
            return self.own_data(self, rng)
        shape = () if self.targets is None else (self.targets,)
        X = rng.standard_normal((self.rows, self.columns), self.dtype)
        loadings, means = (
            rng.normal(size=(10, self.columns)) / 10**0.5,
            rng.normal(3, 1, self.columns),
        )
        for block in np.array_split(X, 100):
            block += rng.normal(size=(len(block), 10)) @ loadings + means
        y = X @ rng.normal(size=(self.columns, *shape)).astype(self.dtype)
        return X, y / y.std(0) + rng.standard_normal(y.shape, self.dtype)


_FIFTY, _TWENTY = np.logspace(-2, 6, 50), np.logspace(0, 7, 20)
WORKLOADS = {
    "tall": Workload(
        200_000,
        200,
        "float64",
        cv=10,
        alphas=_FIFTY,
        contestants={
            "jaxfound": exact.jaxfound_cv,
            "cvmatrix + eigh": exact.cvmatrix_and_eigh,
            "X.T @ X alone": exact.gram_product,
        },
        goals={"cvmatrix + eigh": 3, "X.T @ X alone": 0.59},
    ),
    "targets": Workload(
        5_000,
        1_000,
        "float32",
        targets=5_000,
        cv=5,
        alphas=_TWENTY,
        contestants={"jaxfound": exact.jaxfound_cv, "himalaya RidgeCV": exact.himalaya_ridge},
        goals={"himalaya RidgeCV": 10},
    ),
    "wide": Workload(
        2_000,
        20_000,
        "float32",
        targets=100,
        cv=5,
        alphas=_TWENTY,
        contestants={
            "jaxfound": exact.jaxfound_cv,
            "himalaya KernelRidgeCV": exact.himalaya_kernel,
            "himalaya on torch": exact.himalaya_kernel_torch,
        },
        goals={"himalaya KernelRidgeCV": 10, "himalaya on torch": 5},
    ),
    "loo": Workload(
        200_000,
        200,
        "float64",
        cv="loo",
        alphas=_FIFTY,
        contestants={"jaxfound": exact.jaxfound_cv, "scikit-learn RidgeCV": exact.sklearn_cv},
        goals={"scikit-learn RidgeCV": 40},
    ),
    "ridge": Workload(
        1_000_000,
        100,
        "float64",
        contestants={
            "jaxfound": exact.jaxfound_ridge,
            "scikit-learn Ridge": exact.sklearn_ridge,
            "X.T @ X alone": exact.gram_product,
        },
        goals={"scikit-learn Ridge": 2},
    ),
    "least-squares": Workload(
        1_000_000,
        100,
        "float64",
        contestants={
            "jaxfound": exact.jaxfound_least_squares,
            "scikit-learn LinearRegression": exact.sklearn_least_squares,
        },
        goals={"scikit-learn LinearRegression": 12},
    ),
    "small": Workload(
        442,
        10,
        "float64",
        cv=10,
        alphas=_FIFTY,
        contestants={
            "jaxfound": exact.jaxfound_cv,
            "himalaya RidgeCV": exact.himalaya_ridge,
            "scikit-learn RidgeCV": exact.sklearn_cv,
        },
        goals={"himalaya RidgeCV": 10},
        first_call_goals={"scikit-learn RidgeCV": 2},
    ),
    "sgd": Workload(
        100_000,
        50,
        "float64",
        contestants={
            "jaxfound": iterative.jaxfound_sgd,
            "scikit-learn SGDRegressor": iterative.sklearn_sgd,
        },
        goals={"scikit-learn SGDRegressor": 2},
        loss=iterative.squared_error,
        loss_tolerance=0.05,
    ),
    "sgd-sweep": Workload(
        100_000,
        50,
        "float64",
        contestants={
            "jaxfound": iterative.jaxfound_sweep,
            "scikit-learn SGDRegressor": iterative.sklearn_sweep,
        },
        goals={"scikit-learn SGDRegressor": 15},
        loss=iterative.squared_error,
        loss_tolerance=0.05,
    ),
    "huber": Workload(
        100_000,
        50,
        "float64",
        contestants={
            "jaxfound": iterative.jaxfound_huber,
            "scikit-learn HuberRegressor": iterative.sklearn_huber,
        },
        goals={"scikit-learn HuberRegressor": 5},
        loss=iterative.huber_objective,
    ),
    "median": Workload(
        100_000,
        50,
        "float64",
        contestants={
            "jaxfound": iterative.jaxfound_median,
            "statsmodels QuantReg": iterative.statsmodels_median,
        },
        goals={"statsmodels QuantReg": 5},
        loss=iterative.absolute_error,
    ),
    "bias-variance": Workload(
        442,
        10,
        "float64",
        alphas=np.logspace(-2, 4, 20),
        contestants={"jaxfound": assess.jaxfound_bias_variance, "mlxtend": assess.mlxtend},
        goals={"mlxtend": 300},
        loss=assess.reported,
        loss_tolerance=0.05,
    ),
    "banded": Workload(
        4_000,
        300,
        "float32",
        targets=500,
        cv=5,
        alphas=np.logspace(0, 5.5, 12),
        contestants={"jaxfound": banded.jaxfound, "himalaya GroupRidgeCV": banded.himalaya},
        goals={"himalaya GroupRidgeCV": 10},
        loss=banded.r_squared,
        higher_is_better=True,
        own_data=banded.data,
    ),
    "nested": Workload(
        200_000,
        200,
        "float64",
        cv=5,
        alphas=_FIFTY,
        contestants={"jaxfound": assess.jaxfound_nested, "one ridge_cv": assess.one_ridge_cv},
        goals={"one ridge_cv": 0.5},
        loss=assess.reported,
        loss_tolerance=1e-3,
    ),
    "inference": Workload(
        200_000,
        100,
        "float64",
        contestants={"jaxfound": assess.jaxfound_inference, "statsmodels OLS": assess.statsmodels},
        goals={"statsmodels OLS": 2},
        loss=assess.reported,
        loss_tolerance=1e-8,
    ),
}
