"""DINOv2 against a dense reference, its masks, and the patch tokens of each kind of ViT."""

import copy

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from equipart.errors import InputError
from equipart.methods import Batch, DINOv2, Setup, Views
from equipart.methods.masking import block_masks
from equipart.models import build_encoder

SETUP = Setup(num_images=64, batch_size=6, epochs=10, clusters=3, large_views=2)
TIMM = {"img_size": 16, "patch_size": 4, "embed_dim": 16, "depth": 2, "num_heads": 2}
HF = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16, "patch_size": 4}
VITS = {
    "timm:test_vit": TIMM,
    "timm:vit_small_patch14_reg4_dinov2": TIMM,
    "timm:vit_small_patch16_dinov3": TIMM,
    "timm:deit_tiny_distilled_patch16_224": TIMM,
    **{
        f"hf:{kind}": {"config": {"model_type": kind, "intermediate_size": 16, **HF}}
        for kind in ("vit", "dinov2", "dinov2_with_registers", "dinov3_vit")
    },
}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def make_views(indices, seed=0, size=16):
    tensors = [torch.randn(count, len(indices), 3, side, side).double() for count, side in [(2, size), (3, 8)]]
    return Views(tensors, roles=["global", "local"], indices=np.array(indices), step=0, epoch=0.0, seed=seed)


def make_method(**settings):
    """Its teacher differs from its student, and its mask token from zero."""
    encoder = build_encoder("hf:dinov2", size=16, **VITS["hf:dinov2"])
    method = DINOv2(encoder, SETUP, hidden_dim=8, dim=6, prototypes=5, teacher_warmup_epochs=6, **settings).double()
    for tensor in method.state_dict().values():
        tensor.add_(0.1 * torch.randn_like(tensor))
    return method


def step_loss(method, views, epoch=2.0):
    outputs = method(views)
    local = {name: outputs.pop(name) for name in method.local_outputs}
    batch = Batch(outputs, torch.as_tensor(views.indices), slice(None), ranks=1, step=0, epoch=epoch, local=local)
    return method.loss(batch), batch


def balanced(scores):
    codes = (scores.detach() / 0.05).exp()  # the teacher's temperature at a third of its warm-up
    for _ in range(3):
        codes = codes / codes.sum(dim=0)
        codes = codes / codes.sum(dim=1, keepdim=True)
    return codes


def dense_loss(method, views, masks):
    """From the paper, with whole score matrices, and with transformers' own masking in place of ours."""
    student, teacher = method.student, method.teacher.network
    kind = "patch_" if method.separate_head else ""

    def tokens(network, images, mask=None):
        token = {"embeddings.mask_token": network.encoder.masker.token[None]}
        return torch.func.functional_call(network.encoder.backbone, token, (images, mask)).last_hidden_state

    def student_scores(tokens, kind=""):
        return getattr(student, f"{kind}head")(tokens) @ F.normalize(getattr(method, f"{kind}prototypes").weight).T

    def teacher_scores(tokens, kind=""):
        return getattr(teacher, f"{kind}head")(tokens) @ F.normalize(getattr(method, f"teacher_{kind}prototypes")).T

    whole = torch.stack([tokens(teacher, view) for view in views[0]])
    masked = torch.stack([tokens(student, view, mask) for view, mask in zip(views[0], masks, strict=True)])
    classes = [*masked[:, :, 0], *(tokens(student, view)[:, 0] for view in views[1])]
    codes = balanced(teacher_scores(whole[:, :, 0].flatten(0, 1))).chunk(2)
    pairs = [(view, target) for target in range(2) for view in range(5) if view != target]
    dino = sum(F.cross_entropy(student_scores(classes[view]) / 0.1, codes[target]) for view, target in pairs) / 8

    patch_codes = balanced(teacher_scores(whole[:, :, 1:][masks], kind))
    per_patch = F.cross_entropy(student_scores(masked[:, :, 1:][masks], kind) / 0.1, patch_codes, reduction="none")
    per_view = [part.mean() for part in per_patch.split(masks.sum(dim=2).flatten().tolist()) if len(part)]
    ibot = sum(per_view) / (2 * len(views.indices))

    koleo = 0
    for features in map(F.normalize, classes[:2]):
        for row, feature in enumerate(features):
            nearest = min((feature - other).norm() for number, other in enumerate(features) if number != row)
            koleo = koleo - (nearest + 1e-8).log() / (2 * len(features))
    return dino + 0.7 * ibot + 0.1 * koleo


@pytest.mark.parametrize("separate_head", [False, True])
def test_the_loss_and_every_gradient_equal_a_dense_reference(separate_head):
    method = make_method(separate_head=separate_head, patch_weight=0.7)
    views = make_views([3, 60, 7, 21, 0, 9])
    masks = torch.as_tensor(block_masks(views, 4, 0.5, (0.1, 0.5)))
    assert len(masks.sum(dim=2).unique()) > 3 and not masks.any(dim=2).all()
    weights = [weight for weight in method.parameters() if weight.requires_grad]
    actual, _ = step_loss(method, views)
    expected = dense_loss(method, views, masks)
    torch.testing.assert_close(actual, expected, atol=1e-9, rtol=0)
    gradients = [torch.autograd.grad(loss, weights) for loss in (actual, expected)]
    torch.testing.assert_close(*gradients, atol=1e-6, rtol=0)  # transformers resizes positions in float32.


def test_a_batch_with_no_masked_patch_has_finite_gradients():
    method = make_method(mask_probability=0, separate_head=True)
    loss, _ = step_loss(method, make_views([0, 1, 2]))
    loss.backward()
    assert all(weight.grad.isfinite().all() for weight in method.parameters() if weight.requires_grad)


def test_the_teacher_follows_the_separate_head_and_its_prototypes():
    method = make_method(separate_head=True, momentum=0.75)
    before = copy.deepcopy(method.state_dict())
    with torch.no_grad():
        method.after_step(step_loss(method, make_views([0, 1, 2]), epoch=0.0)[1])
    for teacher, student in [
        ("teacher_patch_prototypes", "patch_prototypes.weight"),
        ("teacher_prototypes", "prototypes.weight"),
        ("teacher.network.patch_head.0.weight", "student.patch_head.0.weight"),
    ]:
        torch.testing.assert_close(method.state_dict()[teacher], 0.75 * before[teacher] + 0.25 * before[student])


def test_the_heads_warm_up_on_a_frozen_encoder():
    method = make_method(head_warmup_epochs=2, freeze_epochs=1, separate_head=True)
    encoder = set(method.student.encoder.parameters())
    assert set(method.frozen(0.9)) == encoder | {method.prototypes.weight, method.patch_prototypes.weight}
    assert set(method.frozen(1.9)) == encoder
    assert not set(method.frozen(2.0))


def test_masks_have_the_stated_sizes_and_come_in_blocks():
    masks = block_masks(make_views(range(500), size=1), 14, 0.5, (0.1, 0.5)).reshape(-1, 14, 14)
    masked = masks[masks.any(axis=(1, 2))]
    fractions = masked.mean(axis=(1, 2))
    assert len(masked) / len(masks) == pytest.approx(0.5, abs=0.05)
    assert np.quantile(fractions, [0, 0.5, 1]) == pytest.approx([0.1, 0.3, 0.5], abs=0.02)
    assert (masked[:, :, 1:] & masked[:, :, :-1]).sum() / masked[:, :, 1:].sum() > 0.7  # 0.34 if they were scattered
    assert masked[:, :7].mean() == pytest.approx(masked[:, 7:].mean(), abs=0.025)


def test_a_mask_depends_on_its_image_view_and_step_but_not_on_its_batch():
    def masks(indices, seed=0):
        return block_masks(make_views(indices, seed, size=1), 14, 1, (0.1, 0.5))

    assert np.array_equal(masks([5, 8, 2])[:, 1:], masks([8, 2]))
    assert len(np.unique(np.concatenate([masks([8, 2]), masks([8, 2], seed=1)]).reshape(8, -1), axis=0)) == 8
    assert masks([]).shape == (2, 0, 196)


@pytest.mark.parametrize("name", VITS)
def test_a_vit_gives_its_patch_tokens_and_cannot_see_masked_patches(name):
    encoder = build_encoder(name, size=16, **VITS[name]).eval()
    for weight in encoder.parameters():  # LayerScale starts near 0.
        weight.data.normal_(std=0.3)
    keys = set(encoder.backbone.state_dict())
    encoder.enable_patches()
    images = torch.randn(2, 3, 16, 16)
    changed = images.clone()
    changed[:, :, 4:8, 8:12] += 1  # the patch at row 1 and column 2
    mask = torch.arange(16) == torch.tensor([[6], [9]])

    features, tokens = encoder.forward_patches(images)
    torch.testing.assert_close(features, encoder(images))
    change = (encoder.forward_patches(changed)[1] - tokens).norm(dim=2)
    assert tokens.shape == (2, 16, 16) and change.argmax(dim=1).tolist() == [6, 6]
    hidden, seen = encoder.forward_patches(changed, mask)[1] - encoder.forward_patches(images, mask)[1]
    assert not hidden.any() and seen.any()
    assert encoder.forward_patches(images[:0], mask[:0])[1].shape == (0, 16, 16)
    assert set(encoder.backbone.state_dict()) == keys and not encoder.training


def test_a_published_mask_token_is_kept():
    encoder = build_encoder("hf:dinov2", size=16, **VITS["hf:dinov2"])
    published = encoder.backbone.embeddings.mask_token.data.normal_()
    encoder.enable_patches()
    assert torch.equal(encoder.masker.token, published[0])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("tiny", {}),
        ("timm:swin_tiny_patch4_window7_224", {"img_size": 32, "embed_dim": 8, "depths": [1, 1], "num_heads": [1, 1]}),
        ("hf:swin", {"config": {"model_type": "swin", "embed_dim": 8, "depths": [1, 1], "num_heads": [1, 1]}}),
        ("hf:vit_mae", {"config": {"model_type": "vit_mae", **HF}, "pooling": "tokens"}),  # It then drops patches.
    ],
)
def test_an_encoder_without_patch_tokens_is_refused(name, options):
    encoder = build_encoder(name, size=16 if "mae" in name else 56 if "hf" in name else 32, **options)
    with pytest.raises(InputError, match="choose a plain ViT"):
        DINOv2(encoder, SETUP)
