"""Reads settings: from the command line, then `INFERQ_*` variables and `.env`, then `inferq.toml`."""

import os
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dotenv import dotenv_values, load_dotenv
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict

from inferq_shared.errors import InferqError
from inferq_shared.settings.installation import Address, Settings
from inferq_shared.settings.model import naming_bad_settings

_PREFIX = "INFERQ_"
_DOTENV = Path(".env")
_DEFAULT_CONFIG = Path("inferq.toml")


class _EnvironmentOverFile(BaseSettings, Settings):
    model_config = SettingsConfigDict(env_prefix=_PREFIX, env_nested_delimiter="__", env_ignore_empty=True)

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        return env_settings, init_settings


def load_settings(config: Path | None = None, **options: Any) -> Settings:
    """For inferq's own processes, since it changes the environment. `options` are the command line's, or None."""
    with _reading(_DOTENV):
        # Into the environment, so that workers also see variables such as HF_TOKEN.
        load_dotenv(_DOTENV, encoding="utf-8-sig")
    from_file = _read_config(config)
    given = {name: value for name, value in options.items() if value is not None}
    with naming_bad_settings():
        return Settings.model_validate(_EnvironmentOverFile(**from_file).model_dump() | given)


def find_gateway(url: str | None, api_key: str | None) -> tuple[str, str | None]:
    """A gateway's URL and key, for a client. It changes nothing, and reads no further than it must to find both."""
    found: dict[str, Any] = {}
    for source in _client_sources({"url": url, "api_key": api_key}):
        found = {name: source[name] for name in Address.model_fields if source.get(name)} | found
        if "url" in found and "api_key" in found:
            break
    with naming_bad_settings():
        needed = ("url", "api_key") if "url" in found else Address.model_fields
        address = Address.model_validate({name: found[name] for name in needed if name in found})
    return address.url or address.gateway_url, address.api_key


def _client_sources(given: dict[str, Any]) -> Iterator[dict[str, Any]]:
    yield given
    yield _unprefixed(os.environ)
    with _reading(_DOTENV):
        variables = dotenv_values(_DOTENV, encoding="utf-8-sig")
    yield _unprefixed(variables)
    yield _read_config(None)


def _unprefixed(variables: Mapping[str, str | None]) -> dict[str, Any]:
    return {
        name[len(_PREFIX) :].lower(): value for name, value in variables.items() if name.upper().startswith(_PREFIX)
    }


def _read_config(config: Path | None) -> dict[str, Any]:
    path = config or _DEFAULT_CONFIG
    with _reading(path):
        return tomllib.loads(path.read_text("utf-8-sig")) if config or path.exists() else {}


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise InferqError(f"Cannot read {path}: {error}") from None
