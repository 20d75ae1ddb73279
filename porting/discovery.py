"""Finding what a package's modules offer, so that a new file needs no line elsewhere."""

import importlib
import pkgutil
from typing import Any


def offered_as(attribute: str, package: str) -> list[Any]:
    found = pkgutil.iter_modules(importlib.import_module(package).__path__)
    modules = [importlib.import_module(f"{package}.{module.name}") for module in found]
    return [getattr(module, attribute) for module in modules if hasattr(module, attribute)]
