"""Our attention kernel against float64, and against llama.cpp's error."""

from dataclasses import replace

import numpy as np
import pytest

from edge_smcsd.llama.kernels.attention import random_chain, random_patches

TYPES = ["F16", "Q8_0", "Q4_0"]


def ours(plugin, attention, threads=1):
    before = plugin.counts().attentions
    with plugin.accepting():
        found = attention.run(threads).values
    assert plugin.counts().attentions == before + 1
    return found


def check(plugin, attention, threads=1):
    exact = attention.exact()
    found = ours(plugin, attention, threads)
    error, theirs = (np.linalg.norm(one - exact) / np.linalg.norm(exact) for one in (found, attention.run().values))
    # llama.cpp reads an F16 cache in float32 too, and there the two tie, give or take their rounding.
    assert error <= theirs + 4 * np.finfo(np.float32).eps and error < 4e-6
    assert np.abs(found - exact).max() < 5e-5


def chain(kind, *shape, seed=0, value_size=0):
    return replace(random_chain(np.random.default_rng(seed), *shape, value_size=value_size), cache_types=(kind, kind))


@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize(("heads", "kv_heads"), [(5, 5), (9, 3), (8, 1)])
def test_any_number_of_rows_and_cells(any_plugin, kind, heads, kv_heads):
    for i, rows in enumerate([*range(1, 15), 23, 63, 64, 131, 300]):
        cells = rows + [0, 1, 31, 63, 64, 250, 700][i % 7] + (rows == 1)
        check(any_plugin, chain(kind, rows, cells, heads, kv_heads, 64), threads=1 + i % 5)


@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize("sizes", [(32, 32), (80, 80), (96, 96), (112, 112), (128, 128), (192, 128), (64, 160), (256, 256), (512, 512), (576, 512)])  # fmt: skip
def test_head_sizes(any_plugin, kind, sizes):
    types = ["F16" if size % 32 else kind for size in sizes]
    for rows in (1, 3, 9, 70):
        attention = chain(kind, rows, 200, 4, 2, sizes[0], value_size=sizes[1])
        check(any_plugin, replace(attention, cache_types=types), threads=2)


@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize("rows", [1, 5, 100])
@pytest.mark.parametrize("feature", ["window", "sinks", "cap", "tight cap", "no lists", "mixed types", "steep"])
def test_features(any_plugin, kind, rows, feature):
    attention = chain(kind, rows, 400, 6, 3, 64)
    too_old = np.arange(512) <= np.arange(400 - rows, 400)[:, None] - 37
    change = {
        "window": {"mask": np.where(too_old, -np.inf, attention.mask)},
        "sinks": {"sinks": np.array([-200, -3, 0, 4, 9, 200], np.float32)},
        "cap": {"cap": 50.0},
        "tight cap": {"cap": 0.05},
        "no lists": {"lists": None},
        "mixed types": {"cache_types": ("Q8_0", kind)},
        "steep": {"keys": attention.keys * np.linspace(0.1, 5, 512, dtype=np.float32)[:, None, None]},
    }
    check(any_plugin, replace(attention, **change[feature]), threads=3)


@pytest.mark.parametrize("seed", range(12))
def test_conversations_that_share_a_pool(any_plugin, seed):
    """Cells are scattered among owners; rows branch, and come as one merged list or as a slice each."""
    rng = np.random.default_rng(seed)
    replies, rows = int(rng.integers(2, 6)), int(rng.choice([1, 3, 30]))
    attention = chain(TYPES[seed % 3], replies * rows, 1024, 4, 2, 64, seed=seed)
    owner = np.repeat(rng.integers(0, replies + 1, 1024), rng.choice([1, 1, 70], 1024))[:1024]
    owner[-2 * replies :] = np.arange(2 * replies) % replies
    held = (owner == np.arange(replies)[:, None]) | (np.arange(1024) < rng.choice([0, 100, 800]))
    sees = np.repeat(held, rows, axis=0) & ((np.arange(1024) < 900) | (rng.random((replies * rows, 1024)) < 0.8))
    slices = replies if seed % 2 else 1
    sees = sees.reshape(slices, -1, 1024)
    order = np.argsort(~sees.any(axis=1), kind="stable")
    lists = np.where(np.take_along_axis(sees.any(axis=1), order, 1), order, -1).astype(np.int32)
    mask = np.where(np.take_along_axis(sees, order[:, None], 2), 0.0, -np.inf)
    attention = replace(attention, queries=attention.queries.reshape(slices, -1, 4, 64), mask=mask, lists=lists)
    check(any_plugin, attention, threads=1 + seed % 4)


def test_cells_that_no_row_sees_are_never_read(any_plugin):
    attention = chain("F16", 4, 300, 4, 4, 64)
    attention.mask[:, :, 50:200:3] = -np.inf
    expected, hidden = ours(any_plugin, attention), (attention.mask[0] < 0).all(axis=0)
    attention.keys[hidden] = attention.values[hidden] = np.nan
    assert np.array_equal(ours(any_plugin, attention), expected)


@pytest.mark.parametrize("rows", [1, 3])
def test_a_row_that_sees_nothing_gives_zeros(any_plugin, rows):
    attention = chain("F16", rows, 100, 2, 2, 64)
    attention.mask[0, 0] = -np.inf
    found = ours(any_plugin, attention, threads=2)
    assert not found[0, 0].any() and found[0, 1:].all()


@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize("cells", [63, 290])
def test_a_chain_rounds_as_its_rows_do_alone(any_plugin, kind, cells):
    attention = chain(kind, 63, cells, 4, 2, 64)
    together = ours(any_plugin, attention, threads=3)
    for rows in [slice(i, i + 1 + i % 5) for i in range(0, 60, 3)]:
        alone = replace(attention, queries=attention.queries[:, rows], mask=attention.mask[:, rows])
        assert np.array_equal(ours(any_plugin, alone, threads=3), together[:, rows])


@pytest.mark.parametrize("change", [{"alibi": 8.0}, {"cache_types": ("Q5_0", "Q5_0")}, {"size": 72}, {"size": 640}])
def test_the_rest_is_left_to_llama_cpp(plugin, change):
    change = dict(change)
    attention = replace(chain("F16", 2, 100, 2, 2, change.pop("size", 64)), **change)
    before = plugin.counts()
    with plugin.accepting():
        found = attention.run().values
    assert plugin.counts() == before
    assert np.array_equal(found, attention.run().values)


@pytest.mark.parametrize(("patches", "size"), [(32, 64), (33, 16), (100, 72), (257, 80), (530, 64)])
def test_an_encoders_patches_all_see_each_other(any_plugin, patches, size):
    attention = random_patches(np.random.default_rng(0), patches, heads=3, size=size)
    assert np.abs(ours(any_plugin, attention, threads=1 + patches % 4) - attention.exact()).max() < 2e-5
