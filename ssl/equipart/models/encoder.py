"""An encoder is a backbone, a description that rebuilds it, and the preprocessing that it expects."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from equipart.errors import InputError, is_out_of_memory
from equipart.models.backbones import make_backbone
from equipart.models.huggingface import Pooling, forward_keywords, mae_noise, pool
from equipart.models.joined import Joined, is_joined, joined_name
from equipart.models.layers import block_depths, find_idle_layers, find_unused
from equipart.models.patches import PatchMasker
from equipart.models.saved_names import loadable_state, own_settings, to_saved_names
from equipart.models.weight_file import WeightFile, describe_export
from equipart.storage.files import atomic
from equipart.storage.records import ENCODER_FILE, MODEL_FILE, SUMMARY_FILE
from equipart.storage.tensor_file import is_others_file, load_tensors, save_tensors, under_prefix
from equipart.storage.trust import check_stored_encoder
from equipart_data import Preprocessing

_PATCH_EMBEDDINGS = ("patch_embed", "embeddings.patch_embeddings")  # timm's name, and that of transformers
_RELATIVE_POSITIONS = re.compile(r"rope|rotary|rel_pos|relative_position")  # in the names of modules and parameters


class Encoder(nn.Module):
    """A backbone that maps images to feature vectors. Make one with `build_encoder` or `load_encoder`.

    Args:
        backbone: the network, without a classifier.
        name: its name, as `build_encoder` takes it.
        options: the constructor arguments that rebuild it.
        preprocessing: the image size and normalisation that it expects.

    Attributes:
        dim: the feature size, D.
        widths: the sizes of the feature spaces that lie end to end in those D; usually there is one.
        has_own_normalisation: False if the mean and std are only defaults, which no weights depend on.
        origin: where the weights came from, before any training of this run: "random", "published for NAME",
            or a phrase such as "the teacher in checkpoint.pth". Files of format 1 give "not recorded".
        unused_parameters: the names of those that were frozen because the features do not depend on them.
    """

    def __init__(self, backbone: nn.Module, name: str, options: dict[str, Any], preprocessing: Preprocessing) -> None:
        super().__init__()
        self.backbone = backbone
        self.name = name
        self.options = options
        self.preprocessing = preprocessing
        self.has_batch_norm = any(isinstance(layer, _BatchNorm) for layer in backbone.modules())
        self.has_frozen_statistics = False
        self.has_own_normalisation = True
        self.published_crop = preprocessing.crop_fraction  # the centre crop that its authors evaluated with
        self.origin = "not recorded"
        model_type = options["config"]["model_type"] if name.startswith("hf:") else None
        self.pooling: Pooling = options.get("pooling", "tokens") if model_type else "tokens"
        self.keywords = forward_keywords(backbone, model_type, self.pooling)
        self.masker: PatchMasker | None = None
        self._is_mae = model_type == "vit_mae"
        # Noted before the dry run changes any mode. A whole backbone in evaluation mode is how transformers loads one.
        self._frozen_parts = [path for path, part in backbone.named_modules() if backbone.training and _is_frozen(part)]
        self._optional_parameters: list[str] = []
        self.unused_parameters: list[str] = []
        if isinstance(backbone, Joined):
            self.widths = [width for widths in backbone.widths for width in widths]
        else:
            num_spaces = 2 if self.pooling == "two_depths" else 1
            self.widths = [self._dry_run() // num_spaces] * num_spaces
        self.dim = sum(self.widths)

    def forward(self, images: Tensor) -> Tensor:
        """Compute features.

        Args:
            images: normalised images, `[B, C, H, W]`. B may be 0.

        Returns:
            Features `[B, D]`.
        """
        if len(images) == 0 and not self.has_batch_norm:
            # Transformers cannot reshape an empty batch, yet an empty rank must take part in the backward pass.
            return self.forward(images.new_zeros(1, *images.shape[1:]))[:0]
        output = self._run_backbone(images)
        features = output if isinstance(output, Tensor) else pool(self.backbone, output, self.pooling)
        if self.training:
            for name in self._optional_parameters:  # A zero gradient, so that DDP does not wait in a step without them.
                features = features + 0 * self.get_parameter(name).sum()
        return features

    def enable_patches(self, *, drop: bool = False) -> None:
        """Prepare a ViT for `forward_patches`. Call it before a `Teacher` copies it.

        Args:
            drop: hidden patches will be left out, by `visible`, and not replaced with a learned token, by `mask`.
        """
        if self.masker is not None:
            return
        modules = dict(self.backbone.named_modules())
        embedding = next((modules[path] for path in _PATCH_EMBEDDINGS if path in modules), None)
        if embedding is None:
            raise _not_a_vit(self.name)
        published_token = getattr(modules.get("embeddings"), "mask_token", None)
        token = torch.zeros(self.dim) if published_token is None else published_token
        self.masker = PatchMasker(embedding, token, self._find_positioned(modules) if drop else None)
        size = self.preprocessing.size
        image = self.masker.token.new_zeros(1, len(self.preprocessing.mean), size, size)
        was_training = self.training
        try:
            with torch.no_grad():
                self.eval().forward_patches(image)
        except AttributeError as error:  # It has a patch embedding, but not the rest of its library's ViTs.
            raise _not_a_vit(self.name) from error
        self.train(was_training)

    def _find_positioned(self, modules: Mapping[str, nn.Module]) -> nn.Module:
        """The module after which the tokens carry their positions, and their order no longer matters."""
        positioned = modules.get("pos_drop", modules.get("embeddings"))  # timm's name, and that of transformers
        names = [*modules, *dict(self.backbone.named_parameters())]
        if positioned is None or self._is_mae or any(_RELATIVE_POSITIONS.search(name) for name in names):
            raise InputError(
                f"this method leaves out patches, which the encoder {self.name} needs in their grid; "
                "choose a ViT without rotary or relative positions, such as encoder=vit_small or encoder=vit_mini"
            )
        return positioned

    def forward_patches(
        self, images: Tensor, mask: Tensor | None = None, *, visible: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Compute features and patch tokens, after `enable_patches`.

        Args:
            images: normalised images, `[B, C, H, W]`. B may be 0.
            mask: bool `[B, P]`, true for the patches to hide. The P patches are in row-major order.
            visible: `[B, S]`, the numbers of the only patches to keep. The tokens are then those S.

        Returns:
            Features `[B, D]`, and the last layer's patch tokens `[B, P, D]`, without class and register tokens.
        """
        if self.masker is None:
            raise InputError("call Encoder.enable_patches() in the method's constructor, before forward_patches")
        batch_size = len(images)
        if batch_size == 0:  # as in `forward`
            images = images.new_zeros(1, *images.shape[1:])
            mask, visible = (None if each is None else each.new_zeros(1, each.shape[1]) for each in (mask, visible))
        self.masker.mask, self.masker.visible = mask, visible
        try:
            features, tokens = self._features_and_tokens(images)
        finally:
            self.masker.mask = self.masker.visible = None
        num_patches = self.masker.num_patches
        if tokens.ndim != 3 or tokens.shape[1] < num_patches or tokens.shape[2] != self.dim:
            raise _not_a_vit(self.name)
        # Copies, since sharding is unsafe with outputs that are views.
        return features[:batch_size].clone(), tokens[:batch_size, -num_patches:].clone()

    def _features_and_tokens(self, images: Tensor) -> tuple[Tensor, Tensor]:
        backbone: Any = self.backbone
        if hasattr(backbone, "forward_features"):  # timm
            tokens = backbone.forward_features(images)
            return backbone.forward_head(tokens), tokens
        output = self._run_backbone(images)
        return pool(backbone, output, self.pooling), output.last_hidden_state

    def _run_backbone(self, images: Tensor) -> Any:
        if not self._is_mae:
            return self.backbone(images, **self.keywords)
        noise = mae_noise(images, self.backbone.config, training=self.training)
        return self.backbone(images, noise=noise, **self.keywords)

    def freeze(self, fraction: float) -> None:
        """Stop training the first `fraction` of the backbone's blocks, and whatever comes before them.

        A block is a numbered child, such as `layer1.0` or `blocks.7`. In a network without any, each layer is one.

        Args:
            fraction: from 0 (freeze nothing) to 1 (freeze everything).
        """
        depths, count = block_depths(self.backbone)
        for parameter, depth in depths.items():
            if fraction > 0 and min(depth, count) <= fraction * count:
                parameter.requires_grad_(False)

    def train(self, mode: bool = True) -> Self:
        """Set the mode. Parts that came frozen stay in evaluation mode, like batch norm with `has_frozen_statistics`.

        Args:
            mode: True for training, False for evaluation.

        Returns:
            The encoder itself.
        """
        super().train(mode)
        for layer in self.modules():
            if self.has_frozen_statistics and isinstance(layer, _BatchNorm):
                layer.eval()
        for path in self._frozen_parts:
            self.backbone.get_submodule(path).eval()
        return self

    def describe(self) -> dict[str, Any]:
        """Return the architecture and preprocessing, which `restore` needs besides the weights."""
        architecture = {"name": self.name, "options": self.options}
        return {"architecture": architecture, "preprocessing": asdict(self.preprocessing), "origin": self.origin}

    def saved_weights(self) -> dict[str, Tensor]:
        """Return the backbone's state dict, under the names that its library gives tensors in files."""
        return to_saved_names(self.backbone, self.backbone.state_dict())

    def identity(self) -> tuple[dict[str, Any], list[Tensor]]:
        """Return what decides the features, to be hashed: plain settings, and the weights in a fixed order.

        Neither depends on `origin`, or on the version of the network's library.
        """
        description = self.describe()
        del description["origin"]
        if isinstance(self.backbone, Joined):
            parts = [part.identity() for part in self.backbone.encoders]
            description["architecture"]["options"] = {"parts": [settings for settings, _ in parts]}
            return description, [tensor for _, tensors in parts for tensor in tensors]
        if not self.name.startswith("hf:"):
            return description, list(self.backbone.state_dict().values())
        description["architecture"]["options"] = self.options | {"config": own_settings(self.backbone.config)}
        return description, [tensor for _, tensor in sorted(self.saved_weights().items()) if tensor.is_floating_point()]

    @classmethod
    def restore(
        cls, description: Mapping[str, Any], weights: Mapping[str, Tensor], *, folder: Path | None = None
    ) -> "Encoder":
        """Rebuild an encoder without downloading anything.

        Args:
            description: the result of `describe`.
            weights: the result of `saved_weights`, or the backbone's state dict.
            folder: where they were stored. No code is imported from there.

        Returns:
            The encoder, in evaluation mode.
        """
        name = description["architecture"]["name"]
        options = description["architecture"]["options"]
        if is_joined(name):
            parts = [(part, under_prefix(f"parts.{n}.backbone.", weights)) for n, part in enumerate(options["parts"])]
            return join_encoders([cls.restore(*part, folder=folder) for part in parts])
        check_stored_encoder(name, options, folder)
        backbone = make_backbone(name, options, pretrained=False).module
        try:
            backbone.load_state_dict(loadable_state(backbone, weights))
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            raise InputError(f"the stored weights do not fit {name}: {' '.join(str(error).split())[:300]}") from error
        encoder = cls(backbone, name, options, Preprocessing(**description["preprocessing"]))
        encoder.origin = description.get("origin", encoder.origin)
        return encoder.eval()

    def _dry_run(self) -> int:
        """Run one image and return the feature size. Also freeze unused parameters, on which DDP would wait."""
        size = self.preprocessing.size
        channels = len(self.preprocessing.mean)
        self.eval()
        with torch.inference_mode(False), torch.enable_grad():
            try:
                images = torch.zeros(1, channels, size, size)
                features = self(images)
            except (AssertionError, RuntimeError, ValueError) as error:
                if is_out_of_memory(error):
                    raise
                raise InputError(
                    f"the encoder {self.name} fails on a {channels} x {size} x {size} image: {error}"
                ) from error
            if features.ndim != 2:
                raise InputError(f"the encoder {self.name} must return [rows, features], not {list(features.shape)}")
            self._freeze_unused(images, features)
        self.train()
        return features.shape[1]

    def _freeze_unused(self, images: Tensor, features: Tensor) -> None:
        """A user's network may need a parameter only in training, or only when a method passes it a mask."""
        frozen = unused = find_unused(self, features)
        is_users = not type(self.backbone).__module__.startswith(("torchvision.", "timm.", "transformers."))
        if unused and is_users:
            frozen = find_idle_layers(self, unused, images)
            self._optional_parameters = sorted(unused - frozen)
        for name in frozen:
            self.get_parameter(name).requires_grad_(False)
        self.unused_parameters = sorted(name.removeprefix("backbone.") for name in frozen)


def _not_a_vit(name: str) -> InputError:
    return InputError(
        f"this method needs a token for each patch, which the encoder {name} does not give; "
        "choose a plain ViT from timm or transformers, such as encoder=vit_small or encoder=vit_mini"
    )


def _is_frozen(part: nn.Module) -> bool:
    weights = list(part.parameters())
    return not part.training and bool(weights) and not any(weight.requires_grad for weight in weights)


def join_encoders(encoders: Sequence[Encoder]) -> Encoder:
    """One encoder, in evaluation mode, whose features are those of `encoders`, end to end."""
    if len(encoders) == 1:
        return encoders[0].eval()
    backbone = Joined(encoders)
    options = {"parts": [each.describe() for each in encoders]}
    joined = Encoder(backbone, joined_name([each.name for each in encoders]), options, backbone.preprocessing)
    joined.origin = "; ".join(each.origin for each in encoders)
    return joined.eval()


def save_encoder(encoder: Encoder, path: str | Path) -> None:
    """Save the backbone as safetensors, under its own library's tensor names, with its description.

    Args:
        encoder: the encoder to save.
        path: the file to write.
    """
    with atomic(Path(path)) as partial:
        save_tensors(partial, "encoder", encoder.saved_weights(), encoder.describe())


def load_encoder(path: str | Path) -> Encoder:
    """Load a saved encoder.

    Args:
        path: a file from `save_encoder`, or the folder of a run or an export.

    Returns:
        The encoder, in evaluation mode.
    """
    path = Path(path)
    if is_export(path):
        return _load_export(path if path.is_dir() else path.parent)
    file = path / ENCODER_FILE if path.is_dir() else path
    if is_others_file(file):
        raise not_an_encoder(file)
    weights, description = load_tensors(file, "encoder")
    # A lone file in the working folder, or above it, lies among the user's own modules.
    is_among_own_files = Path.cwd().is_relative_to(file.parent.resolve()) and not _is_in_run(file)
    return Encoder.restore(description, weights, folder=None if is_among_own_files else file.parent)


def is_export(path: Path) -> bool:
    """Whether it is the folder of an export, or the weights in one."""
    return bool(describe_export(path.parent if path.name == MODEL_FILE else path))


def _load_export(folder: Path) -> Encoder:
    description = describe_export(folder)
    name, options = description["architecture"]["name"], description["architecture"]["options"]
    if is_joined(name):
        return join_encoders([load_encoder(folder / str(number)) for number in range(len(options["widths"]))])
    if (folder / "model.pt2").exists() and not options:  # A graph is code, and a class's options are not exported.
        raise not_an_encoder(folder)
    return Encoder.restore(description, WeightFile.read(folder).tensors, folder=folder)


def not_an_encoder(path: Path) -> InputError:
    build = f"build_encoder('NAME', weights={str(path)!r})"
    return InputError(
        f"{path} is not an encoder that equipart saved, and this state dict does not say which network it is for. "
        f"Make one with python -c \"from equipart.models import *; save_encoder({build}, 'encoder.safetensors')\", "
        "where NAME is such as resnet50, timm:vit_small_patch16_224 or hf:facebook/dinov2-small"
    )


def _is_in_run(file: Path) -> bool:
    return any(file.with_name(name).exists() for name in (SUMMARY_FILE, "checkpoints", MODEL_FILE))
