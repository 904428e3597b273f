"""A process's place among the ranks that torchrun or srun started: its device, its threads and its group."""

import os
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from refusal_bench.benchmark.devices.ranks import TIMEOUT, Group
from refusal_bench.benchmark.errors import InputError, RunError, first_line
from refusal_bench.experiments.suites.plan import Plan

_ALWAYS_ALLOWED = 8
"""CPU processes, so that a run for a larger machine can be tried on a small one."""


@dataclass(frozen=True)
class Place:
    """A process's place among `size`, of which `local_size` are on its machine. Rank 0 is at `address`."""

    rank: int
    size: int
    local_rank: int
    local_size: int
    address: str
    port: int

    def __post_init__(self) -> None:
        if not (0 <= self.rank < self.size and 0 <= self.local_rank < self.local_size and self.port < 2**16):
            raise InputError(
                f"The launcher's variables do not fit together: rank {self.rank} of {self.size}, "
                f"{self.local_rank} of {self.local_size} on this machine, port {self.port}. Correct or unset them."
            )


def _text(name: str) -> str:
    if not os.environ.get(name):
        raise InputError(
            f"This process seems to be one of several, but {name} is not set. Start the run with torchrun or "
            "srun, or unset the launcher's other variables."
        )
    return os.environ[name]


def _number(name: str, default: int | None = None) -> int:
    if default is not None and not os.environ.get(name):
        return default
    if not (text := _text(name)).isdecimal():
        raise InputError(f"{name} must be a whole number, not {text!r}. Correct or unset it.")
    return int(text)


def torchrun_place() -> Place:
    rank, size = _number("RANK"), _number("WORLD_SIZE")
    local = _number("LOCAL_RANK", rank), _number("LOCAL_WORLD_SIZE", size)
    return Place(rank, size, *local, _text("MASTER_ADDR"), _number("MASTER_PORT"))


def local_variables(first: Place, rank: int) -> dict[str, str]:
    """What torchrun would tell `rank`, on the one machine of a run whose rank 0 is `first`."""
    names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"
    values = rank, first.size, rank, first.size, first.address, first.port
    return dict(zip(names, map(str, values), strict=True))


def _tasks_here(size: int) -> int:
    """Return the number of tasks on this node. SLURM lists those of all nodes as `4(x2),3`."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    counts = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    node = _number("SLURM_NODEID", 0)
    return counts[node] if node < len(counts) else size


def _srun() -> Place:
    from lightning.pytorch.plugins.environments import SLURMEnvironment

    size = _number("SLURM_STEP_NUM_TASKS")
    address = os.environ.get("MASTER_ADDR") or SLURMEnvironment.resolve_root_node_address(
        _text("SLURM_STEP_NODELIST")
    )
    port = 15000 + (_number("SLURM_JOB_ID") * 101 + _number("SLURM_STEP_ID", 0)) % 15000
    local = _number("SLURM_LOCALID"), _tasks_here(size)
    return Place(_number("SLURM_PROCID"), size, *local, address, _number("MASTER_PORT", port))


def launched() -> Place | None:
    """Return this process's place, or None if it is alone, as in a batch script or a shell in an allocation."""
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # read at import; it warns of each lost connection
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return torchrun_place() if _number("WORLD_SIZE") > 1 else None
    if _number("SLURM_STEP_NUM_TASKS", 1) > 1 and "SLURM_PTY_PORT" not in os.environ:
        return _srun()
    return None


def common_device(plans: Sequence[Plan]) -> str:
    """The kind of device that every rank takes one of."""
    if any(plan.suite.model.device_map for plan in plans):
        raise InputError(
            "model.device_map spreads one model over the devices, while several ranks each need a device of "
            "their own. Unset it, or run one process."
        )
    from refusal_bench.benchmark.devices.hardware import choose_hardware

    devices = {choose_hardware(name).device for name in {plan.suite.model.device for plan in plans}}
    if "mps" in devices:
        raise InputError("There is only one mps device. Run one process, or set model.device to cpu.")
    if len(devices) > 1:
        raise InputError("Several ranks need one model.device in every cell. Split the matrix.")
    return devices.pop()


def check_count(device: str, wanted: int) -> None:
    import torch

    if device == "cuda" and wanted > (count := torch.cuda.device_count()):
        raise InputError(
            f"{wanted} processes need a GPU each, and this machine shows {count}. Ask for at most {count}."
        )
    if device == "cpu" and wanted > (count := max(os.cpu_count() or 1, _ALWAYS_ALLOWED)):
        raise InputError(
            f"{wanted} processes, each with a copy of the model, are too many for this machine's cores. Ask "
            f"for at most {count}."
        )


def thread_share(place: Place) -> int:
    """Return this rank's share of the cores, or fewer threads if a launcher has set a limit."""
    import torch

    return max(1, min(torch.get_num_threads(), (os.cpu_count() or 1) // place.local_size))


def take_device(device: str, place: Place) -> None:
    """Make `cuda` mean this rank's GPU."""
    import torch

    if device != "cuda":
        return
    bound = "gpu" in os.environ.get("SLURM_TRES_PER_TASK", "") or "SLURM_GPUS_PER_TASK" in os.environ
    if bound and "RANK" not in os.environ and torch.cuda.device_count() == 1:  # each task sees only its own
        torch.cuda.set_device(0)
    else:
        check_count(device, place.local_size)
        torch.cuda.set_device(place.local_rank)


def meet(place: Place, listening: int | None = None, death: Callable[[], str | None] = lambda: None) -> Group:
    """Join the other ranks through a `TCPStore`, which rank 0 hosts unless torchrun does.

    `listening` is a socket for the store, which otherwise listens on every interface.
    """
    from torch.distributed import PrefixStore, TCPStore

    if place.local_size == place.size and sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    hosting = place.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    try:
        store = TCPStore(
            place.address,
            place.port,
            is_master=hosting or listening is not None,
            timeout=TIMEOUT,
            wait_for_workers=False,
            master_listen_fd=listening,
        )
        attempt = f"refusal-bench/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        return Group(PrefixStore(attempt, store), place.rank, place.size, death)
    except RunError:
        raise
    except (RuntimeError, OSError) as error:
        raise RunError(
            f"Rank {place.rank} cannot meet the others at {place.address}:{place.port}: {first_line(error)}. "
            "Check that each runs this command. Set MASTER_ADDR to rank 0's machine and MASTER_PORT to a free port."
        ) from error
