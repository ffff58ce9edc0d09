"""What the examples that draw on a photo share. They need the `examples` extra."""

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

BACKGROUND, INK = "#1b1e24", "#f2f2f2"
MARGIN, CAPTION_HEIGHT = 12, 28


def open_photo(path=None):
    """The photo the right way up and in RGB. By default it is one that scikit-learn bundles."""
    if path is None:
        from sklearn.datasets import load_sample_image

        return Image.fromarray(load_sample_image("china.jpg"))
    with Image.open(path) as photo:
        return ImageOps.exif_transpose(photo).convert("RGB")


def as_batch(photo):
    """A float32 array of shape (1, 3, height, width), from 0 to 255."""
    return np.asarray(photo, np.float32).transpose(2, 0, 1)[None]


def as_picture(planes):
    """The picture in an array of shape (3, height, width)."""
    return Image.fromarray(planes.transpose(1, 2, 0).round().clip(0, 255).astype(np.uint8))


def draw_box(picture, box, colour, label="", width=2):
    pen = ImageDraw.Draw(picture, "RGBA")  # so that a translucent colour is blended
    pen.rectangle(list(box), outline=colour, width=width)
    if label:
        font = ImageFont.load_default(10 + 2 * width)
        corner = (max(box[0], 0) + 2, max(box[1] - 3, font.size))
        left, top, right, bottom = pen.textbbox(corner, label, font, anchor="lb")
        pen.rectangle((left - 2, top - 2, right + 2, bottom + 2), fill=colour)
        pen.text(corner, label, "black", font, anchor="lb")


def captioned(picture, caption):
    font = ImageFont.load_default(16)
    width = max(picture.width, int(font.getlength(caption)))
    panel = Image.new("RGB", (width, picture.height + CAPTION_HEIGHT), BACKGROUND)
    panel.paste(picture, (0, CAPTION_HEIGHT))
    ImageDraw.Draw(panel).text((0, 4), caption, INK, font)
    return panel


def side_by_side(panels, margin=MARGIN):
    width = sum(panel.width + MARGIN for panel in panels) - MARGIN
    sheet = Image.new("RGB", (width, max(panel.height for panel in panels)), BACKGROUND)
    left = 0
    for panel in panels:
        sheet.paste(panel, (left, 0))
        left += panel.width + MARGIN
    return ImageOps.expand(sheet, margin, BACKGROUND)


def stacked(panels):
    turned = [panel.transpose(Image.Transpose.TRANSPOSE) for panel in panels]
    return side_by_side(turned, margin=0).transpose(Image.Transpose.TRANSPOSE)
