"""What the first-use check finds, as its child process reports it and as it is saved."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

from .. import buffers
from .plugin import Operation

_MOST_NAMED = 3


@dataclass(frozen=True)
class Case:
    """One operation on one format, by one set of kernels."""

    buffer: str  # whose kernels: see buffers.py
    operation: Operation
    format: str

    @property
    def special(self) -> bool:
        return self.buffer not in (buffers.PLAIN, buffers.OURS)

    @property
    def owner(self) -> str:
        if self.special:
            return buffers.described(self.buffer)
        return "our kernels" if self.buffer == buffers.OURS else "llama.cpp's plain kernels"


@dataclass(frozen=True)
class Finding:
    case: Case
    problem: str | None = None  # as in "the kernels …"
    gains: tuple[float, ...] = ()  # of ours over llama.cpp's best, one for each exercise


def encoded(findings: Iterable[Finding]) -> list[dict[str, Any]]:
    return [asdict(finding) for finding in findings]


def decoded(records: Iterable[dict[str, Any]]) -> list[Finding]:
    findings = []
    for record in records:
        saved = record["case"]
        case = Case(buffer=saved["buffer"], operation=Operation(saved["operation"]), format=saved["format"])
        findings.append(Finding(case, problem=record["problem"], gains=tuple(map(float, record["gains"]))))
    return findings


def listed(findings: Iterable[Finding]) -> str:
    """Their cases in a few words, as "Q4_0 products and expert products in 9 formats"."""
    formats: dict[Operation, list[str]] = {}
    for finding in findings:
        formats.setdefault(finding.case.operation, []).append(finding.case.format)
    parts = []
    for operation, kinds in formats.items():
        name = operation.name.lower().replace("_", " ")
        parts.append(f"{'/'.join(kinds)} {name}" if len(kinds) <= _MOST_NAMED else f"{name} in {len(kinds)} formats")
    return " and ".join(parts)


def broken_buffers(findings: Iterable[Finding]) -> tuple[str, ...]:
    """llama.cpp gives a special buffer all that it will take, so one failure rules it out whole."""
    return tuple(dict.fromkeys(one.case.buffer for one in findings if one.problem and one.case.special))
