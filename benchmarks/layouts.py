"""A Llama's step on two ranks of one thread each, beside the same layout in plain torch."""

import contextlib
import functools
import time
from pathlib import Path

import torch
import torch.distributed as dist

import reprosum as rs
import reprosum.torch as rt
from benchmarks.harness import print_row
from examples import layouts
from tests.launcher import launch

_BATCH, _LENGTH, _VOCABULARY = 8, 128, 8000


def _bytes_sent() -> int:
    """Return what all processes have sent over loopback, on Linux."""
    rows = (line.split(":") for line in Path("/proc/net/dev").read_text().splitlines()[2:])
    return next(int(counts.split()[8]) for name, counts in rows if name.strip() == "lo")


def _measure(layout: str, is_ours: bool, parts: int) -> tuple[float, float]:
    """Return a step's time, and the bytes that one rank sends."""
    torch.manual_seed(0)
    model, rank, ranks = layouts.laid_out(layouts.llama(256, 4, _VOCABULARY), layout)
    texts = torch.randint(_VOCABULARY, (_BATCH, _LENGTH + 1))
    own = torch.arange(_BATCH)[rank::ranks].chunk(parts)
    optimiser, found = torch.optim.AdamW(model.parameters()), []
    for _ in range(7):
        dist.barrier()
        start, before = time.perf_counter(), _bytes_sent()
        optimiser.zero_grad()
        with rt.reproducible() if is_ours else contextlib.nullcontext():
            with rt.global_batch(model) if is_ours else contextlib.nullcontext() as batch:
                for ids in own:
                    with rt.samples(ids, step=0) if is_ours else contextlib.nullcontext():
                        losses = layouts.losses(model, texts[ids])
                    batch.backward(losses) if is_ours else losses.mean().backward()
            # torch cannot take the norm of DTensors and plain tensors together.
            for kind in dict.fromkeys(map(type, model.parameters())):
                alike = [x for x in model.parameters() if type(x) is kind]
                torch.nn.utils.clip_grad_norm_(alike, 1.0)
            optimiser.step()
        dist.barrier()
        found.append(
            (time.perf_counter() - start, (_bytes_sent() - before) / dist.get_world_size())
        )
    return min(found)


def _both(layout: str, parts: int = 1) -> list[tuple[float, float]]:
    rs.set_num_threads(1)
    return [_measure(layout, is_ours, parts) for is_ours in (True, False)]


plain, fsdp, tp = (functools.partial(_both, layout) for layout in ("plain", "fsdp", "tp"))
fsdp_in_parts = functools.partial(_both, "fsdp", 2)


def steps() -> None:
    (ours, _), (theirs, _) = launch("benchmarks.layouts:plain", 1)[0]
    print_row("Llama step, unsharded, one thread", ours, "torch", theirs, None)
    target = round(1.5 * ours / theirs, 2)
    names = {"fsdp": "FSDP2", "tp": "tensor parallelism", "fsdp_in_parts": "FSDP2, 2 parts a rank"}
    for function, name in names.items():
        (ours, sent), (theirs, usual) = launch(f"benchmarks.layouts:{function}", 2)[0]
        label = f"Under {name} (a rank sends {sent / 1e6:.0f} MB; in torch {usual / 1e6:.0f} MB)"
        print_row(label, ours, "torch", theirs, 3.5 if "parts" in name else target)


RUNS = {"layouts": steps}
