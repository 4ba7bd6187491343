import http.server
import io
import ipaddress
import socket
import struct
import subprocess
import sys
import threading
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image

from inferq_shared import outbound
from inferq_shared.errors import InferqError
from inferq_worker.text.picture import Picture
from pictures import saved, square

LOOPBACK = [ipaddress.ip_network("127.0.0.1/32")]


def corner_and_centre(data):
    pixels = np.asarray(Picture(data).pixels(), int)
    return np.array([pixels[0, 0], pixels[len(pixels) // 2, len(pixels) // 2]])


def test_a_jpeg_is_turned_upright():
    exif = Image.Exif()
    exif[0x0112] = 6
    image = Image.new("RGB", (64, 32), "white")
    image.paste("black", (0, 0, 32, 32))
    upright = Picture(saved(image, "JPEG", exif=exif)).pixels()
    assert (upright.size, upright.getpixel((16, 4)), upright.getpixel((16, 60))) == ((32, 64), (0, 0, 0), (255,) * 3)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparent_pixels_become_white(mode):
    image = Image.new("RGBA", (32, 32), (0, 0, 0, 0))
    image.paste((0, 0, 0, 255), (8, 8, 24, 24))
    assert corner_and_centre(saved(image.convert(mode))).tolist() == [[255] * 3, [0] * 3]


@pytest.mark.parametrize(("form", "mode"), [("WEBP", "RGB"), ("GIF", "RGB"), ("JPEG", "CMYK"), ("TIFF", "RGB")])
def test_other_formats_give_the_right_pixels(form, mode):
    assert np.abs(corner_and_centre(saved(square("red").convert(mode), form)) - [[255] * 3, [255, 0, 0]]).max() < 6


def test_sixteen_bit_grey_is_scaled_and_not_clipped():
    assert corner_and_centre(saved(Image.fromarray(np.full((8, 8), 0x4000, np.uint16)))).tolist() == [[64] * 3] * 2


def declaring(side):
    header = b"IHDR" + struct.pack(">II", side, side) + bytes([8, 2, 0, 0, 0])
    png = saved(square("red"))
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (saved(square("red"))[:300], "damaged"),
        (declaring(9000), "pixels"),
        (declaring(10**5), "pixels"),
        (b"hi", "PNG"),
    ],
    ids=["truncated", "large", "huge", "text"],
)
def test_an_unusable_image_is_the_callers_error(data, cause):
    with pytest.raises(InferqError, match=cause) as raised:
        Picture(data).pixels()
    assert raised.value.status == 400


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.hosts.append(self.headers["Host"])
        target = self.path.partition("?to=")[2]
        self.send_response(302 if target else 404 if self.path == "/missing" else 200)
        self.send_header("Location", target.replace("SELF", self.path))
        self.end_headers()
        if self.path == "/stalls":
            self.rfile.read(1)
        else:
            self.wfile.write(b"x" * (5000 if self.path == "/large" else 10))

    def log_message(self, *_):
        pass


@pytest.fixture
def servers():
    """One on an allowed address, and one on another."""
    servers = [http.server.ThreadingHTTPServer((host, 0), Handler) for host in ("127.0.0.1", "127.0.0.2")]
    for server in servers:
        server.hosts, server.url = [], "http://{}:{}".format(*server.server_address)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield servers
    for server in servers:
        server.shutdown()
        server.server_close()


def download(url, allowed=LOOPBACK, timeout_s=30):
    return outbound.download([url], allowed, 1000, 1000, timeout_s)[0]


def test_loopback_is_refused_unless_allowed_and_after_a_redirect_too(servers):
    allowed, other = servers
    assert download(f"{allowed.url}/?to=/image") == b"x" * 10
    for url, networks in [(other.url, []), (other.url, LOOPBACK), (f"{allowed.url}/?to={other.url}", LOOPBACK)]:
        with pytest.raises(InferqError, match="not a public address"):
            download(url, networks)
    assert other.hosts == []


def test_a_name_is_resolved_once_and_judged_by_its_address(servers, monkeypatch):
    allowed, other = servers
    answers, resolve = iter(["127.0.0.1", "127.0.0.2"]), socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *args, **kwargs: resolve(next(answers), *args, **kwargs))
    assert download(f"http://images.test:{allowed.server_port}/") == b"x" * 10
    with pytest.raises(InferqError, match=r"images\.test is not a public address"):
        download(f"http://images.test:{other.server_port}/")
    assert (allowed.hosts, other.hosts) == ([f"images.test:{allowed.server_port}"], [])


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("/large", "larger"),
        ("/missing", "404"),
        ("/?to=SELF", "redirects"),
        ("/?to=file:///none", "http"),
        ("/stalls", "longer"),
    ],
)
def test_fetching_is_bounded(servers, path, cause):
    with pytest.raises(InferqError, match=cause):
        download(servers[0].url + path, timeout_s=0.2 if path == "/stalls" else 30)


def test_only_public_addresses_are_permitted():
    """Classification alone: nothing is sent."""
    private = ["0.0.0.0", "10.0.0.1", "100.64.0.1", "169.254.0.1", "224.0.0.1", "::1", "::", "fd00::1", "fe80::1"]
    wrapped = ["::ffff:127.0.0.1", "64:ff9b::7f00:1", "2002:7f00:1::", "::127.0.0.1"]
    assert [address for address in private + wrapped if outbound.is_permitted(address, [])] == []
    assert all(outbound.is_permitted(address, []) for address in ("11.0.0.1", "2600::1", "64:ff9b::b00:1"))


def test_one_deadline_and_one_size_hold_for_all_of_a_jobs_images(servers):
    large, stalls = (f"{servers[0].url}{path}" for path in ("/large", "/stalls"))
    assert outbound.download([large] * 2, LOOPBACK, 5000, 10_000, 30) == [b"x" * 5000] * 2
    with pytest.raises(InferqError, match="together"):
        outbound.download([large] * 3, LOOPBACK, 5000, 10_000, 30)
    with pytest.raises(InferqError, match="longer"):
        outbound.download([stalls] * 32, LOOPBACK, 5000, 10_000, 0.2)
    assert len(servers[0].hosts) <= 5 + 8


DECODE = """
import resource, sys, psutil
from inferq_worker.text.picture import Picture
picture = Picture(sys.stdin.buffer.read())
resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + 450 * 2**20,) * 2)
image = picture.pixels()
print(*image.size, *image.getpixel((image.width - 1, image.height - 1)))
"""


@pytest.mark.parametrize(
    ("form", "mode", "size", "expected"),
    [("PNG", "RGBA", (8900, 8900), [2967, 2967, 255, 255, 255]), ("JPEG", "L", (16320, 12240), [3060, 4080, 0, 0, 0])],
)
def test_a_huge_picture_is_reduced_within_a_memory_cap(form, mode, size, expected):
    exif = Image.Exif()
    exif[0x0112] = 6
    data = saved(Image.new(mode, size), form, exif=exif, compress_level=1)
    printed = subprocess.run([sys.executable, "-c", DECODE], input=data, capture_output=True, check=True).stdout
    assert list(map(int, printed.split())) == expected


def test_a_heic_photo_is_read():
    pillow_heif.from_pillow(Image.new("RGB", (64, 48), "red")).save(file := io.BytesIO())
    image = Picture(file.getvalue()).pixels()
    assert (image.size, image.getpixel((9, 9))) == ((64, 48), pytest.approx((255, 0, 0), abs=3))
