"""The importance matrices that come with the package."""

import numpy as np
import pytest

from edge_smcsd.models import importances


def test_a_matrix_keeps_its_ratios_to_a_tenth(tmp_path, monkeypatch):
    monkeypatch.setattr(importances, "FOLDER", tmp_path)
    values = np.exp(np.random.default_rng(0).uniform(-15, 15, 500))
    importances.save("Owner/Model", {"weight": values})
    np.testing.assert_allclose(importances.of("owner/model")["weight"], values / values.max(), rtol=0.1)
    assert importances.of("owner/other") == {}


@pytest.mark.parametrize(("size", "layers", "width"), [("135M", 30, 576), ("360M", 32, 960), ("1.7B", 24, 2048)])
def test_each_language_model_that_we_convert_has_one_for_every_layer(size, layers, width):
    matrices = importances.of(f"HuggingFaceTB/SmolLM2-{size}-Instruct")
    assert len(matrices) == 7 * layers
    assert matrices[f"blk.{layers - 1}.ffn_up.weight"].shape == (width,)
