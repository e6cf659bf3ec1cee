import numpy as np
import pytest
import tifffile
from PIL import Image

from edge.contracts.errors import PolarpulseError
from host.research.camera.images import image_paths, read_frames, read_image


def noise(dtype, shape=(40, 50)):
    return np.random.default_rng(0).integers(0, np.iinfo(dtype).max, shape, dtype, endpoint=True)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize(
    ("name", "options"), [("a.png", {}), ("a.tif", {}), ("a.tif", {"compression": "tiff_lzw"})]
)
def test_counts_are_read_exactly(tmp_path, dtype, name, options):
    Image.fromarray(noise(dtype)).save(tmp_path / name, **options)
    np.testing.assert_array_equal(read_image(tmp_path / name), noise(dtype), strict=True)


def test_a_big_endian_stack_gives_every_page_but_is_not_one_image(tmp_path):
    stack = noise(np.uint16, (5, 8, 9))
    tifffile.imwrite(tmp_path / "a.tif", stack, byteorder=">", imagej=True)
    np.testing.assert_array_equal(np.array(list(read_frames(tmp_path / "a.tif"))), stack, strict=True)
    with pytest.raises(PolarpulseError, match="several frames"):
        read_image(tmp_path / "a.tif")


@pytest.mark.parametrize(
    ("mode", "colour", "grey"), [("RGB", (0, 0, 240), 80), ("RGBA", (9, 9, 9, 0), 9), ("1", 0, 0)]
)
def test_colour_and_blank_images_are_read(tmp_path, mode, colour, grey):
    Image.new(mode, (4, 3), colour).save(tmp_path / "a.png")
    assert read_image(tmp_path / "a.png").tolist() == [[grey] * 4] * 3


def cut_short(path, **options):
    Image.fromarray(noise(np.uint16)).save(path, **options)
    path.write_bytes(path.read_bytes()[:2000])


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.touch(), "not a PNG or TIFF"),
        (lambda path: Image.new("L", (8, 8)).save(path, "JPEG"), "not a PNG or TIFF"),
        (lambda path: cut_short(path, format="PNG"), "cut short"),
        (cut_short, "cut short"),
        (lambda path: tifffile.imwrite(path, np.ones((8, 8), np.float32)), "32-bit"),
        (lambda path: tifffile.imwrite(path, noise(np.uint16, (8, 8, 3))), "16-bit grey"),
        (lambda path: tifffile.imwrite(path, shape=(7000, 7000), dtype="u1"), "40 megapixels"),
        (lambda path: tifffile.imwrite(path, shape=(15000, 15000), dtype="u1"), "40 megapixels"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_cause(tmp_path, capfd, write, cause):
    write(tmp_path / "a.tif")
    with pytest.raises(PolarpulseError, match=rf"a\.tif: .*{cause}"):
        read_image(tmp_path / "a.tif")
    assert capfd.readouterr().err == ""


def test_a_folder_is_listed_in_the_order_of_its_numbers(tmp_path):
    with pytest.raises(PolarpulseError, match="holds no images"):
        image_paths(tmp_path)
    for name in ("f10.PNG", "f9.tif", "._f9.tif", "notes.txt"):
        (tmp_path / name).touch()
    assert [path.name for path in image_paths(tmp_path)] == ["f9.tif", "f10.PNG"]
