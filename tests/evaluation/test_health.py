import numpy as np
import pytest
import torch
from torch.nn import functional as F

from equipart.evaluation.health import HealthMonitor, churn, effective_rank, spread, view_agreement
from equipart.storage.migrate import upgrade_tensors
from equipart.storage.tensor_file import under_prefix, with_prefix

EARLY = "too early to tell"


def views(noise, rows=500, dim=16, seed=0):
    generator = torch.Generator().manual_seed(seed)
    shared, own = torch.randn(rows, dim, generator=generator), torch.randn(2, rows, dim, generator=generator)
    return F.normalize(shared + noise * own, dim=-1)


def verdicts(*epochs, sharpness=10):
    """Each of `epochs` is a number, and the embeddings of 20 steps up to it. The first are also the start's."""
    monitor = HealthMonitor(500, 16)
    monitor.matching.observe_start(epochs[0][1])
    for epoch, embeddings in epochs:
        for rows in np.split(np.arange(500), 20):
            monitor.observe(rows, embeddings[:, rows])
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
    assert list(verdicts((1, views(2)), (2, views(1)))) == [EARLY, "learning"]
    assert list(verdicts((1, views(2)), (3, views(2)), (9, views(2)))) == [EARLY, EARLY, "stalled"]
    assert list(verdicts((1, views(1)), (9, views(2)))) == [EARLY, "stalled"]
    assert list(verdicts((1, views(0.1)), (9, views(0.1)))) == [EARLY, "steady"]
    assert list(verdicts((1, F.normalize(1 + 1e-3 * views(1), dim=-1)))) == ["collapsed"]
    assert list(verdicts((1, views(1)[..., :1].sign() * torch.ones(16) / 4))) == ["collapsed"]


def test_uniform_codes_of_crowded_embeddings_are_a_stall_however_well_the_views_agree():
    crowded = F.normalize(1 + views(0.1), dim=-1)
    assert list(verdicts((1, crowded), (9, crowded), sharpness=2)) == [EARLY, "stalled"]
    assert list(verdicts((1, views(2)), (9, crowded), sharpness=50)) == [EARLY, "learning"]
    assert list(verdicts((1, views(2)), (9, views(0.1)), sharpness=0.1)) == [EARLY, "learning"]


def test_neither_noise_nor_embeddings_that_move_together_are_learning():
    assert "learning" not in verdicts(*[(epoch, views(2, seed=epoch)) for epoch in range(1, 30)])
    drift = torch.randn(20, 16, generator=torch.Generator().manual_seed(0)).repeat_interleave(25, dim=0)
    assert list(verdicts((1, views(100)), (9, F.normalize(drift + views(100, seed=1), dim=-1)))) == [EARLY, "stalled"]


def test_a_run_whose_start_was_not_stored_is_not_called_stalled(tmp_path):
    monitor = HealthMonitor(500, 16)
    state = {name: tensor for name, tensor in monitor.state_dict().items() if not name.startswith("matching.")}
    stored = with_prefix("health.", state | {"first_agreement": torch.tensor(0.1)})
    upgrade_tensors(tmp_path, "checkpoint", stored, {})
    monitor.load_state_dict(under_prefix("health.", stored))
    for rows in np.split(np.arange(1500) % 500, 30):
        monitor.observe(rows, views(2)[:, rows])
    assert monitor.check(lambda rows: None, 9.0, warmup_epochs=2).verdict == "not measured"
