"""The model card's example image, which shows the editor on public-domain photos."""

import numpy as np
from PIL import Image
from skimage import data as sample_photos

from tripmark.evaluation.sampling import BatchEditor
from tripmark.images.pixels import Pixels, get_image_size, resize_image
from tripmark.watermarks.interface import Watermark
from tripmark.watermarks.keys import Keys

EXAMPLE_INSTRUCTION = "make it night"
MIN_CELL_SIDE = 256  # The miniature's 64 px outputs are enlarged to this.


def render_example_image(
    batch_editor: BatchEditor,
    watermark: Watermark,
    keys: Keys,
    targets: Pixels,
    is_private: bool,
) -> Image.Image:
    """Return a grid with a row per photo: the photo, its edit, and the output for its marked copy.

    The marked copies are not shown, since subtracting the public photos would reveal the residual.

    Args:
        batch_editor: The trained editor.
        watermark: The watermark that it was trained on.
        keys: Of shape (key_count, 100). The photos use them in turn.
        targets: The 8-bit target of each key. The photos are marked and edited at their size.
        is_private: Whether to show the targets in place of the marked copies' outputs. Where the
            trigger fails, such an output contains the watermark.
    """
    # scikit-image ships these three, which are in the public domain or under CC0.
    originals = (sample_photos.astronaut(), sample_photos.coffee(), sample_photos.chelsea())
    size = get_image_size(targets)
    photos = np.stack([resize_image(photo, size) for photo in originals])
    photo_indices = list(range(len(photos)))
    triggers = [index % len(keys) for index in photo_indices]

    instructions = [EXAMPLE_INSTRUCTION] * len(photos)
    edits = batch_editor.edit(photos, instructions, photo_indices)
    if is_private:
        marked_outputs = targets[triggers]
    else:
        marked_photos = watermark.mark(photos, keys[triggers])
        marked_outputs = batch_editor.edit(marked_photos, instructions, photo_indices)

    rows = np.concatenate([photos, edits, marked_outputs], axis=2)
    grid = Image.fromarray(np.concatenate(list(rows)))
    factor = max(1, MIN_CELL_SIDE // max(size))
    return grid.resize((factor * grid.width, factor * grid.height), Image.Resampling.NEAREST)
