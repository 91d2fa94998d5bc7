import jax
import numpy as np
import pytest
from sklearn.model_selection import GroupKFold, KFold, TimeSeriesSplit

import jaxfound as jf


def listed(splits):
    return [(train.tolist(), test.tolist()) for train, test in splits]


def test_splits_in_row_order_equal_scikit_learns(rng):
    rows, groups = np.arange(45), rng.permutation(np.arange(9).repeat(np.arange(1, 10)))
    assert listed(jf.splits.kfold(45, 7)) == listed(KFold(7).split(rows))
    assert listed(jf.splits.group_kfold(groups, 4)) == listed(
        GroupKFold(4).split(rows, None, groups)
    )
    for options in {}, {"gap": 3}, {"gap": 1, "test_size": 4}:
        expected = TimeSeriesSplit(4, **options).split(rows)
        assert listed(jf.splits.forward_in_time(45, 4, **options)) == listed(expected)


def test_shuffled_folds_are_a_partition_that_the_key_decides():
    first, again, other = (listed(jf.splits.kfold(23, 4, key=jax.random.key(k))) for k in (0, 0, 1))
    assert first == again != other
    assert sorted(row for _, test in first for row in test) == list(range(23))
    assert all(sorted(train + test) == list(range(23)) for train, test in first)


def test_shuffled_groups_stay_whole(rng):
    groups = rng.choice(list("abcdefgh"), 50)
    first, other = (jf.splits.group_kfold(groups, 3, key=jax.random.key(k)) for k in (0, 1))
    assert listed(first) != listed(other)
    assert not any(set(groups[train]) & set(groups[test]) for train, test in first + other)


def test_holdout_sizes():
    assert listed(jf.splits.holdout(5, 2)) == [([0, 1, 2], [3, 4])]
    assert [len(jf.splits.holdout(100, size)[0].test) for size in (0.07, 0.071)] == [7, 8]


def test_repeated_random_splits_differ():
    splits = listed(jf.splits.repeated_random(40, 6, 0.25, key=jax.random.key(0)))
    assert len({tuple(test) for _, test in splits}) == 6
    assert all(
        len(test) == 10 and sorted(train + test) == list(range(40)) for train, test in splits
    )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: jf.splits.kfold(3, 4), "4 folds from 3 rows"),
        (lambda: jf.splits.kfold(9, 1), "at least 2"),
        (lambda: jf.splits.kfold(9, 3, key=0), "jax.random.key"),
        (lambda: jf.splits.group_kfold([0, 0, 1], 3), "3 folds from 2 groups"),
        (lambda: jf.splits.holdout(9, 1.0), "both training and test rows"),
        (lambda: jf.splits.forward_in_time(9, 2, gap=3), "no training rows"),
        (lambda: jf.splits.repeated_random(9, key=0), "jax.random.key"),
    ],
)
def test_impossible_splits(make, message):
    with pytest.raises(jf.InputError, match=message):
        make()
