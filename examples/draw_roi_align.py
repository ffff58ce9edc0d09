"""Draw what ROIAlign makes of regions of any size and shape, beside ROIPooling's version."""

from pathlib import Path
from typing import Annotated

import numpy as np
import pictures
import typer
from PIL import Image, ImageOps

from ophost import nd

# Corners, as fractions of the photo's width and height.
REGIONS = {
    "#35f0ff": (0.135, 0.05, 0.515, 0.345),
    "#ffd93b": (0.205, 0.445, 0.375, 0.7),
    "#ff6ad5": (0.65, 0.48, 0.8, 0.62),
    "#8dff6a": (0.293, 0.064, 0.348, 0.146),
}
TILE = 126  # the pixels that each crop is shown at


def crops(photo, boxes):
    """For each caption, an array of shape (regions, 3, bins, bins)."""
    data = pictures.as_batch(photo)
    rois = np.insert(boxes, 0, 0, axis=1)  # each row starts with its image's place in the batch

    def align(bins):
        size = (bins, bins)
        return nd.contrib.ROIAlign(data, rois, pooled_size=size, spatial_scale=1, aligned=True)

    return {
        f"ROIAlign to {TILE} x {TILE}: bilinear samples, between pixels too": align(TILE),
        "ROIAlign to 14 x 14: the mean of each bin": align(14),
        "ROIPooling to 14 x 14: the maximum of each bin's whole pixels": nd.ROIPooling(
            data, rois, pooled_size=(14, 14), spatial_scale=1
        ),
    }


def tile(planes, colour):
    enlarged = pictures.as_picture(planes).resize((TILE, TILE), Image.Resampling.NEAREST)
    return ImageOps.expand(enlarged, 2, colour)


def main(
    photo: Annotated[Path | None, typer.Argument(exists=True, dir_okay=False)] = None,
    output: Path = Path("roi_align.png"),
):
    """Draw ROIAlign's and ROIPooling's crops of four regions, by default of a sample photo."""
    image = pictures.open_photo(photo)
    fractions = np.float32(list(REGIONS.values()))
    rows = [
        pictures.captioned(pictures.side_by_side(list(map(tile, found, REGIONS)), 0), caption)
        for caption, found in crops(image, fractions * np.float32(image.size * 2)).items()
    ]
    grid = pictures.stacked(rows)
    shown = ImageOps.contain(image, (2 * grid.width, grid.height - pictures.CAPTION_HEIGHT))
    for colour, box in zip(REGIONS, fractions * (shown.size * 2), strict=True):
        pictures.draw_box(shown, box, colour)
    pictures.side_by_side([pictures.captioned(shown, "Regions"), grid]).save(output)
    print(f"Cropped {len(REGIONS)} regions. See {output}")


if __name__ == "__main__":
    typer.run(main)
