"""A covering sample misses no pair of values, and is much smaller than the product."""

from itertools import combinations, product

import pytest
from sampling import covering


@pytest.mark.parametrize(
    ("sizes", "most"), [((3,), 3), ((2, 3), 6), ((3, 3, 3), 9), ((3, 3, 3, 2), 11), ((4, 1, 2, 3, 2), 14)], ids=str
)
def test_any_two_values_meet(sizes, most):
    choices = {f"key{at}": [f"{at}.{index}" for index in range(size)] for at, size in enumerate(sizes)}
    rows, values = covering(**choices), list(choices.values())
    assert len(rows) <= most
    assert [set(column) for column in zip(*rows)] == [set(each) for each in values]
    for first, second in combinations(range(len(sizes)), 2):
        assert {(row[first], row[second]) for row in rows} == set(product(values[first], values[second]))
