"""Compares the mode with torch on torch's own samples of an op."""

import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import reprosum.torch as rt

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    from torch.testing._internal.common_methods_invocations import op_db

# Each set of samples would otherwise search the whole stack for a unittest, which takes seconds.
torch.testing._internal.common_utils.extract_test_fn = lambda: None

OPS = {op.full_name: op for op in op_db}
TOLERANCES = {
    torch.int64: 1e-6,
    torch.float32: 2e-4,
    torch.float64: 1e-9,
    torch.complex128: 1e-9,
}


def _fresh(x):
    return (
        x.detach().clone().requires_grad_(x.requires_grad)
        if x.layout != torch.strided
        else (
            torch.empty_strided(x.shape, x.stride(), dtype=x.dtype)
            .copy_(x.detach())
            .requires_grad_(x.requires_grad)
            if 0 not in x.stride()
            else x.detach().requires_grad_(x.requires_grad)
        )
    )


def _is_tensor(x):
    return isinstance(x, torch.Tensor)


def run(op, sample, has_gradients):
    """Return the outputs, then the gradients, then whatever the op may have changed."""
    given = tree_map_only(torch.Tensor, _fresh, ((sample.input, *sample.args), sample.kwargs))
    outputs = [x for x in tree_leaves(op(*given[0], **given[1])) if _is_tensor(x)]
    inputs = [x for x in tree_leaves(given) if _is_tensor(x)]
    ends = [x for x in outputs if x.requires_grad and has_gradients]
    leaves = [x for x in inputs if x.requires_grad and x.is_leaf]
    if not (ends and leaves):
        return outputs, inputs
    upstream = [((torch.arange(x.numel()) * 7 % 5) - 1).view(x.shape).to(x.dtype) for x in ends]
    grads = torch.autograd.grad(ends, leaves, upstream, materialize_grads=True)
    return outputs, [*grads, *inputs]


def _significant_strides(x):
    return [step for size, step in zip(x.shape, x.stride(), strict=True) if size > 1 and x.numel()]


def assert_agrees(name, dtype, most=40, keep=None, has_torchs_strides=True):
    """Return the mode's report."""
    op, mode, tolerance = OPS[name], rt.reproducible(), TOLERANCES[dtype]
    has_gradients = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    samples = list(filter(keep, op.sample_inputs("cpu", dtype, requires_grad=has_gradients)))
    assert samples
    for sample in samples[:: -(-len(samples) // most)]:
        wanted = run(op, sample, has_gradients)
        with mode:
            got = run(op, sample, has_gradients)
        for ours, theirs in zip(tree_leaves(got), tree_leaves(wanted), strict=True):
            ours, theirs = ours.detach().to_dense(), theirs.detach().to_dense()
            size = (
                float(theirs.abs().nan_to_num(0, 0, 0).max())
                if theirs.numel() and theirs.dtype == dtype
                else 0
            )
            torch.testing.assert_close(
                ours,
                theirs,
                rtol=tolerance,
                atol=tolerance * max(size, 1),
                equal_nan=True,
                msg=lambda text, sample=sample: f"{text} {sample.summary()}",
            )
        for ours, theirs in zip(got[0], wanted[0], strict=True):
            if ours.layout == torch.strided and has_torchs_strides:
                assert _significant_strides(ours) == _significant_strides(theirs), sample.summary()
    return mode.report()


def assert_same_errors(name):
    op = OPS[name]
    for error in op.error_inputs("cpu") if op.error_inputs_func else ():
        sample, caught = error.sample_input, []
        for block in torch.enable_grad(), rt.reproducible():
            try:
                with block:
                    op(sample.input, *sample.args, **sample.kwargs)
                caught.append(None)
            except Exception as found:
                caught.append(type(found))
        assert caught[0] == caught[1], (caught, error.error_regex)
