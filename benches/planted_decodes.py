"""Every fault in every convention, from graphs and from dumps: python -m benches.planted_decodes DRIFTSCOPE DIR [SEED]

Exits 1 if a healthy case has an error, or a fault is not named first with its layer.
"""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import torch

from fixtures.decoders import Case, cases, make


def verdict(driftscope: Path, folder: Path) -> str | None:
    """What went wrong, if anything did."""
    due = json.loads((folder / "case.json").read_text())
    if (folder / "dump.npz").exists():
        with zipfile.ZipFile(folder / "dump.npz") as dump:
            dump.extractall(folder / "dump")
    done = subprocess.run(
        [driftscope, "decode", *due["arguments"], "--json=-"], cwd=folder, capture_output=True, text=True
    )
    if done.returncode not in (0, 1):
        return done.stderr.strip()
    errors = [each for each in json.loads(done.stdout)["findings"] if each["severity"] == "error"]
    if not errors:
        return due["kind"] and "no error"
    first = errors[0]
    is_right = (first["kind"], first["evidence"].get("layer")) == (due["kind"], due["layer"])
    return None if is_right else f"{first['kind']}: {first['summary']}"


def main() -> int:
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    driftscope, seed = Path(sys.argv[1]).resolve(), int(sys.argv[3]) if len(sys.argv) == 4 else 0
    healthy = [each for each in cases(["onnx", "pte"]) if each.fault in ("", "stale", "reshaped")]
    results: dict[Case, str | None] = {}
    for case in [*cases(["pt2", "everything", "outputs", "logits"]), *healthy]:
        folder = Path(sys.argv[2]) / f"decodes-{seed}/{case.name}"
        if not folder.exists():
            with torch.no_grad():
                make(case, seed, folder)
        results[case] = verdict(driftscope, folder)
        if results[case]:
            print(f"{folder.name}: {results[case]}", flush=True)
    for source in dict.fromkeys(case.source for case in results):
        own = [wrong for case, wrong in results.items() if case.source == source]
        print(f"{source}: {own.count(None)} of {len(own)} right")
    return int(any(results.values()))


if __name__ == "__main__":
    sys.exit(main())
