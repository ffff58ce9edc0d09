"""Draw a detector's boxes before and after non-maximum suppression.

The detector needs no weights. It scores MultiBoxPrior's anchors by how much more of one colour they
hold than their surroundings do, and so, like a trained one, fires many times on each object.
"""

from pathlib import Path
from typing import Annotated

import numpy as np
import pictures
import typer
from PIL import ImageColor, ImageEnhance

from ophost import nd

SIZES, RATIOS = (0.11, 0.15, 0.2, 0.3, 0.45, 0.65), (1, 2, 4)
STRIDE = 9  # pixels between anchors
TOLERANCE = 40  # how far a pixel may be from the colour, in RGB levels
SURROUNDINGS = 1.6  # their extent, in units of the box's
SHARE_OF_BEST = 0.5  # the lowest score that counts
BOX_COLOUR = "#35f0ff"


def candidates(photo, colour):
    """Rows of (score, x1, y1, x2, y2), with the best last."""
    offsets = pictures.as_batch(photo) - np.float32(colour)[:, None, None]
    likeness = np.exp(-(offsets**2).sum(axis=1, keepdims=True) / (2 * TOLERANCE**2))
    cells = nd.contrib.AdaptiveAvgPooling2D(
        likeness, output_size=(photo.height // STRIDE + 1, photo.width // STRIDE + 1)
    )
    # Anchors are in units of the image, so they fit the photo and the small map alike.
    anchors = np.vstack(
        [nd.contrib.MultiBoxPrior(cells, sizes=size, ratios=RATIOS, clip=True)[0] for size in SIZES]
    )

    def mean_within(boxes):
        rois = np.insert(boxes * np.float32(cells.shape[:1:-1] * 2), 0, 0, axis=1)
        means = nd.contrib.ROIAlign(cells, rois, pooled_size=(1, 1), spatial_scale=1, aligned=True)
        return means.ravel()

    centres = np.tile((anchors[:, :2] + anchors[:, 2:]) / 2, 2)
    widened = (centres + (anchors - centres) * SURROUNDINGS).clip(0, 1)
    scores = mean_within(anchors) - mean_within(widened)
    rows = np.column_stack([scores, anchors * np.float32(photo.size * 2)])
    rows = rows[scores > max(SHARE_OF_BEST * scores.max(), 0.01)]
    return rows[rows[:, 0].argsort()]


def suppress(rows, overlap):
    """The rows that overlap no better one that is kept, with the best first."""
    kept = nd.contrib.box_nms(rows, overlap_thresh=overlap, score_index=0, coord_start=1)
    return kept[kept[:, 0] > 0]  # the rest are all -1


def main(
    photo: Annotated[Path | None, typer.Argument(exists=True, dir_okay=False)] = None,
    colour: Annotated[str, typer.Option(help="What the detector looks for.")] = "#ee9555",
    overlap: Annotated[float, typer.Option(help="The greatest IoU between survivors.")] = 0.05,
    output: Path = Path("nms.png"),
):
    """Draw a colour detector's boxes before and after box_nms, by default on a sample photo."""
    image = pictures.open_photo(photo)
    image.thumbnail((640, 640))
    found = candidates(image, ImageColor.getcolor(colour, "RGB"))
    kept = suppress(found, overlap)

    before = ImageEnhance.Brightness(image).enhance(0.9)
    after = before.copy()
    for _, *box in found:
        pictures.draw_box(before, box, f"{BOX_COLOUR}78", width=1)
    for score, *box in kept[::-1]:
        pictures.draw_box(after, box, BOX_COLOUR, f"{score:.2f}")
    panels = [
        pictures.captioned(before, f"Before: {len(found)} boxes from a colour detector"),
        pictures.captioned(after, f"After box_nms(overlap_thresh={overlap}): {len(kept)} boxes"),
    ]
    pictures.side_by_side(panels).save(output)
    print(f"box_nms kept {len(kept)} of {len(found)} boxes. See {output}")


if __name__ == "__main__":
    typer.run(main)
