"""Image generation."""

from inferq_shared.protocol.image.request import ImageRequest
from inferq_shared.protocol.jobs import Json
from inferq_shared.protocol.kind import JobKind


class ImageKind(JobKind[ImageRequest]):
    name = "image"
    endpoint = "/v1/images/generations"
    request_type = ImageRequest
    # Ten images of noise at the largest size.
    max_result_bytes = 96 * 2**20
    event = "progress"
    # Images are drawn one at a time, so holding more jobs would only keep them from other workers.
    slots = 1
    example = {"prompt": "a lighthouse at dusk", "response_format": "url"}

    def preview(self, request: Json) -> str:
        return str(request["prompt"])

    def with_base_url(self, result: Json, base_url: str) -> Json:
        data = [{**image, "url": base_url + image["url"]} if "url" in image else image for image in result["data"]]
        return {**result, "data": data}
