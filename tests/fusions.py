"""Ops that have a fused, bracketed or blocked form, run with it forced on and with it off."""

import contextlib
import math
from unittest import mock

import numpy as np
import torch
from torch.nn import functional

import reprosum.torch as rt
from reprosum.cpu import elementwise
from reprosum.torch._ops import weighted
from reprosum.torch._ops.indexing import updates
from reprosum.torch._ops.nn import (
    attention,
    attention_blocks,
    convolution,
    losses,
    lstm_cell,
    normalisation,
    softmax,
)
from reprosum.torch._ops.random import draws as randomness
from reprosum.torch._ops.reductions import distances, ranking, statistics
from reprosum.torch._ops.reductions import extremes as ordering
from reprosum.torch._ops.reductions import products as factors
from tests import steps
from tests.cases import pick
from tests.helpers import assert_same_bits, hard, tensor

_THRESHOLDS = [
    (elementwise, "BRACKETS_FROM"),
    (attention, "BLOCKS_FROM"),
    (convolution, "DEPTHWISE_FROM"),
    (distances, "BLOCKS_FROM"),
    (distances, "GRADIENT_BLOCKS_FROM"),
    (factors, "FUSED_FROM"),
    (ordering, "FORMULA_FROM"),
    (ranking, "SELECTION_FROM"),
    (statistics, "FUSED_FROM"),
    (weighted, "FUSED_FROM"),
]
_SMALL_BLOCKS = [
    (attention_blocks, "BLOCK", 150),
    (attention_blocks, "MIN_SIDE", 4),
    (attention_blocks, "MAX_SIDE", 7),
    (attention_blocks, "MOST_KEPT", 200),
    (distances, "BLOCK", 300),
]


@contextlib.contextmanager
def fusing(is_on):
    with contextlib.ExitStack() as stack:
        for threshold in _THRESHOLDS:
            stack.enter_context(mock.patch.object(*threshold, 1 if is_on else math.inf))
        for patch in _SMALL_BLOCKS:
            stack.enter_context(mock.patch.object(*patch))
        stack.enter_context(mock.patch.object(updates, "SPARSE_RATIO", 0.01 if is_on else math.inf))
        if not is_on:
            stack.enter_context(mock.patch.object(softmax, "_along", steps.along))
            stack.enter_context(mock.patch.object(normalisation, "_forward", steps.forward))
            stack.enter_context(mock.patch.object(normalisation, "_backward", steps.backward))
            stack.enter_context(mock.patch.object(randomness, "key_for_positions", lambda: None))
            stack.enter_context(mock.patch.object(lstm_cell, "try_fused", lambda *_: None))
            stack.enter_context(mock.patch.object(losses, "_is_plain_mean", lambda *_: False))
        yield


def _sides(rng, *choices):
    return [int(pick(rng, each)) for each in choices]


def _laid_out(rng):
    return pick(rng, [lambda x: x] * 2 + [lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1)])


def _activation(rng):
    gelu = lambda x: functional.gelu(x, approximate="tanh")  # noqa: E731
    function = pick(rng, [torch.exp, torch.tanh, torch.sigmoid, functional.silu, gelu])
    function = torch.erfinv if rng.random() < 0.2 else function
    return function, [_sides(rng, [1, 3], [5, 700])]


def _softmax(rng):
    function = pick(rng, [torch.softmax, torch.log_softmax, torch.ops.aten._safe_softmax])
    dim = pick(rng, [-1, -1, 0])
    return lambda x: function(x, dim), [_sides(rng, [1, 5, 40], [1, 2, 7, 16, 33, 1100])]


def _layer_norm(rng):
    shape = _sides(rng, [1, 4], [2, 9], [1, 3, 8, 13, 70, 600])
    own = shape[int(rng.integers(1, 3)) :]
    parameters = [own] * int(rng.integers(3))

    def normalise(x, weight=None, bias=None):
        return torch.native_layer_norm(x, own, weight, bias, 1e-5)

    return normalise, [shape, *parameters]


def _batch_norm(rng):
    shape, lay_out = _sides(rng, [2, 7, 90], [1, 3, 8, 21], [1, 3, 8], [1, 2, 9]), _laid_out(rng)
    is_training = rng.random() < 0.8

    def normalise(x, *given):
        running = [x.new_ones(shape[1]) for _ in range(2)]
        return functional.batch_norm(lay_out(x), *running, *given, training=is_training), *running

    return normalise, [shape, *[shape[1:2]] * pick(rng, [0, 2, 2])]


def _group_norm(rng):
    shape, lay_out = _sides(rng, [1, 3], [6, 12], [1, 3, 8], [1, 3, 9]), _laid_out(rng)
    groups, parameters = pick(rng, [1, 2, 6]), [shape[1:2]] * pick(rng, [0, 2, 2])
    groups = 2 if groups == np.prod(shape) else groups  # torch rejects one value a group
    return lambda x, *given: functional.group_norm(lay_out(x), groups, *given), [shape, *parameters]


def _dropout(rng):
    p, seed = pick(rng, [0.1, 0.5, 0.999]), int(rng.integers(99))

    def run(x):
        torch.manual_seed(seed)
        return *torch.native_dropout(x, p, True), torch.rand(2)

    return run, [_sides(rng, [1, 3], [1, 5, 700])]


def _penalised(out, leaves, order):
    """Add a penalty on the gradients, which is differentiated in its turn."""
    for _ in range(order):
        grads = torch.autograd.grad(out.square().sum(), leaves, create_graph=True)
        out = out + grads[0].sum() * grads[-1].square().sum()
    return out


def _lstm(rng):
    steps, batch, width = _sides(rng, [1, 3], [1, 4], [2, 9])
    order, used = int(rng.integers(3)), pick(rng, [[0], [2], [0, 1, 2]])

    def run(x, hidden, memory, *weights):
        outs = torch.lstm(x, (hidden, memory), weights, False, 1, 0.0, True, False, False)
        out = sum(outs[number] for number in used).expand(x.shape)
        return _penalised(out, (x, memory), order)

    return run, [[steps, batch, width], *[[1, batch, width]] * 2, *[[4 * width, width]] * 2]


def _nll_loss(rng):
    shape = _sides(rng, [1, 37], [1, 5]) + pick(rng, [[], [2, 3]])
    classes = torch.from_numpy(rng.integers(shape[1], size=[shape[0], *shape[2:]]))
    return lambda x: functional.nll_loss(x, classes).expand(shape), [shape]


def _attention(rng):
    batch = pick(rng, [[], [2], [2, 3]])
    queries, keys, width = _sides(rng, [1, 9, 23], [1, 9, 23, 40], [1, 6])
    order, is_shared = pick(rng, [0, 0, 0, 1, 2]), rng.random() < 0.2
    keys = queries if is_shared else keys
    seen = torch.from_numpy(
        rng.random([*pick(rng, [[], batch]), pick(rng, [1, queries]), keys]) < 0.7
    )
    band = torch.ones(queries, keys, dtype=torch.bool).tril(2).triu(-5)
    bias = torch.from_numpy(rng.standard_normal(seen.shape, "f4")).masked_fill(~seen, -math.inf)
    options = pick(
        rng, [{}, *[{"is_causal": True}] * 2, *({"attn_mask": x} for x in (seen, band, bias))]
    )
    options |= {"dropout_p": pick(rng, [0, 0, 0.3]), "scale": pick(rng, [None, -3.0])}
    by_sample = pick(rng, [False, bool(batch)])

    def run(q, *others):
        torch.manual_seed(0)
        with rt.samples([5, 2], step=0) if by_sample else contextlib.nullcontext():
            out = functional.scaled_dot_product_attention(q, *(others or (q, q)), **options)
        return _penalised(out, (q, *others), order)

    return run, [[*batch, queries, width], *[[*batch, keys, width]] * (0 if is_shared else 2)]


def _cdist(rng):
    rows, columns, width = _sides(rng, [1, 11], [1, 5, 37], [1, 3, 20])
    batches, order = pick(rng, [([], []), ([2], [2]), ([2, 1], [3])]), pick(rng, [0, 0, 1, 2])
    p, is_shared = pick(rng, [2, 2, 2, 1, 1.5, 3]), rng.random() < 0.2

    def run(x, *other):
        return _penalised(torch.cdist(x, *(other or [x]), p), (x, *other), order)

    return run, [[*batches[0], rows, width], *[[*batches[1], columns, width]] * (not is_shared)]


def _products(rng):
    function, dim = pick(rng, [torch.cumprod, torch.prod]), int(rng.integers(2))
    return lambda x: function(x, dim), [_sides(rng, [1, 8, 21], [1, 2, 17, 70])]


def _depthwise(rng):
    axes, channels = pick(rng, [1, 2, 2]), pick(rng, [1, 3])
    kernel, sizes = _sides(rng, *[[1, 2, 3, 5]] * axes), _sides(rng, *[[9, 16, 27]] * axes)
    options = {"stride": [1, 1, 2, 3], "padding": [0, 1, 4], "dilation": [1, 1, 2]}
    options = {name: _sides(rng, *[choices] * axes) for name, choices in options.items()}
    function = getattr(functional, f"conv{pick(rng, ['', '', '_transpose'])}{axes}d")
    shapes, lay_out = [[2, channels, *sizes], [channels, 1, *kernel], [channels]], _laid_out(rng)

    def run(x, *parameters):
        return function(lay_out(x), *parameters, groups=channels, **options)

    return run, shapes[: pick(rng, [2, 3])]


def _resampling(rng):
    size, mode = _sides(rng, [2, 7], [3, 10]), pick(rng, ["nearest", "bilinear", "bicubic"])
    calls = [
        lambda x: functional.interpolate(x, size, mode=mode),
        lambda x: functional.adaptive_avg_pool2d(x, size),
        lambda x: functional.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
    ]
    return pick(rng, calls), [_sides(rng, [1, 2], [1, 5, 600], [5], [4, 5])]


def _bags(rng):
    indices = torch.from_numpy(rng.integers(9, size=40))
    offsets = torch.from_numpy(np.sort([0, *rng.integers(41, size=6)]))
    mode, is_weighted = pick(rng, [("sum", False), ("sum", True), ("mean", False)])
    options = {"padding_idx": pick(rng, [None, 2]), "include_last_offset": rng.random() < 0.3}

    def run(table, scales=None):
        return functional.embedding_bag(
            indices, table, offsets, mode=mode, per_sample_weights=scales, **options
        )

    return run, [[9, pick(rng, [1, 8, 13, 64, 77])], *[[40]] * is_weighted]


def _extremes(rng):
    calls = [torch.maximum, torch.minimum, lambda x, y: x.clamp(-0.0, 1) + y.clamp_max(0)]
    return pick(rng, calls), [[7, 30], pick(rng, [[7, 30], [30]])]


def _ranking(rng):
    dim, k, largest = int(rng.integers(2)), pick(rng, [1, 3, 12]), bool(rng.integers(2))
    calls = [
        lambda x: x.topk(k, dim, largest),
        lambda x: x.kthvalue(k, dim),
        lambda x: x.median(dim),
    ]
    call, coarse = (
        pick(rng, [calls[0], *calls]),
        pick(rng, [lambda x: x, torch.round, lambda x: (9 * x).round()]),
    )
    return lambda x: tuple(call(coarse(x))), [[50, 3] if dim == 0 else [3, 50]]


def _updates(rng):
    dim, reduce = int(rng.integers(2)), pick(rng, ["sum", "mean", "prod", "amax"])
    index, own = (
        torch.from_numpy(rng.integers(4, size=(5, 5))),
        {"include_self": rng.random() < 0.6},
    )
    rows, accumulates = index[0].clone(), rng.random() < 0.7
    index = pick(rng, [index, index[:1].expand(5, 5), index[:, :1].expand(5, 5)])

    def entries(y):
        return torch.sparse_coo_tensor(rows[None], y.detach(), (9, 5), check_invariants=True)

    calls = [
        lambda x, y: x.scatter_reduce_(dim, index, y, reduce, **own),
        lambda x, y: x.scatter_(dim, index, y),
        lambda x, y: x.index_put_((rows - 2,), y, accumulates),
        lambda x, y: x.index_put_((index, index.T), y, accumulates),
        lambda x, y: x.put_(index * 7 - 9, y, accumulates),
        lambda x, y: x.index_copy_(0, rows, y),
        lambda x, y: x.index_reduce_(0, rows, y, reduce.replace("sum", "amin"), **own),
        lambda x, y: x.detach().sub_(entries(y), alpha=0.3) + x.sum() * y.sum(),
        lambda x, y: torch._foreach_add_([x.detach()], [entries(y)], alpha=0.3)[0] + x * y.sum(),
    ]
    call, lay_out = pick(rng, calls), pick(rng, [torch.clone, lambda x: x.T.contiguous().T])
    return lambda x, y: call(lay_out(x), y), [[9, 5], [5, 5]]


_FUSED = _activation, _softmax, _layer_norm, _batch_norm, _group_norm, _dropout, _lstm, _nll_loss
_FUSED += (_depthwise,)
_AT_LESS_COST = _attention, _cdist, _products, _resampling, _bags, _extremes, _ranking, _updates
FAMILIES = {each.__name__[1:]: each for each in (*_FUSED, *_AT_LESS_COST)}


def _results(function, operands, upstream):
    leaves = [tensor(x).requires_grad_() for x in operands]
    with rt.reproducible():
        outs = function(*leaves)
        outs = outs if isinstance(outs, tuple) else (outs,)
        upstream = tensor(np.resize(upstream, outs[0].shape))
        found = [*outs, *torch.autograd.grad(outs[0], leaves, upstream)]
    # The mode leaves a NaN's sign free.
    return [x.masked_fill(x.isnan(), math.nan) if x.is_floating_point() else x for x in found]


def check(rng, family, dtype, kinds, fused_in=contextlib.nullcontext):
    """Compare the two forms on tame data, and then on each kind."""
    function, shapes = FAMILIES[family](rng)
    cases = []
    for kind in ["normal", *kinds]:
        # One hard operand among tame ones less often drowns the rest in NaN.
        each = [pick(rng, [kind, "normal"]) for _ in range(len(shapes) + 1)]
        each[rng.integers(len(each))] = kind
        *operands, upstream = (
            hard(rng, *pair, np.dtype(dtype))
            for pair in zip(each, [*shapes, shapes[0]], strict=True)
        )
        cases.append((function, operands, upstream))
    with fusing(False):
        wanted = [_results(*case) for case in cases]
    with fusing(True), fused_in():
        for case, theirs in zip(cases, wanted, strict=True):
            for pair in zip(_results(*case), theirs, strict=True):
                assert_same_bits(*pair)
