import pytest

from support import assert_same, record

pytestmark = pytest.mark.gpu


def test_a_real_allocation_fails_and_the_result_is_that_of_a_run_with_room(project, launch, device):
    job = ["micro_batch_size=auto", "precision=fp64", "model.dropout=0", "data.noise=0", f"device={device}"]
    launch(1, "roomy", *job)
    cap = f"hooks.cap={{_target_:mishaps.Cap,room:{3 * 2**30}}}"
    launch(1, "cramped", *job, cap, f"hooks.greedy={{_target_:mishaps.Greedy,each:{2**30 + 2**20}}}")
    sizes = [(each["phase"], each["size"]) for each in record(project / "cramped")["shrinks"]]
    assert sizes == [("training", 3), ("training", 2), ("evaluation", 3), ("evaluation", 2)]
    assert_same(project / "cramped", project / "roomy", 1e-9)
