"""Devices, precision, seeds and the memory limit."""

import hashlib
import random
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor

from analysis import checks

CPU = torch.device("cpu")

_BACKENDS: Any = torch.backends
_KERNELS = {
    "cuda": (_BACKENDS.cuda.matmul, _BACKENDS.cudnn.conv, _BACKENDS.cudnn.rnn),
    "cpu": (_BACKENDS.mkldnn.matmul, _BACKENDS.mkldnn.conv, _BACKENDS.mkldnn.rnn),
}
_MEMBERSHIP, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_MEMORY_FILES = [
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),  # Version 1.
]


def device_name(device: object) -> str:
    """Checked for its spelling alone, as it may be another machine's."""
    if not re.fullmatch(r"auto|(cuda|mps|cpu)(:\d+)?", name := str(device)):
        raise ValueError(checks.unknown("device", name, ["auto", "cuda", "mps", "cpu"]))
    return name


def resolve_device(device: str | torch.device = "auto") -> torch.device:
    """`auto` is CUDA if there is one, then Apple MPS, then the CPU."""
    counts = {
        "cuda": torch.cuda.device_count() if torch.cuda.is_available() else 0,
        "mps": int(torch.backends.mps.is_available()),
        "cpu": 1,
    }
    if device == "auto":
        return torch.device(next(kind for kind, count in counts.items() if count))
    kind, _, index = device_name(device).partition(":")
    if int(index or 0) >= counts[kind]:
        raise ValueError(
            f"Device '{device}' is not available: torch finds {counts[kind] or 'no'} "
            f"{kind.upper()} device(s) here. Set device to 'cpu' or 'auto'."
        )
    return torch.device(device)


def float64_device(device: torch.device) -> torch.device:
    """The nearest device that has float64, which MPS lacks."""
    return CPU if device.type == "mps" else device


def to_float64(tensor: Tensor) -> Tensor:
    precise = torch.complex128 if tensor.is_complex() else torch.float64
    return tensor.to(float64_device(tensor.device)).to(precise)


def to_numpy(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().numpy()


def row_products(x: Tensor) -> Tensor:
    """x xᵀ. On a CPU a large one is faster in strips that stop at the diagonal."""
    n = len(x)
    with full_precision(x.device):
        if n < 64 or x.shape[1] < max(512, 2**18 / n) or not x.is_cpu:
            return x @ x.T
        products, rows = x.new_empty(n, n), min(n // 2, 64)
        for start in range(0, n, rows):
            end = start + rows
            strip = x[start:end] @ x[:end].T
            products[start:end, :end], products[:start, start:end] = strip, strip[:, :start].T
        return products


def full_precision(device: torch.device) -> AbstractContextManager[Any]:
    """For a `with` block: no autocast, in which a Gram matrix overflows, and no TF32."""
    kind = device.type
    casting = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    rounding = [k for k in _KERNELS.get(kind, ()) if k.fp32_precision not in ("none", "ieee")]
    if not casting and not rounding:  # A guided step asks once for each layer.
        return nullcontext()
    stack = ExitStack()
    if casting:
        stack.enter_context(torch.autocast(kind, enabled=False))
    if rounding:
        _set_ieee(stack)
    return stack


def _set_ieee(stack: ExitStack) -> None:
    """Torch has older and newer switches, and reading an older one raises while they disagree."""
    kernels = [*_KERNELS["cuda"], *_KERNELS["cpu"]]
    for kernel in kernels:
        stack.callback(_restore, kernel, kernel.fp32_precision)
    with suppress(RuntimeError):  # The caller may have set only the newer ones.
        stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
    with suppress(RuntimeError):
        stack.callback(setattr, _BACKENDS.cudnn, "allow_tf32", _BACKENDS.cudnn.allow_tf32)
        _BACKENDS.cudnn.allow_tf32 = False
    for kernel in kernels:
        kernel.fp32_precision = "ieee"


def _restore(kernel: Any, precision: str) -> None:
    for value in ("none", precision):  # One that followed the global switch goes on following it.
        if kernel.fp32_precision != precision:
            kernel.fp32_precision = value


def derive_seed(seed: int, *purpose: object) -> int:
    """A seed for one purpose, unrelated to that of any other purpose or neighbouring seed."""
    key = "/".join(map(str, (checks.whole("seed", seed, least=0), *purpose)))
    return int.from_bytes(hashlib.sha256(key.encode()).digest()[:4])


def generator(seed: int, *purpose: object) -> torch.Generator:
    """A private generator. It lives on the CPU, so that a seed draws the same on every device."""
    return torch.Generator(CPU).manual_seed(derive_seed(seed, *purpose))


def gaussian(source: torch.Generator, *shape: int) -> Tensor:
    return torch.randn(shape, generator=source, device=CPU, dtype=torch.float32)


def random_state(device: torch.device) -> dict[str, Any]:
    """The state of the global generators, in types that torch.load reads without unpickling."""
    kind, keys, *position = np.random.get_state()  # noqa: NPY002
    state = {"python": random.getstate(), "numpy": (kind, np.asarray(keys).tolist(), *position)}
    accelerated = device.type in ("cuda", "mps")
    own = torch.get_device_module(device).get_rng_state(device) if accelerated else None
    return state | {"torch": torch.get_rng_state(), "device": own}


def restore_random_state(state: dict[str, Any], device: torch.device) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])  # noqa: NPY002
    torch.set_rng_state(state["torch"])
    if state["device"] is not None and device.type != "cpu":
        torch.get_device_module(device).set_rng_state(state["device"], device)


@contextmanager
def random_state_kept(device: torch.device = CPU) -> Iterator[None]:
    """Put the global generators of torch, NumPy and Python back afterwards."""
    state = random_state(device)
    try:
        yield
    finally:
        restore_random_state(state, device)


@contextmanager
def deterministic() -> Iterator[None]:
    """Keep cuDNN to convolutions that add in a fixed order, and from choosing one by a race."""
    cudnn = _BACKENDS.cudnn
    before = cudnn.deterministic, cudnn.benchmark
    cudnn.deterministic, cudnn.benchmark = True, False
    try:
        yield
    finally:
        cudnn.deterministic, cudnn.benchmark = before


@contextmanager
def seeded(seed: int, device: torch.device | str = CPU) -> Iterator[None]:
    """Seed the global generators for the length of the block."""
    seed, device = checks.whole("seed", seed, least=0), torch.device(device)
    with random_state_kept(device), deterministic():
        random.seed(seed)
        np.random.seed(seed % 2**32)  # noqa: NPY002
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        elif device.type == "mps":
            torch.mps.manual_seed(seed)
        yield


def chunk_elements(device: torch.device) -> int:
    """How many numbers a streamed layer should hold: a CPU's cache, or enough to fill a GPU."""
    return 2**20 if device.type == "cpu" else 2**26


def keep_heap() -> None:
    """Stop glibc from returning each chunk's memory to the system and faulting it in again.

    It keeps twice the largest block under 32 MB that it has freed. This one is never touched.
    """
    torch.empty(30 * 2**20, dtype=torch.uint8, device=CPU)


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    free = psutil.virtual_memory().available
    if psutil.LINUX:  # As `ulimit` and some schedulers set them.
        process = psutil.Process()
        used = process.memory_info()
        for kind, size in [(psutil.RLIMIT_DATA, used.data), (psutil.RLIMIT_AS, used.vms)]:
            if (allowed := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                free = min(free, allowed - size)
    for group in _control_groups():
        for limit, usage, prefix in _MEMORY_FILES:
            with suppress(OSError, ValueError, KeyError):  # The other version's, or "max".
                if (room := int((group / limit).read_text())) < 2**60:
                    held = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                    # Cached files count as used, but give way.
                    room += sum(int(held[f"{prefix}{n}_file"]) for n in ("active", "inactive"))
                    free = min(free, room - int((group / usage).read_text()))
    return max(free, 0)


def _control_groups() -> Iterator[Path]:
    """The folders of this process's group and of all above it, each of which may set a limit."""
    with suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, names, own = line.split(":", 2)
            if not names or "memory" in names.split(","):  # Version 2 has one tree for all.
                path = Path(own.lstrip("/"))
                yield from (_GROUPS / names / part for part in (path, *path.parents))


def require_memory(n_bytes: int, device: torch.device, request: str, alternative: str) -> None:
    """Refuse, before it starts, a request that cannot fit."""
    free = free_memory(device)
    if n_bytes > free:
        raise ValueError(
            f"{request} needs about {n_bytes / 1e9:,.1f} GB, and {device} has {free / 1e9:,.1f} GB "
            f"free. {alternative}"
        )
