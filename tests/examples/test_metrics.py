import numpy as np
import pytest

from examples import metrics as example


@pytest.fixture(scope="module")
def rows():
    return example.predictions()


@pytest.mark.parametrize("shares", [example.SHARES, [0, 0, 797], [797], [398, 399]], ids=str)
def test_every_rank_gets_the_values_of_one_process(rows, shares):
    expected = example.in_one_process(*rows)
    assert 0.9 < expected["accuracy"] < 1
    for found in example.on_ranks(*rows, shares):
        assert found.keys() == expected.keys()
        for name in "accuracy", "log loss":
            assert float(found[name]) == pytest.approx(expected[name], rel=1e-12)
        for name in "images", "confusion", "ROC area":
            np.testing.assert_array_equal(found[name], expected[name])


def test_the_script(capsys):
    example.main()
    *table, confusion = capsys.readouterr().out.splitlines()[2:]
    assert len(table) == 4
    for line in table:
        together, alone = map(float, line.split()[-2:])
        assert together == pytest.approx(alone, rel=1e-10)
    assert confusion.endswith("True")
