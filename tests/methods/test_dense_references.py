"""SimCLR, BYOL, distillation and CAPI against their papers' formulas, written out in float64."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from equipart.errors import InputError
from equipart.methods import BYOL, CAPI, Batch, Distill, Setup, SimCLR, Views
from equipart.methods.masking import visible_blocks
from equipart.models import build_encoder
from methods.test_dinov2 import VITS
from methods.test_propos import predict, unit

SETUP = Setup(num_images=64, batch_size=6, epochs=10, clusters=3, large_views=2)
INDICES = np.array([3, 60, 7, 21, 0, 9])


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def make_views(counts=(2,), indices=INDICES, renderer=None):
    tensors = [torch.randn(count, len(indices), 3, 16 // 2**n, 16 // 2**n).double() for n, count in enumerate(counts)]
    roles = ["global", "local"][: len(counts)]
    return Views(tensors, roles=roles, indices=indices, step=0, epoch=0.0, seed=0, renderer=renderer)


def tiny(**options):
    return build_encoder("tiny", **{"size": 16, "widths": [4, 6], "strides": [2, 2], "grid": 1} | options)


def shaken(method):
    """In float64, and with a teacher that differs from its student."""
    for weight in method.double().parameters():
        weight.data.add_(0.1 * torch.randn_like(weight))
    return method


def embed(method, views):
    outputs = method(views)
    local = {name: outputs.pop(name) for name in method.local_outputs}
    return Batch(outputs, torch.as_tensor(views.indices), slice(None), ranks=1, step=0, epoch=0.0, local=local)


def assert_same_loss(method, views, expected):
    actual = method.loss(embed(method, views))
    torch.testing.assert_close(actual, expected, atol=1e-9, rtol=0)
    weights = [weight for weight in method.parameters() if weight.requires_grad]
    torch.testing.assert_close(*(torch.autograd.grad(loss, weights) for loss in (actual, expected)), atol=1e-8, rtol=0)


def project(network, images):
    """`[V, B, ...]` -> the head's raw outputs `[V, B, D]`."""
    return predict(network.head, network.encoder(images.flatten(0, 1)).unflatten(0, images.shape[:2]))


def test_simclr_is_nt_xent():
    method, views = shaken(SimCLR(tiny(), SETUP, hidden_dim=8, dim=5, temperature=0.3)), make_views()
    z = F.normalize(project(method.student, views[0]).flatten(0, 1))
    logits = (z @ z.T / 0.3).masked_fill(torch.eye(12, dtype=torch.bool), -torch.inf)
    assert_same_loss(method, views, F.cross_entropy(logits, torch.arange(12).roll(6)))


def test_byol_predicts_the_other_view_from_the_raw_projection():
    method, views = shaken(BYOL(tiny(), SETUP, hidden_dim=8, dim=5, momentum=0.75)), make_views()
    predictions = predict(method.predictor, project(method.student, views[0]))
    targets = project(method.teacher.network, views[0])
    pairs = [(predictions[view, row], targets[1 - view, row]) for view in range(2) for row in range(6)]
    assert_same_loss(method, views, sum((unit(a) - unit(b)).square().sum() for a, b in pairs) / 12)

    student, teacher = (network.head[0].weight for network in (method.student, method.teacher.network))
    expected = 0.75 * teacher + 0.25 * student
    method.after_step(embed(method, views))
    torch.testing.assert_close(teacher, expected)


@pytest.mark.parametrize("cache_targets", [False, True])
def test_distillation_is_the_squared_distance_of_unit_features(cache_targets):
    teacher = tiny(size=24, widths=[5, 7])
    setup = replace(SETUP, open_encoder=lambda name, size: teacher)
    method = shaken(Distill(tiny(), setup, cache_targets=cache_targets)).train()
    shown = {whole: torch.randn(1 if whole else 2, 6, 3, 24, 24).double() for whole in (False, True)}
    views = make_views((2, 3), renderer=lambda _, whole: shown[whole])
    method.start_epoch(0, (embed(method, views) for _ in range(1)))

    assert not teacher.training
    targets = [F.normalize(teacher(view)) for view in shown[cache_targets]]
    (linear,) = method.student.head
    features = torch.cat([method.student.encoder(each.flatten(0, 1)) for each in views]).view(5, 6, -1)
    losses = []
    for number, view in enumerate(features):
        own = targets if cache_targets or number >= 2 else [targets[number]]
        losses.append(sum((F.normalize(linear(view)) - target).square().sum() for target in own) / len(own))
    assert_same_loss(method, views, sum(losses) / 30)


def dense_vit(vit, image, patches):
    """timm's ViT on the class token and those `patches` of one image, without hooks."""
    tokens = vit.patch_embed.proj(image).flatten(1).T + vit.pos_embed[0, 1:]
    return vit.norm(vit.blocks(torch.cat([vit.cls_token[0] + vit.pos_embed[0, :1], tokens[patches]])[None]))[0]


def dense_prediction(predictor, tokens, seen, wanted):
    """For one patch, with one head, and with each pair of columns as a complex number."""

    def turned(vector, patch):
        place = (0, 0) if patch is None else [(cell + 0.5) / 4 - 0.5 for cell in divmod(patch, 4)]
        angles = torch.cat([each * predictor.frequencies for each in place])
        return torch.complex(*vector.chunk(2)) * (1j * angles).exp()

    query = predictor.token + tokens[0]
    for block in predictor.blocks:
        keys = torch.stack([turned(block.key(each), patch) for each, patch in zip(tokens, [None, *seen], strict=True)])
        attention = ((keys.conj() @ turned(block.query(query), wanted)).real / 32**0.5).softmax(0)
        query = query + block.output(attention @ block.value(tokens))
        query = query + block.mlp(query)
    return query


@pytest.mark.parametrize("count", [1, 2])
def test_capi_balances_each_position_and_predicts_from_the_visible_patches(count):
    encoder = build_encoder("timm:test_vit", size=16, **VITS["timm:test_vit"])
    options = {"prototypes": 5, "eps": 0.5, "predicted_fraction": 0.3, "predictor_depth": 2}
    method, views = shaken(CAPI(encoder, replace(SETUP, large_views=count), **options)), make_views((count,))
    images = views[0].flatten(0, 1)
    seen, wanted = (each.reshape(len(images), -1).tolist() for each in visible_blocks(views, 4, 0.65, 0.3))

    whole = torch.stack([dense_vit(method.teacher.network.encoder.backbone, each, slice(None)) for each in images])
    logits = F.normalize(whole[:, 1:], dim=2) @ method.clustering["weight"].T + method.clustering["bias"]  # [N, P, K]
    targets = (logits.detach() / 0.5).exp()
    for _ in range(3):
        targets = targets / targets.sum(dim=0, keepdim=True)
        targets = targets / targets.sum(dim=2, keepdim=True)

    losses = []
    for row, image in enumerate(images):
        tokens = dense_vit(encoder.backbone, image, seen[row])
        for patch in wanted[row]:
            prediction = unit(dense_prediction(method.predictor, tokens, seen[row], patch))
            for scores in (F.normalize(method.prototypes.weight) @ prediction, logits[row, patch]):
                losses.append(F.cross_entropy(scores / 0.12, targets[row, patch]))
    assert_same_loss(method, views, sum(losses) / (3 * len(images)))


def test_each_position_is_seen_and_predicted_equally_often():
    seen, wanted = (each[0] for each in visible_blocks(make_views((1,), np.arange(4000)), 6, 0.65, 0.2))
    assert (seen.shape, wanted.shape) == ((4000, 13), (4000, 5))
    assert all(len({*a, *b}) == 18 for a, b in zip(seen, wanted, strict=True))
    assert max(len(set(row // 6)) * len(set(row % 6)) for row in seen) <= 16  # one block
    for chosen in (seen, wanted):
        assert np.bincount(chosen.flatten()) == pytest.approx(chosen.size / 36, rel=0.15)


@pytest.mark.parametrize("name", VITS)
def test_a_dropped_patch_has_no_effect_or_the_encoder_is_refused(name):
    encoder = build_encoder(name, size=16, **VITS[name]).eval()
    if "dinov3" in name:
        with pytest.raises(InputError, match="without rotary or relative positions"):
            encoder.enable_patches(drop=True)
        return
    encoder.enable_patches(drop=True)
    images = torch.randn(1, 3, 16, 16).repeat(3, 1, 1, 1)
    images[1, :, :4, 4:8] = 0  # patch 1, which is hidden
    images[2, :, :4, :4] = 0
    _, tokens = encoder.forward_patches(images, visible=torch.tensor([[5, 0, 14]] * 3))
    assert tokens.shape == (3, 3, 16)
    torch.testing.assert_close(tokens[1], tokens[0])
    assert not torch.allclose(tokens[2, 1], tokens[0, 1])
    order = torch.randperm(16)
    shuffled = encoder.forward_patches(images, visible=order.expand(3, -1))[1]
    torch.testing.assert_close(shuffled, encoder.forward_patches(images)[1][:, order])
