"""scikit-learn's own checks of an estimator."""

import pytest
from sklearn.utils.estimator_checks import parametrize_with_checks

from jaxfound import sklearn as ours


def cannot_hold(estimator):
    reason = "Weighted and repeated rows are shuffled differently, and stop at different points."
    checks = [f"check_sample_weight_equivalence_on_{kind}_data" for kind in ("dense", "sparse")]
    return dict.fromkeys(checks, reason) if isinstance(estimator, ours.SGDRegressor) else {}


@pytest.mark.filterwarnings("ignore::jaxfound.GridEdgeWarning")
@parametrize_with_checks(
    [getattr(ours, name)() for name in ours.__all__], expected_failed_checks=cannot_hold
)
def test_scikit_learn_accepts_it(estimator, check):
    check(estimator)
