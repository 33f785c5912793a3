"""Small samples that stand for a product of settings."""

from itertools import combinations, product


def covering(**choices):
    """Rows of one value per keyword, in which any two values of different keywords meet at least once.

        @pytest.mark.parametrize("world, precision, stage", covering(world=[1, 2], precision=DTYPES, stage=STAGES))

    The rows depend only on the number of values of each keyword. It searches the whole product, so keep that
    to some thousands of rows.
    """
    values = [list(each) for each in choices.values()]
    if len(values) < 3:
        return list(product(*values))
    pairs = {row: set(combinations(enumerate(row), 2)) for row in product(*(range(len(each)) for each in values))}
    missing, rows = set().union(*pairs.values()), []
    while missing:
        # Ties go to the rows of a Latin square, which for three keywords is the smallest answer.
        best = max(pairs, key=lambda row: (len(pairs[row] & missing), sum(row) % max(map(len, values)) == 0))
        missing -= pairs[best]
        rows.append(best)
    return [tuple(each[index] for each, index in zip(values, row)) for row in sorted(rows)]


def cases(**choices):
    """The rows of `covering`, as dicts."""
    return [dict(zip(choices, row)) for row in covering(**choices)]
