"""torch's private names, and what differs between its releases. Those of serialization are in `torch_settings`."""

from __future__ import annotations

import collections
import contextlib
import datetime
import functools
import gc
import importlib.util
import inspect
import math
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from . import torch_settings
from .tree import WrapperRef, extent

# --- Tensors and storages

DTYPES: dict[str, torch.dtype] = {
    name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)
}
STORAGE_CLASSES: dict[torch.dtype, str] = dict(torch.storage._dtype_to_storage_type_map())
LEGACY_TENSOR_CLASSES: dict[str, Any] = {
    f"{cls.__module__}.{cls.__name__}": cls for cls in torch._tensor_classes
}
QUANTIZED = frozenset({torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4})
REBUILD_SUBCLASS = torch._tensor._rebuild_from_type_v2
REBUILD_PARAMETER = torch._utils._rebuild_parameter
_PLAIN_TENSORS = (Tensor, nn.Parameter)


def storage_id(storage: torch.UntypedStorage) -> int:
    """Identify a storage, also where it has no address: on `meta`, or empty."""
    return int(storage._cdata)


def untyped(storage: Any) -> tuple[torch.UntypedStorage, torch.dtype | None]:
    if isinstance(storage, torch.TypedStorage):
        return storage._untyped_storage, storage.dtype
    return storage, None


def typed(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.TypedStorage:
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def has_memory(tensor: Tensor) -> bool:
    """Whether the tensor is plain strided memory, whose bytes are its values."""
    return (
        (type(tensor) in _PLAIN_TENSORS or not has_dispatch(tensor))
        and tensor.layout is torch.strided
        and not (tensor.is_quantized or tensor.is_nested)
        and _has_storage(tensor)
    )


def is_out_of_reach(tensor: Tensor) -> bool:
    """Whether it is a dense tensor of a backend that shows no memory, such as XLA. It is read by `cpu()`."""
    is_dense = tensor.layout is torch.strided and not (tensor.is_nested or has_dispatch(tensor))
    return is_dense and not tensor.is_cpu and not _has_storage(tensor)


def _has_storage(tensor: Tensor) -> bool:
    """The storage of a backend that records its work, to do it later, has a size and no bytes."""
    return torch._C._has_storage(tensor) and (tensor.is_cpu or not torch._is_functional_tensor(tensor))


def dtype_name(dtype: torch.dtype) -> str:
    """Its key in `DTYPES`."""
    return str(dtype).removeprefix("torch.")


def is_lazy(tensor: Tensor) -> bool:
    """Whether it is a lazy module's tensor that has no shape yet. torch's own test is slow for the usual types."""
    return type(tensor) not in _PLAIN_TENSORS and nn.parameter.is_lazy(tensor)


def holds_no_data(tensor: Tensor) -> bool:
    """Whether it is on `meta`, not yet initialised, or has lost its memory."""
    return is_lazy(tensor) or tensor.is_meta or (has_memory(tensor) and is_unbacked(tensor))


def has_dense_values(tensor: Tensor) -> bool:
    """Whether its values are there, in plain memory."""
    return has_memory(tensor) and not holds_no_data(tensor)


def is_unbacked(tensor: Tensor) -> bool:
    """For a tensor that `has_memory`: whether touching its bytes would crash.

    Sharding libraries shrink a storage under its tensors, and torch's efficient zeros never had one.
    """
    if not (nbytes := tensor.nbytes):
        return False
    if not tensor.is_contiguous():
        nbytes = extent(tensor.shape, tensor.stride()) * tensor.itemsize
    if offset := tensor.storage_offset():
        nbytes += int(offset) * tensor.itemsize
    return tensor.untyped_storage().nbytes() < nbytes or tensor._is_zerotensor()


def inner_tensors(tensor: Tensor) -> list[Tensor]:
    """The parts of a tensor that is no plain memory."""
    if has_dispatch(tensor):
        names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else vars(tensor)
        return [part for name in names if isinstance(part := getattr(tensor, name), Tensor)]
    if tensor.is_sparse:
        return [tensor._indices(), tensor._values()]
    is_whole = tensor.is_mkldnn or (tensor.layout is torch.strided and not tensor.is_nested)
    return [] if is_whole else [tensor.detach().values()]


def plain_parts(tensor: Tensor) -> list[Tensor]:
    """The tensors of plain memory that hold this rank's values of a tensor of any kind."""
    if has_memory(tensor) or is_out_of_reach(tensor):
        return [tensor]
    if tensor.is_quantized:
        return [tensor.dequantize()]
    return [part for inner in inner_tensors(tensor) for part in plain_parts(inner)]


def has_dispatch(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def negative_view(tensor: Tensor) -> Tensor:
    return torch._neg_view(tensor)


def empty_quantized(dtype: torch.dtype, device: torch.device, scale: Any, zero: Any, axis: Any) -> Tensor:
    if axis is None:
        return torch._empty_affine_quantized([0], scale=scale, zero_point=zero, dtype=dtype, device=device)
    return torch._empty_per_channel_affine_quantized(
        [0], scales=scale, zero_points=zero, axis=axis, dtype=dtype, device=device
    )


def layout_of(tensor: Tensor) -> torch.layout:
    """Here `jagged` stands for nested tensors of either kind."""
    return torch.jagged if tensor.is_nested else tensor.layout


def empty_of_kind(dtype: torch.dtype, layout: torch.layout, device: torch.device) -> Tensor:
    if layout is torch.jagged:
        one = torch.ones(1, 1, dtype=torch.long, device="cpu")
        return nested_from_buffer(torch.empty(1, dtype=dtype, device=device), one, one, one[0] - 1)
    if dtype in QUANTIZED:
        return empty_quantized(dtype, device, 1.0, 0, None)
    blockwise = {torch.sparse_bsr: torch.sparse_csr, torch.sparse_bsc: torch.sparse_csc}  # `empty` makes none
    return torch.empty((0, 0), dtype=dtype, layout=blockwise.get(layout, layout), device=device)


def nested_from_buffer(buffer: Tensor, sizes: Tensor, strides: Tensor, offsets: Tensor) -> Tensor:
    return torch._nested_view_from_buffer(buffer, sizes, strides, offsets)


def data_of(tensor: Tensor) -> Tensor:
    """`tensor.data` as a plain tensor, which a lazy buffer's is not."""
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.data


def as_class_of(model: Tensor, data: Tensor) -> Tensor:
    """`data` as an instance of another tensor's class, without calling that class's constructor."""
    return Tensor._make_subclass(type(model), data, model.requires_grad and model.is_leaf)


def wrapper_shell(cls: Any, ref: WrapperRef, device: torch.device) -> Tensor:
    """An instance of a subclass, with no memory and no attributes yet."""
    shell: Tensor = Tensor._make_wrapper_subclass(
        cls,
        ref.shape,
        ref.strides,
        ref.offset,
        dtype=ref.dtype,
        layout=ref.layout,
        device=device,
        requires_grad=ref.requires_grad,
    )
    return shell


def attributes_of(tensor: Tensor) -> Any:
    """Its `__dict__` and slots, or what its own `__getstate__` gives."""
    return torch._utils._get_obj_state(tensor)


def pickled_state(tensor: Tensor) -> Any:
    """What a pickle of a subclass holds beside its shape and dtype."""
    return tensor.__reduce_ex__(2)[1][3]


def rebind(tensor: Tensor, data: Tensor) -> None:
    """Give `tensor` other memory, on any device, and keep the Python object and its attributes."""
    if is_dtensor(tensor):  # it keeps its parts in slots
        attributes = dict(vars(tensor))
        torch.utils.swap_tensors(tensor, data.detach().requires_grad_(tensor.requires_grad))
        vars(tensor).update(attributes)
        return
    if torch._has_compatible_shallow_copy_type(tensor, data) and not has_dispatch(data):
        tensor.data = data
        return
    # `.data =` refuses meta. `swap_tensors` drops attributes, and refuses the weights of an LSTM.
    donor = data.detach().requires_grad_(tensor.requires_grad)
    hooks = {name: getattr(tensor, name) for name in ("_backward_hooks", "_post_accumulate_grad_hooks")}
    torch._C._swap_tensor_impl(tensor, donor)
    for name in filter(hooks.get, hooks):
        setattr(tensor, name, hooks[name])
    if has_dispatch(donor) or has_dispatch(tensor):  # such a subclass keeps its data in attributes
        tensor.__class__, donor.__class__ = donor.__class__, tensor.__class__
        vars(tensor).update(vars(donor), _is_param=isinstance(donor, nn.Parameter))


def is_dtensor(value: object) -> bool:
    if type(value) in _PLAIN_TENSORS or not isinstance(value, Tensor):
        return False
    return _is_instance(value, "DTensor", "torch.distributed.tensor", "torch.distributed._tensor")


def local_part(tensor: Any) -> Tensor:
    """A DTensor's own memory on this rank."""
    part: Tensor = tensor._local_tensor
    return part


def own_part(tensor: Tensor) -> Tensor:
    """What this rank holds of any tensor: a DTensor's local part, or else the tensor itself."""
    return local_part(tensor) if is_dtensor(tensor) else tensor


def sharding_of(tensor: Any) -> tuple[Any, ...]:
    """Equal for DTensors that are spread over the ranks in the same way."""
    return tensor.device_mesh, tuple(tensor.placements)


def mesh_ranks(tensor: Any) -> tuple[int, ...]:
    """The global ranks that a DTensor is spread over."""
    return tuple(tensor.device_mesh.mesh.flatten().tolist())


def _chunk(tensor: Any) -> Any:
    """This rank's part of a DTensor, as `torch.distributed.checkpoint` works it out from the placements."""
    from torch.distributed.checkpoint.planner_helpers import _create_chunk_from_dtensor

    return _create_chunk_from_dtensor(tensor)


def has_regular_part(tensor: Any) -> bool:
    """Whether this rank's part has the size that its placements give it. `from_local` takes any."""
    if tensor.device_mesh.get_coordinate() is None:
        return True
    expected, part = _chunk(tensor).sizes, local_part(tensor)
    return tuple(expected) == tuple(part.shape) or not (math.prod(expected) or part.numel())


def gathers_in_order(tensor: Any) -> bool:
    """`full_tensor` joins the parts in the order of their ranks, whatever their order in the mesh."""
    mesh = tensor.device_mesh.mesh
    split = (axis for axis, placement in enumerate(tensor.placements) if hasattr(placement, "dim"))
    return all(bool((mesh.diff(dim=axis) > 0).all()) for axis in split)


def local_offsets(tensor: Any) -> tuple[int, ...] | None:
    """Where this rank's part lies in the whole, or None if it is no block of it, such as a term of a sum."""
    if any(placement.is_partial() for placement in tensor.placements):
        return None
    if not local_part(tensor).numel():
        return (0,) * len(tensor.shape)
    chunk = _chunk(tensor)
    offsets: tuple[int, ...] = tuple(chunk.offsets)
    if tuple(chunk.sizes) != tuple(local_part(tensor).shape):
        return None
    if all(type(placement).__name__ in ("Shard", "Replicate") for placement in tensor.placements):
        return offsets
    # A strided shard is a block only under FSDP2 with tensor parallelism. Shard the indices, and see.
    mesh = tensor.device_mesh
    for dim, size in enumerate(tensor.shape):
        indices = torch.arange(size, device="cpu").view([-1 if d == dim else 1 for d in range(tensor.dim())])
        for axis, (placement, position) in enumerate(zip(tensor.placements, mesh.get_coordinate())):
            if getattr(placement, "dim", None) == dim:
                indices = placement._split_tensor(indices, mesh.size(axis), with_padding=False)[0][position]
        if indices.flatten().tolist() != list(range(offsets[dim], offsets[dim] + chunk.sizes[dim])):
            return None
    return offsets


def replicated_like(sharded: Any, tensor: Tensor) -> Tensor:
    """A DTensor on the same mesh, of which every rank has all."""
    result: Tensor = type(sharded).from_local(tensor, sharded.device_mesh, run_check=False)
    return result


def sharded_like(sharded: Any, part: Tensor) -> Tensor:
    """A DTensor of the same shape and placements, of which this rank has `part`."""
    result: Tensor = type(sharded).from_local(
        part, *sharding_of(sharded), run_check=False, shape=sharded.shape, stride=sharded.stride()
    )
    return result


def arrived(tensor: Any) -> Tensor:
    """A gathered subclass, without the stand-ins that a collective leaves for it and for its parts."""
    is_awaited = _is_instance(tensor, "AsyncCollectiveTensor", "torch.distributed._functional_collectives")
    whole: Tensor = tensor.wait() if is_awaited else tensor
    if hasattr(whole, "__tensor_flatten__"):
        for name in whole.__tensor_flatten__()[0]:
            setattr(whole, name, arrived(getattr(whole, name)))
    return whole


def is_zero(value: object) -> bool:
    return _is_instance(value, "ZeroRedundancyOptimizer", "torch.distributed.optim")


def stamp_dcp_version(metadata: Any) -> None:
    """Newer releases record the version of the folder's format, and their readers look for it."""
    from torch.distributed.checkpoint import filesystem

    if hasattr(filesystem, "CURRENT_DCP_VERSION"):
        metadata.version = filesystem.CURRENT_DCP_VERSION


def dcp_storage_info(name: str, offset: int, length: int) -> Any:
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    return _StorageInfo(name, offset, length)


def _is_instance(value: object, class_name: str, *modules: str) -> bool:
    """`isinstance` that imports nothing: no instance can exist before its module is imported."""
    for module in modules:
        cls = getattr(sys.modules.get(module), class_name, None)
        if cls is not None and isinstance(value, cls):
            return True
    return False


# --- What `torch.load` does


def torch_at_least(release: str) -> bool:
    from packaging.version import Version  # slow to import, and rarely needed

    return Version(torch.__version__).release >= Version(release).release


def weights_only_names() -> set[str]:
    unpickler = torch._weights_only_unpickler
    return {*unpickler._get_allowed_globals(), *unpickler._get_user_allowed_globals()}


def loads_safetensors_by_name() -> bool:
    return (
        ".safetensors" in inspect.unwrap(torch_settings.LOAD).__code__.co_consts
        and importlib.util.find_spec("safetensors") is not None
    )


def runs_code_regardless() -> bool:
    """Before 2.6, `weights_only=True` did not apply to the tar format or to TorchScript."""
    return not torch_at_least("2.6")


# --- Devices


def accelerator_kinds() -> list[str]:
    """The kinds of device that may be present, the preferred one first."""
    return [torch._C._get_privateuse1_backend_name(), "cuda", "xpu", "mps", "hpu", "mtia"]


def sole_device_kind(group: Any) -> str | None:
    """The kind of accelerator whose tensors a process group takes, if it takes none of the CPU, as under NCCL."""
    kinds = [device.type for device in group._device_types]
    return kinds[0] if kinds and "cpu" not in kinds else None


def private_gloo(group: Any, name: str, timeout: datetime.timedelta) -> Any:
    """Collective. New connections between a group's ranks, which torch's list of groups does not know of."""
    dist: Any = torch.distributed
    store = dist.PrefixStore(name, dist.distributed_c10d._get_process_group_store(group))
    return dist.ProcessGroupGloo(store, dist.get_rank(group), dist.get_world_size(group), timeout)


def start_all_gather(gloo: Any, everyones: list[Tensor], own: Tensor, timeout: datetime.timedelta) -> Any:
    options = torch._C._distributed_c10d.AllgatherOptions()
    options.timeout = timeout
    return gloo.allgather([everyones], [own], options)


# --- Data loaders


def is_loader_worker(process: Any) -> bool:
    """For a process that has not started. torchdata's loader has a loop of the same name."""
    loop = process._target
    return getattr(loop, "__name__", None) == "_worker_loop" and loop.__module__.startswith("torch")


def after_worker_sets_handlers(action: Callable[[], None]) -> None:
    """In a loader's worker that is about to start: call `action` once torch has set its signal handlers."""
    utils: Any = torch.utils.data._utils
    set_handlers = utils.signal_handling._set_worker_signal_handlers

    def set_handlers_and_act() -> None:
        set_handlers()
        action()

    utils.signal_handling._set_worker_signal_handlers = set_handlers_and_act
    # torch takes a fork server for the parent, and would end the worker if a signal ended that server.
    if (parent := multiprocessing.parent_process()) is not None and parent.pid != os.getppid():
        utils.worker.ManagerWatchdog.is_alive = lambda _: parent.is_alive()


def loader_workers() -> list[int]:
    """The process ids of all loaders' live workers. torch keeps no list of them that Python can read."""
    kind = torch.utils.data.dataloader._BaseDataLoaderIter
    iterators = [obj for obj in gc.get_objects() if issubclass(type(obj), kind)]
    return [worker.pid for each in iterators for worker in getattr(each, "_workers", ()) if worker.is_alive()]


def around_next_start(loader: Any, context: Callable[[], contextlib.AbstractContextManager[object]]) -> None:
    """Have a data loader make its next iterator, and only that one, within a context."""
    vars(loader)["_get_iterator"] = functools.partial(_start_within, loader, context)


def _start_within(loader: Any, context: Callable[[], contextlib.AbstractContextManager[object]]) -> Any:
    del vars(loader)["_get_iterator"]
    with context():
        return loader._get_iterator()


# --- Wrappers

PARALLEL_SEGMENT = "module"
COMPILE_SEGMENT = "_orig_mod"
FSDP_SEGMENT = "_fsdp_wrapped_module"
# Hooks strip these two from a state dict's keys, but not from its metadata.
HIDDEN_SEGMENTS = frozenset({FSDP_SEGMENT, "_checkpoint_wrapped_module"})
PRIVATE_SEGMENTS = HIDDEN_SEGMENTS | {COMPILE_SEGMENT}
WRAPPER_SEGMENTS = PRIVATE_SEGMENTS | {PARALLEL_SEGMENT}

# Attributes that DDP sets on itself only after its constructor, as in `join`.
DDP_LATE_ATTRIBUTES = frozenset({
    "_authoritative_rank", "_divide_by_initial_world_size", "_static_graph_delay_allreduce_enqueued", "buffer_hook"
})  # fmt: skip


def release_ddp(wrapper: nn.Module) -> None:
    """Take a discarded wrapper's hooks off the parameters, or their next backward may be collective."""
    if isinstance(wrapper, nn.parallel.DistributedDataParallel):
        wrapper._remove_autograd_hooks()


def synced_buffers(wrapper: nn.Module, ranks: Iterable[int]) -> list[Tensor]:
    """The buffers that a DDP wrapper makes equal on all these ranks before each forward."""
    if not isinstance(wrapper, nn.parallel.DistributedDataParallel) or not wrapper.broadcast_buffers:
        return []
    own_ranks = torch.distributed.get_process_group_ranks(wrapper.process_group)
    if hasattr(wrapper, "buffer_hook") or not set(ranks) <= set(own_ranks):
        return []
    return [
        buffer for name, buffer in wrapper.module.named_buffers() if name not in wrapper.parameters_to_ignore
    ]


def compiled_in_place(module: nn.Module) -> bool:
    return vars(module).get("_compiled_call_impl") is not None


def uncompile(module: nn.Module) -> None:
    vars(module).pop("_compiled_call_impl", None)


def restore_replica_parameters(replica: nn.Module) -> None:
    """`replicate` turns parameters into plain attributes, so that `parameters()` yields nothing."""
    for name, tensor in vars(replica).get("_former_parameters", {}).items():
        replica._parameters[name] = tensor
        vars(replica).pop(name, None)


# --- The inside of a module

# The containers that every module has for torch's own use, most of them empty tables of hooks.
BOOKKEEPING = frozenset(name for name, value in vars(nn.Module()).items() if isinstance(value, (dict, set)))
MEMBER_TABLES = ("_parameters", "_buffers", "_modules")
NON_PERSISTENT = "_non_persistent_buffers_set"
REPLICA_TABLES = (*MEMBER_TABLES, "_former_parameters", "_flat_weights", "_flat_weight_refs")
FORWARD_HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks")
LOADING_METHOD = "_load_from_state_dict"
EXTRA_STATE = "_extra_state"
COUNTER = "num_batches_tracked"
METADATA = "_metadata"
ASSIGN_FLAG = "assign_to_params_buffers"

_FSDP_MODULES = ("torch.distributed.fsdp._fully_shard", "torch.distributed._composable.fsdp")
# BatchNorm's override only excuses a missing counter, which is excused here anyway.
_TORCHS_LOADERS = (nn.Module._load_from_state_dict, nn.BatchNorm1d._load_from_state_dict)


def children(module: nn.Module) -> Mapping[str, nn.Module | None]:
    """Unlike `named_children`, this lists a shared child under each of its names."""
    return module._modules


def set_child(module: nn.Module, name: str, child: nn.Module) -> None:
    module._modules[name] = child


def own_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor, bool]]:
    """A module's parameters and buffers, each with whether its state dict holds it."""
    for name, parameter in module._parameters.items():
        if parameter is not None:
            yield name, parameter, True
    for name, buffer in module._buffers.items():
        if buffer is not None:
            yield name, buffer, name not in module._non_persistent_buffers_set


def unset_tensors(module: nn.Module) -> list[str]:
    """The names of a module's parameters and persistent buffers that are registered as None."""
    members = {**module._parameters, **module._buffers}
    return [
        name for name, x in members.items() if x is None and name not in module._non_persistent_buffers_set
    ]


def has_tensors(module: nn.Module) -> bool:
    return bool(module._parameters or module._buffers)


def transient_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """The buffers that a module's state dict leaves out."""
    names = module._non_persistent_buffers_set
    return {name: buffer for name, buffer in module._buffers.items() if name in names} if names else {}


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """Compute float32 in full. From torch 2.9 the old switches raise once a program has used the new ones."""
    backends: Any = torch.backends
    homes: list[Any] = [
        backends.cuda.matmul,
        *(getattr(backends.cudnn, name, None) for name in ("conv", "rnn")),
    ]
    homes += [getattr(backends.mkldnn, name, None) for name in ("matmul", "conv", "rnn")]
    with contextlib.ExitStack() as undo:
        new = [home for home in homes if hasattr(home, "fp32_precision")]
        for home in new:
            undo.callback(setattr, home, "fp32_precision", home.fp32_precision)
        with contextlib.suppress(RuntimeError):
            if (before := torch.get_float32_matmul_precision()) != "highest":
                undo.callback(torch.set_float32_matmul_precision, before)
                torch.set_float32_matmul_precision("highest")
        with contextlib.suppress(RuntimeError):
            if backends.cudnn.allow_tf32:
                undo.callback(setattr, backends.cudnn, "allow_tf32", True)
                backends.cudnn.allow_tf32 = False
        for home in new:
            if home.fp32_precision not in ("none", "ieee"):
                home.fp32_precision = "ieee"
        yield


def has_extra_state(module: nn.Module) -> bool:
    return type(module).set_extra_state is not nn.Module.set_extra_state


def has_loading_code(module: nn.Module) -> bool:
    return bool(
        type(module)._load_from_state_dict not in _TORCHS_LOADERS
        or has_extra_state(module)
        or ((module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks) and load_hooks(module))
        or "_load_from_state_dict" in vars(module)
    )


def may_change_state(module: nn.Module) -> bool:
    """Whether code of its own gets the saved keys and values before torch copies them."""
    own = {id(hook) for hook in load_hooks(module)}
    return (
        any(id(getattr(hook, "hook", hook)) in own for hook in module._load_state_dict_pre_hooks.values())
        or type(module)._load_from_state_dict not in _TORCHS_LOADERS
        or "_load_from_state_dict" in vars(module)
    )


def loading_methods(module: nn.Module) -> list[Any]:
    return [type(module)._load_from_state_dict, type(module).set_extra_state, type(module).load_state_dict]


def optimizer_load_hooks(optimizer: Any) -> list[Any]:
    tables = ("_optimizer_load_state_dict_pre_hooks", "_optimizer_load_state_dict_post_hooks")
    return [hook for table in tables for hook in getattr(optimizer, table, {}).values()]


def without_mode(mode: torch.overrides.TorchFunctionMode) -> contextlib.AbstractContextManager[object]:
    """Take a mode off for a block, unless another has been entered since."""
    innermost = torch.overrides._get_current_function_mode() is mode
    return torch.overrides._pop_mode_temporarily() if innermost else contextlib.nullcontext()


def version_of(tensor: Tensor) -> int | None:
    """A count of the changes made to a tensor in place, if it keeps one."""
    return None if tensor.is_inference() else int(tensor._version)


def load_hooks(module: nn.Module, *, fsdp: bool = False) -> list[Any]:
    """The module's own hooks, or those that `fully_shard` adds, which take no notice of their arguments."""
    before = [getattr(hook, "hook", hook) for _, hook in module._load_state_dict_pre_hooks.items()]
    hooks = (*before, *module._load_state_dict_post_hooks.values())
    return [
        hook for hook in hooks if (getattr(hook, "__module__", None) or "").startswith(_FSDP_MODULES) == fsdp
    ]


def reshard(modules: Iterable[nn.Module]) -> None:
    """After a forward, `fully_shard` may leave whole parameters in place of the shards that are trained."""
    if any(name in sys.modules for name in _FSDP_MODULES):
        for module in modules:
            if module._load_state_dict_pre_hooks:
                for hook in load_hooks(module, fsdp=True):
                    hook()


class FsdpPlaces(NamedTuple):
    """Where `fully_shard` computes one module, and the parameters that it keeps on the CPU in between."""

    device: torch.device
    offloaded: list[Tensor]


def fsdp_places(module: Any) -> FsdpPlaces | None:
    if not hasattr(type(module), "_get_fsdp_state"):
        return None
    state = module._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    parameters = (each for group in groups if group is not None for each in group.fsdp_params)
    device = state._device if state._device.type != "cpu" else torch.device("cpu")  # without an index
    return FsdpPlaces(device, [each.sharded_param for each in parameters if each.offload_to_cpu])


def load_own_state(
    module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any, lists: tuple[list[str], ...]
) -> None:
    """Run one module's loading code, which appends to the missing, unexpected and error lists."""
    module._load_from_state_dict(state, prefix, metadata, True, *lists)


def run_post_load_hooks(module: nn.Module, missing: list[str], unexpected: list[str]) -> None:
    for hook in list(module._load_state_dict_post_hooks.values()):
        hook(module, incompatible_keys(missing, unexpected))


def incompatible_keys(missing: list[str], unexpected: list[str]) -> Any:
    """What `load_state_dict` returns."""
    return nn.modules.module._IncompatibleKeys(missing, unexpected)


class _HooksAndLast(collections.UserDict[Any, Any]):
    """A module's table of hooks, with one more that only torch's loop over them sees."""

    def __init__(self, hooks: dict[Any, Any], last: Callable[..., None]) -> None:
        # In a load within a load, only the inner one's hook runs.
        self.data, self._last = getattr(hooks, "data", hooks), last

    def values(self) -> Any:
        return [*self.data.values(), self._last]  # a list, so that a hook may remove itself


def is_being_loaded(module: nn.Module) -> bool:
    """Whether `load_into` is running the module's own loading code."""
    return isinstance(module._load_state_dict_pre_hooks, _HooksAndLast)


@contextlib.contextmanager
def last_load_hook(module: nn.Module, hook: Callable[..., None]) -> Iterator[None]:
    """Call `hook` after all of a module's own code, just before torch copies its tensors."""
    hooks = module._load_state_dict_pre_hooks
    vars(module)["_load_state_dict_pre_hooks"] = _HooksAndLast(hooks, hook)
    try:
        yield
    finally:
        vars(module)["_load_state_dict_pre_hooks"] = hooks
