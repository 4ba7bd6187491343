from inferq_shared.errors import InferqError
from inferq_shared.settings import ModelSettings
from inferq_worker.engines.diffusion.parent import ModelInChild
from inferq_worker.engines.weights import find_weights
from inferq_worker.image.model import ImageModel
from inferq_worker.machine.placement import Share


def load(settings: ModelSettings, share: Share) -> ImageModel:
    model = ModelInChild(find_weights(settings), share.threads)
    if settings.device and (settings.device == "cpu") != (model.device == "cpu"):
        model.stop()
        raise InferqError(
            f"device = {settings.device!r}, but stable-diffusion.cpp chose the {model.device.upper()}. "
            "It uses a GPU if it was built for one and can see it."
        )
    model.device = settings.device_of() or model.device
    return model
