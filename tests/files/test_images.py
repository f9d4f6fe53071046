import gzip
import shutil
import struct

import numpy as np
import pytest
from PIL import Image

from edcap_dist.core.errors import InputError
from edcap_dist.files import limits
from edcap_dist.files.images import is_image_source, load_images
from tests.files.mutations import archive_of

RNG = np.random.default_rng(3)
GREY = RNG.integers(0, 256, (6, 5, 7), np.uint8)
COLOUR = RNG.integers(0, 256, (6, 32, 32, 3), np.uint8)
LABELS = np.uint8([0, 0, 1, 1, 2, 2])


def check(loaded, pixels, labels):
    """`pixels` are bytes, with the channels last if there are any."""
    expected = pixels[:, None] if pixels.ndim == 3 else np.moveaxis(pixels, 3, 1)
    np.testing.assert_array_equal(loaded[0], (expected / 255).astype(np.float32), strict=True)
    assert loaded[1].tolist() == list(labels)


def write_idx(folder, prefix, pixels, labels, suffix=""):
    for kind, array in (("images-idx3", pixels), ("labels-idx1", labels)):
        data = struct.pack(f">I{array.ndim}I", 0x800 + array.ndim, *array.shape) + array.tobytes()
        (folder / f"{prefix}-{kind}-ubyte{suffix}").write_bytes(gzip.compress(data) if suffix else data)
    return folder / f"{prefix}-images-idx3-ubyte{suffix}"


def write_folders(folder, pixels, labels):
    for number, (picture, label) in enumerate(zip(pixels, labels, strict=True)):
        (folder / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture).save(folder / str(label) / f"{number}.png")


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_idx(tmp_path, suffix):
    train = write_idx(tmp_path, "train", GREY[:4], LABELS[:4], suffix)
    write_idx(tmp_path, "train", GREY[:4], LABELS[:4])
    test = write_idx(tmp_path, "t10k", GREY[4:], LABELS[4:], suffix)
    for path, split in ((tmp_path, None), (train, None), (test, "train")):
        check(load_images(path, split=split), GREY[:4], LABELS[:4])
    for path, split in ((tmp_path, "test"), (test, None), (train, "test")):
        check(load_images(path, split=split), GREY[4:], LABELS[4:])


def test_transposed_sets_come_upright_and_must_be_named(tmp_path):
    letters = write_idx(tmp_path, "emnist-letters-train", GREY.swapaxes(1, 2), LABELS)
    write_idx(tmp_path, "emnist-digits-train", GREY, LABELS + 1)
    check(load_images(letters), GREY, LABELS)
    with pytest.raises(InputError, match=r"several sets.*emnist-digits.*emnist-letters"):
        load_images(tmp_path)


def test_faulty_idx(tmp_path):
    path = write_idx(tmp_path, "train", GREY, LABELS[:5])
    with pytest.raises(InputError, match="6 images but 5 labels"):
        load_images(path)
    with pytest.raises(InputError, match="no 'test' split"):
        load_images(path, split="test")
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(InputError, match="incomplete"):
        load_images(path)
    (tmp_path / "train-labels-idx1-ubyte").unlink()
    with pytest.raises(InputError, match="train-labels-idx1-ubyte, are not beside"):
        load_images(path)


def test_cifar_batches(tmp_path):
    def write(name, rows, coarse=b""):
        planes = [
            COLOUR[row, :, :, 0].tobytes() + COLOUR[row, :, :, 1].tobytes() + COLOUR[row, :, :, 2].tobytes()
            for row in rows
        ]
        (tmp_path / name).write_bytes(
            b"".join(coarse + bytes([LABELS[r]]) + p for r, p in zip(rows, planes, strict=True))
        )

    write("data_batch_1.bin", [0, 1])
    write("data_batch_2.bin", [2, 3])
    write("test_batch.bin", [4, 5])
    check(load_images(tmp_path), COLOUR[:4], LABELS[:4])
    check(load_images(tmp_path, split="test"), COLOUR[4:], LABELS[4:])
    write("train.bin", range(6), coarse=b"\x13")
    check(load_images(tmp_path / "train.bin"), COLOUR, LABELS)
    (tmp_path / "test_batch.bin").write_bytes(bytes(5000))
    with pytest.raises(InputError, match="not a complete CIFAR batch"):
        load_images(tmp_path, split="test")


@pytest.mark.parametrize(
    "stored",
    [
        COLOUR,
        COLOUR.transpose(0, 3, 1, 2),
        COLOUR / 255,
        COLOUR.astype(float),
        COLOUR.astype(np.uint16) * 257,
    ],
)
def test_npz_layouts_and_scales(tmp_path, stored):
    np.savez(tmp_path / "set.npz", images=stored, labels=LABELS[:, None], label_names=["a", "b", "c"])
    check(load_images(tmp_path / "set.npz"), COLOUR, LABELS)


def test_npz_splits(tmp_path):
    np.savez(tmp_path / "set.npz", x_train=GREY[:4], y_train=LABELS[:4], x_test=GREY[4:], y_test=LABELS[4:])
    check(load_images(tmp_path / "set.npz"), GREY[:4], LABELS[:4])
    check(load_images(tmp_path, split="test"), GREY[4:], LABELS[4:])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": GREY, "y": LABELS.astype(object)}, "pickled"),
        ({"x": GREY / 128 - 1, "y": LABELS}, "pixels run from -"),
        ({"x": GREY / 100, "y": LABELS}, "pixels run from"),
        ({"x": GREY * np.nan, "y": LABELS}, "nan"),
        ({"x": GREY.reshape(6, -1), "y": LABELS}, r"shape \(6, 35\)"),
        ({"x": GREY, "y": np.eye(6)}, "one to an image"),
        ({"a": GREY, "b": LABELS}, "which of the arrays a, b"),
    ],
)
def test_faulty_npz(tmp_path, arrays, message):
    np.savez(tmp_path / "set.npz", **arrays)
    with pytest.raises(InputError, match=message):
        load_images(tmp_path / "set.npz")


@pytest.mark.parametrize("zipped", [False, True])
def test_class_folders_in_splits(tmp_path, zipped):
    root = tmp_path / "download"
    names = ["bus", "bus", "train", "train"]
    write_folders(root / "vehicles" / "train", COLOUR[:4], names)
    write_folders(root / "vehicles" / "test", COLOUR[4:], names[1:3])
    Image.new("RGB", (9, 9)).save(root / "vehicles" / "preview.png")
    (root / "vehicles" / "train" / "bus" / "._0.png").write_bytes(b"left by macOS")
    path = shutil.make_archive(tmp_path / "download", "zip", root) if zipped else root
    check(load_images(path), COLOUR[:4], names)
    check(load_images(path, split="test"), COLOUR[4:], names[1:3])
    check(load_images(root / "vehicles" / "test", split="test"), COLOUR[4:], names[1:3])


def test_numbered_folders_without_splits(tmp_path):
    write_folders(tmp_path / "digits", GREY, LABELS)
    check(load_images(tmp_path / "digits"), GREY, LABELS)
    with pytest.raises(InputError, match="no 'test' split"):
        load_images(tmp_path / "digits", split="test")


def test_grey_and_transparent_pictures_among_coloured_ones(tmp_path):
    write_folders(tmp_path, [COLOUR[0], COLOUR[1, :, :, 0], np.zeros((32, 32, 4), np.uint8)], "abc")
    expected = np.stack([COLOUR[0], COLOUR[1, :, :, :1].repeat(3, axis=2), np.full((32, 32, 3), 255)])
    check(load_images(tmp_path), expected, "abc")


def test_faulty_folders(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="found no"):
        load_images(tmp_path)
    write_folders(tmp_path / "flat", GREY[:2], ["train", "test"])
    with pytest.raises(InputError, match="not sorted into one folder a class"):
        load_images(tmp_path / "flat")
    write_folders(tmp_path / "pets", [GREY[0], GREY[1, :4]], ["cat", "dog"])
    with pytest.raises(InputError, match=r"dog/1.png is 7x4.*cat/0.png is 7x5"):
        load_images(tmp_path / "pets")
    (tmp_path / "pets" / "dog" / "1.png").write_bytes(b"")
    with pytest.raises(InputError, match=r"dog/1\.png is damaged"):
        load_images(tmp_path / "pets")
    monkeypatch.setattr(limits, "MOST_PIXELS", 69)
    with pytest.raises(InputError, match="which is the limit"):
        load_images(tmp_path / "pets")


@pytest.mark.parametrize(("at", "byte"), [(32, 55), (49, ord("+"))], ids=["comment's length", "name"])
def test_a_zip_with_a_damaged_list_loses_no_picture(tmp_path, at, byte):
    write_folders(tmp_path / "pets", GREY[:3], ["cat", "dog", "elk"])
    files = sorted((tmp_path / "pets").glob("*/*"))
    data = bytearray(archive_of({f"{file.parent.name}/{file.name}": file.read_bytes() for file in files}))
    data[data.index(b"PK\1\2") + at] = byte
    (tmp_path / "pets.zip").write_bytes(data)
    with pytest.raises(InputError, match="damaged"):
        load_images(tmp_path / "pets.zip")


def test_is_image_source(tmp_path):
    assert all(
        map(is_image_source, [tmp_path, "a.NPZ", "a.zip", "test_batch.bin", "t10k-images.idx3-ubyte.gz"])
    )
    assert not any(map(is_image_source, ["a.csv", "a.csv.gz", "images.xlsx", "glass.data"]))


def test_published_sets(shared):
    pixels, labels = load_images(shared / "images" / "mnist", split="test")
    assert pixels.shape == (10_000, 1, 28, 28)
    assert np.bincount(labels).tolist() == [980, 1135, 1032, 1010, 982, 892, 958, 1028, 974, 1009]
    pixels, labels = load_images(shared / "images" / "cifar10", split="test")
    assert pixels.shape == (10_000, 3, 32, 32)
    assert np.unique(labels, return_counts=True)[1].tolist() == [1000] * 10
    # Aeroplanes are mostly seen against the sky.
    red, _, blue = pixels[labels == "airplane"].mean(axis=(0, 2, 3))
    assert blue > red + 0.03
