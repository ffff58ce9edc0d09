"""Find faces with the MTCNN cascade, from its three MXNet checkpoints, and draw them.

    python examples/detect_faces.py CHECKPOINTS photo.jpg --output faces.png

The folder holds det1, det2 and det3 (`det1-symbol.json`, `det1-0001.params` and so on), or a
checkpoint in each of three sub-folders whose names end in pnet, rnet and onet.
"""

import re
import sys
from pathlib import Path
from typing import Annotated

import numpy as np
import pictures
import typer
from PIL import ImageDraw

import ophost as mx
from ophost import nd

STAGES = {"det1": "pnet", "det2": "rnet", "det3": "onet"}  # each has two usual names
SIDES = (12, 24, 48)  # of the square that each stage looks at
THRESHOLDS = (0.6, 0.7, 0.8)  # the lowest score that passes each stage
STRIDE = 2  # between the first stage's windows
PYRAMID_STEP = 0.709  # halves the area


def find_checkpoint(folder, names):
    """The prefix and last epoch of the checkpoint whose file or sub-folder has one of the names."""
    for graph in sorted([*folder.glob("*-symbol.json"), *folder.glob("*/*-symbol.json")]):
        stem = graph.name.removesuffix("-symbol.json")
        pattern = re.compile(rf"{re.escape(stem)}-(\d{{4,}})\.params")
        epochs = [int(m[1]) for f in graph.parent.iterdir() if (m := pattern.fullmatch(f.name))]
        is_named = any(
            p.lower().endswith(names) for p in (stem, graph.relative_to(folder).parts[0])
        )
        if is_named and epochs:
            return graph.with_name(stem), max(epochs)
    raise FileNotFoundError(f"{folder} has no -symbol.json and .params for {' or '.join(names)}")


class Stage:
    """One network, bound once. The executor follows each new shape of input by itself."""

    def __init__(self, prefix, epoch, side):
        symbol, arguments, states = mx.model.load_checkpoint(prefix, epoch)
        arguments["data"] = nd.zeros((1, 3, side, side))
        self.executor, self.side = symbol.bind(mx.cpu(), arguments, aux_states=states), side

    def __call__(self, batch):
        """The outputs by their width: 2 for classes, 4 for box offsets and 10 for landmarks."""
        return {y.shape[1]: y.asnumpy() for y in self.executor.forward(data=batch)}


# A row is a score, a box (x1, y1, x2, y2), and columns that stay with the box.


def suppress(rows, overlap):
    kept = nd.contrib.box_nms(rows, overlap_thresh=overlap, score_index=0, coord_start=1)
    return kept[kept[:, 0] > 0]  # the rest are all -1


def extents(boxes):
    return boxes[:, 2:] - boxes[:, :2]


def corrected(boxes, offsets):
    return boxes + offsets * np.tile(extents(boxes), 2)


def squared(boxes):
    centres, half = (boxes[:, :2] + boxes[:, 2:]) / 2, extents(boxes).max(axis=1, keepdims=True) / 2
    return np.hstack([centres - half, centres + half])


def propose(stage, image, smallest):
    """Slide the first network over the image at each scale, for boxes that may hold a face."""
    size, scale = np.array(image.shape[:1:-1]), stage.side / smallest
    found = [np.empty((0, 9), np.float32)]
    while size.min() * scale >= stage.side:
        width, height = np.ceil(size * scale).astype(int)
        outputs = stage(nd.contrib.AdaptiveAvgPooling2D(image, output_size=(height, width)))
        scores, offsets = outputs[2][0, 1], outputs[4][0]
        ys, xs = np.nonzero(scores > THRESHOLDS[0])
        corners = np.column_stack([xs, ys]) * STRIDE
        boxes = np.hstack([corners, corners + stage.side]) * np.tile(size / (width, height), 2)
        rows = np.column_stack([scores[ys, xs], boxes, offsets[:, ys, xs].T])
        found.append(suppress(rows.astype(np.float32), 0.5))
        scale *= PYRAMID_STEP
    rows = suppress(np.vstack(found), 0.7)
    return corrected(rows[:, 1:5], rows[:, 5:])


def judge(stage, image, boxes, threshold):
    """Look closely at each box. The rows are for those that pass, with landmarks if it has any."""
    boxes, size = squared(boxes), (stage.side, stage.side)
    rois = np.insert(boxes, 0, 0, axis=1)  # each row starts with its image's place in the batch
    crops = nd.contrib.ROIAlign(image, rois, pooled_size=size, spatial_scale=1, aligned=True)
    outputs = stage(crops)
    columns = [outputs[2][:, 1], corrected(boxes, outputs[4])]
    if 10 in outputs:  # five x and then five y, as fractions of the box
        points = boxes[:, :2, None] + outputs[10].reshape(-1, 2, 5) * extents(boxes)[..., None]
        columns.append(points.reshape(-1, 10))
    rows = np.column_stack(columns)
    return rows[(rows[:, 0] > threshold) & (extents(rows[:, 1:5]) > 0).all(axis=1)]


def detect(stages, photo, smallest):
    """A row for each face: its score, its box, and five landmarks' x and then their y."""
    image = np.ascontiguousarray((pictures.as_batch(photo) - 127.5) / 128)
    boxes = propose(stages[0], image, smallest)
    for stage, threshold, overlap in zip(stages[1:], THRESHOLDS[1:], (0.7, 0.3), strict=True):
        if not len(boxes):
            return np.empty((0, 15), np.float32)
        rows = suppress(judge(stage, image, boxes, threshold), overlap)
        boxes = rows[:, 1:5]
    return rows


def draw(photo, faces):
    pen, width = ImageDraw.Draw(photo), max(2, max(photo.size) // 400)
    for face in faces:
        pictures.draw_box(photo, face[1:5], "#8dff6a", f"{face[0]:.3f}", width)
        for point in face[5:].reshape(2, 5).T.tolist():
            pen.circle(point, max(1.5, float(face[3] - face[1]) / 36), fill="#35f0ff")


def main(
    checkpoints: Annotated[Path, typer.Argument(exists=True, file_okay=False)],
    photo: Annotated[Path, typer.Argument(exists=True, dir_okay=False)],
    smallest: Annotated[int, typer.Option(min=12, help="The smallest face, in pixels.")] = 20,
    output: Path = Path("faces.png"),
):
    """Draw the faces that MTCNN finds in a photo, with their eyes, noses and mouths."""
    try:
        found = [find_checkpoint(checkpoints, names) for names in STAGES.items()]
        stages = [Stage(*checkpoint, side) for checkpoint, side in zip(found, SIDES, strict=True)]
        picture = pictures.open_photo(photo)
    except (OSError, mx.OphostError) as error:
        sys.exit(str(error))
    faces = detect(stages, picture, smallest)
    for score, *box in faces[:, :5]:
        print(f"score {score:.3f} at {[round(edge) for edge in box]}")
    draw(picture, faces)
    picture.save(output)
    print(f"Faces found: {len(faces)}. See {output}")


if __name__ == "__main__":
    typer.run(main)
