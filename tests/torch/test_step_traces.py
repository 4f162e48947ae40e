"""Traces of steps, and checking a run against a stored trace."""

import hashlib
import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import reprosum.torch as rt
from reprosum._traces import diff
from reprosum.torch._trace import checksums
from tests.helpers import ROOT, run_script
from tests.launcher import torchrun

EXAMPLE = "examples/whole_run.py"


def built(kind=torch.optim.AdamW, layers=2):
    with rt.reproducible():
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(3, 3) for _ in range(layers)))
    return model, kind(model.parameters(), lr=0.1)


def train(model, optimiser, steps, spoilt_at=None):
    for step in steps:
        optimiser.zero_grad()
        with rt.reproducible():
            model(torch.full((3,), float(step))).square().sum().backward()
            if step == spoilt_at:
                model[1].bias.grad[0] *= 1.001
            optimiser.step()


@pytest.fixture
def stored(tmp_path):
    with rt.trace(path := tmp_path / "stored", every="step"):
        train(*built(), range(6))
    return path


def test_the_first_step_that_differs_stops_the_run_and_names_the_parameter(stored, tmp_path):
    with rt.trace(None, every="step", expect=stored):
        train(*built(), range(6))
    steps, text = iter(range(6)), r"part at step 4, in Sequential.1.bias \(1 of its 4"
    with (
        pytest.raises(AssertionError, match=text),
        rt.trace(own := tmp_path / "own", every="step", expect=stored),
    ):
        train(*built(), steps, spoilt_at=3)
    assert next(steps) == 4
    status, lines = diff.compare(str(stored), str(own))
    assert status == diff.DIFFERENT and "step 4, in Sequential.1.bias" in lines[0]


@pytest.mark.parametrize("spoilt_at", [None, 4])
def test_a_resumed_run_is_checked_against_the_middle(stored, spoilt_at):
    train(*(run := built()), range(3))
    try:
        with rt.trace(None, every="step", expect=stored):
            train(*run, range(3, 9), spoilt_at)
        verdict = "agrees"
    except AssertionError as error:
        verdict = str(error)
    assert ("agrees" if spoilt_at is None else "step 5") in verdict


def test_a_check_cannot_pass_in_silence(stored):
    with pytest.raises(AssertionError, match="No step was compared"):  # noqa: SIM117
        with rt.trace(None, every="step", expect=stored):
            pass
    with pytest.raises(AssertionError, match="other shapes"):  # noqa: SIM117
        with rt.trace(None, every="step", expect=stored):
            train(*built(layers=3), range(1))
    with (
        pytest.raises(AssertionError, match="step 2"),
        rt.trace(None, every="step", expect=stored),
        pytest.raises(AssertionError),
    ):
        train(*built(), range(2), spoilt_at=1)


def test_bad_arguments_leave_the_stored_trace(stored):
    before = stored.read_bytes()
    for text, path, options in [
        ("would be overwritten", stored, {"every": "step", "expect": stored}),
        ("has a line for every step", None, {"expect": stored}),
        ("cannot be read", stored, {"expect": stored.parent / "missing"}),
        ("every must be", stored, {"every": "epoch"}),
    ]:
        with pytest.raises(ValueError, match=text), rt.trace(path, **options):
            pass
    assert stored.read_bytes() == before


def test_a_trace_of_ops_can_be_expected_too(tmp_path):
    def run(steps, spoilt_at=None, path=None, expect=tmp_path / "ops"):
        made = built()
        with rt.trace(path, expect=expect):
            train(*made, range(steps), spoilt_at)

    run(2, path=tmp_path / "ops", expect=None)
    run(2)
    for text, given in {"part at op": (2, 1), "the run ends": (1,), "the trace ": (3,)}.items():
        with pytest.raises(AssertionError, match=text):
            run(*given)


def test_many_parameters_share_hashes_and_an_optimiser_with_no_count_is_counted(tmp_path):
    with rt.trace(path := tmp_path / "many", every="step"):
        train(*built(torch.optim.SGD, layers=100), range(2))
    first, second = map(json.loads, path.read_text().splitlines()[1:-1])
    assert (first[0], second[0], len(second[2]), second[3]) == (1, 2, 100, [])
    assert first[3][1] == "one of the 2 from Sequential.1.weight to Sequential.1.bias"


def defined_sum(x):
    """As docs/traces.md has it, in Python's integers."""
    total, size = 0, x.itemsize
    quiet = torch.tensor([float("nan")], dtype=x.dtype).abs()
    data = torch.where(x.isnan(), quiet, x).flatten().view(torch.uint8).numpy().tobytes()
    for at in range(x.numel()):
        bits = int.from_bytes(data[at * size :][:size], "little", signed=True) % 2**64
        key = ((at + 1) * 0x1E3779B97F4A7C15 + 2**63) % 2**64 - 2**63
        total += (bits ^ bits >> 32) * (key ^ key >> 29 | 1)
    return (total + 2**63) % 2**64 - 2**63


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_both_devices_take_the_defined_sum(dtype):
    x = torch.randn(7, 30).to(dtype)
    x[0, :4] = torch.tensor([-0.0, float("inf"), float("nan"), -float("nan")])
    assert checksums.of_parameters([x.T.contiguous().T])[0] == defined_sum(x)
    assert checksums.by_torch(x, None) == defined_sum(x)
    halves = [
        checksums.by_torch(y.contiguous(), torch.arange(7) * 30 + at)
        for at, y in [(0, x[:, :9]), (9, x[:, 9:])]
    ]
    assert sum(halves) == defined_sum(x)


def test_any_flipped_bit_and_any_swap_changes_the_sum():
    x = np.random.default_rng(0).random(6)
    changed = [x, -x, x[[1, 0, 2, 3, 4, 5]], x * [-1, -1, 1, 1, 1, 1]]
    changed += [
        (x.view("u8") ^ np.eye(6, dtype="u8")[at] << np.uint64(bit)).view("f8")
        for at in range(6)
        for bit in range(64)
    ]
    assert len(set(checksums.of_parameters(list(map(torch.from_numpy, changed))))) == len(changed)


def test_version_2(stored):
    """Never write this file again. A new version adds one of its own."""
    assert diff.compare(str(ROOT / "tests/stored/trace-v2.jsonl"), str(stored))[0] == diff.EQUAL
    train(*(run := built()), range(1))
    data = defined_sum(run[0][0].weight.detach()).to_bytes(8, "little", signed=True)
    first_step = json.loads(stored.read_text().splitlines()[1])
    assert first_step[2][0] == hashlib.blake2b(data, digest_size=8).hexdigest()


def checked(*arguments):
    command = "-m", "reprosum", "run", "--every", "step", "--expect", "examples/whole_run.trace"
    return *command, *arguments


def test_the_example_passes_its_stored_trace_and_plain_torch_fails_it():
    assert "step 20" in run_script(*checked(EXAMPLE))
    command = [sys.executable, *checked("--plain", EXAMPLE, "--plain")]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 1 and "part at step 1, in" in done.stderr


def test_the_example_passes_it_on_ranks_and_when_it_is_resumed(tmp_path):
    saved = "--checkpoint", str(tmp_path / "checkpoint")
    assert "step 20" in torchrun(2, *checked(EXAMPLE, "--part-size=3", "--workers=2"))
    assert "step 7" in run_script(*checked(EXAMPLE, "--stop=7", *saved))
    assert "step 20" in torchrun(3, *checked(EXAMPLE, "--part-size=4", *saved))
