import pytest
import step_jobs
import torch


def test_traced_collectives_are_those_of_a_real_four_rank_job(device, tmp_path):
    if device.type == "cuda" and torch.cuda.device_count() < step_jobs.RANKS:
        pytest.skip("NCCL needs a GPU for each of the four ranks")
    real = step_jobs.run_for_real(tmp_path, device.type)
    for rank in (0, 3):
        assert all(real[rank].values())
        predicted = {name: step_jobs.predicted(name, rank, device.type) for name in step_jobs.JOBS}
        assert predicted == real[rank]
