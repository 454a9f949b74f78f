"""TensorBoard's first screen. It sorts charts by name, so the headlines get copies that sort first."""

import re
import textwrap
from collections.abc import Mapping

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from rollscope.core.records import Video
from rollscope.loggers.glossary import BOUNDS
from rollscope.loggers.names import HEADLINES

VERDICT_TAG = "0 overview/3 diagnosis"
COPIES = {
    key: f"0 overview/{place} {label.replace('/s', ' a second')}"
    for place, (key, label) in zip((1, 2, 4, 5, 6, 7, 8, 9), HEADLINES.items(), strict=True)
}

_WIDTH, _LINE_HEIGHT, _LEAST_LINES, _COLUMNS = 800, 40, 8, 52


def layout(has_seeds: bool) -> dict[str, Mapping[str, object]]:
    """For the Custom Scalars tab, which alone can draw a band."""
    lines = {label: ["Multiline", [f"^{key}$"]] for key, label in HEADLINES.items()}
    bands = {label: ["Margin", [key, *(key + bound for bound in BOUNDS)]] for key, label in HEADLINES.items()}
    return (
        {"IQM over seeds, with a 95% interval": bands, "Overview": lines}
        if has_seeds
        else {"Overview": lines}
    )


def verdict_picture(diagnosis: str) -> Video:
    """The result and the names of what was found. The first screen shows pictures, but no text."""
    heads = re.findall(r"^(?:(?:The|No) .*|(?:Alarm|Finding) [^:,\n]*)", diagnosis, re.MULTILINE)
    lines = [line for head in heads for line in textwrap.wrap(head, _COLUMNS, subsequent_indent="    ")]
    lines += ["", "The whole diagnosis is in the Text tab."]
    picture = Image.new("RGB", (_WIDTH, _LINE_HEIGHT * (max(len(lines), _LEAST_LINES) + 1)), "white")
    pen, font = ImageDraw.Draw(picture), ImageFont.load_default(28)
    for row, line in enumerate(lines):
        pen.text((20, 20 + row * _LINE_HEIGHT), line, "black", font)
    return Video.of([np.asarray(picture)])
