"""One of the two processes of `test_two_processes`. Each holds half of the rows, on two devices."""

import sys

import jax
import numpy as np

import jaxfound as jf
from tests import reference

address, number = sys.argv[1], int(sys.argv[2])
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_enable_x64", True)
jax.distributed.initialize(
    address, 2, number, coordinator_bind_address=address, cluster_detection_method="deactivate"
)
rng, fold = np.random.default_rng(0), np.arange(80) // 7 % 3
(X, y), w = reference.make_data(rng, 80, 3), rng.uniform(1, 2, 80)
rows = jax.NamedSharding(jax.make_mesh((4,), ("rows",)), jax.P("rows"))
own = slice(40 * number, 40 * number + 40)
Xs, ys, ws, folds = (jax.make_array_from_process_local_data(rows, a[own]) for a in (X, y, w, fold))

error = reference.cv_errors(X, y, [2], reference.folds_of(fold), w)[0]
for fit in (
    jf.ridge_cv(Xs, ys, [2], cv=folds, sample_weight=ws),
    jf.ridge_cv_from_moments(jf.moments(Xs, ys, fold=folds, sample_weight=ws), [2]),
):
    reference.assert_close(fit.error, error, 1e-10)
    reference.assert_close(fit.coef, reference.ridge(X, y, 2, w)[0], 1e-10)
reference.assert_close(jf.ridge(Xs, ys, 0).coef, reference.ridge(X, y, 0)[0], 1e-10)
print("agrees")
jax.distributed.shutdown()
