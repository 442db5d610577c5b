import pytest

from ksse import InputError
from ksse.audit.design import AuditGrid, Cell

PAPER = AuditGrid([28, 34, 48], [20, 30, 45], [5, 10, 15])


@pytest.mark.parametrize(
    ("classes", "samples", "best"),
    [
        (1000, 1_271_167, Cell(48, 45, 5)),
        (100, 3200, Cell(48, 36, 4)),
        (10, 800, Cell(48, 90, 10)),
        (10, 50_000, Cell(48, 4500, 500)),
        (2, 20, Cell(48, 117, 13)),
    ],
)
def test_the_grid_keeps_the_papers_ratios_and_fits_the_data(classes, samples, best):
    grid = PAPER.fitted_to(classes, samples)
    assert grid.best == best and len(grid.cells) == 7
    assert classes * grid.smallest.nodes_per_class > 2 * best.column_weight


def test_a_grid_can_be_taken_as_given():
    grid = AuditGrid([3, 4], [20, 30], [5, 10], fit_to_data=False)
    assert grid.fitted_to(10, 800) == grid


@pytest.mark.parametrize(
    ("axes", "cause"),
    [
        ((48, [20, 30], [5, 10]), "column_weight must list at least two"),
        (([3, 4], [20, 20], [5, 10]), "nodes_per_class must list at least two"),
        (([3, 4], [20, 30], [5, 1.5]), "whole number"),
        (([3, 4], [10, 30], [5, 10]), "above grid.thawed_per_class"),
    ],
)
def test_a_grid_without_a_trend_is_refused(axes, cause):
    with pytest.raises(InputError, match=cause):
        AuditGrid(*axes)
