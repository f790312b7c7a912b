"""Copy between structs that share most of their fields."""

from typing import TypeVar

from msgspec import Struct

Copy = TypeVar("Copy", bound=Struct)


def copy_as(kind: type[Copy], source: Struct, **changes: object) -> Copy:
    """A `kind` with `changes`, and otherwise with the fields of `source` that have the same names."""
    shared = {
        name: getattr(source, name) for name in kind.__struct_fields__ if name in source.__struct_fields__
    }
    return kind(**(shared | changes))
