import resource
import sys
from contextlib import suppress

import uvicorn

from inferq_api.app import create_app
from inferq_shared.process import run_process
from inferq_shared.settings import inherited_settings


def main() -> None:
    settings = inherited_settings()
    # Each subscriber is a socket, and a shell often allows only 1,024.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 2 * settings.max_subscribers)), hard))
    # A request takes the GIL dozens of times, and by default would wait 5 ms for each while a batch is validated.
    sys.setswitchinterval(0.0005)
    uvicorn.run(
        create_app(settings),
        host=settings.host,
        port=settings.port,
        log_level="warning",
        access_log=False,
        # Longer than clients keep an idle connection, so that none sends a request into one that is closing.
        timeout_keep_alive=75,
        timeout_graceful_shutdown=2,
    )


if __name__ == "__main__":
    run_process("gateway", main)
