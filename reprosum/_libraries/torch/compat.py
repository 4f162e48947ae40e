"""Every private name of torch's that we use, since any release may drop one.

A missing name turns off the mode and traces, and nothing else: those that the plain functions need
have a stand-in that errs on the safe side.
"""

import ctypes
import functools
import importlib
import operator
import pkgutil
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

# An overload of an op, and the two parts of a call. torch has no public types for them.
Op = Any
Arguments = Sequence[Any]
Options = dict[str, Any]
# The `ctx` of an autograd function, which takes any attribute.
Context = Any

paths: list[str] = []
missing: list[str] = []


def refuse_without(names: list[str]) -> NoReturn:
    raise RuntimeError(
        f"reprosum's torch mode does not work with torch {torch.__version__}, which lacks "
        f"{', '.join(names)}; install another release of torch or of reprosum"
    )


def refuse(*_: object, **__: object) -> NoReturn:
    refuse_without(missing)


def _private(path: str, otherwise: Any = refuse) -> Any:
    """Return the object at this path under torch, or note that it is missing and stand in."""
    paths.append(f"torch.{path}")
    try:
        return pkgutil.resolve_name(paths[-1])
    except (ImportError, AttributeError):
        missing.append(paths[-1])
        return otherwise


def _always(value: object) -> Callable[..., Any]:
    return lambda *_: value


# Whether a call may go round the dispatcher. In doubt, it does not.
count_modes = _private("_C._len_torch_dispatch_stack", _always(1))
has_function_mode = _private("_C._is_torch_function_mode_enabled", _always(True))
is_tracing = _private("_C._is_tracing", _always(True))
has_transforms = _private("_C._are_functorch_transforms_active", _always(True))
is_excluded = _private("_C._dispatch_tls_is_dispatch_key_excluded", _always(False))
PYTHON = _private("_C.DispatchKey.Python")
SNAPSHOT = _private("_C.DispatchKey.PythonTLSSnapshot")
_private("autograd.forward_ad._current_level")
_FORWARD_AD = vars(torch.autograd.forward_ad)


def has_tangents() -> bool:
    return _FORWARD_AD.get("_current_level", 0) >= 0  # type: ignore[no-any-return]


# Tensors.
CORE_LIBRARY = _private("_C.__file__", "")
is_view = _private("Tensor._is_view", _always(True))
is_zero_tensor = _private("Tensor._is_zerotensor", _always(False))
is_batched = _private("_C._functorch.is_legacy_batchedtensor", _always(True))
negated_view = _private("_neg_view", torch.ops.aten._neg_view)
suggest_memory_format = _private("_prims_common.suggest_memory_format")
FakeTensor = _private("_subclasses.fake_tensor.FakeTensor")
tree_leaves = _private("utils._pytree.tree_leaves")
tree_map_only = _private("utils._pytree.tree_map_only")

# Dispatch keys, and the ops that have kernels on them.
Key, KeySet = _private("_C.DispatchKey"), _private("_C.DispatchKeySet")
key_named, keys_of = _private("_C._parse_dispatch_key"), _private("_C._dispatch_keys")
is_included = _private("_C._dispatch_tls_is_dispatch_key_included")
set_included = _private("_C._dispatch_tls_set_dispatch_key_included")
excluding = _private("_C._ExcludeDispatchKeyGuard")
below_autograd = _private("_C._AutoDispatchBelowADInplaceOrView")
is_running_as_meta = _private("_C._meta_in_tls_dispatch_include")
op_names = _private("_C._dispatch_get_all_op_names")
op_names_on_key = _private("_C._dispatch_get_registrations_for_dispatch_key")
is_dispatched = _private("_C._dispatch_has_kernel")
has_kernel_on_key = _private("_C._dispatch_has_kernel_for_dispatch_key")
OpOverload, HigherOrderOp = _private("_ops.OpOverload"), _private("_ops.HigherOrderOperator")
integer_product = _private("_int_mm")
included_keys = _private("_C._dispatch_tls_local_include_set")
excluded_keys = _private("_C._dispatch_tls_local_exclude_set")
with_keys = _private("_C._ForceDispatchKeyGuard")
is_transforms_own = _private("_C._functorch.is_functorch_wrapped_tensor")
OpPacket = _private("_ops.OpOverloadPacket")
higher_order_ops = _private("_ops._higher_order_ops")
higher_order_fallthroughs = _private("_ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS")

# Dispatch modes.
dispatch_modes = _private("utils._python_dispatch")
DispatchMode = _private("utils._python_dispatch.TorchDispatchMode")
mode_stack = _private("utils._python_dispatch._get_current_dispatch_mode_stack")
without_modes = _private("utils._python_dispatch._disable_current_modes")
mode_at = _private("_C._get_dispatch_stack_at", _always(None))
push_mode = _private("_C._push_on_torch_dispatch_stack")
pop_mode = _private("_C._pop_torch_dispatch_stack")
infra_mode, FAKE = _private("_C._get_dispatch_mode"), _private("_C._TorchDispatchModeKey.FAKE")
without_python_dispatch = _private("_C._DisableTorchDispatch")
without_torch_function = _private("_C.DisableTorchFunction")
without_transforms = _private("_C._DisableFuncTorch")
decorated_with = _private("utils._contextlib.context_decorator")

# torch.compile, and the choices that torch makes in Python.
_frames = _private("_C._dynamo.eval_frame")
_SKIP = _private("_C._dynamo.eval_frame._FrameAction.SKIP")
_FrameStrategy = _private("_C._dynamo.eval_frame._FrameExecStrategy")
_set_frame_strategy = _private("_C._dynamo.eval_frame.set_code_exec_strategy")
pass_over_compiled = _private("_C._dynamo.guards.set_is_in_mode_without_ignore_compile_internals")
# Older releases have no such count, and do not need it.
count_compiled_frames = getattr(_frames, "set_fullgraph_compiled_frame_count", _always(None))
MODE_FLAGS = (
    "_is_in_torch_dispatch_mode",
    "_is_in_non_infra_torch_dispatch_mode",
    "_is_in_any_mode_without_ignore_compile_internals",
)
FOREACH_DEVICES = "_get_foreach_kernels_supported_devices"
CheckpointFrame = _private("utils.checkpoint._CheckpointFrame")
ADAM = importlib.import_module("torch.optim.adam"), "_single_tensor_adam"
FUNC_GRAD = importlib.import_module("torch._functorch.eager_transforms"), "grad_and_value_impl"
FUSED_STEPS = [
    (importlib.import_module(f"torch.optim.{name}"), f"_fused_{name}")
    for name in ("adam", "sgd", "adagrad")
]
decompositions = _private("_decomp.decompositions")
plain_pad = _private("_C._nn.pad")


def never_compile(function: Callable[..., Any]) -> None:
    """Have torch.compile skip a function.

    torch's own wrapper for that costs microseconds a call.
    """
    _set_frame_strategy(function.__code__, _FrameStrategy(_SKIP, _SKIP))


# Where an op stands, for traces and whole batches.
call_of_a_module = _private("nn.Module._call_impl")
start_of_backward = _private("autograd.graph._engine_run_backward")
BatchNorm = _private("nn.modules.batchnorm._BatchNorm")
set_grad_enabled = _private("_C._set_grad_enabled")  # the public one makes an object
running_node = _private("_C._current_autograd_node")
next_node_number = _private("_C._autograd._get_sequence_nr")
LeafNode = _private("_C._functions.AccumulateGrad")
has_slot, get_slot = _private("_C._is_key_in_tls"), _private("_C._get_obj_in_tls")
_stash = _private("_C._stash_obj_in_tls")


def set_slot(name: str, value: object) -> None:
    """Store a value in torch's thread-local state.

    torch 2.11 takes no reference to the value, but later gives one up.
    """
    references = sys.getrefcount(value)
    _stash(name, value)
    if sys.getrefcount(value) <= references:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


# Nor can it empty a slot, so it gets a new object that is false.
clear_slot = getattr(torch._C, "_remove_obj_from_tls", lambda name: set_slot(name, []))


# These are used in place, as attributes of torch's objects.
for _path in (
    *(f"Tensor.{name}" for name in ("_base", "_indices", "_values", "_nnz")),
    *(f"Tensor.{name}" for name in ("_version", "_backward_hooks", "_post_accumulate_grad_hooks")),
    *(f"_C._functions.AccumulateGrad.{name}" for name in ("_input_metadata", "_sequence_nr")),
    *(f"ops.aten.add.Tensor.{name}" for name in ("_op", "_op_dk", "_schema", "_overloadname")),
    "autograd._engine_run_backward",
    "nn.functional._verify_batch_size",
    "nn.parallel.DistributedDataParallel._passing_sync_batchnorm_handle",
    "Tensor._coalesced_",
    "ScriptObject._type",
    "_decomp.decompositions._replication_pad",
    *(f"utils._python_dispatch.{flag}" for flag in MODE_FLAGS),
    *(f"optim.{module}.{FOREACH_DEVICES}" for module in ("optimizer", "swa_utils")),
    *(f"Script{kind}._debug_flush_compilation_cache" for kind in ("Function", "Method")),
    "_C.DispatchKey.CompositeImplicitAutograd",
    "_decomp.decompositions._upsample_linear_vec",
):
    _private(_path)


# These are slow to import, so each is looked up when it is first needed.
WORK_OF_A_FUTURE = "_C._distributed_c10d._create_work_from_future"
GROUP_NAMED = "distributed.distributed_c10d._resolve_process_group"
WAIT_FOR_A_COLLECTIVE = "distributed._functional_collectives.wait_tensor"
WRAPPER_OF_COLLECTIVES = "torch.distributed._functional_collectives", "_maybe_wrap_tensor"
SHARDING_SPEC = "distributed.tensor._dtensor_spec.DTensorSpec"
TENSOR_META = "distributed.tensor._dtensor_spec.TensorMeta"
COMPOSED_MODULES = "distributed._composable_state._module_state_mapping"
FSDP_GROUPS = "torch.distributed.fsdp._fully_shard._fsdp_param_group"
# Only a build for CUDA has this. The public way makes two objects at each call.
CURRENT_STREAM = "_C._cuda_getCurrentRawStream"

local_shard = operator.attrgetter("_local_tensor")

# These are attributes of instances, so only a test can look for them, in each module's source.
OF_INSTANCES = {
    "torch._library.custom_ops": ["_opoverload"],
    "torch.autograd.function": ["_forward_cls"],
    "torch.nn.parallel.distributed": ["_comm_hooks"],
    "torch.distributed.distributed_c10d": ["_get_backend", "_timeout"],
    "torch.distributed.tensor._api": ["_local_tensor", "_op_dispatcher"],
    "torch.distributed.tensor._dispatch": ["_custom_op_handlers"],
    "torch.distributed.fsdp._fully_shard._fsdp_state": ["_fsdp_param_groups", "_lazy_init"],
    "torch.distributed.fsdp._fully_shard._fully_shard": ["_get_fsdp_state"],
    FSDP_GROUPS: [
        *("_module_info", "_use_post_forward_mesh"),
        *("_all_gather_comm", "_all_gather_process_group"),
    ],
}


def saved_by(node: object, name: str) -> Any:
    """Return what one of torch's own nodes saved for backward() under this argument's name."""
    return getattr(node, f"_saved_{name}")


def packed_by(node: object, name: str) -> Any:
    """Do as saved_by, but leave it as it was packed, which runs no hook."""
    return getattr(node, f"_raw_saved_{name}")


@functools.cache
def saved_names(kind: type) -> list[str]:
    return [x.removeprefix("_raw_saved_") for x in dir(kind) if x.startswith("_raw_saved_")]


@functools.cache
def lazily(path: str) -> Any:
    """Look up a private name at its first use, and refuse if it is missing."""
    found = _private(path, None)
    return refuse() if found is None else found
