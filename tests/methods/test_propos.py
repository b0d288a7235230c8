"""ProPos's whole loss against its definition (Huang et al. 2022, arXiv:2111.11821), one term at a time in float64."""

import pytest
import torch
from torch.nn import functional as F

from equipart.common.seeding import derive_seed
from equipart.methods import Batch, ProPos, Setup
from equipart.models import build_encoder

SETUP = Setup(num_images=20, batch_size=9, epochs=10, clusters=5, large_views=2, seed=3)
DIM = 6
STEP = 7
SIGMA = 0.3  # Far above the paper's, so that misplaced noise shows.
WEIGHT = 0.7
TEMPERATURE = 0.4
START_EPOCH = 2
# Clusters 1 and 4 are absent from the batch, cluster 3 has one image, and one image has no label.
LABELS = {13: 0, 2: 2, 7: 0, 19: 3, 4: -1, 0: 2, 11: 2, 8: 0, 5: 2}


def unit(vector):
    return vector / vector.norm()


def predict(predictor, inputs):
    """BYOL's predictor on `inputs [V, B, D]`: linear, batch norm over all views, ReLU, linear."""
    first_weight, scale, shift, second_weight, bias = predictor.parameters()
    hidden = inputs @ first_weight.T
    hidden = (hidden - hidden.mean((0, 1))) / (hidden.var((0, 1), correction=0) + 1e-5).sqrt()
    return (hidden * scale + shift).relu() @ second_weight.T + bias


def positive_sampling_alignment(predictions, targets):
    """The mean of `||g(f(x) + sigma * noise) - f'(x+)||^2` between unit vectors, for one pair of views `[B, D]`."""
    pairs = zip(predictions, targets, strict=True)
    return sum((unit(prediction) - target).square().sum() for prediction, target in pairs) / len(targets)


def prototype_scattering(online, target, labels):
    """The mean of `-log(exp(mu_k . mu'_k / t) / (exp(mu_k . mu'_k / t) + sum_{j != k} exp(mu_k . mu_j / t)))`."""
    present = set(labels.tolist()) - {-1}
    online_means = {k: unit(online[labels == k].mean(0)) for k in present}
    target_means = {k: unit(target[labels == k].mean(0)) for k in present}
    total = 0
    for k in present:
        positive = (online_means[k] @ target_means[k] / TEMPERATURE).exp()
        negatives = sum((online_means[k] @ online_means[j] / TEMPERATURE).exp() for j in present - {k})
        total = total - (positive / (positive + negatives)).log()
    return total / len(present)


@pytest.mark.parametrize("epoch", [START_EPOCH - 0.1, START_EPOCH])
@pytest.mark.parametrize(
    "target_views",  # The teacher's view for each student view. The paper has two; small views only align.
    [pytest.param([1, 0], id="two_views"), pytest.param([1, 0, 1, 0], id="multi_crop")],
)
def test_value_and_gradients(target_views, epoch):
    torch.manual_seed(0)
    method = ProPos(
        build_encoder("tiny", size=8, widths=[4], strides=[2]),
        SETUP,
        hidden_dim=8,
        dim=DIM,
        noise=SIGMA,
        scatter_weight=WEIGHT,
        scatter_start_epoch=START_EPOCH,
        temperature=TEMPERATURE,
    ).double()
    for parameter in method.predictor.parameters():
        torch.nn.init.normal_(parameter)
    indices = torch.tensor(list(LABELS))
    labels = torch.tensor(list(LABELS.values()))
    method.labels.fill_(1)
    method.labels[indices] = labels
    online = F.normalize(torch.randn(len(target_views), len(labels), DIM, dtype=torch.float64), dim=-1).requires_grad_()
    target = F.normalize(torch.randn(2, len(labels), DIM, dtype=torch.float64), dim=-1)

    # The noise is drawn and scaled in float32, whatever the embeddings' dtype.
    noise = SIGMA * torch.randn(online.shape, generator=torch.Generator().manual_seed(derive_seed(SETUP.seed, STEP)))
    predictions = predict(method.predictor, online + noise)
    alignments = [positive_sampling_alignment(predictions[v], target[t]) for v, t in enumerate(target_views)]
    expected = sum(alignments) / len(alignments)
    if epoch >= START_EPOCH:
        forward = prototype_scattering(online[0], target[1], labels)
        swapped = prototype_scattering(online[1], target[0], labels)
        expected = expected + WEIGHT * (forward + swapped) / 2

    found = method.loss(Batch({"embeddings": online, "teacher": target}, indices, slice(None), 1, STEP, epoch))
    torch.testing.assert_close(found, expected, atol=1e-12, rtol=0)
    leaves = [online, *method.predictor.parameters()]
    gradients = torch.autograd.grad(found, leaves)
    torch.testing.assert_close(gradients, torch.autograd.grad(expected, leaves), atol=1e-12, rtol=0)
