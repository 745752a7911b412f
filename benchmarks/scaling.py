"""`python -m benchmarks.scaling`: stages' time and memory at 1 and 10 times the demo's rows."""

from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
from ruamel.yaml import YAML

from benchmarks.stages import measure_stages
from tripmark.commands.init import init

ROW_FACTORS = (1, 10)


def create_project(directory: Path, row_factor: int) -> None:
    """Create a demo with one epoch and one sampling step, since more repeat the same work."""
    params_file = init(directory) / "params.yaml"
    params = YAML().load(params_file)
    demo = params["demo"]
    for split in ("train", "validation", "test"):
        demo["pairs"][split] *= row_factor
    demo["photos"]["count"] *= row_factor
    demo["distorted_rows"] *= row_factor
    demo["finetune"]["epochs"] = 1
    demo["sampler"]["steps"] = 1
    YAML().dump(params, params_file)


def main() -> None:
    tables = []
    for row_factor in ROW_FACTORS:
        with TemporaryDirectory() as directory:
            create_project(Path(directory), row_factor)
            tables.append(measure_stages(Path(directory)).add_suffix(f", x{row_factor}"))
    print(pd.concat(tables, axis="columns").round().to_markdown())


if __name__ == "__main__":
    main()
