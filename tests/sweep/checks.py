"""Each check changes a call in a way that must not change its bits.

No table says which axes of which op may be permuted or cut. Plain torch in float64 tells: if its
results follow a change to within rounding, ours must follow it exactly.
"""

import contextlib
import functools

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import reprosum.torch as rt


class Inapplicable(Exception):
    """torch rejects the changed call, or the mode refuses it."""


class Crashed(Exception):
    """The mode raised on a call that torch accepts, and it was no refusal."""


def _judged(error, by_torch):
    """`by_torch` repeats the call outside the mode, if it was made inside."""
    is_refusal = isinstance(error, NotImplementedError) and "no reproducible form" in str(error)
    if by_torch is not None and not is_refusal:
        with contextlib.suppress(Inapplicable):
            by_torch()
            return Crashed(repr(error))
    return Inapplicable()


def _is_tensor(x):
    return isinstance(x, torch.Tensor)


def _is_dense(x):
    return _is_tensor(x) and x.layout is torch.strided


def tensors_of(case):
    return [x for x in tree_leaves((case.arguments, case.options)) if _is_tensor(x)]


def run(case, block, change=lambda number, x: x, dtype=None):
    """Return the outputs and then the gradients, after a change to each tensor."""
    leaves, structure = tree_flatten((case.arguments, case.options))
    places = [at for at, x in enumerate(leaves) if _is_tensor(x)]
    try:
        for number, at in enumerate(places):
            x = leaves[at].detach().clone()
            x = change(number, x.to(dtype) if dtype and x.is_floating_point() else x)
            leaves[at] = x.requires_grad_(leaves[at].requires_grad and case.has_gradients)
        arguments, options = tree_unflatten(leaves, structure)
        with block:
            torch.manual_seed(0)
            results = tree_leaves(case.function(*arguments, **options))
            outputs = [torch.as_tensor(x) for x in results if _is_tensor(x) or type(x) is bool]
            ends = [x for x in outputs if x.requires_grad and x.layout is torch.strided]
            starts = [leaves[at] for at in places if leaves[at].requires_grad]
            if ends and starts:
                # An output's gradient follows its value, and so goes wherever it goes.
                upstream = [x.detach() * 0.75 + 0.3 for x in ends]
                outputs += torch.autograd.grad(ends, starts, upstream, allow_unused=True)
            return [x if x is None else x.detach().to_dense() for x in outputs]
    except Exception as error:
        by_torch = functools.partial(run, case, contextlib.nullcontext(), change, dtype)
        raise _judged(error, by_torch if _is_the_mode(block) else None) from error


def _is_the_mode(block):
    return isinstance(block, rt.reproducible)


def _differ(ours, theirs):
    return rt.fingerprint(ours) != rt.fingerprint(theirs)


def _other_strides(x):
    if not _is_dense(x) or x.ndim == 0:
        return x
    backwards = list(reversed(range(x.ndim)))
    wide = x.new_zeros(*[x.shape[axis] for axis in backwards], 2)
    return wide[..., 1].permute(backwards).copy_(x)


def _transposed(x):
    return x.mT.contiguous().mT if _is_dense(x) and x.ndim > 1 else x


def strides(case, block):
    wanted = run(case, block)
    changes = [lambda _, x: _other_strides(x), lambda number, x: x if number else _transposed(x)]
    for change in changes:
        with contextlib.suppress(Inapplicable):
            yield "other strides", _differ(run(case, block, change), wanted)


def _axis_choices(case, axis):
    """Guess which axes, by each tensor's number, go with one of the first's: most first."""
    tensors, found = tensors_of(case), []
    size, from_end = tensors[0].shape[axis], axis - tensors[0].ndim
    for tried in [], [axis], [from_end], [0, 1, -1], [-1, -2, 0]:
        choice = {0: axis}
        for number, x in list(enumerate(tensors))[1:]:
            fitting = [a for a in tried if -x.ndim <= a < x.ndim and x.shape[a] == size]
            if fitting and _is_dense(x):
                choice[number] = fitting[0] % x.ndim
        if choice not in found:
            found.append(choice)
    return sorted(found, key=len, reverse=True)


def _are_close(x, y):
    if x.shape != y.shape or not (x.is_floating_point() or x.is_complex()):
        return x.shape == y.shape and torch.equal(x, y)
    if not x.is_complex() and ((x == 0) & (y == 0) & (x.signbit() != y.signbit())).any():
        return False
    scale = float(y.abs().nan_to_num(0, 0, 0).max()) if y.numel() else 0
    is_resolved = y.dtype in (torch.float64, torch.complex128)
    tolerance = 1e-11 if is_resolved else 1e-6
    return torch.allclose(x, y, rtol=tolerance, atol=tolerance * scale / 1e3, equal_nan=True)


def _followed(before, after, size, picked):
    """Return the ways in which a result follows a choice of rows: along an axis, or None."""
    if before is None or after is None:
        return []
    axes = [axis for axis, n in enumerate(before.shape) if n == size]
    return [axis for axis in (None, *axes) if _are_close(after, _pick(before, axis, picked))]


def _pick(x, axis, picked):
    return x if axis is None else x.index_select(axis, picked)


def _picking_rows(case, block, label, rows_of):
    tensors = tensors_of(case)
    if not tensors or not _is_dense(tensors[0]):
        return
    wanted, plain = run(case, block), contextlib.nullcontext()
    guide = run(case, plain, dtype=torch.float64)
    for axis, size in enumerate(tensors[0].shape):
        for choice in _axis_choices(case, axis) if size > 1 else ():
            picked = rows_of(size)

            def change(number, x, choice=choice, picked=picked):
                return _pick(x, choice.get(number), picked)

            with contextlib.suppress(Inapplicable):
                changed = run(case, plain, change, torch.float64)
                ways = [
                    _followed(*pair, size, picked) for pair in zip(guide, changed, strict=False)
                ]
                # A gradient may follow by chance where its output does not.
                if not (ways and ways[0]):
                    continue
                for number, got in enumerate(run(case, block, change)[: len(ways)]):
                    expected = [_pick(wanted[number], way, picked) for way in ways[number]]
                    if expected:
                        differs = all(_differ(got, each) for each in expected)
                        yield f"{label} along {choice}, result {number}", differs
                break


def permuted(case, block):
    def shuffled(size):
        order = torch.randperm(size, generator=torch.Generator().manual_seed(size))
        return order.roll(1) if order.diff().gt(0).all() else order

    return _picking_rows(case, block, "permuted", shuffled)


def alone(case, block):
    return _picking_rows(case, block, "alone", lambda size: torch.tensor([size - 1]))


def _with_duplicates(x, order):
    """Hold each entry as three terms, whose sum in floats depends on their order."""
    if not (_is_dense(x) and x.is_floating_point() and x.ndim):
        return x
    entries = x.to_sparse()
    large = entries.values().abs() * 2.0**60 + 1
    terms = entries.values(), large, -large
    values = torch.cat([terms[at] for at in order])
    return torch.sparse_coo_tensor(entries.indices().repeat(1, 3), values, x.shape)


def duplicates(case, block):
    floats = [n for n, x in enumerate(tensors_of(case)) if _is_dense(x) and x.is_floating_point()]
    case = case._replace(has_gradients=False)
    for sparse in {tuple(floats[:1]), tuple(floats[1:2]), tuple(floats)} - {()}:
        for has_gradients in False, True:
            with contextlib.suppress(Inapplicable):
                results = [
                    run(
                        case._replace(has_gradients=has_gradients),
                        block,
                        lambda n, x, order=order, sparse=sparse: (
                            _with_duplicates(x, order) if n in sparse else x
                        ),
                    )
                    for order in ((0, 1, 2), (1, 2, 0))
                ]
                yield f"duplicates in {sparse}", _differ(*results)


def missing_gradients(case, block):
    ours, theirs = (run(case, each) for each in (block, contextlib.nullcontext()))
    yield "None for a gradient", [x is None for x in ours] != [x is None for x in theirs]


def _run_on_fakes(case, device, block):
    """Without a GPU only the forward pass runs on fake CUDA tensors."""
    try:
        with FakeTensorMode():
            leaves, structure = tree_flatten((case.arguments, case.options))
            for at, x in enumerate(leaves):
                if _is_dense(x):
                    form = x.shape, x.stride()
                    leaves[at] = torch.empty_strided(*form, dtype=x.dtype, device=device)
                elif x is not None and isinstance(x, str | torch.device) and str(x) == "cpu":
                    leaves[at] = device
            arguments, options = tree_unflatten(leaves, structure)
            with block:
                case.function(*arguments, **options)
    except Exception as error:
        by_torch = functools.partial(_run_on_fakes, case, device, contextlib.nullcontext())
        raise _judged(error, by_torch if _is_the_mode(block) else None) from error


def _ops_on(case, device):
    _run_on_fakes(case, device, mode := rt.reproducible("warn"))
    return mode.report()["replaced"]


def device(case, block):
    run(case, block)
    yield "other ops on CUDA", _ops_on(case, "cuda") != _ops_on(case, "cpu")


CHECKS = [strides, permuted, alone, duplicates, missing_gradients, device]
