"""A report as objects. The JSON's other fields are in `Report.json`."""

import html
import json
import os
import tempfile
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

from driftscope._command import run

T = TypeVar("T")


def _read(kind: type[T], stored: dict[str, Any], **nested: Any) -> T:
    """JSON has a number that is not finite as a string."""
    own = {each.name: (each.type, stored.get(each.name)) for each in fields(kind)}  # type: ignore[arg-type]
    is_figure = (float, float | None)
    values = {
        name: float(value) if type_ in is_figure and value is not None else value
        for name, (type_, value) in own.items()
    }
    return kind(**values | nested)


@dataclass(frozen=True)
class Output:
    name: str
    sqnr_db: float
    cosine: float
    max_abs: float
    top1_agreement: float | None
    kl: float | None
    kind: str | None = None
    agreement: float | None = None
    damage: str | None = None


@dataclass(frozen=True)
class TensorRow:
    node: str
    candidate_node: str
    op: str
    module: str
    shape: list[int]
    sqnr_db: float
    local_sqnr_db: float


@dataclass(frozen=True)
class Comparison:
    baseline: str
    candidate: str
    target: str | None
    outputs: list[Output]
    tensors: list[TensorRow] = field(repr=False)
    unaligned: list[dict[str, str]] = field(repr=False)
    task: dict[str, Any] | None = None


@dataclass(frozen=True)
class Fix:
    summary: str
    verified: bool
    recipe: str | None
    sqnr_db_before: float | None
    sqnr_db_after: float | None


@dataclass(frozen=True)
class Difference:
    what: str
    name: str
    baseline: str
    candidate: str


@dataclass(frozen=True)
class Finding:
    kind: str
    severity: Literal["error", "warning"]
    target: str
    node: str
    candidate_node: str
    module: str
    source: str | None
    summary: str
    evidence: dict[str, Any]
    fix: Fix
    difference: Difference | None = None


def _finding(stored: dict[str, Any]) -> Finding:
    difference = _read(Difference, stored["difference"]) if "difference" in stored else None
    return _read(Finding, stored, fix=_read(Fix, stored["fix"]), difference=difference)


@dataclass(frozen=True, repr=False)
class Report:
    comparisons: list[Comparison]
    findings: list[Finding]
    json: dict[str, Any]

    @classmethod
    def from_json(cls, text: str) -> Self:
        stored = json.loads(text)
        comparisons = [
            _read(
                Comparison,
                each,
                outputs=[_read(Output, output) for output in each["outputs"]],
                tensors=[_read(TensorRow, row) for row in each["tensors"]],
            )
            for each in stored["comparisons"]
        ]
        return cls(comparisons, [_finding(each) for each in stored["findings"]], stored)

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]

    def _rendered(self, *options: str) -> str:
        with tempfile.TemporaryDirectory() as scratch:
            stored = Path(scratch, "report.json")
            stored.write_text(json.dumps(self.json))
            return run("report", str(stored), *options)

    def __repr__(self) -> str:
        return self._rendered()

    def save_html(self, path: str | os.PathLike[str]) -> None:
        self._rendered(f"--html={os.fspath(path)}")

    def _repr_html_(self) -> str:
        with tempfile.TemporaryDirectory() as scratch:
            self.save_html(page := Path(scratch, "report.html"))
            # Without a base of its own, a link to a fragment would load the notebook into the frame.
            text = page.read_text(encoding="utf-8").replace("<head>", '<head><base href="about:srcdoc">', 1)
        style = "width:100%;height:720px;border:0"
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(text)}"></iframe>'

    def assert_ok(self) -> None:
        """Fails a test, with the report as its message, if a finding is an error."""
        __tracebackhide__ = True
        if self.errors:
            raise AssertionError(repr(self))
