"""Adobe's TrustMark as a tripmark watermark. Needs `pip install trustmark`."""

import numpy as np
from PIL import Image
from trustmark import TrustMark as Model

from tripmark.errors import TripmarkError
from tripmark.watermarks.interface import Watermark


class TrustMark(Watermark):
    def __init__(self, variant="Q", strength=1.0):
        self.strength = strength
        self.model = Model(
            use_ECC=False, secret_len=100, loadRemover=False, verbose=False, model_type=variant
        )
        if self.model.encoder is None or self.model.decoder is None:
            raise TripmarkError("TrustMark could not download its weights.")

    def mark(self, images, keys):
        texts = ["".join("1" if bit else "0" for bit in key) for key in keys]
        marked = [
            self.model.encode(Image.fromarray(image), text, "binary", WM_STRENGTH=self.strength)
            for image, text in zip(images, texts, strict=True)
        ]
        return np.stack(marked)

    def read(self, images):
        texts = [self.model.decode(Image.fromarray(image), "binary")[0] for image in images]
        return np.array([[bit == "1" for bit in text] for text in texts])
