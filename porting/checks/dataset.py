"""The user's own text for the checks."""

import glob
import os
from itertools import islice
from pathlib import Path

import fsspec

from porting.errors import BadInput, EnvironmentFailure, cause_of
from porting.options import PathLike
from porting.storage.buckets import URL

FILE_KINDS = {
    ".txt": "text",
    ".md": "text",
    ".jsonl": "json",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
}
MOST_ROWS = 200
MOST_CHARACTERS = 5000


def _separator(table: PathLike) -> str:
    """The one that the header has most of. Spreadsheets write semicolons in many countries."""
    with fsspec.open(os.fspath(table), expand=False) as file:
        header = file.readline()
    return max(",;\t", key=lambda separator: header.count(separator.encode()))


def dataset_text(name: PathLike) -> str:
    try:
        import datasets
    except ImportError as error:
        raise EnvironmentFailure("--dataset needs the package datasets: pip install datasets") from error
    path = Path(name)
    try:
        if path.is_file() or URL.fullmatch(os.fspath(name)):
            kind = FILE_KINDS.get(path.suffix.lower(), "text")
            form = {"encoding": "utf-8-sig"} if kind in ("text", "csv") else {}
            if kind == "csv":
                form["sep"] = _separator(name)
            file = glob.escape(str(path.absolute())) if path.is_file() else name
            splits = datasets.load_dataset(kind, data_files=file, streaming=True, **form)
        else:
            splits = datasets.load_dataset(*os.fspath(name).split(":", 1), streaming=True)
        held_out = [key for key in ("test", "validation") if key in splits]
        rows = list(islice(splits[(held_out or list(splits))[0]], MOST_ROWS))
    except Exception as error:
        kind_of_failure = EnvironmentFailure if isinstance(error, ConnectionError) else BadInput
        raise kind_of_failure(f"--dataset {name} cannot be read: {cause_of(error)}") from error
    columns = [key for key, value in (rows[0] if rows else {}).items() if isinstance(value, str)]
    column = "text" if "text" in columns else max(columns, key=lambda key: len(rows[0][key]), default="")
    text = "\n".join(row[column] for row in rows if row.get(column))[:MOST_CHARACTERS]
    if len(text) < 40:
        raise BadInput(f"--dataset {name} has too little text. Give a few sentences at least.")
    return text
