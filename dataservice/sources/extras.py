"""Imports the libraries of optional formats."""

import importlib
from typing import Any

from dataservice_client.errors import ConfigError


def require(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise ConfigError(f"{purpose} needs {package}: pip install 'dataservice[{extra}]'") from error
