"""The checkpoint that `rescale` saves after each round."""

from pathlib import Path
from typing import NamedTuple, Self

import torch
from torch import Tensor

from evenhand.mitigations.rescale.objective import QuadraticModel
from evenhand.mitigations.rescale.search_space import SearchSpace
from evenhand.mitigations.rescale.solver import SolverState
from evenhand.mitigations.rescale.subspace import BiasSubspace
from evenhand.mitigations.tensor_files import load_checkpoint, save_tensors


class Checkpoint(NamedTuple):
    """Everything that is expensive to recompute. `token_ids` [text, position] is the calibration text."""

    token_ids: Tensor
    space: SearchSpace
    state: SolverState

    def save(self, path: Path) -> None:
        space, state = self.space, self.state
        tensors = {
            "token_ids": self.token_ids,
            "neuron_ids": space.neuron_ids,
            "fisher_matrix": space.fisher_matrix,
            "deltas": state.deltas,
            "support": state.support,
            "scalars": torch.tensor([state.round_count, state.kl_weight, state.kl_correction], dtype=torch.float64),
        }
        save_tensors(tensors | space.subspace._asdict() | state.quadratic_model._asdict(), path)

    @classmethod
    def load(cls, path: Path) -> Self | None:
        """Return None if `path` is missing or corrupt."""
        if not (tensors := load_checkpoint(path)):
            return None
        subspace = BiasSubspace(*(tensors[name] for name in BiasSubspace._fields))
        quadratic_model = QuadraticModel(*(tensors[name] for name in QuadraticModel._fields))
        round_count, kl_weight, kl_correction = tensors["scalars"].tolist()
        return cls(
            tensors["token_ids"],
            SearchSpace(subspace, tensors["neuron_ids"], tensors["fisher_matrix"]),
            SolverState(
                int(round_count), quadratic_model, tensors["deltas"], tensors["support"], kl_weight, kl_correction
            ),
        )
