"""Loads a replica on its own device and cores, and keeps the worker's details true to them."""

import os
from typing import Any

from inferq_shared.process import Loop
from inferq_shared.settings import Settings
from inferq_shared.store.workers import Worker
from inferq_worker.engines.loading import load_runner
from inferq_worker.jobs.runner import Runner
from inferq_worker.machine.cores import Cores
from inferq_worker.machine.cpus import allowed_cpus, usable_cores
from inferq_worker.machine.gpus import needs_cores, take_device
from inferq_worker.machine.placement import take_share

_VRAM_INTERVAL_S = 1


def load_in_place(settings: Settings, worker: Worker, replica: int) -> tuple[Runner[Any], Cores]:
    configured = settings.models[worker.model]
    share = take_share(settings, worker.model, replica)
    device = configured.named_device(replica)
    worker.details |= {"device": device, "cpus": allowed_cpus(), "threads": share.threads}
    if not configured.threads and share.threads < usable_cores():
        # Neighbours also compute outside their steps, and OpenMP's long spinning beside them is many times slower.
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")
    cores = Cores(worker.id)
    cores.needed = needs_cores(configured, replica)
    cores.mark_busy()
    try:
        runner = load_runner(take_device(configured, replica), share)
    finally:
        cores.mark_idle()
    # To its library, a pinned GPU is always the first.
    worker.details |= {"device": device or runner.device, "kinds": list(runner.kinds), "path": runner.path}
    cores.needed = runner.device == "cpu"
    if (set_threads := runner.set_threads) and not configured.threads:

        def set_and_show(threads: int) -> None:
            set_threads(threads)
            worker.details["threads"] = threads

        cores.set_threads = set_and_show
    if vram_bytes := runner.vram_bytes:
        worker.details["vram_bytes"] = vram_bytes()
        Loop("vram", lambda: worker.details.update({"vram_bytes": vram_bytes()}), _VRAM_INTERVAL_S).start()
    return runner, cores
