import io
import itertools
import os
import random
import struct
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest

from ophost import FileFormatError, InputError, nd
from ophost.runtime.dtypes import DTYPES
from support import run_python

BY_MXNET = Path(__file__).parent / "written_by_mxnet"  # version 1.9.1
MATRIX = [[0, 1, 2], [0, 0, 0], [3, 0, 4], [0, 0, 0]]
V1, V2 = 0xF993FAC8, 0xF993FAC9
NAMED_FORMATS = [".params", ".npz", ".safetensors"]


def shape(*extents):
    return struct.pack(f"<i{len(extents)}q", len(extents), *extents)


def tail(device=1, code=0):
    return struct.pack("<iii", device, 0, code)


def params(*records, names=()):
    texts = b"".join(struct.pack("<Q", len(name)) + name for name in names)
    start = struct.pack("<QQQ", 0x112, 0, len(records))
    return start + b"".join(records) + struct.pack("<Q", len(names)) + texts


def dense(extents, values=(), code=0):
    return struct.pack("<Ii", V2, 0) + shape(*extents) + tail(1, code) + floats(values)


def sparse(extents, values, *indices, stored=None):
    stored = stored or np.shape(values)
    head = struct.pack("<Ii", V2, len(indices)) + shape(*stored) + shape(*extents)
    layouts = b"".join(struct.pack("<i", 6) + shape(len(index)) for index in indices)
    numbers = b"".join(np.array(index, "<i8").tobytes() for index in indices)
    return head + tail() + layouts + floats(values) + numbers


def floats(values):
    return np.array(values, "<f4").tobytes()


LEGACY = struct.pack("<III", 2, 4, 3) + tail() + floats(MATRIX)
FIRST_VERSION = struct.pack("<I", V1) + shape(4, 3) + tail(device=2) + floats(MATRIX)


@pytest.mark.parametrize("record", [LEGACY, FIRST_VERSION, dense((4, 3), MATRIX)])
def test_each_old_version_is_read(record):
    (array,) = nd.load_frombuffer(params(record))
    assert (array.dtype, array.asnumpy().tolist()) == (np.float32, MATRIX)


@pytest.mark.parametrize("start", [b"", struct.pack("<I", V1), struct.pack("<Ii", V2, 0)])
def test_a_placeholder_for_no_array_is_empty(start):
    nothing, array = nd.load_frombuffer(params(start + shape(), LEGACY))
    assert (nothing.shape, array.asnumpy().tolist()) == ((0,), MATRIX)


def test_mxnets_dense_arrays_are_read_and_written_back_byte_for_byte(tmp_path):
    found = nd.load(BY_MXNET / "dense.params")
    assert list(found) == [dtype.name for dtype in DTYPES[:7]]
    for name, array in found.items():
        assert (array.dtype.__name__, array.asnumpy().tolist()) == (name, MATRIX)
    nd.save(tmp_path / "again.params", found)
    assert (tmp_path / "again.params").read_bytes() == (BY_MXNET / "dense.params").read_bytes()


def test_mxnets_sparse_arrays_stay_sparse():
    loaded = nd.load(BY_MXNET / "sparse.params")
    assert [x.stype for x in loaded.values()] == ["row_sparse", "csr"] * 2
    found = {name: array.asnumpy().tolist() for name, array in loaded.items()}
    zeros = [[0] * 3] * 4
    assert found == {"rows": MATRIX, "csr": MATRIX, "no_rows": zeros, "no_values": zeros}


def test_a_sparse_array_that_mxnet_saved_while_computing_it_is_read():
    rows = sparse((4, 3), MATRIX[::2], [0, 2], stored=(0, 3))
    csr = sparse((4, 3), [1, 2, 3, 4], [0, 2, 2, 4, 4], [1, 2, 0, 2], stored=(0,))
    assert [x.asnumpy().tolist() for x in nd.load_frombuffer(params(rows, csr))] == [MATRIX] * 2


def test_the_third_version_has_scalars_and_empty_arrays():
    found = nd.load(BY_MXNET / "numpy_shapes.params")
    values = {name: array.asnumpy().tolist() for name, array in found.items()}
    assert values == {"scalar": [7], "empty": [], "flags": [True, False], "matrix": MATRIX}
    assert (found["empty"].shape, found["flags"].dtype) == ((0, 3), np.bool_)


@pytest.mark.parametrize("suffix", [*NAMED_FORMATS, ".NPZ", ""])
def test_every_dtype_layout_and_name_survives(tmp_path, suffix):
    matrix, path = np.array(MATRIX), tmp_path / f"arrays{suffix}"
    given = {dtype.name: matrix.astype(dtype) for dtype in DTYPES}
    given |= {"strided": matrix.T[::-1], "swapped": matrix.astype(">f8"), "empty": np.ones((0, 2))}
    names = ["file", "a", "a.npy", "../up/", "", 'é顔 "\\\n']
    given |= {name: np.full(1, number) for number, name in enumerate(names)}
    nd.save(path, given)
    found = nd.load(path)
    assert found.keys() == given.keys()
    for name, array in given.items():
        assert found[name].dtype is array.dtype.type
        assert np.array_equal(found[name].asnumpy(), array)
        assert found[name].writable


@pytest.mark.parametrize("suffix", NAMED_FORMATS)
@pytest.mark.parametrize("count", [0, 1, 12])
def test_a_list_keeps_its_order(tmp_path, suffix, count):
    nd.save(tmp_path / f"list{suffix}", [nd.full(1, number) for number in range(count)])
    assert list(map(int, nd.load(tmp_path / f"list{suffix}"))) == list(range(count))


def test_numpy_reads_our_files_and_we_read_its(tmp_path):
    nd.save(tmp_path / "ours.npz", {"w": nd.array(MATRIX)})
    nd.save(tmp_path / "ours.npy", nd.array(MATRIX))
    with np.load(tmp_path / "ours.npz") as archive:
        assert archive["w"].tolist() == np.load(tmp_path / "ours.npy").tolist() == MATRIX
    np.savez_compressed(tmp_path / "theirs.npz", w=np.asfortranarray(MATRIX), scalar=2.5)
    found = nd.load(tmp_path / "theirs.npz")
    assert (found["w"].asnumpy().tolist(), found["scalar"].shape) == (MATRIX, (1,))


@pytest.mark.parametrize(
    "name, data",
    [
        ("x.params", {1: np.ones(1)}),
        ("x.params", {"\ud800": np.ones(1)}),
        ("x.params", [[1.0]]),
        ("x.npz", {"a\0b": np.ones(1)}),
        ("x.npz", {"a" * 70000: np.ones(1)}),
        ("x.npy", [np.ones(1), np.ones(1)]),
        ("x.safetensors", {"__metadata__": np.ones(1)}),
    ],
)
def test_what_a_format_cannot_hold_is_refused(tmp_path, name, data):
    with pytest.raises(InputError):
        nd.save(tmp_path / name, data)
    assert not os.listdir(tmp_path)


FAULTS = {
    "empty": (b"", "starts with b''"),
    "foreign": (b"version https://git-lfs.github.com/spec/v1", "starts with b'version https"),
    "count": (struct.pack("<QQQ", 0x112, 0, 2**60) + bytes(400), "claims .* arrays"),
    "size": (params(dense((2**20, 2**20))), "truncated"),
    "negative extent": (params(dense((2, -1))), "shape"),
    "huge but empty": (params(dense((2**62, 2**62, 0))), "shape"),
    "rank": (params(dense((1,) * 40, [0])), "40 axes"),
    "dtype": (params(dense((1,), [0], code=99)), "type code 99"),
    "bfloat16": (params(dense((2,), [0], code=12)), "bfloat16"),
    "few names": (params(LEGACY, LEGACY, names=[b"a"]), "2 arrays, but 1 names"),
    "same names": (params(LEGACY, LEGACY, names=[b"a", b"a"]), "same name"),
    "name": (params(LEGACY, names=[b"\xff"]), "utf-8"),
    "two files": (params(LEGACY) * 2, "follow the end"),
    "row": (params(sparse((2, 1), [[1]], [2])), "inconsistent"),
    "negative row": (params(sparse((2, 1), [[1]], [-1])), "inconsistent"),
    "row twice": (params(sparse((2, 1), [[1], [2]], [0, 0])), "inconsistent"),
    "pointers without values": (params(sparse((1, 1), [], [0, 1], [])), "inconsistent"),
    "row length": (params(sparse((2, 3), [[1]], [0])), "inconsistent"),
    "pointers": (params(sparse((2, 2), [1], [0, 2, 1], [0])), "inconsistent"),
    "column twice": (params(sparse((1, 2), [1, 2], [0, 2], [1, 1])), "inconsistent"),
    "vast sparse": (params(sparse((2**50, 1), [], [], [], stored=(0,))), "not enough memory"),
}


@pytest.mark.parametrize("contents, fault", FAULTS.values(), ids=FAULTS)
def test_an_error_names_the_file_and_the_fault(tmp_path, contents, fault):
    (tmp_path / "bad.params").write_bytes(contents)
    with pytest.raises(FileFormatError, match=rf"bad\.params: .*{fault}"):
        nd.load(tmp_path / "bad.params")


def test_a_sparse_arrays_zeros_are_not_written():
    grown = run_python(f"""
        import resource
        from ophost import nd
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        (array,) = nd.load_frombuffer({params(sparse((2**28, 1), [[5]], [9]))!r})
        assert array[9].asscalar() == 5
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / before)
    """)
    assert float(grown) < 2


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize(
    "members",
    [
        [npy(np.array([{}]))],  # needs pickle
        [npy(np.array(["text"]))],
        [npy(np.ones(1)), npy(np.ones(1))],
        [npy(np.ones(9)).replace(b"(9,)", b"(1,)")],
        [npy(np.ones(9)).replace(b"(9,), }" + b" " * 14, b"(999999999999999,), }")],
        [b"notes"],
    ],
    ids=["objects", "text", "repeated", "surplus", "vast", "foreign"],
)
def test_an_archive_of_anything_but_distinct_arrays_of_numbers_is_refused(tmp_path, members):
    with zipfile.ZipFile(tmp_path / "bad.npz", "w") as archive:
        for member in members:
            archive.writestr("w.npy", member)
    with pytest.raises(FileFormatError, match=r"bad\.npz"):
        nd.load(tmp_path / "bad.npz")


def mutations(contents, count):
    rng = random.Random(0)
    numbers = [struct.pack("<q", n) for n in (0, 1, -1, 2**20, 2**31, 2**62)]
    for _ in range(count):
        at, patch = rng.randrange(len(contents)), rng.choice([rng.randbytes(1), b"", *numbers])
        yield contents[:at] + patch + contents[at + rng.choice([len(patch), len(patch), 1]) :]


def refusals(path, versions):
    count = 0
    for version in versions:
        path.write_bytes(version)
        try:
            nd.load(path)
        except FileFormatError as error:
            assert str(path) in str(error)
            count += 1
    return count


@pytest.mark.parametrize(
    "name", ["old.params", "sparse.params", "x.npy", "x.npz", "packed.npz", "x.safetensors"]
)
def test_a_damaged_file_loads_or_is_refused_by_name(tmp_path, name):
    path = tmp_path / name
    if name == "old.params":
        path.write_bytes(params(LEGACY, FIRST_VERSION, names=[b"a", b"b"]))
    elif name == "sparse.params":
        path.write_bytes((BY_MXNET / name).read_bytes())
    elif name == "packed.npz":
        np.savez_compressed(path, w=MATRIX)
    else:
        nd.save(path, {"w": nd.array(MATRIX)})
    whole = path.read_bytes()
    assert refusals(path, (whole[:end] for end in range(len(whole)))) == len(whole)
    assert refusals(path, mutations(whole, 500)) > 100


def test_no_claimed_size_is_allocated_before_it_is_checked(tmp_path):
    files = [(BY_MXNET / f"{name}.params").read_bytes() for name in ("dense", "numpy_shapes")]
    versions = itertools.chain(*(mutations(contents, 400) for contents in files))
    tracemalloc.start()
    try:
        assert refusals(tmp_path / "x.params", versions) > 200
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()
