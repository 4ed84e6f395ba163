import pytest

from support import record

pytestmark = pytest.mark.gpu

FAULT = """
import time, torch, onward

class Fault(onward.Hook):
    def after_step(self, trainer):
        values = torch.zeros(2, device=trainer.device)
        index = torch.tensor([0 if trainer.state.step < 3 else 7], device=trainer.device)
        if values.is_cuda:
            torch.cuda._sleep(10**8)  # so that the collective is queued before the fault
        torch.distributed.all_reduce(values[index])
        if values.is_cuda:
            time.sleep(1)  # so that NCCL's watchdog meets it first
"""


def test_a_devices_error_in_a_collective_is_recorded_in_its_own_words(project, launch, device):
    (project / "fault.py").write_text(FAULT)
    launch(2, "run", "+hooks.fault._target_=fault.Fault", f"device={device}", code=1)
    (attempt,) = record(project / "run")["attempts"]
    assert ("device-side assert" if device == "cuda" else "out of bounds") in attempt["error"]
    assert not attempt["transient"]
