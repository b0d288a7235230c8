"""The copy of an encoder that only computes features gives those of the library's own code."""

import pytest
import torch

from equipart.common.precision import Precision, has_fast_bf16
from equipart.models import build_encoder
from equipart.models.encoder import join_encoders
from equipart.models.inference import for_inference
from fresh_ranks import results, run_fresh

CPU = torch.device("cpu")
pytestmark = pytest.mark.skipif(not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="needs x86")


def transformers(model_type, depth=3, pooling="pooler", **config):
    config |= {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "image_size": 32, "patch_size": 4}
    return "hf:small", {"config": {"model_type": model_type, "num_hidden_layers": depth, **config}, "pooling": pooling}


def timm(**options):
    return "timm:test_vit", {"depth": 3, "patch_size": 4, **options}


# Each with the tokens that leave its last block, or None if its blocks are not of the plain kind.
CASES = {
    "dinov2": (transformers("dinov2", pooling="two_depths"), 1),
    "both depths are the last": (transformers("dinov2", 2, "two_depths"), 101),
    "registers": (transformers("dinov2_with_registers"), 1),
    "no bias": (transformers("vit", qkv_bias=False), 1),
    "layer scales": (timm(init_values=0.5), 1),
    "mean of the patches": (timm(global_pool="avg"), 101),
    "SwiGLU": (transformers("dinov2", use_swiglu_ffn=True), None),
    "another activation": (timm(act_layer="quick_gelu"), None),
    "normalised queries": (timm(qk_norm=True), None),
}


def trained(name, options):
    """No weight keeps its initial 0 or 1, which would hide a wrong folding."""
    torch.manual_seed(0)
    encoder = build_encoder(name, size=40, **options).eval().requires_grad_(False)
    for weight in encoder.parameters():
        weight += 0.1 * torch.randn_like(weight)
    return encoder


def products(encoder, images):
    """The features, and the shape of the input of each of oneDNN's products."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        features = encoder(images)
    return features, [event.input_shapes[0] for event in profile.events() if event.name == "mkldnn::_linear_pointwise"]


@pytest.mark.parametrize("case", CASES)
def test_plain_blocks_are_fused_and_others_are_left_alone(case):
    (name, options), last_tokens = CASES[case]
    encoder, images = trained(name, options), torch.randn(2, 3, 40, 40)
    expected = encoder(images)
    fast = for_inference(encoder, Precision.choose("fp32", CPU))
    features, shapes = products(fast, images)
    torch.testing.assert_close(features, expected, atol=1e-4, rtol=1e-4)
    assert (shapes[-1][1] if shapes else None) == last_tokens
    assert fast(images[:0]).shape == (0, encoder.dim)
    assert torch.equal(encoder(images), expected)


@pytest.mark.parametrize("activation", ["gelu", "relu"])
def test_small_layer_scales_hide_no_other_activation(activation):
    """As early in training. The class token has no position here, so it is little but what the blocks add to it."""
    name, options = timm(init_values=1e-6, no_embed_class=True, act_layer=activation)
    encoder, images = build_encoder(name, size=40, **options).eval().requires_grad_(False), torch.randn(2, 3, 40, 40)
    features, shapes = products(for_inference(encoder, Precision.choose("fp32", CPU)), images)
    expected = encoder(images)
    assert (features - expected).norm() < 1e-5 * expected.norm() and bool(shapes) == (activation == "gelu")


def test_a_users_class_with_a_librarys_name_is_left_alone():
    encoder, images = trained(*timm()), torch.randn(2, 3, 40, 40)

    class VisionTransformer(type(encoder.backbone)):
        def forward(self, images):
            return self.forward_features(images)[:, 1:].mean(1)

    encoder.backbone.__class__ = VisionTransformer
    torch.testing.assert_close(for_inference(encoder, Precision.choose("fp32", CPU))(images), encoder(images))


def test_in_bf16_joined_encoders_are_near_fp32_in_any_batch():
    def compare():
        if not has_fast_bf16(CPU):
            return None
        encoder = join_encoders([trained(*CASES[case][0]) for case in ("dinov2", "mean of the patches")])
        images, precision = torch.randn(5, 3, 40, 40), Precision.choose("bf16", CPU)
        fast = for_inference(encoder, precision)
        with precision.autocast():
            together, shapes = products(fast, images.bfloat16())
            alone = torch.cat([fast(image) for image in images.bfloat16().split(1)])
        return len(shapes), *(torch.cosine_similarity(together, each).min() for each in (encoder(images), alone))

    (found,) = results(run_fresh(compare, 1, variables=lambda rank: {"ONEDNN_MAX_CPU_ISA": "ALL"}))
    if found is None:
        pytest.skip("needs bf16 instructions")
    num_products, to_fp32, to_alone = found
    assert num_products == 2 * 3 * 4 and to_fp32 > 0.9995 and to_alone > 0.99999
