import pytest
import torch
import torch.distributed as dist
from torch.nn import functional as F
from torch.testing import assert_close

from equipart.assign import Codes, hard_assignment_loss, sinkhorn_potentials, swapped_prediction_loss
from equipart.errors import InputError


def leaves(views, rows, clusters=7, seed=0):
    generator = torch.Generator().manual_seed(seed)
    vectors = [
        torch.randn(*shape, 5, dtype=torch.float64, generator=generator) for shape in [(views, rows), (clusters,)]
    ]
    return [F.normalize(part, dim=-1).requires_grad_() for part in vectors]


def balanced(embeddings, prototypes):
    return Codes(embeddings, prototypes, sinkhorn_potentials(embeddings, prototypes, 0.05), 0.05)


def assert_same_with_gradients(found, expected, inputs):
    weights = torch.linspace(-1, 2, len(found), dtype=torch.float64)
    assert_close(found, expected)
    assert_close(torch.autograd.grad(found, inputs, weights), torch.autograd.grad(expected, inputs, weights))


@pytest.mark.parametrize(("views", "targets"), [(2, 1), (2, 2), (5, 2), (4, 3)])
@pytest.mark.parametrize("teacher", [False, True])
def test_swapped_loss_is_the_mean_over_pairs(views, targets, teacher):
    students, prototypes = leaves(views, 6)
    codes = balanced(*leaves(targets, 6, seed=1)) if teacher else balanced(students[:targets], prototypes)
    pairs = [
        F.cross_entropy(student @ prototypes.T / 0.1, target, reduction="none")
        for t, target in enumerate(codes.dense())
        for s, student in enumerate(students)
        if s != t
    ]
    loss = swapped_prediction_loss(students, prototypes, codes, 0.1)
    assert_same_with_gradients(loss, torch.stack(pairs).mean(0), (students, prototypes))


def test_hard_loss_is_the_mean_over_views_and_ignores_minus_one():
    students, prototypes = leaves(3, 6)
    labels = torch.tensor([0, -1, 6, 2, 2, -1])
    views = [F.cross_entropy(view @ prototypes.T / 0.1, labels, ignore_index=-1, reduction="none") for view in students]
    loss = hard_assignment_loss(students, prototypes, labels, 0.1)
    assert_same_with_gradients(loss, torch.stack(views).mean(0), (students, prototypes))


def test_no_rows_still_give_zero_gradients():
    students, prototypes = leaves(3, 0)
    for loss in (
        swapped_prediction_loss(students, prototypes, balanced(students[:2], prototypes), 0.1),
        hard_assignment_loss(students, prototypes, torch.zeros(0, dtype=torch.long), 0.1),
    ):
        gradients = torch.autograd.grad(loss.sum(), (students, prototypes))
        assert_close(gradients, (torch.zeros_like(students), torch.zeros_like(prototypes)))


def test_gradients_of_shards_add_up_to_one_process(ranks):
    def gradient(sizes):
        students, prototypes = leaves(3, 4)
        local = students.split(sizes, 1)[dist.get_rank()] if sizes else students
        loss = swapped_prediction_loss(local, prototypes, balanced(local[:2], prototypes), 0.1, global_rows=4)
        return torch.autograd.grad(loss.sum(), prototypes)[0]

    assert_close(sum(ranks(3).run(gradient, (3, 1, 0))), gradient(None), atol=1e-10, rtol=0)


def test_mismatched_arguments_are_named():
    students, prototypes = leaves(2, 6)
    with pytest.raises(InputError, match="two or more student views"):
        swapped_prediction_loss(students[:1], prototypes, balanced(students[:1], prototypes), 0.1)
    with pytest.raises(InputError, match=r"must have shapes \[\[2, 6, 5\]"):
        swapped_prediction_loss(students, prototypes, balanced(students[:, :1], prototypes), 0.1)
    with pytest.raises(InputError, match="temperature must be positive"):
        hard_assignment_loss(students, prototypes, torch.zeros(6, dtype=torch.long), 0)
    with pytest.raises(InputError, match=r"labels must have shape \[6\]"):
        hard_assignment_loss(students, prototypes, torch.zeros(1, dtype=torch.long), 0.1)
