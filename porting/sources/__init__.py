"""One module for each format: which files, which ranks, and what settings were recorded."""

from porting.sources.finding import all_formats, read_source, stands_for_folder

__all__ = ["all_formats", "read_source", "stands_for_folder"]
