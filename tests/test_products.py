import pytest
import torch

from analysis.products import row_products


@pytest.mark.parametrize("n", [65, 150])
def test_a_gram_matrix_formed_in_strips_has_the_plain_value_and_gradient(n):
    x = torch.randn(n, 4200, dtype=torch.float64, requires_grad=True)
    ours, plain, weights = row_products(x), x @ x.T, torch.randn(n, n).double()
    assert ours.grad_fn.name() != plain.grad_fn.name()
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(*(torch.autograd.grad(k, x, weights) for k in (ours, plain)))
