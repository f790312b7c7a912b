"""How a report names a file of the job's code."""

import os

from gpudoctor.frameworks.interactive import CELL_FILE


def short_file_name(path: str) -> str:
    """Its last part. A notebook's cell is no file, and its name is only a hash."""
    return "<notebook cell>" if CELL_FILE.search(path) else os.path.basename(path)
