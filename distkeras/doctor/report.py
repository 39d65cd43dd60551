"""What the doctor found."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass
from typing import Literal

TOPICS = ("versions", "slots", "memory", "network", "Redis", "GPUs")
_INDENT, _WIDTH = 19, 110


@dataclass(frozen=True)
class Finding:
    topic: str
    level: Literal["ok", "warning", "problem"]  # a warning holds back some trainers, or some sizes
    text: str
    remedy: str = ""  # unless the text says it


@dataclass(frozen=True, repr=False)
class Report:
    """It shows as a table, in a notebook and when it is printed."""

    findings: list[Finding]

    @property
    def ok(self) -> bool:
        """Whether there is no problem. There may be warnings."""
        return all(finding.level != "problem" for finding in self.findings)

    def __repr__(self) -> str:
        lines = []
        for finding in sorted(self.findings, key=lambda each: TOPICS.index(each.topic)):
            lines.append(_wrapped(f"{finding.level:9}{finding.topic}", finding.text))
            lines += [_wrapped("", f"To mend it: {finding.remedy}")] * bool(finding.remedy)
        return "\n".join([*lines, "", "No problem was found." if self.ok else "Mend the problems before you train."])


def _wrapped(head: str, text: str) -> str:
    wrapper = textwrap.TextWrapper(
        _WIDTH, head.ljust(_INDENT), " " * _INDENT, break_long_words=False, break_on_hyphens=False
    )
    return wrapper.fill(text)
