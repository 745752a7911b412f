"""One thin module for each stage of `dvc.yaml`."""

from tripmark.project.process_tuning import tune_process

tune_process()
