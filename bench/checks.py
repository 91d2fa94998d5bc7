"""Measurements that have a goal of their own and no peer. Each gives rows of a table."""

import warnings

from bench import interfaces, scale, transforms

CHECKS = {
    "interfaces": interfaces.containers,
    "gradient": interfaces.gradient,
    "transforms": transforms.compare_with_jnp,
    "stream": scale.stream,
    "encoding": scale.encoding,
}


def rows_of(check):
    warnings.simplefilter("ignore")
    return list(CHECKS[check]())
