"""A simulated accelerator, "sim", for torch 2.13. Its streams run as late as they may.

It cannot be uninstalled, so it lives only in processes of its own:

    def body(path):
        state = {"weight": torch.ones(8, device=accelerator.own_device())}
        with accelerator.counting() as used:
            ckpt.save(state, path)
        assert used.host_syncs <= 2 and accelerator.contexts() == {dist.get_rank()}

    accelerator.run_on_devices(2, body, path)  # Or decorate a test with `@accelerator.on_devices(2)`.

Tensors are real PrivateUse1 tensors over host memory: `is_cpu` is False, `.numpy()` fails, and so does mixing devices.
Copies and in-place operations are queued, and run only when something waits for them, on the thread that waits. The
pinned target of a queued copy holds 0xDB until then. Any other operation first runs its own stream's queue.

Each thread has a current device, 0 at first, and each device a current stream and a random generator. A context is made
wherever CUDA 12 makes one, which includes the thread's current device when a call switches away from it and back.

To build on it, `current_stream(device).put(job)` queues any callable, `stream.record_event()` gives an event to `query`
or `synchronize`, and `host_of(tensor)` is the memory behind a device tensor, which a job may read and write.

Not modelled: graphs, time, and the caching allocator. A storage that is resized keeps its memory. Collectives take
device tensors only after `pass_collectives_to_gloo()`.
"""

import contextlib
import ctypes
import functools
import threading
import warnings
from collections import deque
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map

from tests.support.ranks import run_ranks

TYPE = "sim"
IS_SUPPORTED = torch.__version__ >= "2.13" and torch.accelerator.current_accelerator(check_available=True) is None

aten, _CPU = torch.ops.aten, torch._C.DispatchKey.CPU


def run_on_devices(world_size, function, *args, devices=None, set_device=True, **options):
    """Like `run_ranks`, on fresh gloo ranks that each see `devices` simulated devices: by default, one more than ranks.

    Each rank makes the device of its number the current one, unless `set_device` is False.
    """
    if not IS_SUPPORTED:
        pytest.skip("the simulated accelerator needs torch 2.13, and no real one")
    pytest.importorskip("cloudpickle")
    return run_ranks(world_size, _on_rank, devices or world_size + 1, set_device, function, *args, **options)


def on_devices(world_size, **options):
    """Make a test's body run on every rank of `run_on_devices`."""

    def decorate(test):
        @functools.wraps(test)
        def launch(**fixtures):
            run_on_devices(world_size, test, **options, **fixtures)

        return launch

    return decorate


def _on_rank(devices, set_device, function, /, *args, **kwargs):
    install(devices)
    if set_device:
        set_device_index(dist.get_rank())
    return function(*args, **kwargs)


def own_device():
    return torch.device(TYPE, dist.get_rank() if dist.is_initialized() else 0)


# Budgets


@dataclass(eq=False)
class Usage:
    """What all threads did during a `counting` block."""

    host_syncs: int = 0
    """Calls that wait for a device: `synchronize`, a blocking copy, or a result that Python reads."""
    pageable_copies: int = 0
    """Copies between a device and host memory that is not pinned."""
    pins: int = 0
    peak_pinned_bytes: int = 0
    largest_allocation: int = 0
    """On a device, in bytes. It includes the temporary that CUDA makes to copy a strided tensor to or from the host."""


_usages, _contexts, _registered, _cached = [], {}, {}, []
_counters = threading.RLock()


@contextlib.contextmanager
def counting():
    _usages.append(usage := Usage(peak_pinned_bytes=pinned_bytes()))
    try:
        yield usage
    finally:
        _usages.remove(usage)


def pinned_bytes():
    """What is locked at this moment. Torch's own pinned allocator rounds up to a power of two, and keeps its blocks."""
    return sum(_registered.values()) + sum(1 << max(block.nbytes() - 1, 0).bit_length() for block in _cached)


def contexts():
    """The numbers of the devices on which this process has made a context."""
    return set(_contexts)


def context_makers():
    """For each of them, the name of the thread that made it."""
    return dict(_contexts)


def _count(name, amount=1, combine=int.__add__):
    with _counters:
        for usage in _usages:
            setattr(usage, name, combine(getattr(usage, name), amount))


def _touch(*indices):
    for index in indices:
        _contexts.setdefault(index, threading.current_thread().name)


# Devices, streams and events


class _Thread(threading.local):
    def __init__(self):
        self.device, self.streams, self.outer, self.error = 0, {}, [], None


_thread, _default_streams, _streams, _generators = _Thread(), [], [], []


def _index(device=None):
    if isinstance(device, str | torch.device):
        if torch.device(device).type != TYPE:
            raise ValueError(f"{device} doesn't match the current accelerator {TYPE}.")
        device = torch.device(device).index
    if device is not None and device >= len(_generators):
        raise RuntimeError(f"invalid device ordinal {device}")
    return _thread.device if device is None else device


def set_device_index(device):
    _thread.device = _index(device)
    _touch(_thread.device)


@contextlib.contextmanager
def _device_index(device):
    """Torch's device guard, which goes back without making a context."""
    before = _thread.device
    if device is not None:
        set_device_index(device)
    try:
        yield
    finally:
        _thread.device = before


class Event:
    def __init__(self, device=None, **_):
        self._stream, self._mark = None, 0

    def record(self, stream=None):
        self._stream = stream or current_stream()
        self._mark = self._stream.queued
        _touch(self._stream.device_index, _thread.device)

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def query(self):
        """Whether the work before it is done. A loop that polls must end, so each False runs one more job."""
        return self._stream is None or self._stream.poll(self._mark)

    def synchronize(self):
        _count("host_syncs")
        _touch(_thread.device)
        self.run()

    def run(self):
        """Like `synchronize`, for a stand-in's own use: it is not counted and makes no context."""
        if self._stream is not None:
            self._stream.run(self._mark)

    def __del__(self):
        if self._stream is not None and _thread is not None:
            _touch(_thread.device)


class Stream:
    def __init__(self, device=None, priority=0, *, is_default=False):
        self.device_index = _index(device)
        self.device = torch.device(TYPE, self.device_index)
        self.queued, self.done = 0, 0
        self._jobs, self._running = deque(), threading.RLock()
        _streams.append(self)
        if not is_default:
            _touch(self.device_index)

    def put(self, job):
        """Queue a callable. It may block. Whoever waits for it gets its exception."""
        with _counters:
            self._jobs.append(job)
            self.queued += 1

    def run(self, mark=None):
        """Run the first `mark` jobs, or all, for a stand-in's own use: it is not counted and makes no context."""
        mark = self.queued if mark is None else mark
        while self.done < mark:
            with self._running, torch.inference_mode():
                if self.done < mark:
                    try:
                        self._jobs.popleft()()
                    finally:
                        self.done += 1

    def poll(self, mark):
        if self.done >= mark:
            return True
        if self._running.acquire(blocking=False):
            try:
                self.run(min(mark, self.done + 1))
            finally:
                self._running.release()
        return False

    def query(self):
        return self.poll(self.queued)

    def synchronize(self):
        _count("host_syncs")
        _touch(self.device_index)
        self.run()

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        _touch(self.device_index, _thread.device)
        if event._stream is not None:
            self.put(functools.partial(event._stream.run, event._mark))

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def __enter__(self):
        _thread.outer.append((_thread.device, current_stream(self.device)))
        _set_stream(self)
        return self

    def __exit__(self, *_):
        device, _thread.streams[self.device_index] = _thread.outer.pop()
        set_device_index(device)


def current_stream(device=None):
    index = _index(device)
    return _thread.streams.get(index, _default_streams[index])


def _set_stream(stream):
    set_device_index(stream.device)
    _thread.streams[stream.device_index] = stream


def synchronize(device=None):
    _count("host_syncs")
    _touch(index := _index(device), _thread.device)
    for stream in list(_streams):
        if stream.device_index == index:
            stream.run()


# Memory


def _is_sim(item):
    return isinstance(item, torch.Tensor) and item.device.type == TYPE


def _alias(tensor, blank):
    """Make `blank` a tensor like `tensor` on the same memory, which it keeps alive."""
    owner = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(owner.data_ptr(), blank.device, owner.nbytes())
    storage.owner = owner
    place = (tensor.storage_offset(), tensor.shape, tensor.stride())
    aten.set_.source_Storage_storage_offset._op_dk(_CPU, blank, storage, *place)
    torch._C._set_conj(blank, tensor.is_conj())
    torch._C._set_neg(blank, tensor.is_neg())
    return blank


def host_of(tensor):
    """A CPU tensor on a device tensor's memory, as it is at this moment: nothing that is queued is run."""
    return _alias(tensor, torch.empty(0, dtype=tensor.dtype, device="cpu")) if _is_sim(tensor) else tensor


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _on_device(host, index):
    # Only DLPack can make a PrivateUse1 tensor on a device other than 0. A DLTensor's device follows its data pointer.
    capsule = torch.utils.dlpack.to_dlpack(torch.empty(16, dtype=torch.uint8, device="cpu"))
    (ctypes.c_int32 * 2).from_address(_capsule_pointer(capsule, b"dltensor") + 8)[:] = (12, index)
    _count("largest_allocation", host.untyped_storage().nbytes(), max)
    with torch._C._AutoDispatchBelowADInplaceOrView():
        return _alias(host, torch._C._from_dlpack(capsule).view(host.dtype))


def is_pinned(tensor):
    blocks = [*_registered.items(), *((block.data_ptr(), block.nbytes()) for block in _cached)]
    return tensor.is_cpu and any(start <= tensor.data_ptr() <= start + size - tensor.nbytes for start, size in blocks)


def _note_pin():
    _count("pins")
    _count("peak_pinned_bytes", pinned_bytes(), max)


class Runtime:
    """What `torch.cuda.cudart()` has for pinning. Set `Runtime.limit` to make it fail beyond so many bytes."""

    limit = float("inf")

    @staticmethod
    def cudaHostRegister(address, size, flags):
        _touch(_thread.device)
        if not size or any(start < address + size and address < start + n for start, n in list(_registered.items())):
            return Runtime._fail(712 if size else 1)
        if pinned_bytes() + size > Runtime.limit:
            return Runtime._fail(2)
        _registered[address] = size
        _note_pin()
        return 0

    @staticmethod
    def cudaHostUnregister(address):
        _touch(_thread.device)
        return 0 if _registered.pop(address, None) else Runtime._fail(713)

    @staticmethod
    def _fail(code):
        _thread.error = code  # As on CUDA, the thread's next kernel raises it.
        return code


# Operations


def _copy(target, source, non_blocking=False):
    if target.is_meta or not target.numel():
        return target
    on_device = source if _is_sim(source) else target
    into, out_of, stream = host_of(target), host_of(source), current_stream(on_device.device)
    if _is_sim(target) and _is_sim(source):
        if (other := current_stream(target.device)) is not stream:
            stream.put(functools.partial(other.run, other.queued))
            other.put(functools.partial(stream.run, stream.queued + 1))
        stream.put(lambda: into.copy_(out_of))
        return target
    on_host = target if target.is_cpu else source
    was_pinned = is_pinned(on_host)

    def transfer():
        assert is_pinned(on_host) or not was_pinned, "host memory was unpinned under a copy"
        into.copy_(out_of)

    stream.put(transfer)
    _count("pageable_copies", int(not was_pinned))
    if not on_device.is_contiguous() or target.dtype != source.dtype:
        _count("largest_allocation", on_device.nbytes, max)
    if not (non_blocking and was_pinned and on_host.is_contiguous()):
        stream.synchronize()
    elif target.is_cpu:
        ctypes.memset(target.data_ptr(), 0xDB, target.nbytes)
    return target


@contextlib.contextmanager
def _drawing_from(generator):
    with torch.random.fork_rng(devices=[], device_type="cpu"):
        torch.set_rng_state(generator.get_state())
        yield
        generator.set_state(torch.get_rng_state())


def _operate(op, *args, **kwargs):
    name, leaves = op._schema.name.removeprefix("aten::"), tree_leaves((args, kwargs))
    if op.is_view or name in ("set_", "is_set_to"):
        return op._op_dk(_CPU, *args, **kwargs)
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    devices = {t.device for t in tensors if _is_sim(t) or (t.ndim and not name.startswith(("index", "_index_put")))}
    if len(devices) > 1:
        raise RuntimeError(f"{op}: expected all tensors to be on the same device, but found {devices}")
    _touch(index := _index(kwargs.get("device") or devices.pop()))
    stream = current_stream(index)

    def lowered(item):
        if isinstance(item, torch.Tensor):
            return host_of(item) if _is_sim(item) else item.clone()
        return torch.device("cpu") if isinstance(item, torch.device) else item

    on_host, named = tree_map(lowered, (args, kwargs))
    if name.startswith("empty"):
        return _on_device(op(*on_host, **named), index)
    if code := _thread.error:
        _thread.error = None
        raise RuntimeError(f"CUDA error {code}, left behind by an earlier call")
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    if name.endswith("_") and name != "resize_" and not is_random:
        stream.put(lambda: op(*on_host, **named))
        return args[0] if op._schema.returns else None
    stream.run()
    written = args[0] if name == "resize_" else kwargs.get("out")
    if _is_sim(written) and not written.numel():  # The operation gives it a size.
        fresh = torch.empty(0, dtype=written.dtype, device="cpu")
        result = op(fresh, *on_host[1:], **named) if name == "resize_" else op(*on_host, **named | {"out": fresh})
        _count("largest_allocation", result.nbytes, max)
        return _alias(result, written)
    with _drawing_from(_generators[index]) if is_random else contextlib.nullcontext():
        result = op(*on_host, **named)
    if name in ("nonzero", "masked_select") or isinstance(result, bool | int | float | complex):
        _count("host_syncs")
    given = {id(low): leaf for low, leaf in zip(tree_leaves((on_host, named)), leaves, strict=True)}

    def lifted(item):
        if not isinstance(item, torch.Tensor):
            return item
        return given[id(item)] if id(item) in given else _on_device(item, index)

    return tree_map(lifted, result)


class _Module:
    """`torch.sim`, after `torch.cuda`."""

    Stream, Event = Stream, Event
    current_stream, synchronize = staticmethod(current_stream), staticmethod(synchronize)
    set_device = staticmethod(set_device_index)

    def is_available(self):
        return True

    def is_initialized(self):
        return bool(_contexts)

    def _is_in_bad_fork(self):
        return False

    def device_count(self):
        return len(_generators)

    def current_device(self):
        return _thread.device

    def stream(self, stream):
        return stream or contextlib.nullcontext()

    def cudart(self):
        return Runtime

    def empty_cache(self):
        pass

    def manual_seed_all(self, seed):
        for generator in _generators:
            generator.manual_seed(seed)

    def get_rng_state(self, device=TYPE):
        return _generators[_index(device)].get_state()

    def set_rng_state(self, state, device=TYPE):
        _generators[_index(device)].set_state(state)


_libraries = []


def install(devices=2):
    """Give this process so many devices, for the rest of its life."""
    assert not _libraries, "the simulated accelerator is installed already"
    torch.utils.backend_registration._setup_privateuseone_for_python_backend(TYPE, _Module())
    _generators.extend(torch.Generator() for _ in range(devices))
    _default_streams.extend(Stream(index, is_default=True) for index in range(devices))
    _register_operations()
    _replace_what_python_backends_lack()


def _register_operations():
    _libraries.extend([torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")])
    _libraries[0].fallback(_operate, "PrivateUse1")
    _libraries[1].impl("copy_", _copy, "PrivateUse1")
    # Torch would take these through their `out=` variants, which are not queued.
    kernels = torch._C._dispatch_get_registrations_for_dispatch_key
    for name in set(kernels("CPU")) & set(kernels("CompositeExplicitAutogradNonFunctional")):
        if name.startswith("aten::"):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            op = getattr(getattr(aten, packet), overload or "default")
            _libraries[1].impl(op, functools.partial(_operate, op), "PrivateUse1")


def pass_collectives_to_gloo():
    """Let the collectives of FSDP2 and DTensor take device tensors. Each blocks, and ckpt still sees a gloo group."""

    def run(op, *args):
        (device,) = {leaf.device for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)}
        current_stream(device).run()
        result = op(*tree_map(lambda item: host_of(item) if isinstance(item, torch.Tensor) else item, args))
        work = result[1] if isinstance(result, tuple) else result
        dist.Work.unbox(work).wait()
        return (args[0], work) if isinstance(result, tuple) else work

    _libraries.append(library := torch.library.Library("c10d", "IMPL"))
    names = (
        "allreduce_",
        "broadcast_",
        "_allgather_base_",
        "_reduce_scatter_base_",
        "allgather_into_tensor_coalesced_",
    )
    with warnings.catch_warnings(action="ignore"):  # Torch has kernels for these, which find no backend.
        for name in names:
            library.impl(name, functools.partial(run, getattr(torch.ops.c10d, name).default), "PrivateUse1")


def _replace_what_python_backends_lack():
    empty, to, resize = torch.empty, torch.Tensor.to, torch.UntypedStorage.resize_

    def empty_or_pinned(*size, pin_memory=False, **options):
        tensor = empty(*size, **options)
        if pin_memory:
            _touch(_thread.device)
            _cached.append(tensor.untyped_storage())
            _note_pin()
        return tensor

    def numbered(item):
        is_bare = isinstance(item, str | torch.device) and str(item) == TYPE
        return torch.device(TYPE, _thread.device) if is_bare else item

    def to_current(tensor, *args, **kwargs):
        return to(tensor, *map(numbered, args), **{name: numbered(value) for name, value in kwargs.items()})

    tensor = torch.tensor
    torch.tensor = lambda *args, device=None, **options: tensor(*args, device=numbered(device), **options)
    torch.empty, torch.Stream, torch.Event = empty_or_pinned, Stream, Event
    torch.Tensor.to, torch.Tensor.is_pinned, torch.Tensor.record_stream = to_current, is_pinned, lambda *_: None
    torch.UntypedStorage.resize_ = lambda storage, size: (
        storage if storage.device.type == TYPE else resize(storage, size)
    )
    torch._C._sim_hasPrimaryContext = _contexts.__contains__
    torch.autograd.set_multithreading_enabled(False)  # The engine has a thread for device 0 only.
    vars(torch.accelerator).update(
        current_device_index=lambda: _thread.device,
        set_device_index=set_device_index,
        device_index=_device_index,
        current_stream=current_stream,
        set_stream=_set_stream,
        synchronize=synchronize,
        empty_host_cache=lambda: None,
    )
