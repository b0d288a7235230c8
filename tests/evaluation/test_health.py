import numpy as np
import pytest
import torch
from torch.nn import functional as F

from equipart.evaluation.health import HealthMonitor, churn, effective_rank, spread, view_agreement


def views(noise, rows=500, dim=16):
    generator = torch.Generator().manual_seed(0)
    shared, own = torch.randn(rows, dim, generator=generator), torch.randn(2, rows, dim, generator=generator)
    return F.normalize(shared + noise * own, dim=-1)


def verdicts(*epochs, sharpness=10):
    monitor = HealthMonitor(500, 16)
    for epoch, embeddings in epochs:
        monitor.observe(np.arange(500), embeddings)
        yield monitor.check(lambda rows: sharpness * rows, float(epoch), warmup_epochs=2).verdict


def test_figures_of_known_embeddings():
    axes = torch.eye(8)[:5].repeat(3, 1)
    assert effective_rank(axes) == pytest.approx(5)
    assert spread(axes) == pytest.approx(0.8**0.5)
    assert spread(axes[:1].expand(9, -1)) == 0
    assert view_agreement(*views(0)) == pytest.approx(1)
    assert abs(view_agreement(*views(100))) < 0.05


def test_churn_ignores_renumbering():
    before = torch.tensor([0, 0, 0, 1, 1])
    assert churn(before, torch.tensor([4, 4, 4, 0, 0])) == 0
    assert churn(before, torch.tensor([4, 4, 0, 0, 0])) == pytest.approx(0.2)


def test_verdicts():
    assert list(verdicts((1, views(2)), (9, views(1)))) == ["learning", "learning"]
    assert list(verdicts((1, views(2)), (3, views(2)), (9, views(2)))) == ["learning", "learning", "stalled"]
    assert list(verdicts((1, views(0.1)), (9, views(0.1)))) == ["learning", "learning"]
    assert list(verdicts((1, F.normalize(1 + 1e-3 * views(1), dim=-1)))) == ["collapsed"]
    assert list(verdicts((1, views(1)[..., :1].sign() * torch.ones(16) / 4))) == ["collapsed"]


def test_uniform_codes_of_crowded_embeddings_are_a_stall_however_well_the_views_agree():
    crowded = F.normalize(1 + views(0.1), dim=-1)
    assert list(verdicts((1, crowded), (9, crowded), sharpness=2)) == ["learning", "stalled"]
    assert list(verdicts((1, crowded), (9, crowded), sharpness=50)) == ["learning", "learning"]
    assert list(verdicts((1, views(0.1)), (9, views(0.1)), sharpness=0.1)) == ["learning", "learning"]
