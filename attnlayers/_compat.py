"""What exists only to open the pickles and exported programs of earlier releases."""

import sys
from types import ModuleType

from .cache import KVCache

# Pickle finds a class by its module's name. For each module that is gone, where its classes are now.
_MOVED: dict[str, dict[str, object]] = {
    "attnlayers.layers._cache": {"KVCache": KVCache},
}

for _name, _members in _MOVED.items():
    sys.modules[_name] = ModuleType(_name)
    vars(sys.modules[_name]).update(_members)
