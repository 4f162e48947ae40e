"""The rules of reproducible(), in a folder for each kind. The files here are their machinery.

Importing a module enters its rules in the table.
"""

import importlib
import pkgutil

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
