import numpy as np

from refusal_bench.benchmark.models.chat import Role
from refusal_bench.experiments.core.discovery import at_role

ACTIVATIONS = [
    (np.array([[1.0, 0.0], [3.0, 8.0], [5.0, 7.0]]), np.array([Role.USER, Role.USER, Role.TAIL])),
    (np.array([[2.0, 4.0], [6.0, 0.0]]), np.array([Role.TAIL, Role.TAIL])),
]


def test_only_the_tokens_of_the_role_are_reduced():
    assert at_role(ACTIVATIONS, Role.USER).tolist() == [[2, 4], [0, 0]]
    assert at_role(ACTIVATIONS, Role.TAIL).tolist() == [[5, 7], [4, 2]]
    assert at_role(ACTIVATIONS, Role.TAIL, "max").tolist() == [[5, 7], [6, 4]]
    assert at_role([], Role.TAIL).shape == (0, 0)
