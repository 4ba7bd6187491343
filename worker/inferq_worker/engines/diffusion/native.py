"""The calls into stable-diffusion.cpp, for one model a process.

They use its C interface. The package's `StableDiffusion` class opens the files that a prompt names, leaks every
image, leaves its callbacks dangling, and takes the noise out of the ancestral samplers.
"""

import ctypes
import io
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from PIL import Image
from stable_diffusion_cpp import SAMPLE_METHOD_MAP
from stable_diffusion_cpp import stable_diffusion_cpp as sd

from inferq_shared.errors import InferqError
from inferq_worker.engines.diffusion.families import recognise
from inferq_worker.image.model import Drawing, Progress

SAMPLERS = {name: value for name, value in SAMPLE_METHOD_MAP.items() if name not in ("default", "sample_method_count")}

_LOG_WARN, _LOG_ERROR = 2, 3
# The library only warns of these, and then draws without the part.
_LOST_PART = re.compile(r"loading .* failed|text encoder not found|No text encoders")
_SHOWN_PROBLEMS = 3
# The decoder needs some 6 GB at this area, so larger images are decoded in tiles.
_UNTILED_AREA_PX = 1024 * 1024
_FE_INVALID = 1
# The library reads `(word:1.2)` as emphasis, and aborts if the number is not a float. A space makes it text.
_UNREADABLE_WEIGHT = re.compile(r":(?=[+-]?[.0-9]+\))(?![+-]?[0-9]{0,3}\.?[0-9]{1,9}\))")

_libc = ctypes.CDLL(None)


class NativeModel:
    def __init__(self, files: dict[str, Path], model_name: str, threads: int, options: dict[str, bool]) -> None:
        """`options` and `files` have the library's names: model, diffusion_model, vae, t5xxl and so on."""
        self._log: list[tuple[int, str]] = []
        self._on_step: Callable[[int], None] = lambda step: None
        # The library keeps bare pointers to these. Its log quotes prompts, so it is kept in memory only.
        self._callbacks = (
            sd.sd_log_callback(lambda level, text, _: self._log.append((level, text.decode(errors="replace")))),
            sd.sd_progress_callback(lambda step, *_: self._on_step(step)),
        )
        sd.sd_set_log_callback(self._callbacks[0], None)
        sd.sd_set_progress_callback(self._callbacks[1], None)
        params = sd.sd_ctx_params_t()
        sd._lib.sd_ctx_params_init(ctypes.byref(params))
        params.n_threads, params.free_params_immediately = threads, False
        for name, value in options.items():
            setattr(params, name, value)
        for name, path in files.items():
            setattr(params, f"{name}_path", os.fsencode(path))
        self._context = sd.new_sd_ctx(ctypes.byref(params))
        if not self._context or any(level == _LOG_WARN and _LOST_PART.search(text) for level, text in self._log):
            raise InferqError(f"stable-diffusion.cpp could not load the model: {self._problems()}")
        if not sd.sd_ctx_supports_image_generation(self._context):
            raise InferqError("This model makes videos, not images.")
        load_log = "".join(text for _, text in self._log)
        self.family = recognise(load_log, model_name)
        self.device = "cpu" if "Using CPU backend" in load_log else "gpu"

    def draw(self, drawing: Drawing, report: Callable[[Progress], None]) -> list[bytes]:
        self._log.clear()
        self._on_step = _step_counter(drawing, report)
        params = self._params(drawing)
        drawn = sd.generate_image(self._context, ctypes.byref(params))
        met_nan = _libc.fetestexcept(_FE_INVALID)
        if not drawn:
            raise InferqError(f"stable-diffusion.cpp could not draw the image: {self._problems()}", "engine_error")
        images = [_take(drawn[n]) for n in range(drawing.count)]
        _libc.free(drawn)
        # A prompt may ask for one flat colour, so that alone proves nothing. But the library makes its pixels from
        # floats on this thread, whatever the device, and a NaN among them sets the processor's flag.
        if met_nan and any(image.getcolors(maxcolors=1) for image in images):
            message = "The model computed NaN and drew a blank image. Its weights are damaged, or its values overflow."
            raise InferqError(message, "engine_error")
        return [_png(image) for image in images]

    def _params(self, drawing: Drawing) -> Any:
        params = sd.sd_img_gen_params_t()
        sd._lib.sd_img_gen_params_init(ctypes.byref(params))
        params.prompt, params.negative_prompt = _encode(drawing.prompt), _encode(drawing.negative_prompt)
        params.width, params.height = drawing.width, drawing.height
        params.seed, params.batch_count = drawing.seed, drawing.count
        params.vae_tiling_params.enabled = drawing.width * drawing.height > _UNTILED_AREA_PX
        sampling = params.sample_params
        sampling.sample_steps, sampling.sample_method = drawing.steps, SAMPLERS[drawing.sampler]
        sampling.scheduler = sd.sd_get_default_scheduler(self._context, sampling.sample_method)
        sampling.guidance.distilled_guidance = drawing.guidance
        # Model cards write "no guidance" as 0, at which the library would ignore the prompt.
        sampling.guidance.txt_cfg = 1 if self.family.embeds_guidance else max(1, drawing.guidance)
        return params

    def _problems(self) -> str:
        lines = [text for level, text in self._log if level >= _LOG_ERROR or _LOST_PART.search(text)]
        reasons = dict.fromkeys(re.sub(r"^\S+:\d+ +- ", "", line).strip() for line in lines)
        return "; ".join(list(reasons)[:_SHOWN_PROBLEMS]) or "it gave no reason"


def _step_counter(drawing: Drawing, report: Callable[[Progress], None]) -> Callable[[int], None]:
    """The library also calls back before the first step, twice for some, and for each of the decoder's tiles."""
    due = [Progress(step + 1, drawing.steps, image) for image in range(drawing.count) for step in range(drawing.steps)]

    def on_step(step: int) -> None:
        if due and step == due[0].step:
            report(due.pop(0))
            # Healthy sampling also sets the flag. A NaN that matters goes on into the decoder, and sets it again.
            _libc.feclearexcept(_FE_INVALID)

    return on_step


def _encode(prompt: str) -> bytes:
    return _UNREADABLE_WEIGHT.sub(": ", prompt).encode()


def _take(drawn: Any) -> Image.Image:
    pixels = ctypes.string_at(drawn.data, drawn.width * drawn.height * drawn.channel)
    _libc.free(drawn.data)
    return Image.frombytes("RGB", (drawn.width, drawn.height), pixels)


def _png(image: Image.Image) -> bytes:
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()
