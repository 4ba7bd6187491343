"""`inferq pull`. The hub's library shows the progress."""

import sys
from contextlib import suppress
from functools import partial
from pkgutil import resolve_name

from inferq_shared.errors import reason_for
from inferq_shared.settings import ModelSettings, inherited_settings
from inferq_worker.engines.weights import find_weights
from inferq_worker.engines.weights.checkpoints import Check


def main() -> int:
    status = 0
    for name, model in inherited_settings().models.items():
        try:
            paths = dict.fromkeys(find_weights(model, refresh=True, check=_preflight(model)).values())
        except Exception as error:
            print(f"inferq: Could not download {name}. {reason_for(error)}", file=sys.stderr)
            status = 1
        else:
            print(f"{name}: {', '.join(map(str, paths)) or f'inferq downloads nothing for the engine {model.engine}'}")
    return status


def _preflight(model: ModelSettings) -> Check | None:
    """A machine that only downloads need not have the engine."""
    with suppress(ModuleNotFoundError):
        if name := model.engine_spec.preflight:
            return partial(resolve_name(name), model)
    return None


if __name__ == "__main__":
    sys.exit(main())
