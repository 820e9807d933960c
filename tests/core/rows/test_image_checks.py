"""Finding the images that cannot be decoded, in bounded memory."""

import random
from collections import namedtuple

import pytest
from PIL import Image

from core.rows.images import ImageProblem, check_decodes, decode_image, undecodable
from core.rows.problems import MAX_PIXELS
from tests.support.data import encoded

Stored = namedtuple("Stored", "index width height")
KINDS = {"PNG": ("P", "LA", "I;16", "RGBA"), "JPEG": ("CMYK", "L"), "TIFF": ("LAB", "F"), "GIF": "P", "WEBP": ["RGB"]}


def problem_of(decode, content):
    try:
        decode(content)
    except ImageProblem as problem:
        return str(problem).partition("0x")[0]
    return None


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("format", KINDS)
def test_the_check_fails_exactly_when_decoding_does(format):
    generator, found = random.Random(format), set()
    for mode in KINDS[format]:
        size = len(Image.new(mode, (16, 16)).tobytes())
        content = encoded(Image.frombytes(mode, (16, 16), generator.randbytes(size)), format)
        for at in (len(content), *generator.sample(range(len(content)), 15)):
            for each in (content[:at], content[:at] + b"\1" + content[at + 1 :]):
                found.add(problem := problem_of(decode_image, each))
                assert problem_of(check_decodes, each) == problem
    assert None in found and len(found) > 1


def test_images_are_taken_lazily_and_the_pixels_in_flight_are_bounded():
    good, done = encoded(Image.new("L", (8, 8))), []

    def images():
        for index in range(20):
            assert index - len(done) <= 2
            yield Stored(index, MAX_PIXELS // 2, 1)

    def read(image):
        assert image.index - len(done) < 2
        done.append(image)
        return good[:45] if image.index % 10 == 9 else good

    assert [image.index for image in undecodable(images(), read)] == [9, 19] and len(done) == 20
