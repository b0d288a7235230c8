import pytest
import torchvision
from torch import nn


@pytest.fixture
def resnet(monkeypatch):
    """What `resnet18` gives for the length of a test: a ResNet with four channels, which is quick to make."""

    def make(*_, **__):
        model = torchvision.models.ResNet.__new__(torchvision.models.ResNet)
        nn.Module.__init__(model)
        layers = {"conv1": nn.Conv2d(3, 4, 7, 2, 3, bias=False), "bn1": nn.BatchNorm2d(4), "relu": nn.ReLU()}
        layers["maxpool"] = nn.MaxPool2d(3, 2, 1)
        layers |= {f"layer{n}": nn.Sequential(torchvision.models.resnet.BasicBlock(4, 4)) for n in (1, 2, 3, 4)}
        for name, layer in (layers | {"avgpool": nn.AdaptiveAvgPool2d(1), "fc": nn.Linear(4, 2)}).items():
            model.add_module(name, layer)
        return model

    monkeypatch.setattr(torchvision.models, "get_model", make)
    model = make()
    model.fc = nn.Identity()
    return model
