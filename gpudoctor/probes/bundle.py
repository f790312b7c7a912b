"""What differs when we run from the one-file bundle.

The bundle is PyInstaller's. Its loader unpacks us into a temporary folder, starts us as its child, passes
signals on, and removes the folder when we end.
"""

import sys
from collections.abc import MutableMapping

_LIBRARIES = "LD_LIBRARY_PATH"


def own_bundle() -> str | None:
    """The path of the bundle that is running, if one is."""
    return sys.executable if getattr(sys, "frozen", False) else None


def remove_packers_variables(environment: MutableMapping[str, str]) -> None:
    """Undo what the loader did to the environment, or the programs that we start would load our libraries."""
    if not own_bundle():
        return
    environment.pop(_LIBRARIES, None)
    if (original := environment.pop(f"{_LIBRARIES}_ORIG", None)) is not None:
        environment[_LIBRARIES] = original
    for name in [name for name in environment if name.startswith("_PYI_")]:
        del environment[name]
