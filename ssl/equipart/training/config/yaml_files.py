"""OLD: goes once its caller has switched."""

from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from equipart.training.config import request


def read_yaml(path: Path) -> Any:
    return OmegaConf.create(request.read_yaml(path)), None
