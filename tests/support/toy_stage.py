"""A program that trains a linear layer with the real launcher, loop and checkpoints.

With PAUSE_AT_STEP set, the main process creates the file `paused` at that step, and waits until
its SIGTERM has arrived. The final weights go to `weights.pt`.
"""

import os
import signal
import time
from pathlib import Path

import torch
from torch.nn.parallel import DistributedDataParallel

from tripmark.training.distributed import get_distributed_state
from tripmark.training.launcher import launch_processes
from tripmark.training.loop import TrainingLoop
from tripmark.training.optimizers import create_muon_schedules

STEP_COUNT = 12


def build_loop():
    state = get_distributed_state()
    torch.manual_seed(0)
    layer = torch.nn.Linear(4, 4)
    inputs = torch.randn(STEP_COUNT, 8, 4)
    model = DistributedDataParallel(layer) if state.num_processes > 1 else layer

    def backward(step_index):
        shard = inputs[step_index].chunk(state.num_processes)[state.process_index]
        loss = model(shard).square().mean()
        loss.backward()
        return {"loss": loss.detach()}

    schedules = create_muon_schedules(layer, 0.1, STEP_COUNT)
    return TrainingLoop("Toy", layer, backward, schedules, STEP_COUNT)


def wait_for_sigterm():
    """Wait until SIGTERM arrives, and pass it on to the loop's handler."""
    received = []
    loop_handler = signal.signal(signal.SIGTERM, lambda *arguments: received.append(arguments))
    Path("paused").touch()
    while not received:
        time.sleep(0.02)
    signal.signal(signal.SIGTERM, loop_handler)
    loop_handler(*received[0])


def main():
    launch_processes(__spec__.name)
    state = get_distributed_state()
    loop = build_loop()
    for step, _ in loop.run(Path("checkpoints")):
        if state.is_main_process:
            if str(step) == os.environ.get("PAUSE_AT_STEP"):
                wait_for_sigterm()
            print(f"Step {step} on {state.num_processes} processes", flush=True)
    if state.is_main_process:
        torch.save(loop.model.state_dict(), "weights.pt")
    state.destroy_process_group()


if __name__ == "__main__":
    main()
