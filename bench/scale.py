"""Jobs that test memory: a stream larger than the machine, and a whole encoding model."""

import sys

import numpy as np

from bench import measure

STREAM_ROWS, BATCH_ROWS, COLUMNS = 50_000_000, 200_000, 100


def peak_so_far():
    """The most memory that this process has held. Sampling it would slow the job."""
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def stream():
    """Ten folds of generated rows. The time that the generator takes is not counted."""
    import jaxfound as jf

    rng, alphas, generating = np.random.default_rng(0), np.logspace(-2, 6, 50), 0.0
    coef = rng.normal(size=COLUMNS)

    def fill(X):
        rng.random(out=X)
        return X, np.einsum("nd,d->n", X, coef) + rng.normal(size=len(X))

    def batches():
        nonlocal generating
        buffer = np.empty((BATCH_ROWS, COLUMNS))
        for _ in range(STREAM_ROWS // BATCH_ROWS):
            seconds, batch = measure.timed(lambda: fill(buffer))
            generating += seconds
            yield batch

    def call():
        return jf.ridge_cv_from_moments(jf.stream_moments(batches(), 10, progress=False), alphas)

    (seconds, fit), peak = measure.timed(call), peak_so_far()
    assert abs(fit.coef - coef).max() < 0.01
    X, y = fill(np.empty((STREAM_ROWS // 25, COLUMNS)))
    in_memory = 25 * measure.median_time(lambda: jf.ridge_cv(X, y, alphas, cv=10))
    return [
        ("stream: peak memory", f"{peak / 1e9:.2f} GB", "under 1.5 GB"),
        ("stream: time", f"{seconds - generating:.1f} s", ""),
        (
            "stream: per row, against in memory",
            f"{(seconds - generating) / in_memory:.2f}×",
            "1.3×",
        ),
    ]


def encoding():
    """3,600 × 6,820 float32, 80,000 targets, 12 grouped folds and 20 alphas."""
    import jaxfound as jf

    rng = np.random.default_rng(0)
    X = rng.standard_normal((3600, 6820), "f4")
    Y = rng.standard_normal((3600, 80_000), "f4")
    for block in np.array_split(Y[:, :40_000], 20, axis=1):
        block += X[:, :500] @ rng.standard_normal((500, block.shape[1]), "f4") / 20
    options = {"cv": 12, "groups": np.arange(3600) // 300, "per_target": True, "progress": False}
    seconds, _ = measure.timed(lambda: jf.ridge_cv(X, Y, np.logspace(1, 8, 20), **options))
    peak = peak_so_far()
    return [
        ("encoding: peak memory, with the data", f"{peak / 1e9:.1f} GB", "under 8 GB"),
        ("encoding: time", f"{seconds:.0f} s", ""),
    ]
