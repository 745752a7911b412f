"""The state that the processes of a distributed stage share."""

from datetime import timedelta
from functools import cache

from accelerate import PartialState

from tripmark.project.environment import select_device

# After a resume, one process can have far more images left to sample than another.
COLLECTIVE_TIMEOUT = timedelta(days=1)


@cache
def get_distributed_state() -> PartialState:
    """Return this process's index, device and process count.

    The first call joins the process group, if there is one, and sets the current GPU.
    """
    return PartialState(cpu=select_device().type == "cpu", timeout=COLLECTIVE_TIMEOUT)
