"""The Triton kernels against the PyTorch reference: in the interpreter, compiled for sm_90, and on a GPU."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from data_samples import AWKWARD_SHAPES, COLOUR, MEAN, STD, every_step, noise, noise_batch, save_scenes

from equipart_data import ArrayImages, Crop, Loader, MultiCrop, Preprocessing, kernel_switch, load_folder
from equipart_data.augment import render
from equipart_data.augment.parameters import ViewParameters, draw_parameters, identity_colour
from equipart_data.loading import loader

pytestmark = pytest.mark.slow

triton = pytest.importorskip("triton")

# (size, the images' channels, the encoder's channels); 35 x 35 is more than one block of either kernel.
CASES = [(35, 3, 3), (5, 1, 1), (4, 1, 3), (7, 3, 1), (1, 3, 3)]


def check_against_reference(size, channels, out_channels, device, shapes=AWKWARD_SHAPES, bicubic=False):
    keys = np.arange(3 * len(shapes), dtype=np.uint64).reshape(3, -1)
    params = draw_parameters(every_step(size), keys, np.array(shapes))
    if bicubic:
        params = ViewParameters(size, params.boxes, identity_colour(keys.size), bicubic=True)
    statistics = MEAN[:out_channels], STD[:out_channels]
    expected = render.render(noise_batch(shapes, channels), params, *statistics, torch.float64)
    out = torch.full_like(expected, torch.nan, dtype=torch.float32, device=device)
    render.render_triton(noise_batch(shapes, channels, device), params, *statistics, out)
    # Normalised values span about 4.4, so this is a tenth of an 8-bit level.
    torch.testing.assert_close(out.cpu().double(), expected, atol=2e-3, rtol=0)
    assert (out.cpu() - expected).abs().mean() < 5e-5


def test_kernels_match_the_reference_in_the_interpreter():
    # Triton chooses the interpreter when it is imported, so this needs a process of its own.
    result = subprocess.run(
        [sys.executable, __file__], env={**os.environ, "TRITON_INTERPRET": "1"}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("matches") == len(CASES) + 1


@pytest.mark.parametrize(("channels", "dtype"), [(3, "bf16"), (1, "fp16")])
def test_kernels_compile_for_sm_90(channels, dtype):
    from triton.backends.compiler import GPUTarget

    from equipart_data.augment import kernels

    types = {"pixels": "*u8", "table": "*fp64", "views": "*fp32", "scratch": "*fp32", "out": f"*{dtype}"}
    types |= {"N": "i32", "B": "i32"}
    settings = {"SIZE": 96, "SOURCE_CHANNELS": 3, "CHANNELS": channels, "OUT_CHANNELS": channels}
    settings |= {"BICUBIC": channels == 1, "BLOCK": 256}
    for kernel in (kernels.resample_kernel, kernels.recolour_kernel):
        constants = {name: settings[name] for name in kernel.arg_names if name in settings}
        signature = {name: "constexpr" if name in settings else types.get(name, "fp32") for name in kernel.arg_names}
        source = triton.compiler.ASTSource(kernel, signature, constants)
        assert "sm_90" in triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["ptx"]


def test_kernels_are_used_only_when_asked_for(monkeypatch):
    monkeypatch.setattr(kernel_switch, "_runs_triton", lambda device: True)
    gpu = torch.device("cuda", 0)
    monkeypatch.delenv("EQUIPART_KERNELS")
    assert not kernel_switch.use_kernels(gpu, torch.float32)
    monkeypatch.setenv("EQUIPART_KERNELS", "1")
    assert kernel_switch.use_kernels(gpu, torch.float32)
    assert not kernel_switch.use_kernels(gpu, torch.float64)
    assert not kernel_switch.use_kernels(torch.device("cpu"), torch.float32)


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_kernels_match_the_reference_on_a_gpu(case):
    check_against_reference(*case, "cuda", AWKWARD_SHAPES * 8)


@pytest.mark.gpu
@pytest.mark.parametrize("bicubic", [False, True])
def test_kernels_match_the_reference_on_photographs(bicubic):
    check_against_reference(224, 3, 3, "cuda", [(375, 500), (500, 333), (100, 150), (480, 640)], bicubic)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.bfloat16, 0.01)])
def test_views_are_the_same_on_the_cpu_and_on_a_gpu(dtype, tolerance, monkeypatch):
    monkeypatch.setenv("EQUIPART_KERNELS", "1")
    assert render.use_kernels(torch.device("cuda", 0), torch.bfloat16)
    views = MultiCrop(every_step(35), MEAN, STD)
    [expected] = views(noise_batch(), seed=1, epoch=2, dtype=torch.float64)
    first, second = (views(noise_batch(device="cuda"), seed=1, epoch=2, dtype=dtype)[0] for _ in range(2))
    assert torch.equal(first, second)
    assert first.flatten(0, 1).is_contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(first.cpu().double(), expected, atol=tolerance, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["resident", "streamed", "files"])
def test_loading_and_views_never_wait_for_the_gpu(kind, tmp_path, monkeypatch):
    if kind == "files":
        save_scenes(tmp_path, [f"{number}.png" for number in range(40)])
        images = load_folder(tmp_path).splits["train"].images
    else:
        images = ArrayImages(np.stack([noise(12, 16, seed=seed) for seed in range(40)]))
        monkeypatch.setattr(loader, "_MAX_RESIDENT_FRACTION", 0.25 if kind == "resident" else 0)
    requests = [np.random.default_rng(seed).permutation(40)[: seed * 4] for seed in range(11)]
    views = MultiCrop([Crop(35, 2, **COLOUR)], MEAN, STD)
    preprocessing = Preprocessing(35, MEAN, STD)
    with Loader(images, "cuda", workers=2) as source:
        torch.cuda.set_sync_debug_mode("error")
        try:
            made = [(batch, views(batch, seed=0, epoch=0), preprocessing(batch)) for batch in source.load(requests)]
        finally:
            torch.cuda.set_sync_debug_mode("default")
    for request, (batch, [crops], centres) in zip(requests, made, strict=True):
        assert crops.shape[1] == len(centres) == len(request)
        for index, pixels in zip(request, batch, strict=True):
            assert np.array_equal(pixels.cpu().numpy(), images.read(index))


if __name__ == "__main__":
    # The interpreter's time goes with the source pixels in each pixel of a view.
    shapes_by_size = {35: AWKWARD_SHAPES[:3], 1: [(3, 5), (1, 1), (4, 2)]}
    for case in CASES:
        check_against_reference(*case, "cpu", shapes_by_size.get(case[0], [(9, 14), (1, 1), (12, 3)]))
        print(case, "matches")
    check_against_reference(9, 3, 3, "cpu", [(11, 20), (4, 3)], bicubic=True)
    print("bicubic matches")
