"""Lists this machine's NVIDIA cards without starting CUDA, after which a process can no longer choose among them."""

from __future__ import annotations

import subprocess
from itertools import takewhile

VISIBLE = "CUDA_VISIBLE_DEVICES"
_SECONDS = 30.0


def listed(visible: str | None) -> list[str]:
    """The cards that a process sees if `VISIBLE` has that value, or is not set."""
    if visible is not None:  # CUDA stops at the first entry that is no card, such as -1
        return list(takewhile(lambda name: name[:1].isalnum(), map(str.strip, visible.split(","))))
    command = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=_SECONDS, check=True).stdout.split()
    except (OSError, subprocess.SubprocessError):  # there is no driver, or no card
        return []
