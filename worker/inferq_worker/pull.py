"""`inferq pull`. The hub's library shows the progress."""

import sys

from inferq_shared.errors import reason_for
from inferq_shared.settings import inherited_settings
from inferq_worker.engines.weights import find_weights


def main() -> int:
    status = 0
    for name, model in inherited_settings().models.items():
        try:
            paths = find_weights(model, refresh=True).values()
        except Exception as error:
            print(f"inferq: Could not download {name}. {reason_for(error)}", file=sys.stderr)
            status = 1
        else:
            print(f"{name}: {', '.join(map(str, paths)) or f'inferq downloads nothing for the engine {model.engine}'}")
    return status


if __name__ == "__main__":
    sys.exit(main())
