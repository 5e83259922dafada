"""Current model families, as they are published. `-m "" -k gemma3` runs one model's row of the matrix."""

import pytest

from docs.write_models import PAGE, page
from tests.support.matrix import CELLS, CHECKS, Matrix, recorded_results

IN_CI = {("gemma3", "full"), ("qwen3_5_moe", "qlora")}
REGENERATE = "run: python -m docs.write_models"


def cells():
    for cell in CELLS:
        is_in_ci = (cell.model, cell.method) in IN_CI and cell.check in CHECKS
        yield pytest.param(cell, marks=() if is_in_ci else pytest.mark.slow, id=cell.id)


@pytest.fixture(scope="module")
def matrix(request, tmp_path_factory):
    items = [item for item in request.session.items if getattr(item, "function", None) is test_published_model]
    return Matrix(tmp_path_factory.mktemp("published"), [item.callspec.params["cell"] for item in items])


@pytest.mark.parametrize("cell", list(cells()))
def test_published_model(matrix, cell):
    assert matrix.result(cell) == recorded_results()[cell.id], REGENERATE


def test_the_page_of_models_shows_a_result_for_every_cell():
    assert recorded_results().keys() == {cell.id for cell in CELLS}, REGENERATE
    assert PAGE.read_text() == page(recorded_results()), REGENERATE
