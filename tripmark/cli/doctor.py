"""The `doctor` command."""

import sys

SUBJECT_WIDTH = 15


def doctor() -> None:
    """Report the device, driver, compiler, disk and versions, and check the optimized path.

    Exits with 1 if an optimization level failed. Runs still work then, on a slower level.
    """
    from tripmark.commands.doctor import iter_diagnoses

    is_healthy = True
    for diagnosis in iter_diagnoses():
        print(f"{diagnosis.subject:<{SUBJECT_WIDTH}}{diagnosis.description}", flush=True)
        is_healthy = is_healthy and diagnosis.is_ok
    sys.exit(0 if is_healthy else 1)
