"""Each family's defaults. The library tells which family it loaded only in its log."""

from inferq_worker.image.model import Family

# The first row whose phrases are all in the log applies.
_FAMILIES = [
    (["Version: SD 2.x", "v-prediction"], Family("768x768", 20, 7, "euler_a", grid_px=64)),
    (["Version: SD "], Family("512x512", 20, 7, "euler_a", grid_px=64)),
    (["Version: SDXS"], Family("512x512", 1, 1, "euler_a", grid_px=64)),
    (["Version: SDXL"], Family("1024x1024", 25, 7, "euler_a", grid_px=64)),
    (["Version: SD3"], Family("1024x1024", 28, 4.5, "euler", grid_px=16)),
    (["Version: Flux.2", "guidance_embed = true"], Family("1024x1024", 28, 4, "euler", 16, embeds_guidance=True)),
    (["Version: Flux.2"], Family("1024x1024", 4, 1, "euler", grid_px=16)),
    # Chroma and FLUX.1-dev both call themselves Flux, as FLUX.1-schnell does.
    (["Version: Flux", "(Chroma)"], Family("1024x1024", 26, 4, "euler", grid_px=8)),
    (["Version: Flux", "guidance_embed = true"], Family("1024x1024", 28, 3.5, "euler", 8, embeds_guidance=True)),
    (["Version: Flux"], Family("1024x1024", 4, 1, "euler", grid_px=8)),
]
# The library rounds no family's sides to more than 64.
_OTHER = Family("1024x1024", 20, 4, "euler", grid_px=64)


def recognise(load_log: str) -> Family:
    return next((family for phrases, family in _FAMILIES if all(phrase in load_log for phrase in phrases)), _OTHER)
