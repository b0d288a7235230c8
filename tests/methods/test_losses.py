"""Each method's loss against its description, written out densely."""

import pytest
import torch
from torch.nn import functional as F

from equipart.methods import DINO, Batch, DeepCluster, FeatureBank, Queue, SeLa, Setup, SwAV, Teacher
from equipart.methods.dino import koleo_loss
from equipart.methods.propos import scattering_loss
from equipart.models import Head, Network, build_encoder

ROWS, DIM = 16, 6
SETUP = Setup(num_images=64, batch_size=ROWS, epochs=10, clusters=3, large_views=2)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def make(method, **settings):
    encoder = build_encoder("tiny", size=8, widths=[4], strides=[2])
    return method(encoder, SETUP, hidden_dim=8, dim=DIM, **settings).double()


def unit(*shape):
    return F.normalize(torch.randn(*shape, DIM, dtype=torch.float64), dim=-1)


def batch_of(indices=range(ROWS), epoch=0.0, **outputs):
    return Batch(outputs, torch.tensor(indices), slice(None), ranks=1, step=0, epoch=epoch)


def balanced(scores, eps, iterations=3):
    codes = (scores / eps).exp()
    for _ in range(iterations):
        codes = codes / codes.sum(dim=0)
        codes = codes / codes.sum(dim=1, keepdim=True)
    return codes


def swapped(scores, codes):
    pairs = [(student, target) for target in range(len(codes)) for student in range(len(scores)) if student != target]
    return sum(F.cross_entropy(scores[student] / 0.1, codes[target]) for student, target in pairs) / len(pairs)


@pytest.mark.parametrize("length", [0, 10, 40])
def test_swav_balances_each_large_view_with_exactly_the_newest_rows(length):
    method, history = make(SwAV, prototypes=5, queue_length=length, queue_start_epoch=1), unit(2, 0)
    for epoch in (0.0, 1.0, 1.2, 1.4, 1.6):
        embeddings, prototypes = unit(4, ROWS), method.prototypes.weight
        batch = batch_of(embeddings=embeddings, epoch=epoch)
        rows = torch.cat([embeddings[:2], history[:, :length]], dim=1)
        codes = [balanced(view @ prototypes.T, 0.05)[:ROWS] for view in rows]
        torch.testing.assert_close(method.loss(batch), swapped(embeddings @ prototypes.T, codes), atol=1e-6, rtol=0)
        method.after_step(batch)
        if epoch >= 1:
            history = torch.cat([embeddings[:2], history], dim=1)


@pytest.mark.parametrize("targets", ["sinkhorn", "centre"])
def test_dino(targets):
    method = make(DINO, prototypes=5, targets=targets, teacher_warmup_epochs=6)
    method.teacher_prototypes.copy_(unit(5))
    method.centre.normal_()
    batch = batch_of(embeddings=unit(3, ROWS), teacher=unit(2, ROWS), features=unit(2, ROWS), epoch=2.0)
    scores, eps, centre = batch.outputs["teacher"] @ method.teacher_prototypes.T, 0.05, method.centre.clone()
    if targets == "centre":
        codes = ((scores - centre) / eps).softmax(dim=-1)
    else:
        codes = balanced(scores.flatten(0, 1), eps).view_as(scores)
    expected = swapped(batch.outputs["embeddings"] @ F.normalize(method.prototypes.weight).T, codes)
    torch.testing.assert_close(
        method.loss(batch), expected + 0.1 * koleo_loss(batch.outputs["features"]), atol=1e-6, rtol=0
    )
    with torch.no_grad():
        method.after_step(batch)
    torch.testing.assert_close(method.centre, centre.lerp(scores.mean(dim=(0, 1)), 0.1 * (targets == "centre")))


def test_koleo_finds_neighbours_within_a_view():
    view = unit(ROWS)
    distances = torch.cdist(view, view).fill_diagonal_(9).min(dim=1).values
    torch.testing.assert_close(koleo_loss(3 * torch.stack([view, view])), -distances.log().mean())


def filled(method):
    embeddings = unit(2, 64)
    with torch.no_grad():
        method.start_epoch(0, [batch_of(range(60), embeddings=embeddings[:, :60])])
    return embeddings[:, :60]


def test_deepcluster_takes_labels_and_prototypes_from_banks_0_1_0():
    method = make(DeepCluster, prototypes=4, kmeans_iters=50)
    bank, students, losses = filled(method), unit(3, 8), []
    for view, labels, prototypes in zip((0, 1, 0), method.labels, method.weights, strict=True):
        assert torch.equal(labels[:60], (bank[view] @ prototypes.T).argmax(dim=1))
        assert (labels[60:] == -1).all()
        logits = students.flatten(0, 1) @ prototypes.T / 0.1
        losses.append(F.cross_entropy(logits, labels[54:62].repeat(3), ignore_index=-1, reduction="none").mean())
    torch.testing.assert_close(method.loss(batch_of(range(54, 62), embeddings=students)), sum(losses) / 3)
    assert not any(prototypes.requires_grad for prototypes in method.weights)


@pytest.mark.parametrize(("exponent", "sizes"), [(0, [20, 20, 20]), (1, [33, 16, 11])])
def test_sela_cuts_the_bank_by_its_prior(exponent, sizes):
    method = make(SeLa, prototypes=3, heads=1, eps=0.01, sinkhorn_iters=500, prior_exponent=exponent)
    filled(method)
    assert method.labels[0, :60].bincount().tolist() == pytest.approx(sizes, abs=1)


def test_scattering_leaves_out_absent_clusters():
    students, teachers = unit(1, 6).requires_grad_(), unit(1, 6)
    labels = torch.tensor([0, 3, 3, 0, 4, -1])
    ours, theirs = (
        F.normalize(torch.stack([x[0, labels == k].mean(0) for k in (0, 3, 4)])) for x in (students, teachers)
    )
    logits = torch.where(torch.eye(3).bool(), ours @ theirs.T, ours @ ours.T) / 0.5
    expected = F.cross_entropy(logits, torch.arange(3))
    actual = scattering_loss(students, teachers, labels == torch.arange(5)[:, None], 0.5)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss, students) for loss in (actual, expected)))


def test_queue_and_bank_keep_nan_out():
    queue, bank, rows = Queue(1, 4, DIM).double(), FeatureBank(1, 3, DIM).double(), unit(1, 2)
    queue.push(rows)
    spoilt = torch.cat([rows[:, :1], rows[:, 1:] * torch.nan], dim=1)
    queue.push(spoilt)
    bank.write(torch.tensor([2, 0]), spoilt)
    assert torch.equal(queue.rows, rows)
    assert bank.written.tolist() == [False, False, True]
    assert bank.embeddings.isfinite().all()


def test_the_teacher_slows_to_a_halt():
    student = Network(build_encoder("tiny", size=8, widths=[4], strides=[2]), Head([4, 2]))
    teacher = Teacher(student, momentum=0.9)
    start = student.head[0].bias.detach().clone()
    student.head[0].bias.data += 1
    for progress in (0.0, 1.0):
        teacher.ema_update(student, progress)
        torch.testing.assert_close(teacher.network.head[0].bias, start + 0.1)
