"""All that is needed to give a new image its cluster."""

from pathlib import Path

from torch import Tensor, nn

from equipart.models import Encoder, Head
from equipart.tensor_file import load_tensors, save_tensors, under_prefix, with_prefix

MODEL_FILE = "model.safetensors"


class ClusterModel(nn.Module):
    """`centroids` [clusters, dim] lie in the head's space, or in the encoder's if there is no head."""

    centroids: Tensor

    def __init__(self, encoder: Encoder, head: Head | None, centroids: Tensor) -> None:
        super().__init__()
        self.encoder, self.head = encoder, head
        self.register_buffer("centroids", centroids)

    def save(self, folder: Path) -> None:
        tensors = with_prefix("encoder.", self.encoder.backbone.state_dict()) | {"centroids": self.centroids}
        if self.head is not None:
            tensors |= with_prefix("head.", self.head.state_dict())
        header = self.encoder.describe() | {"head": None if self.head is None else self.head.options}
        save_tensors(folder / MODEL_FILE, "cluster model", tensors, header)

    @classmethod
    def load(cls, folder: str | Path) -> "ClusterModel":
        tensors, header = load_tensors(Path(folder) / MODEL_FILE, "cluster model")
        head = None if header["head"] is None else Head(**header["head"])
        if head is not None:
            head.load_state_dict(under_prefix("head.", tensors))
        return cls(Encoder.restore(header, under_prefix("encoder.", tensors)), head, tensors["centroids"]).eval()
