"""The thread that runs an image model."""


class ImageRunner: ...
