"""Devices, for the engines that run on torch."""

import torch

from inferq_worker.machine.gpus import missing_gpu


def default_device() -> str:
    return "cuda:0" if torch.cuda.is_available() else "cpu"


def existing_device(name: str) -> torch.device:
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise missing_gpu(device, torch.cuda.device_count())
    return device


def free_vram_bytes(device: torch.device) -> int | None:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else None
