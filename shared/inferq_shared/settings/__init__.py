"""Settings: the installation's, each model's, and the table of engines that they choose from."""

from inferq_shared.settings.installation import Settings, inherited_settings, is_loopback, require_safe_address
from inferq_shared.settings.model import STARTER_MODEL, ModelSettings
from inferq_shared.settings.sources import find_gateway, load_settings

__all__ = [
    "STARTER_MODEL",
    "ModelSettings",
    "Settings",
    "find_gateway",
    "inherited_settings",
    "is_loopback",
    "load_settings",
    "require_safe_address",
]
