import pytest
from _shared.launchers import detect

SRUN = {"SLURM_PROCID": "1", "SLURM_NTASKS": "2", "SLURM_STEP_ID": "0", "SLURM_LOCALID": "0"}
TORCHRUN = {"RANK": "11", "WORLD_SIZE": "16", "LOCAL_RANK": "3"}


def variables(names, values=("11", "16", "3")):
    return dict(zip(names.split(), values, strict=True))


OPEN_MPI = variables("OMPI_COMM_WORLD_RANK OMPI_COMM_WORLD_SIZE OMPI_COMM_WORLD_LOCAL_RANK")
HYDRA = variables("PMI_RANK PMI_SIZE MPI_LOCALRANKID")
FLUX = variables("FLUX_TASK_RANK FLUX_JOB_SIZE FLUX_TASK_LOCAL_ID")
SLURM = variables("SLURM_PROCID SLURM_STEP_NUM_TASKS SLURM_LOCALID")
PMI = {"PMI_RANK": "11", "PMI_SIZE": "16"}


@pytest.mark.parametrize(
    ("environ", "source"),
    [
        (TORCHRUN, "torchrun"),
        (SRUN | TORCHRUN, "torchrun"),
        (SRUN | OPEN_MPI, "openmpi"),
        (SRUN | HYDRA, "hydra"),
        (SRUN | FLUX | PMI, "flux"),
        (SLURM | PMI, "slurm"),
        (variables("MV2_COMM_WORLD_RANK MV2_COMM_WORLD_SIZE MV2_COMM_WORLD_LOCAL_RANK"), "mvapich"),
        (variables("PALS_RANKID PMI_SIZE PALS_LOCAL_RANKID"), "pals"),
        (variables("JSM_NAMESPACE_RANK JSM_NAMESPACE_SIZE JSM_NAMESPACE_LOCAL_RANK"), "jsrun"),
    ],
)
def test_the_innermost_launcher_gives_the_rank(environ, source):
    found = detect(environ=environ)
    assert (found.source, found.rank, found.world_size, found.local_rank) == (source, 11, 16, 3)


def test_a_batch_shell_does_not_count_tasks_that_never_started():
    assert detect(environ={"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}).world_size is None
    assert detect(environ=SRUN).world_size == 2


def test_lightning_workers_on_the_first_node_do_not_pose_as_rank_0():
    assert detect(environ={"LOCAL_RANK": "1", "NODE_RANK": "0", "WORLD_SIZE": "4"}).rank == 1


def test_minus_one_means_not_distributed():
    assert detect(environ={"RANK": "-1", "LOCAL_RANK": "-1"}).source == "none"


def test_the_argument_beats_the_launcher():
    assert detect(5, TORCHRUN).rank == 5


def test_a_bad_variable_is_named():
    with pytest.raises(ValueError, match=r"RANK.*'x'"):
        detect(environ={"RANK": "x"})


def test_file_names_tell_attempts_and_ranks_apart():
    stem = detect(environ=TORCHRUN | {"TORCHELASTIC_RESTART_COUNT": "2"}).file_stem
    assert stem.startswith("attempt2_rank11_")
