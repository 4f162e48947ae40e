"""trace and diff."""

import contextlib
import json
import math
import os
import struct
import subprocess
import sys
import threading
import tracemalloc
from pathlib import Path

import pytest
import torch
import xxhash
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import reprosum as rs
import reprosum.torch as rt
from reprosum._traces import diff
from reprosum._traces.file import Reader
from tests import models
from tests.helpers import ROOT, run_python

BLOCKS = {"plain": contextlib.nullcontext, "mode": rt.reproducible}


@pytest.fixture
def traced(tmp_path):
    """Return the path of a trace of a call."""

    def run(call, *arguments):
        path = tmp_path / str(len(list(tmp_path.iterdir())))
        with rt.trace(path):
            call(*arguments)
        return str(path)

    return run


def verdict(first, second):
    status, lines = diff.compare(str(first), str(second))
    return status, "\n".join(lines)


def records(path):
    return [record for _, record in Reader(path).records()]


def train(build):
    torch.manual_seed(0)
    model, loss = build()
    optimiser = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        models.step(model, loss, optimiser)
    return rt.fingerprint([model, optimiser])


def odd_model():
    """These take other formulas under a dispatch mode, or leave scratch unwritten."""
    model = nn.ModuleList([nn.LSTM(4, 5), nn.EmbeddingBag(9, 5), nn.Linear(5, 5)])
    x, bags = torch.randn(7, 3, 4), torch.randint(9, (3, 4))

    def loss():
        out = checkpoint(model[2], model[0](x)[0] + model[1](bags), use_reentrant=False)
        partly = torch.empty(9).index_put_([torch.tensor([1])], out.detach()[0, 0, 0])
        ctc = functional.ctc_loss(out.log_softmax(2), 1 + bags[:, :2] % 4, [7, 5, 6], [2, 1, 2])
        return (out + 1).prod(0).sum() + out.cumprod(0).sum() + rs.sum(out) + ctc + partly[1]

    return model, loss


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("build", [models.bert, models.convolutional, odd_model])
def test_equal_runs_have_equal_traces_and_tracing_changes_no_result(block, build, traced):
    results = []
    with BLOCKS[block]():
        paths = [traced(lambda: results.append(train(build))) for _ in range(2)]
        assert results == [train(build)] * 2
    assert verdict(*paths)[0] == 0 and len(records(paths[0])) > 200


def test_the_order_of_the_blocks_does_not_matter(traced, tmp_path):
    with rt.reproducible():
        inside = traced(train, models.convolutional)
    with rt.trace(tmp_path / "outer"):
        outside = traced(rt.reproducible()(train), models.convolutional)
    assert verdict(inside, outside)[0] == verdict(inside, tmp_path / "outer")[0] == 0


class Skewed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.factor, None


class Inner(nn.Module):
    def forward(self, x, factor):
        return Skewed.apply(x, factor)


class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Inner()

    def forward(self, *given):
        return self.inner(*given)


@pytest.mark.parametrize("block", BLOCKS)
def test_a_difference_in_the_backward_pass_is_placed_at_its_forward_line(block, traced):
    def step(factor):
        Outer()(torch.ones(3, requires_grad=True), factor).sum().backward()

    with BLOCKS[block]():
        status, text = verdict(*[traced(step, torch.tensor(n)) for n in (2.0, 3.0)])
    line = Skewed.forward.__code__.co_firstlineno + 3
    assert status == 1 and "aten.mul (backward pass, SkewedBackward)" in text
    assert "Outer.inner (Inner)" in text and f"test_traces.py:{line}" in text
    assert "handed a tensor that already differed" in text and "input other" in text


def test_each_cause(traced):
    x = torch.ones(3)

    def cause(first, second):
        status, text = verdict(traced(first), traced(second))
        return text if status == 1 else None

    assert "computed differently" in cause(*[lambda: torch.rand(3)] * 2)
    terms = torch.tensor([1e8, 1, -1e8])
    assert "computed differently" in cause(terms.sum, rt.reproducible()(terms.sum))
    assert "a number or an option" in cause(lambda: x * 2, lambda: x * 3)
    assert "different ops" in cause(x.exp, x.neg)
    assert "ends, and" in cause(x.exp, lambda: x.exp().exp())
    assert "already differed" in cause(lambda: rs.sum(x), lambda: rs.sum(terms))
    with torch.inference_mode():
        assert "aten.dot" in cause(lambda: x @ x, lambda: x @ terms)

    def altered(amount):
        y = x * 2
        y.numpy()[0] += amount
        y + 1

    assert "already differed" in cause(lambda: altered(0), lambda: altered(1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex128], ids=str)
@pytest.mark.parametrize("rows", [3, 300_000])
def test_hashes_follow_values_and_not_strides_or_a_nans_bits(dtype, rows, traced):
    x = torch.randn(rows, 3).to(dtype)
    x[-1, -1] = math.nan
    same, other = x.T.contiguous().T, x.clone()
    same[-1, -1], other[-1, 0] = -math.nan, math.inf
    paths = [traced(y.clone) for y in (x, same, other)]
    assert [verdict(paths[0], path)[0] for path in paths[1:]] == [0, 1]


@pytest.mark.filterwarnings("ignore")
def test_tensors_of_other_kinds(traced):
    def use(scale):
        x = torch.eye(4) * scale
        return [x.to_sparse(), x.to_sparse_csr(), x.to_mkldnn(), x.to(torch.float8_e4m3fn)]

    for first, second in zip(use(1), use(2), strict=True):
        assert [verdict(traced(first.clone), traced(y.clone))[0] for y in (first, second)] == [0, 1]


def test_threads_are_compared_apart_and_a_forked_child_writes_nothing(traced):
    def run(is_first, factor):
        turn = threading.Event()
        thread = threading.Thread(target=lambda: (turn.wait(), torch.ones(2) * factor))
        thread.start()
        for step in (turn.set, thread.join, torch.ones(1).neg)[:: 1 if is_first else -1]:
            turn.set() if step == thread.join else None
            step()

    paths = [traced(run, *given) for given in ((True, 2), (False, 2), (False, 3))]
    assert [verdict(paths[0], path)[0] for path in paths[1:]] == [0, 1]
    loader = torch.utils.data.DataLoader(range(4), num_workers=2, collate_fn=torch.tensor)
    assert "aten.lift_fresh" not in {record.op for record in records(traced(list, loader))}


def test_a_cut_file_is_read_as_far_as_it_goes(traced, tmp_path):
    def run(factor):
        (torch.ones(2).exp() * factor).neg().neg()

    whole, other, cut = traced(run, 2), traced(run, 3), tmp_path / "cut"
    data = (tmp_path / "0").read_bytes()
    ends = [at + 1 for at, byte in enumerate(data) if byte == ord("\n")]
    for size in range(ends[0], len(data) - 1):
        cut.write_bytes(data[:size])
        status, text = verdict(cut, whole)
        assert "cut short" in text and status == (size < ends[-2] - 1)
        assert ("a number" in verdict(cut, other)[1]) == (size >= ends[3] - 1)


def test_traces_that_come_through_pipes(traced):
    a, b = (traced(lambda n=n: torch.ones(2) * n) for n in (2, 3))
    for other, status in (a, 0), (b, 1):
        command = f"{sys.executable} -m reprosum diff <(cat {a}) <(cat {other})"
        done = subprocess.run(["bash", "-c", command], capture_output=True, text=True, cwd=ROOT)
        assert done.returncode == status and "equal: 0" not in done.stdout


@pytest.mark.parametrize(
    "spoil",
    [
        lambda lines: [*lines[:2], b"?\n", *lines[2:]],
        lambda lines: lines[:2],
        lambda lines: [*lines[:2], lines[2][:30]],
        lambda lines: [*lines[:2], lines[-1], *lines[2:]],
    ],
    ids=["damaged", "cut", "cut in a line", "two ends"],
)
def test_what_was_not_compared_is_not_called_equal(traced, spoil):
    paths = [Path(traced(lambda n=n: torch.ones(2) * n)) for n in (2, 3)]
    for path in paths:
        path.write_bytes(b"".join(spoil(path.read_bytes().splitlines(True))))
    status, text = verdict(*paths)
    assert status == 2 and "agree for 1 ops" in text and "equal" not in text


def test_a_crash_loses_nothing(tmp_path):
    path = str(tmp_path / "trace")
    run_python(
        f"import os, torch, reprosum.torch as rt\nwith rt.trace({path!r}):\n"
        "    torch.ones(2).exp(); os._exit(0)"
    )
    assert [record.op for record in records(path)] == ["aten.ones", "aten.exp"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "cannot be read"),
        (b"", "not a trace"),
        (b"\xff\x00PK" * 10**5, "not a trace"),
        (b'{"format": "reprosum trace", "version": 3}\n', "newer reprosum"),
    ],
    ids=["missing", "empty", "binary", "newer"],
)
def test_a_file_that_is_no_trace(data, message, tmp_path, traced, capsys):
    if data is not None:
        (tmp_path / "bad").write_bytes(data)
    assert diff.main(traced(torch.ones, 1), str(tmp_path / "bad")) == 2
    assert message in capsys.readouterr().err


def test_a_trace_holds_no_values_and_follows_its_documented_format(traced):
    path = traced(lambda: (torch.tensor([1234.5]) * 6789.25).item())
    with open(path) as file:
        text = file.read()
    header, _, product, _, end = map(json.loads, text.splitlines())
    assert "1234.5" not in text and "6789.25" not in text and "8381329" not in text
    assert (header["format"], header["version"], end) == ("reprosum trace", 1, {"end": True})
    hashes = [xxhash.xxh3_64_hexdigest(x) for x in (b"other=6789.25", struct.pack("<f", 1234.5))]
    assert product[:4] == [0, "aten.mul", False, ""]
    assert product[6:8] == [hashes[0], [["self", "float32(1,)", hashes[1]]]]


def stored_run():
    torch.manual_seed(0)
    x = torch.full((70_000,), math.nan)
    nn.Linear(3, 2)(torch.randn(4, 3)).square().sum().backward()
    x.neg()


def test_version_1(traced):
    """Never write this file again. A new version adds one of its own."""
    with rt.reproducible():
        path = traced(stored_run)
    assert verdict(ROOT / "tests" / "stored" / "trace-v1.jsonl", path)[0] == 0


def test_memory_does_not_grow_with_the_run(tmp_path):
    layer, x = nn.Linear(2, 2), torch.ones(2)

    def steps(count):
        for _ in range(count):
            layer(x).sum().backward()
        return tracemalloc.get_traced_memory()[0]

    with rt.trace(tmp_path / "trace"):
        steps(10)
        tracemalloc.start()
        before, after = steps(10), steps(1000)
    tracemalloc.reset_peak()
    status = verdict(tmp_path / "trace", tmp_path / "trace")[0]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert status == 0 and max(after, peak) - before < os.path.getsize(tmp_path / "trace") / 10


LLAMA = """
import sys, torch, reprosum.torch as rt
from transformers import LlamaConfig, LlamaForCausalLM
config = LlamaConfig(vocab_size=20, hidden_size=16, intermediate_size=8, num_hidden_layers=1,
                     num_attention_heads=1, head_dim=2000)
for name in "before", "after":
    model = LlamaForCausalLM(config)
    with rt.reproducible():
        model = model if name == "before" else LlamaForCausalLM(config)
        torch.manual_seed(0)
        for weight in model.parameters():
            torch.nn.init.normal_(weight)
        with rt.trace(f"{folder}/{name}"):
            model(torch.arange(9)[None])
    print(rt.fingerprint(model), rt.fingerprint(model, all_buffers=True))
"""


def test_a_rotary_table_that_was_made_outside_the_mode_is_found(tmp_path):
    folders, printed = [tmp_path / "here", tmp_path / "there"], []
    for folder, settings in zip(folders, ({}, {"ATEN_CPU_CAPABILITY": "default"}), strict=True):
        folder.mkdir()
        printed.append(run_python(f"folder = {str(folder)!r}\n{LLAMA}", **settings).split())
    assert [a == b for a, b in zip(*printed, strict=True)] == [True, False, True, True]
    assert verdict(*(folder / "after" for folder in folders))[0] == 0
    status, text = verdict(*(folder / "before" for folder in folders))
    assert status == 1 and "already differed" in text and "model.rotary_emb.inv_freq" in text
