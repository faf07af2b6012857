"""A bundle: a program's file in a folder, with all that an app needs to call it and to check it on a device."""

from opquant.bundle.folder import require_room
from opquant.bundle.writing import Context, companion_names, program_name, write

__all__ = ["Context", "companion_names", "program_name", "require_room", "write"]
