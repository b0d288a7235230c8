"""Stand-ins for the models of a hub, in a folder."""

import torch
import transformers


def publish_dinov2(folder):
    """The name of an untrained DINOv2 with three layers and 16 features, for images of 16 pixels."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "image_size": 16, "patch_size": 4}
    transformers.Dinov2Model(transformers.Dinov2Config(**sizes, initializer_range=0.2)).save_pretrained(folder)
    geometry = {"size": {"shortest_edge": 16}, "crop_size": {"height": 16, "width": 16}}
    transformers.BitImageProcessor(**geometry).save_pretrained(folder)
    return f"hf:{folder}"
