"""torch.cuda.CUDAGraph for the emulator: it takes torch's ops as well as our launches.

A capture here runs its ops, to learn their shapes, and then puts all memory back. It fails, as a
real one does, on any op that would wait for the GPU or copy from the host. For that it must tell
the two apart: a tensor is the host's if one of our rules made it without naming a device.
"""

import collections
import contextlib
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from reprosum._libraries.torch import compat
from reprosum.torch._mode.dispatch import Dispatcher
from tests.gpu_emulator.machine import Graph

aten = torch.ops.aten

_GPU, _HOST = torch.device("cpu", 1), torch.device("cpu")
_COMPOSITES_THAT_WAIT = aten.item, aten.is_nonzero, aten.nonzero_numpy
_MOVES = aten.to, aten._to_copy
_NO_LAUNCH = (
    aten._unsafe_view,
    aten._local_scalar_dense,
    aten.item,
    aten.is_nonzero,
    aten.result_type,
)
_WAITING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class NotCapturable(AssertionError):
    pass


def _tensors(*values):
    return [x for x in tree_leaves(values) if isinstance(x, torch.Tensor)]


def _waits(op, arguments):
    if op.overloadpacket in (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_):
        return any(x.dtype == torch.bool for x in _tensors(arguments[1]))
    return bool(_WAITING_TAGS & set(op.tags)) or op.overloadpacket in _COMPOSITES_THAT_WAIT


def _is_view(op, given, made):
    if op.is_view:  # `to` and `reshape` may copy
        return made[0].untyped_storage()._cdata == given[0].untyped_storage()._cdata
    return torch.Tag.inplace_view in op.tags or op.overloadpacket is aten.set_


class _Placement(TorchDispatchMode):
    """Tells the host's tensors from the GPU's, and calls wait() for each op that would wait."""

    def __init__(self):
        TorchDispatchMode.__init__(self)
        self.on_host, self.rules = {}, 0

    def is_hosts(self, x):
        return x.untyped_storage()._cdata in self.on_host

    def leave_on_host(self, tensors):
        self.on_host |= {x.untyped_storage()._cdata: x for x in _tensors(tensors)}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "profiler":
            return op(*args, **kwargs)
        given, device = _tensors(args, kwargs), kwargs.get("device")
        is_hosts = all(map(self.is_hosts, given)) and (self.rules or given)
        is_hosts = is_hosts or (self.rules and op is aten.lift_fresh.default)
        if (device is not None and device.type == "meta") or any(x.is_meta for x in given):
            return op(*args, **kwargs)
        if device == _GPU and any(self.is_hosts(x) for x in given) and op.overloadpacket in _MOVES:
            self.wait("a copy from the host")
        elif is_hosts and device != _GPU:
            self.leave_on_host(out := op(*args, **kwargs))
            return out
        elif _waits(op, args) or any(self.is_hosts(x) and x.ndim for x in given):
            self.wait(f"{op} would wait for the GPU, or copy from the host")
        return self.run(op, args, kwargs, given)


class _Tally(_Placement):
    """Counts each of torch's ops that computes as one launch."""

    def __init__(self):
        super().__init__()
        self.launches, self.waits = collections.Counter(), collections.Counter()

    def wait(self, why):
        self.waits[why] += 1

    def run(self, op, args, kwargs, given):
        made = _tensors(out := op(*args, **kwargs))
        is_free = "empty" in op.__name__ or op.overloadpacket in _NO_LAUNCH
        is_free |= op.namespace == "reprosum"  # the driver counts those
        is_free |= op.overloadpacket in (aten.promote_types, aten.can_cast)
        if op.overloadpacket in _MOVES and _GPU in (*args[1:], kwargs.get("device")):
            is_free = made[0].dtype == given[0].dtype  # it is there already
        if not is_free and not (made and _is_view(op, given, made)):
            self.launches[str(op.overloadpacket)] += 1
        return out


class _Capture(Graph, _Placement):
    def __init__(self):
        Graph.__init__(self)
        _Placement.__init__(self)
        self.saved = {}

    def note(self, work):
        super().note(work)
        work()

    def keep(self, storage):
        if storage.data_ptr() not in self.saved:
            with compat.without_modes():
                self.saved[storage.data_ptr()] = storage, storage.clone()

    def wait(self, why):
        raise NotCapturable(why)

    def run(self, op, args, kwargs, given):
        for x in given:
            self.keep(x.untyped_storage())
        out = op(*args, **kwargs)
        self.kept.append(made := [x.detach() for x in _tensors(out)])
        if "empty" in op.__name__:
            made[0].untyped_storage().fill_(0)  # it may be an index that is not yet filled
        elif not _is_view(op, given, made):
            args, kwargs = compat.tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs))
            self.work.append(lambda: self._repeat(op, args, kwargs, made))
        return out

    @staticmethod
    def _repeat(op, arguments, options, made):
        for old, new in zip(made, _tensors(op(*arguments, **options)), strict=True):
            old.copy_(new)


@contextlib.contextmanager
def _under_all_modes(capture):
    """Our code must not see this mode, or it would take other routes than on a GPU."""

    def restack(change):
        modes = [compat.pop_mode(None) for _ in range(torch._C._len_torch_dispatch_stack())]
        for mode in change(modes[::-1]):
            compat.push_mode(mode)

    @contextlib.contextmanager
    def without_the_others():
        before = compat.mode_stack()
        restack(lambda modes: [x for x in modes if x is capture])
        try:
            yield
        finally:
            restack(lambda _: before)

    def run_rule(*arguments, run=Dispatcher.run_rule):
        capture.rules += 1
        try:
            return run(*arguments)
        finally:
            capture.rules -= 1

    def to_host(method):
        def fetch(x):
            if not capture.is_hosts(x):
                capture.wait(f"{method.__name__}() would wait for the GPU")
            return method(x)

        return fetch

    changes = {
        "is_cuda": property(lambda x: not capture.is_hosts(x)),
        "is_cpu": property(capture.is_hosts),
        "device": property(lambda x: _HOST if capture.is_hosts(x) else _GPU),
        "tolist": to_host(torch._C.TensorBase.tolist),
        "cpu": to_host(torch._C.TensorBase.cpu),
    }
    others = {
        "count_modes": lambda: sum(x is not capture for x in compat.mode_stack()),
        "mode_at": lambda at: [x for x in compat.mode_stack() if x is not capture][at],
        "without_python_dispatch": without_the_others,
    }
    restack(lambda modes: [capture, *modes])
    try:
        with (
            mock.patch.multiple(torch.Tensor, **changes),
            mock.patch.multiple(compat, **others),
            mock.patch.object(Dispatcher, "run_rule", run_rule),
        ):
            yield
    finally:
        restack(lambda modes: [x for x in modes if x is not capture])


class _Thresholds(_Placement):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        args, at = (
            list(args),
            {aten.threshold: 1, aten.threshold_backward: 2}.get(op.overloadpacket),
        )
        if at is not None:
            args[at] = float(torch.tensor(args[at]).to(args[0].dtype))
        return op(*args, **kwargs)

    def is_hosts(self, x):
        return False

    def wait(self, why):
        pass


def thresholds_as_on_cuda():
    """CUDA's kernel rounds the threshold to the tensor's dtype. Enter this inside the mode."""
    return _under_all_modes(_Thresholds())


@contextlib.contextmanager
def tallied(on_host=()):
    """Count the launches and waits of torch's own ops. Enter this inside the mode."""
    (tally := _Tally()).leave_on_host(on_host)
    with _under_all_modes(tally):
        yield tally


@contextlib.contextmanager
def graphs_on(machine, ordinal):
    """Enter this before the mode, and inside tensors_on_gpu."""

    def capture_begin(graph, *_, **__):
        graph.patches, graph.capture = contextlib.ExitStack(), _Capture()
        machine.graph = graph.capture
        graph.patches.enter_context(_under_all_modes(graph.capture))

    def capture_end(graph):
        graph.patches.close()
        machine.graph = None
        with compat.without_modes():
            for storage, before in graph.capture.saved.values():
                storage[: len(before)].copy_(before)  # an op may have grown it

    def replay(graph):
        with compat.without_modes(), torch.no_grad(), torch._C._AutoDispatchBelowADInplaceOrView():
            graph.capture.replay()

    @contextlib.contextmanager
    def capturing(graph):
        graph.capture_begin()
        try:
            yield
        finally:
            graph.capture_end()

    def on_another_stream(_):
        """torch may call cudaMalloc, and allows for that on the captured stream alone."""
        machine.require_relaxed()
        return contextlib.nullcontext()

    class Unbuilt(type(torch.cuda.CUDAGraph)):
        def __call__(cls):
            """torch's constructor needs a GPU."""
            return (torch._C._CUDAGraph if torch.backends.cuda.is_built() else object).__new__(cls)

    methods = {"capture_begin": capture_begin, "capture_end": capture_end, "replay": replay}
    functions = {
        "CUDAGraph": Unbuilt("CUDAGraph", (torch.cuda.CUDAGraph,), {}),
        "graph": capturing,
        "current_device": lambda: ordinal,
        "default_stream": lambda device: None,
        "stream": on_another_stream,
        "synchronize": lambda device=None: None,
    }
    with (
        mock.patch.multiple(torch.cuda.CUDAGraph, **methods),
        mock.patch.multiple(torch.cuda, **functions),
    ):
        yield
