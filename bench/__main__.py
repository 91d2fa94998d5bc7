"""Time jaxfound beside its peers: `python -m bench [workload ...]`."""

import argparse
import importlib.metadata
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

import numpy as np

from bench import measure, survey
from bench.checks import CHECKS, rows_of
from bench.workloads import WORKLOADS


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def disagreement(job, ours, theirs):
    """The largest relative difference of the answers, and whether that is only rounding."""
    if job.higher_is_better:
        return ours.error - theirs.error, ours.error >= theirs.error
    if job.loss is not None:
        gap = abs(ours.error / theirs.error - 1).max()
        return gap, gap < job.loss_tolerance
    gaps = np.atleast_1d(
        np.linalg.norm(ours.coef - theirs.coef, axis=0) / np.linalg.norm(ours.coef, axis=0)
    )
    tolerance = 1e-6 if job.dtype == "float64" else 1e-2
    if job.targets:
        # Where two alphas tie to float32 rounding, either choice is right.
        best, second = np.sort(ours.error, axis=0)[:2]
        gaps = gaps[second - best > 1e-4 * best]
    if theirs.error is not None:
        gaps = np.r_[gaps, abs(ours.error / theirs.error - 1)]
    return gaps.max(), gaps.max() < tolerance


def show(*cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def figures(timing):
    return (
        f"{timing.warm * 1e3:,.2f}",
        f"{timing.first * 1e3:,.0f}",
        f"{timing.peak_bytes / 1e6:,.0f}",
    )


def verdict(ratio, goal, label):
    return "" if goal is None else f"{goal}×{label}" + ("" if ratio >= goal else " missed")


def compare(name):
    """Print a workload's rows, and return whether the answers agree."""
    job, agree = WORKLOADS[name], True
    ours = in_new_process(measure.run_contestant, name, "jaxfound")
    show(name, "jaxfound", *figures(ours), "", "", "")
    for peer in list(job.contestants)[1:]:
        try:
            theirs = in_new_process(measure.run_contestant, name, peer)
        except ModuleNotFoundError as error:
            show("", peer, f"skipped: {error.name} is not installed", *[""] * 5)
            continue
        ratio, gap = theirs.warm / ours.warm, ""
        speed_up = f"{ratio:.1f}×"
        if theirs.coef is not None or theirs.error is not None:
            size, same = disagreement(job, ours, theirs)
            gap, speed_up, agree = (
                f"{size:.0e}",
                speed_up if same else "ANSWERS DIFFER",
                agree and same,
            )
        goals = verdict(ratio, job.goals.get(peer), "")
        goals += verdict(theirs.first / ours.first, job.first_call_goals.get(peer), " first call")
        show("", peer, *figures(theirs), speed_up, goals, gap)
    return agree


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    everything = [*WORKLOADS, "limits", *CHECKS, "survey"]
    parser.add_argument("names", nargs="*", default=everything, help=", ".join(everything))
    parser.add_argument("--seed", type=int, default=0, help="draws the shapes of the survey")
    parser.add_argument("--only", default="", help="survey only the jobs that match this pattern")
    names = (request := parser.parse_args()).names
    if unknown := set(names) - set(everything):
        parser.error(f"unknown workloads {sorted(unknown)}; choose from {everything}")

    packages = "jax", "numpy", "scikit-learn", "himalaya", "cvmatrix", "statsmodels", "mlxtend"
    print(", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages), end="\n\n")
    if set(names) & set(WORKLOADS):
        show(
            "workload",
            "library",
            "warm ms",
            "first ms",
            "peak MB",
            "speed-up",
            "goal",
            "difference",
        )
        show(*["---"] * 8)
    agreements = [compare(name) for name in names if name in WORKLOADS]
    if "limits" in names:
        print()
        show("workload", "working memory / X (goal < 0.25)", "time for 10× the rows (goal ≤ 11×)")
        show(*["---"] * 3)
        for name in "tall", "loo", "ridge":
            share = in_new_process(measure.working_memory, name)
            growth = in_new_process(measure.cost_of_ten_times_the_rows, name)
            show(name, f"{share:.2f}", f"{growth:.1f}×")
    if checks := [name for name in names if name in CHECKS]:
        print()
        show("check", "measured", "goal")
        show(*["---"] * 3)
        for check in checks:
            for row in in_new_process(rows_of, check):
                show(*row)
    if "survey" in names:
        print()
        show("shape", "job", "first ms", "warm ms", "best peer ms", "speed-up")
        show(*["---"] * 6)
        for shape, job, *times in survey.survey(request.seed, request.only):
            show(shape, job, *(f"{1e3 * t:,.2f}" for t in times), f"{times[2] / times[1]:.1f}×")
    sys.exit(0 if all(agreements) else "Some answers differ, so their times do not count.")


if __name__ == "__main__":
    main()
