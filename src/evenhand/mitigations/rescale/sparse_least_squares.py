"""Minimize xᵀ gram x − 2 linear_termᵀ x over vectors x with few nonzero entries."""

import torch
from torch import Tensor


def select_forward(gram: Tensor, linear_term: Tensor, support_size: int) -> Tensor:
    """Return `support_size` indices by greedy forward selection, with an incremental Cholesky factorization."""
    residual, schur_diagonal = linear_term.clone(), gram.diag().clone()
    cholesky_rows = gram.new_zeros(support_size, len(linear_term))
    support: list[int] = []
    for step in range(support_size):
        gains = residual.square() / schur_diagonal.clamp(min=1e-20)
        gains[support] = -1
        best_index = int(gains.argmax())
        pivot = schur_diagonal[best_index].clamp(min=1e-20).sqrt()
        cholesky_rows[step] = (gram[best_index] - cholesky_rows[:step, best_index] @ cholesky_rows[:step]) / pivot
        residual -= cholesky_rows[step] * (residual[best_index] / pivot)
        schur_diagonal -= cholesky_rows[step].square()
        support.append(best_index)
    return torch.tensor(support)


def solve_within_budget(
    gram: Tensor, linear_term: Tensor, support: Tensor, cost_matrix: Tensor, max_cost: float, multipliers: Tensor
) -> tuple[Tensor, float]:
    """Return the minimizer on `support` with the penalty λ xᵀ cost_matrix x, and λ.

    λ is the first of the ascending `multipliers` for which xᵀ cost_matrix x ≤ `max_cost`, or else the last.
    """
    whitening = torch.linalg.inv(torch.linalg.cholesky(cost_matrix[support][:, support].double()))
    # Both matrices are diagonal in the generalized eigenbasis, so one division solves for all multipliers.
    eigenvalues, eigenvectors = torch.linalg.eigh(whitening @ gram[support][:, support].double() @ whitening.T)
    basis = whitening.T @ eigenvectors
    coordinates = linear_term[support].double() @ basis / (eigenvalues + multipliers[:, None])
    index = min(int((coordinates.square().sum(1) > max_cost).sum()), len(multipliers) - 1)
    solution = (basis @ coordinates[index]).float()
    return torch.zeros_like(linear_term).index_put((support,), solution), float(multipliers[index])
