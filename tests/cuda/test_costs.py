"""What a call costs a GPU, as the emulator counts it."""

import re

import numpy as np
import pytest

import reprosum as rs
from benchmarks import gpu_costs, gpu_steps
from reprosum.cuda.runtime.gpu import Gpu
from tests.backends import GPU_ROUTES, forced
from tests.helpers import ROOT, assert_same_bits, hard


@pytest.mark.parametrize("name", gpu_costs.CALLS)
def test_only_an_index_is_waited_for(name):
    counts = gpu_costs.measure(name, 1 << 14)
    has_index = name.startswith(("scatter", "segment", "bincount"))
    assert counts["host_reads"] == has_index and not counts["device_waits"]
    assert counts["bytes_to_host"] < 100


def test_a_scatter_reads_its_terms_and_its_index_once(gpu):
    """Each pass over either would read four more bytes a term of the wider type."""
    rng, terms, read = np.random.default_rng(0), 1 << 17, []
    x, index = rng.integers(1, 9, terms), rng.integers(0, 100, terms)
    for dtype, entries in ("f4", "i8"), ("f4", "i4"), ("f8", "i8"):
        rs.scatter(gpu.to_device(x.astype(dtype)), gpu.to_device(index.astype(entries)), 0, 100)
        read.append(gpu.counts.pop("bytes_read") / (4 * terms))
    assert round(read[0] - read[1]) == round(read[2] - read[0]) == 1


def test_a_float32_scatter_moves_at_most_16_bytes_a_term():
    counts = gpu_costs.measure("scatter, float32", gpu_costs.TERMS)
    assert counts["bytes_read"] + counts["bytes_written"] <= 16 * gpu_costs.TERMS


@pytest.mark.parametrize("name", gpu_steps.MODELS)
def test_a_step_waits_once_and_takes_at_most_twice_torchs_launches(name):
    theirs, ours = gpu_steps.by_torch(name), gpu_steps.in_the_mode(name, is_timed=False)[0]
    assert ours.waits.total() <= theirs.waits.total() + 1
    assert theirs.launches.total() < ours.launches.total() <= 2 * theirs.launches.total()


def test_wide_rows_and_segments_have_no_atomics_on_terms(gpu):
    x = gpu.to_device(hard(np.random.default_rng(0), "normal", (1000, 16), "f4"))
    rs.segment_csr(x[:, 0], range(0, 1000, 10))
    assert gpu.counts.pop("atomics") < 5
    rs.scatter(x, np.arange(1000) % 50, dim_size=50)
    assert gpu.counts.pop("atomics") < 1005  # one numbers each row
    rs.scatter(x[:, :15], np.arange(1000) % 50, dim_size=50)
    assert gpu.counts["atomics"] >= 15_000


def test_links_take_four_bytes_a_term_and_the_unlinked_route_has_none(gpu):
    """Both routes run the same kernels, so only their memory tells them apart."""
    terms, peaks = 10_000, []
    src, index = gpu.to_device(np.ones(terms, "f4")), gpu.to_device(np.arange(terms) % 9)
    for route in "tables", "unlinked":
        gpu.counts.clear()
        with forced(GPU_ROUTES[route]):
            rs.scatter(src, index, 0, 9)
        peaks.append(gpu.counts["peak_bytes"])
    assert round((peaks[0] - peaks[1]) / terms) == 4


def test_the_documented_costs_are_the_emulators():
    assert gpu_costs.table() in (ROOT / "docs" / "cuda-internals.md").read_text()


def test_rung_3_stays_on_the_device(gpu):
    x = hard(np.random.default_rng(0), "near overflow", (100, 100), "f8")
    index = np.arange(100) % 7
    for call in (
        rs.sum,
        rs.var,
        rs.cumsum,
        lambda y: rs.scatter(y, index),
        lambda y: rs.matmul(y, y),
    ):
        gpu.counts.clear()
        assert_same_bits(gpu.to_host(call(gpu.to_device(x))), call(x))
        assert gpu.counts["bytes_to_host"] < 5000
    assert gpu.ran("finish_exactly") and gpu.ran("scan_exactly")


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_estimates_settle_ordinary_data(gpu, dtype, monkeypatch):
    def launch(device, kernel, *arguments, launch=Gpu.launch):
        if not re.search("exactly|resolve|scan_states", kernel.name):
            launch(device, kernel, *arguments)

    monkeypatch.setattr(Gpu, "launch", launch)
    x = hard(np.random.default_rng(0), "normal", (150, 150), dtype)
    for call in rs.sum, lambda y: rs.sum(y[:10], 0), rs.var, rs.cumsum, lambda y: rs.matmul(y, y):
        with forced({"sums.ladder": {"FEW_TERMS": 0}}):
            assert_same_bits(gpu.to_host(call(gpu.to_device(x))), call(x))
    assert not gpu.ran("exactly")


@pytest.mark.parametrize("cells", [1000, 10**6])
@pytest.mark.parametrize("fold", [None, 3])
def test_a_hub_does_not_queue_the_atomics(gpu, cells, fold, monkeypatch):
    rng, rows = np.random.default_rng(0), 50_000
    index = gpu.to_device(np.where(rng.random(rows) < 0.9, 123, rng.integers(0, cells, rows)))
    src, hottest = gpu.to_device(hard(rng, "normal", rows, "f4")), []
    for hubs_from in 0, rows + 1:
        monkeypatch.setattr("reprosum.cuda.scatter.table.HUBS_FROM", hubs_from)
        gpu.counts.clear()
        rs.scatter(src, index, dim_size=cells, fold=fold)
        hottest.append(gpu.counts["most_on_one_word"])
    assert hottest[0] <= 1024 and hottest[1] > 0.8 * rows


def test_an_update_costs_the_same_in_any_target(gpu):
    src, moved = gpu.to_device(np.ones(100)), set()
    for cells in 10**5, 10**7:
        target = gpu.to_device(np.zeros(cells))
        gpu.counts.clear()
        rs.index_add_(target, 0, np.arange(100) * 997, src)
        moved.add(gpu.counts["bytes_written"])
    assert len(moved) == 1
