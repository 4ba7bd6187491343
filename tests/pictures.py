"""Drawn images for tests."""

import base64
import io

from PIL import Image, ImageDraw


def square(colour, size=256):
    image = Image.new("RGB", (size, size), "white")
    ImageDraw.Draw(image).rectangle((size // 6, size // 6, size * 5 // 6, size * 5 // 6), colour)
    return image


def saved(image, form="PNG", **options):
    file = io.BytesIO()
    image.save(file, form, **options)
    return file.getvalue()


def data_url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def image_part(url, detail="low"):
    return {"type": "image_url", "image_url": {"url": url, "detail": detail}}
