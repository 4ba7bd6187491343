"""The scripted engine with eyes: it answers with the colour at a picture's centre, as hex."""

from dataclasses import replace

import scripted


class Vision:
    placeholder = None

    def layout(self, picture):
        image = picture.pixels()
        colour = bytes(image.getpixel((image.width // 2, image.height // 2))).hex()
        return [*f": {scripted.script(colour)}".encode(), scripted.TURN]


def load(settings, share):
    return replace(scripted.load(settings, share), vision=Vision())
