import pytest
import torch

from refusal_bench.benchmark.errors import InputError
from refusal_bench.experiments.runs.placement import Place, launched, take_device

TORCHRUN = {"RANK": 5, "WORLD_SIZE": 8, "LOCAL_RANK": 1, "LOCAL_WORLD_SIZE": 4}
MEETING = {"MASTER_ADDR": "first.invalid", "MASTER_PORT": 29500}
SRUN = {
    "SLURM_JOB_ID": 7,
    "SLURM_STEP_NUM_TASKS": 11,
    "SLURM_STEP_NODELIST": "node[08-10]",
    "SLURM_STEP_TASKS_PER_NODE": "4(x2),3",
    "SLURM_NODEID": 2,
    "SLURM_PROCID": 9,
    "SLURM_LOCALID": 1,
}


@pytest.fixture
def place(monkeypatch):
    def under(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        return launched()

    return under


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (TORCHRUN | MEETING, Place(5, 8, 1, 4, "first.invalid", 29500)),
        (SRUN | TORCHRUN | MEETING, Place(5, 8, 1, 4, "first.invalid", 29500)),
        (SRUN | {"MASTER_PORT": 1234}, Place(9, 11, 1, 3, "node08", 1234)),
        (SRUN | {"RANK": 0, "WORLD_SIZE": 1}, None),
        (SRUN | {"SLURM_PTY_PORT": 1}, None),
        ({"SLURM_JOB_ID": 7, "SLURM_NTASKS": 4, "SLURM_PROCID": 0}, None),
    ],
    ids=["torchrun", "torchrun in srun", "srun", "one process", "a shell", "a batch script"],
)
def test_a_launchers_variables_give_the_place(place, variables, expected):
    assert place(variables) == expected


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        (TORCHRUN, "MASTER_ADDR"),
        (TORCHRUN | MEETING | {"RANK": "one"}, "RANK.*one"),
        (TORCHRUN | MEETING | {"RANK": 8}, "rank 8 of 8"),
    ],
)
def test_variables_that_make_no_sense_are_refused(place, variables, message):
    with pytest.raises(InputError, match=message):
        place(variables)


@pytest.mark.parametrize(
    ("variables", "gpus", "taken"), [({}, 4, [3]), ({"SLURM_GPUS_PER_TASK": 1}, 1, [0]), ({}, 2, [])]
)
def test_each_rank_takes_a_gpu_of_its_own_or_none(place, monkeypatch, variables, gpus, taken):
    place(variables)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.cuda, "set_device", (chosen := []).append)
    if taken:
        take_device("cuda", Place(3, 4, 3, 4, "", 0))
    else:
        with pytest.raises(InputError, match=r"4 .*GPU.* 2"):
            take_device("cuda", Place(3, 4, 3, 4, "", 0))
    assert chosen == taken


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([0], "--devices"),
        ([100000], "100000"),
        ([2, "--set", "model.device_map=auto"], "model.device_map"),
    ],
)
def test_devices_that_cannot_be_used_are_refused_before_anything_is_stored(
    command, tiny_suite, tmp_path, monkeypatch, arguments, message
):
    monkeypatch.chdir(tmp_path)
    status, _, err = command("run", tiny_suite, "--devices", *arguments)
    assert (status, list(tmp_path.iterdir())) == (2, [])
    assert message in err
