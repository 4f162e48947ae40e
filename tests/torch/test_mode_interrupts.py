"""After Ctrl-C at any line, the mode's blocks are closed and torch's settings are as they were."""

import itertools
import sys

import pytest
import torch
from torch import nn

import reprosum.torch as rt
from reprosum._libraries.torch import compat, registry
from reprosum.torch._host.bookkeeping import BATCH_KEY
from reprosum.torch._mode import dispatch
from reprosum.torch._ops import keys
from tests.helpers import ROOT

PACKAGE = str(ROOT / "reprosum" / "torch")


def places(call):
    """Return each line that a call reaches, once for each function that calls its function."""
    return interrupted(call, None)


def interrupted(call, target):
    """Return the interrupt, whose traceback a notebook keeps."""
    seen = {}

    def trace(frame, event, _):
        code = frame.f_code
        if event == "line":
            place = code.co_filename, frame.f_lineno, frame.f_back.f_code.co_name
            # No Python code can guard the very start of a block's end.
            if code.co_name != "__exit__" or frame.f_lineno > code.co_firstlineno + 1:
                seen[place] = None
                if place == target:
                    raise KeyboardInterrupt
        return trace if code.co_filename.startswith(PACKAGE) else None

    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt as error:
        return error
    finally:
        sys.settrace(None)
    return None if target else list(seen)


def settings():
    mode = dispatch.on_this_thread()
    return (
        (torch.is_grad_enabled(), torch.autograd.is_multithreading_enabled(), compat.count_modes()),
        (mode and (mode.batch, len(mode.blocks.open)), BATCH_KEY.is_on(), len(registry.watchers)),
        (list(keys.batches.own.open), torch.nn.DataParallel.forward),
        (
            repr(torch._C._dispatch_tls_local_include_set()),
            repr(torch._C._dispatch_tls_local_exclude_set()),
        ),
    )


MODEL, X = nn.Sequential(nn.Linear(2, 2), nn.Dropout()), torch.ones(2, 2)


def step():
    with rt.global_batch(MODEL) as batch, rt.samples([0, 1], step=0):
        batch.backward(MODEL(X))


def inference():
    with torch.inference_mode():
        MODEL(X).softmax(0)


def draws():
    torch.manual_seed(0)
    with rt.reproducible():
        return torch.rand(2).tolist()


@pytest.mark.parametrize(
    ("call", "is_inside"), [(step, True), (inference, True), (rt.reproducible()(step), False)]
)
def test_an_interrupt_at_any_line(call, is_inside):
    wanted, count = draws(), itertools.count()
    with rt.reproducible() if is_inside else torch.enable_grad():
        call()
        before = settings()
        for place in places(call):
            torch.manual_seed(1)
            error = interrupted(call, place)
            assert settings() == before, place
            assert torch.initial_seed() == 1 and draws() == wanted, place
            next(count) if error else None
    assert next(count) > 50
