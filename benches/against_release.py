"""Diagnosis and tuning beside an earlier build: python -m benches.against_release DRIFTSCOPE EARLIER DATA_DIR

EARLIER is the command as built from commit 8e3b776. Exits 1 if a job is not as many times faster as its bound, takes
more memory, or finds another first cause, or if the tuned model is less accurate than it must be.
"""

import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

from benches.measuring import measured
from benches.workloads import exported

# A shared machine's speed drifts, so the two builds take turns, and each figure is the median of its rounds.
ROUNDS, PATIENCE_SECONDS = 3, 200
MOST_KL = 0.06
TEXT = "{smollm2}/exported.pt2 --inputs={smollm2}/inputs.safetensors --calibrate={smollm2}/calibration"
# The job, its arguments, and the least speed-up.
JOBS = [
    ("`diff`, SmolLM2, `tosa:8a8w`", f"diff {TEXT} --target=tosa:8a8w", 3),
    ("`diff`, SmolLM2, `htp:16a4w-block`", f"diff {TEXT} --target=htp:16a4w-block", 3),
    (
        "`diff`, MobileNetV3, `tosa:8a8w`",
        "diff {mobilenet}/exported.pt2 --inputs={mobilenet}/samples --target=tosa:8a8w",
        3,
    ),
    (
        "`tune`, SmolLM2, 5.64 bits",
        f"tune {TEXT} --target=htp:16a4w-block --max-weight-bits=5.64 --out={{out}}/r.toml",
        2,
    ),
]


def answer(report: dict[str, Any]) -> str:
    if "tune" in report:
        return f"KL {report['comparisons'][-1]['outputs'][0]['kl']:.4f}"
    return "{kind} at `{node}`".format(**report["findings"][0])


def same_first_cause(ours: dict[str, Any], theirs: dict[str, Any]) -> bool:
    """A finding covers all repeats of its cause, and either build may name another of them first."""
    own, other = ours["findings"][0], theirs["findings"][0]
    return bool(own["kind"] == other["kind"] and other["node"] in own["nodes"])


def main() -> int:
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    builds, data, met = sys.argv[1:3], Path(sys.argv[3]), []
    folders = {"smollm2": exported("smollm2", data), "mobilenet": exported("mobilenetv3", data)}
    print(
        "| job | seconds | earlier | times faster | bound | peak, MB | earlier | answer | earlier |\n"
        + "|---" * 9
        + "|"
    )
    for job, arguments, least in JOBS:
        rounds: list[list[float]] = []
        while len(rounds) < ROUNDS and sum(own[0] + own[2] for own in rounds) < PATIENCE_SECONDS:
            with tempfile.TemporaryDirectory() as out:
                words = [word.format(**folders, out=out) for word in arguments.split()]
                runs = [measured([build, *words, "--json=-"]) for build in builds]
            rounds.append([figure for _, *figures in runs for figure in figures])
        ours, theirs = (json.loads(printed) for printed, *_ in runs)
        seconds, peak, earlier_seconds, earlier_peak = map(statistics.median, zip(*rounds, strict=True))
        speed = f"{seconds:.3g} | {earlier_seconds:.3g} | {earlier_seconds / seconds:.2f} | {least}"
        print(f"| {job} | {speed} | {peak:.0f} | {earlier_peak:.0f} | {answer(ours)} | {answer(theirs)} |", flush=True)
        if "tune" in ours:
            met.append(ours["comparisons"][-1]["outputs"][0]["kl"] <= MOST_KL)
        else:
            met += [same_first_cause(ours, theirs), peak <= earlier_peak]
        met.append(earlier_seconds / seconds >= least)
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
