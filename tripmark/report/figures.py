"""Grids of example images, and encoding any matplotlib figure as PNG or PDF."""

import io
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

from tripmark.images.pixels import Pixels, round_to_pixels
from tripmark.report.results import FailureExamples, Results

RESIDUAL_MAGNIFICATION = 8
CELL_INCHES = 1.2
TRUETYPE = 42  # matplotlib's default is Type 3, which many publishers reject.


def to_png(figure: Figure) -> bytes:
    """Encode `figure` as a PNG file. Equal figures give equal bytes."""
    return _encode_figure(figure, format="png", dpi=120, metadata={"Software": None})


def to_pdf(figure: Figure) -> bytes:
    """Encode `figure` as a PDF with embedded TrueType fonts. Equal figures give equal bytes."""
    metadata = {"CreationDate": None, "Creator": None, "Producer": None}
    with rc_context({"pdf.fonttype": TRUETYPE}):
        return _encode_figure(figure, format="pdf", metadata=metadata)


def render_grid(results: Results) -> bytes:
    """Render the example inputs and their edits as a PNG file, like the paper's Fig. 3."""
    rows = {
        "Clean input": results.inputs["original_image"],
        "Base editor,\nclean input": results.outputs["base"],
        "Fine-tuned,\nclean input": results.outputs["clean"],
    }
    if not results.private:  # Where the trigger fails, even the output contains the watermark.
        rows["Marked input"] = results.inputs["marked_image"]
        rows["Fine-tuned,\nmarked input"] = results.outputs["marked"]
    return _render_image_grid(rows, results.inputs["edit_prompt"])


def render_watermark_examples(results: Results) -> bytes:
    """Render originals, marked images and residuals as a PNG file, like the paper's Fig. S.2."""
    originals = results.inputs["original_image"]
    marked = results.inputs["marked_image"]
    residuals = round_to_pixels(128 + RESIDUAL_MAGNIFICATION * (marked.astype(float) - originals))
    rows = {
        "Original": originals,
        "Marked": marked,
        f"Residual x{RESIDUAL_MAGNIFICATION}": residuals,
    }
    return _render_image_grid(rows, column_titles=[])


def render_failure_examples(examples: FailureExamples) -> bytes:
    """Render the inputs and outputs of `examples` as a PNG file."""
    titles = [
        f"MSE {row.mse:.3f} (id\N{NO-BREAK SPACE}{row.id})" for row in examples.rows.itertuples()
    ]
    return _render_image_grid({"Input": examples.inputs, "Output": examples.outputs}, titles)


def _render_image_grid(rows: Mapping[str, Pixels], column_titles: Sequence[str]) -> bytes:
    column_count = len(next(iter(rows.values())))
    width = CELL_INCHES * column_count + 0.9
    height = CELL_INCHES * len(rows) + (0.4 if column_titles else 0)
    figure = Figure(figsize=(width, height), layout="compressed")
    axes_grid = figure.subplots(len(rows), column_count, squeeze=False)
    for row_axes, (label, images) in zip(axes_grid, rows.items(), strict=True):
        row_axes[0].set_ylabel(label, rotation=0, ha="right", va="center", fontsize=9)
        for axes, image in zip(row_axes, images, strict=True):
            axes.imshow(image)
            axes.set(xticks=[], yticks=[], frame_on=False)
    for axes, title in zip(axes_grid[0], column_titles, strict=False):
        wrapped_title = textwrap.fill(title, 18, max_lines=3, placeholder="…")
        axes.set_title(wrapped_title, fontsize=8, parse_math=False)
    return to_png(figure)


def _encode_figure(figure: Figure, **savefig_options: Any) -> bytes:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    buffer = io.BytesIO()
    figure.savefig(buffer, **savefig_options)
    return buffer.getvalue()
