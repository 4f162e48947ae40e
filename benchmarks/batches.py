"""global_batch() against the same step in the mode."""

import contextlib
import functools
import tempfile
import time
from typing import Any
from unittest import mock

import torch
from torch.nn import functional

import reprosum as rs
import reprosum.torch as rt
from benchmarks import harness
from benchmarks.harness import Call, best_time, peak_bytes, print_row
from reprosum.torch._batch import independence
from reprosum.transformers._rehearsal import Rehearsals
from tests import models, tiny_runs
from tests.launcher import launch

_VOCABULARY = 30522


def _bert_step(parts: int, size: int = 16, width: int = 256, layers: int = 4) -> tuple[Call, int]:
    """Return a step and the number of parameters. With no parts, it is the usual step."""
    torch.manual_seed(0)
    model = models.bert_model(width, layers, _VOCABULARY)
    given = models.bert_batch(size, 128, _VOCABULARY)
    labels, optimiser = given.pop("labels"), torch.optim.AdamW(model.parameters())

    def losses(ids: torch.Tensor) -> torch.Tensor:
        logits = model(**{name: x[ids] for name, x in given.items()}).logits
        return functional.cross_entropy(logits, labels[ids], reduction="none")

    @rt.reproducible()
    def step() -> None:
        optimiser.zero_grad()
        if parts:
            with rt.global_batch(model) as batch:
                for ids in torch.arange(size).chunk(parts):
                    with rt.samples(ids, step=0):
                        batch.backward(losses(ids))
        else:
            losses(torch.arange(size)).mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()

    return step, sum(x.numel() for x in model.parameters())


def _peak(parts: int) -> float:
    """Return the peak in bytes a parameter, with parts of 4 samples."""
    torch.set_num_threads(2)
    rs.set_num_threads(2)
    _bert_step(min(parts, 1), 1, 32, 1)[0]()
    before, (step, parameters) = peak_bytes(), _bert_step(parts, 4 * max(parts, 1))
    for _ in range(2):
        step()
    return (peak_bytes() - before) / parameters


peak_0, peak_16, peak_48 = (functools.partial(_peak, parts) for parts in (0, 16, 48))


def bert() -> None:
    steps = {parts: _bert_step(parts)[0] for parts in (0, 1, 4, 16)}
    for step in [*steps.values()] * 3:
        step()
    rounds = [[best_time(step, 1.5) for step in steps.values()] for _ in range(3)]
    usual, *times = map(min, zip(*rounds, strict=True))
    for parts, seconds, target in zip([*steps][1:], times, (1.3, 2, 2.5), strict=True):
        print_row(
            f"BERT step in global_batch, {parts} x {16 // parts}",
            seconds,
            "the mode",
            usual,
            target,
        )
    usual, *peaks = (launch(f"benchmarks.batches:peak_{parts}", 1)[0] for parts in (0, 16, 48))
    for parts, peak in zip((16, 48), peaks, strict=True):
        harness.met.append(peak - usual <= 40)
        name, peer = f"Its peak in bytes a parameter, {parts} x 4", f"the mode, 1 x 4, {usual:.0f}"
        print(f"| {name} | {peak:.0f} | {peer} | {peak - usual:+.0f} | +40 |")


def checks() -> None:
    """They are timed within one run, since two runs differ by more than they cost."""
    spent = [0.0]

    def timed(owner: Any, name: str) -> Any:
        function = getattr(owner, name)

        def run(*arguments: Any) -> None:
            before, start = spent[0], time.perf_counter()
            function(*arguments)
            spent[0] = before + time.perf_counter() - start  # one may hold the other

        return mock.patch.object(owner, name, run)

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(None):
        tiny_runs.weights(folder, 4, tiny_runs.bert, None, tiny_runs.padding(True))
        trainer = tiny_runs.trainer(folder, 4, tiny_runs.bert, tiny_runs.rows(500), max_steps=256)
        with timed(Rehearsals, "hold_if_due"), timed(independence, "check"):
            start = time.perf_counter()
            trainer.train()
            total = time.perf_counter() - start
    print_row("Trainer, 256 steps of 2 x 4", total, "less its checks", total - spent[0], 1.03)


RUNS = {"global_batch": bert, "Trainer's checks": checks}
