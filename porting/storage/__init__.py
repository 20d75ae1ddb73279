"""Files and folders, wherever they lie. Every byte of an input is read through these."""

from porting.storage.file import File, LocalFile, each
from porting.storage.folder import Folder, LocalFolder, Location, first_with

__all__ = ["File", "Folder", "LocalFile", "LocalFolder", "Location", "each", "first_with"]
