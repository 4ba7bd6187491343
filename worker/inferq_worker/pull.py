"""`inferq pull`. The hub's library shows the progress."""

import sys

from inferq_shared.errors import InferqError, describe
from inferq_shared.settings import inherited_settings
from inferq_worker.engines.download import download


def main() -> int:
    status = 0
    for name, model in inherited_settings().models.items():
        try:
            paths = download(model)
        except Exception as error:
            reason = error if isinstance(error, InferqError) else describe(error)
            print(f"inferq: Could not download {name}. {reason}", file=sys.stderr)
            status = 1
        else:
            print(f"{name}: {', '.join(map(str, paths)) or f'inferq downloads nothing for the engine {model.engine}'}")
    return status


if __name__ == "__main__":
    sys.exit(main())
