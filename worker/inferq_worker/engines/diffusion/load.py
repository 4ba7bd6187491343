from inferq_shared.errors import InferqError
from inferq_shared.settings import ModelSettings
from inferq_worker.engines.diffusion.parent import ModelInChild
from inferq_worker.engines.download import find_diffusion_file
from inferq_worker.hardware import Share
from inferq_worker.image.model import ImageModel


def load(settings: ModelSettings, share: Share) -> ImageModel:
    # With no text encoder beside it, the source can only be a whole checkpoint, whose VAE may be replaced.
    whole = settings.components.keys() <= {"vae"}
    files = {"model" if whole else "diffusion_model": find_diffusion_file(settings.source)}
    files |= {name: find_diffusion_file(source) for name, source in settings.components.items()}
    model = ModelInChild(files, share.threads)
    if settings.device and (settings.device == "cpu") != (model.device == "cpu"):
        model.stop()
        raise InferqError(
            f"device = {settings.device!r}, but stable-diffusion.cpp chose the {model.device.upper()}. "
            "It uses a GPU if it was built for one and can see it."
        )
    model.device = settings.device_of() or model.device
    return model
