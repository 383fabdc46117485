"""How a cache's buffer holds its keys. Each module here may `register` formats; importing them all finds every one."""

import importlib
import pkgutil

from keysieve.formats.base import Format, Holder, identify, named, register, served_by

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

__all__ = ["Format", "Holder", "identify", "named", "register", "served_by"]
