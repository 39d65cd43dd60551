"""A history as a JSON file.

Version 2 is one object: `format`, `version`, `trainer`, `seed`, `simulated`, `directions`, `tables` (a list of
rows for each) and `commits` (a list for each column, and the totals of `CommitLog`). NaN and infinity are
written as Python's `json` writes them. Version 1 lacks the commits' `owner`, `owners_window` and `pulled`.
"""

from __future__ import annotations

import json
import os
import secrets
from pathlib import Path
from typing import Any

from distkeras.errors import DistKerasError

FORMAT, VERSION = "distkeras-history", 2


def write_atomically(path: str | os.PathLike[str], text: str) -> None:
    """A failure leaves what was at `path` as it was."""
    target = Path(path)
    draft = target.with_name(f".{target.name}.{secrets.token_hex(4)}")
    try:
        draft.write_text(text, encoding="utf-8")
        draft.replace(target)
    except FileNotFoundError:
        raise FileNotFoundError(f"Cannot write {target}: its folder does not exist.") from None
    finally:
        draft.unlink(missing_ok=True)


def write(path: str | os.PathLike[str], fields: dict[str, Any]) -> None:
    document = {"format": FORMAT, "version": VERSION, **fields}
    write_atomically(path, json.dumps(document, default=lambda array: array.tolist()) + "\n")


def read(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        document = json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise damaged(path, error) from error
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise damaged(path, f'its "format" is not "{FORMAT}"')
    if document.get("version") not in range(1, VERSION + 1):
        raise DistKerasError(
            f"{path} is a history of format version {document.get('version')}, and this release reads up to "
            f"{VERSION}. Upgrade distkeras."
        )
    return document


def damaged(path: str | os.PathLike[str], cause: object) -> DistKerasError:
    return DistKerasError(f"{path} is not a whole file from `History.save`: {cause}.")
