"""Frames for `VideoCallback` from what env libraries can draw."""

import colorsys
import os
import sys
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from rollscope.core.errors import InputError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_GRID_PIXELS = 240


def figure_frame(figure: "Figure") -> np.ndarray:
    """Draw a matplotlib figure, and close it."""
    from matplotlib import pyplot
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    pyplot.close(figure)
    figure.set_dpi(64)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.array(canvas.buffer_rgba())[..., :3]


def grid_frame(grid: ArrayLike) -> np.ndarray:
    """Draw a `[height, width]` or `[height, width, channel]` board, with a colour for each channel."""
    filled = np.atleast_3d(np.asarray(grid)) != 0
    channels = filled.shape[2]
    hues = [colorsys.hsv_to_rgb(channel / channels, 0.6, 255) for channel in range(channels)]
    topmost = (filled * np.arange(1, channels + 1)).max(axis=2)
    zoom = max(_GRID_PIXELS // max(topmost.shape), 1)
    return np.array([(0, 0, 0), *hues], np.uint8)[topmost].repeat(zoom, axis=0).repeat(zoom, axis=1)


def check_mujoco_can_draw(name: str) -> None:
    """Refuse to draw without a display, where MuJoCo's default backend can abort the process."""
    has_display = sys.platform != "linux" or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
    if not has_display and os.environ.get("MUJOCO_GL", "").lower() not in ("egl", "osmesa"):
        raise InputError(f"To film {name} without a display, start with MUJOCO_GL=egl or MUJOCO_GL=osmesa.")
