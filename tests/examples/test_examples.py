import importlib
import runpy
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from ophost import model, nd, sym

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def example(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.chdir(tmp_path)
    return importlib.import_module


def photo_of(size, *squares, colour="white"):
    photo = Image.new("RGB", size)
    for square in squares:
        photo.paste(colour, square)
    return photo


def overlaps(boxes, others):
    return nd.contrib.box_iou(np.float32(boxes), np.float32(others))


def test_the_embedded_host_answers_and_refuses(capsys):
    runpy.run_path(str(EXAMPLES / "embedded_host.py"), run_name="__main__")
    *_, standardized, pooled, too_large, unknown = capsys.readouterr().out.splitlines()
    assert (standardized, pooled) == ("[-1.0, 1.0]", "[[[5.0, 3.0]]]")
    assert too_large.startswith("refused: Pooling")
    assert unknown.startswith("refused") and "box_nms" in unknown


def test_nms_leaves_one_box_on_each_patch(example):
    script, squares = example("draw_nms"), [(40, 40, 100, 100), (250, 180, 310, 240)]
    found = script.candidates(photo_of((400, 300), *squares, colour="red"), (255, 0, 0))
    kept = script.suppress(found, 0.02)
    assert len(found) > 20
    assert len(kept) == 2
    assert (overlaps(kept[:, 1:], squares).max(axis=0) > 0.5).all()


def test_a_crop_holds_its_region(example):
    photo = photo_of((80, 60), (10, 20, 40, 50), colour=(200, 100, 50))
    for crops in example("draw_roi_align").crops(photo, np.float32([[12, 22, 38, 48]])).values():
        assert np.allclose(crops[0].T, (200, 100, 50))


@pytest.mark.parametrize("name", ["draw_nms", "draw_roi_align"])
def test_a_picture_is_drawn_of_the_sample_and_of_a_small_blank_photo(example, name):
    Image.new("LA", (5, 9)).save("blank.png")
    for photo in (None, Path("blank.png")):
        example(name).main(photo, output=Path("out.png"))
        with Image.open("out.png") as picture:
            assert picture.width > 400


def save_brightness_stage(prefix, side, with_landmarks):
    """A stand-in for a stage of MTCNN, to which a face is a window that is nearly all white."""
    data, weights = sym.var("data"), {}

    def layer(name, bias):
        weights[f"{name}_weight"] = nd.zeros((len(bias), 3, side, side))
        weights[f"{name}_bias"] = nd.array(bias)
        y = sym.Convolution(
            data, kernel=(side, side), stride=(2, 2), num_filter=len(bias), name=name
        )
        return y if side == 12 else sym.Flatten(y)

    outputs = [layer("offsets", [0] * 4), sym.softmax(layer("classes", [0, -7]), axis=1)]
    weights["classes_weight"][1] = 10 / (3 * side * side)
    if with_landmarks:
        outputs.append(layer("points", [0.25] * 5 + [0.75] * 5))
    prefix.parent.mkdir(parents=True, exist_ok=True)
    model.save_checkpoint(prefix, 1, sym.Group(outputs), weights, {})


@pytest.mark.parametrize(
    "prefixes", [("det1", "det2", "det3"), [f"mtcnn_{n}net/model" for n in "pro"]]
)
def test_the_cascade_finds_its_checkpoints_and_a_face(example, prefixes, capsys):
    script, folder, square = example("detect_faces"), Path("nets[1]"), (80, 20, 120, 60)
    for prefix, side in zip(prefixes, script.SIDES, strict=True):
        save_brightness_stage(folder / prefix, side, with_landmarks=side == 48)
    stages = [
        script.Stage(*script.find_checkpoint(folder, names), side)
        for names, side in zip(script.STAGES.items(), script.SIDES, strict=True)
    ]
    photo = photo_of((150, 90), square)
    (face,) = script.detect(stages, photo, smallest=40)
    assert overlaps([face[1:5]], [square]) > 0.7
    assert np.allclose(face[5:], [90] * 5 + [50] * 5, atol=4)
    for empty in (photo_of((150, 90)), photo_of((5, 5))):
        assert not len(script.detect(stages, empty, smallest=40))

    photo.save("photo.png")
    script.main(folder, Path("photo.png"), smallest=40)
    assert "Faces found: 1" in capsys.readouterr().out
    with Image.open("faces.png") as picture:
        assert picture.size == photo.size and picture.tobytes() != photo.tobytes()


def test_the_cascade_names_the_checkpoint_that_it_lacks(example):
    with pytest.raises(SystemExit, match="det1 or pnet"):
        example("detect_faces").main(Path(), Path("photo.png"))
