"""Inverses and solves by each route, and what becomes of a singular matrix."""

import pytest
import torch
from torch.export import Dim

from helpers import ROUTES, check, check_compiled, refusal

SINGULAR = torch.tensor([[[0.0, 2], [1, 0]], [[1, 2], [2, 4]], [[0, 1], [0, 3]]])


def geometry(a, b):
    gram = a @ a.mT + torch.eye(a.shape[-1])
    factor = torch.linalg.cholesky(gram)
    solved = torch.linalg.solve(a, b), torch.linalg.solve_triangular(factor, b, upper=False)
    inverses = a.inverse(), factor.cholesky_inverse(), factor.mT.cholesky_inverse(upper=True)
    return *inverses, *solved, torch.linalg.det(a), *torch.linalg.slogdet(a)


def operands(batch, size=4):
    """With a small diagonal, so that they need pivoting."""
    a = torch.eye(size).roll(1, 0) * 3 + torch.rand(batch, size, size) * (1 - torch.eye(size))
    return a, torch.randn(batch, size, 2)


@pytest.mark.parametrize("route", ROUTES[:2])
def test_batches_of_any_size(route):
    shapes = [{0: (batch := Dim("batch", max=9))}, {0: batch}]
    check(geometry, operands(3), operands(9), operands(1), route=route, dynamic_shapes=shapes)


def test_torch_compile_takes_them():
    check_compiled(geometry, operands(3))


@pytest.mark.parametrize("route", ROUTES[:2])
def test_a_singular_matrix_is_an_error_and_the_model_goes_on(route, capfd):
    fine = SINGULAR + 5 * torch.eye(2)
    lowered = check(lambda a: torch.linalg.inv(a), (fine,), route=route)
    with refusal(route, "a matrix is singular", capfd):
        lowered(SINGULAR)
    if route == "compile":
        torch.testing.assert_close(lowered(fine)[0], fine.inverse())


def test_torch_compile_reports_a_singular_matrix():
    torch._dynamo.reset()
    with pytest.raises(RuntimeError, match="a matrix is singular"):
        torch.compile(lambda a: torch.linalg.inv(a), backend="lanewise")(SINGULAR)


def test_the_ex_forms_say_where_they_failed():
    def forward(a):
        linalg = torch.linalg
        infos = linalg.inv_ex(a), linalg.solve_ex(a, a[:, 0]), linalg.cholesky_ex(a)
        return *(result.info for result in infos), linalg.det(a), *linalg.slogdet(a)

    check(forward, (SINGULAR,))


def test_cholesky_needs_a_definite_matrix(capfd):
    lowered = check(lambda a: torch.linalg.cholesky(a), (torch.eye(2),))
    with refusal("compile", "not positive definite", capfd):
        lowered(SINGULAR[1])
