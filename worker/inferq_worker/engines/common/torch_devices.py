"""Devices, for the engines that run on torch."""

import torch

from inferq_worker.machine.gpus import missing_gpu


def default_device() -> str:
    return "cuda:0" if torch.cuda.is_available() else "cpu"


def existing_device(name: str) -> torch.device:
    """It also sets torch up for the device."""
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise missing_gpu(device, torch.cuda.device_count())
    if device.type == "cuda":
        # torch prefers it on recent cards, where it builds a plan for each new shape, and each step has one.
        torch.backends.cuda.enable_cudnn_sdp(False)
    return device


def is_gpu(device: torch.device) -> bool:
    return device.type != "cpu"


def free_vram_bytes(device: torch.device) -> int | None:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else None
