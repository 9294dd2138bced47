"""The heads' figures as images for TensorBoard."""

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg

from mert_plugin.training.validation import Validation


def pictures(validation: Validation) -> dict[str, np.ndarray]:
    """Render each head's figures as RGB images [height, width, 3], by name."""
    images = {}
    for monitor in validation.monitors:
        for name, figure in monitor.figures(validation.scalars).items():
            canvas = FigureCanvasAgg(figure)
            canvas.draw()
            images[f"pictures/{name}"] = np.asarray(canvas.buffer_rgba())[..., :3]
    return images
