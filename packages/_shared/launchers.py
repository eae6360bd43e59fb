"""Which rank this process is, before and after `init_process_group`."""

from __future__ import annotations

import os
import re
import socket
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace

from .errors import InputError

# (name, rank, world size, local rank), innermost first: torchrun under srun must win,
# because all of its workers share one SLURM_PROCID. Ray Train sets torchrun's variables.
_LAUNCHERS = (
    ("torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK"),
    ("openmpi", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("mvapich", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK"),
    ("pals", "PALS_RANKID", "PMI_SIZE", "PALS_LOCAL_RANKID"),
    ("jsrun", "JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE", "JSM_NAMESPACE_LOCAL_RANK"),
    ("hydra", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
    ("flux", "FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_TASK_LOCAL_ID"),
    ("slurm", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
)
_JOB_VARIABLES = ("TORCHELASTIC_RUN_ID", "SLURM_JOB_ID", "FLUX_JOB_ID", "PBS_JOBID", "LSB_JOBID")


@dataclass(frozen=True)
class Identity:
    """A process's place in its job. What the launcher does not say is None."""

    rank: int
    world_size: int | None
    local_rank: int | None
    #: A launcher's name, "process_group", "argument", or "none" for a lone process.
    source: str
    job: str | None
    attempt: int
    host: str
    pid: int

    @property
    def file_stem(self) -> str:
        """A file name that tells attempt, rank, host and pid apart."""
        host = re.sub(r"[^A-Za-z0-9-]", "-", self.host)
        return f"attempt{self.attempt}_rank{self.rank}_{host}_pid{self.pid}"


def detect(rank: int | None = None, environ: Mapping[str, str] | None = None) -> Identity:
    """Identify this process: `rank` beats the process group, which beats the launcher.

    This imports no torch. Raises InputError if a launcher's variable is not a number.
    """
    identity = _from_environment(os.environ if environ is None else environ)
    if rank is not None:
        if isinstance(rank, bool) or not isinstance(rank, int) or rank < 0:
            raise InputError(f"rank must be a whole number from 0, not {rank!r}")
        # The launcher's world is that of one replica, and says nothing about this numbering.
        return replace(identity, rank=rank, world_size=None, source="argument")
    if environ is None and (group := _from_process_group()) is not None:
        lone = identity.source == "none" and group[1] > 1
        local_rank = None if lone else identity.local_rank
        return replace(
            identity,
            rank=group[0],
            world_size=group[1],
            local_rank=local_rank,
            source="process_group",
        )
    return identity


def _from_process_group() -> tuple[int, int] | None:
    dist = sys.modules.get("torch.distributed")
    # The attribute is missing while torch is being imported, and in builds without it.
    if dist is None or not getattr(dist, "is_initialized", bool)():
        return None
    return dist.get_rank(), dist.get_world_size()


def _from_environment(environ: Mapping[str, str]) -> Identity:
    source, rank, world_size, local_rank = _launcher(environ)
    jobs = (environ.get(name, "") for name in _JOB_VARIABLES)
    return Identity(
        rank=rank,
        world_size=world_size,
        local_rank=local_rank,
        source=source,
        job=next((job for job in jobs if job not in ("", "none")), None),
        attempt=_number(environ, "TORCHELASTIC_RESTART_COUNT") or 0,
        host=socket.gethostname(),
        pid=os.getpid(),
    )


def _launcher(environ: Mapping[str, str]) -> tuple[str, int, int | None, int | None]:
    # Flux and srun set PMI_RANK as well, and then have the better variables.
    pmi_is_theirs = "MPI_LOCALRANKID" not in environ and (
        "FLUX_TASK_RANK" in environ
        or environ.get("SLURM_PROCID", "") == environ.get("PMI_RANK", "-")
    )
    for name, rank_variable, world_variable, local_variable in _LAUNCHERS:
        rank = _number(environ, rank_variable)
        if rank is None or (name == "hydra" and pmi_is_theirs):
            continue
        world_size = _number(environ, world_variable)
        # In a batch shell SLURM_NTASKS counts tasks that were never started.
        if name == "slurm" and world_size is None and "SLURM_STEP_ID" in environ:
            world_size = _number(environ, "SLURM_NTASKS")
        return name, rank, world_size, _number(environ, local_variable)
    # Lightning's own launcher sets no RANK. On the first node the local rank is the global one.
    local_rank = _number(environ, "LOCAL_RANK")
    if local_rank is not None and not _number(environ, "NODE_RANK"):
        return "lightning", local_rank, _number(environ, "WORLD_SIZE"), local_rank
    return "none", 0, None, 0


def _number(environ: Mapping[str, str], variable: str) -> int | None:
    text = environ.get(variable, "").strip()
    if text in ("", "-1"):  # several frameworks export -1 for "not distributed"
        return None
    if not (text.isascii() and text.isdigit()):
        raise InputError(f"{variable} must be a whole number, not {text!r}")
    return int(text)
