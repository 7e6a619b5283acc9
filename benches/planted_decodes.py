"""Every fault in every convention, from graphs and from dumps: python -m benches.planted_decodes DRIFTSCOPE DIR [SEED]

Exits 1 if a healthy case has an error, or fewer than 97% of the faults are named first with their layer.
"""

import json
import subprocess
import sys
import zipfile
from pathlib import Path
from typing import Any

import torch

from fixtures import decoders, families

LEAST_SHARE = 0.97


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
    converted = [own for own in decoders.cases(["onnx", "pte"]) if own.fault in ("", "stale", "reshaped")]
    own_models = [*decoders.cases(["pt2", "everything", "outputs", "logits"]), *converted]
    groups: list[tuple[str, Any, list[Any]]] = [
        ("families", families.make, list(families.cases())),
        ("conventions", decoders.make, own_models),
    ]
    met = []
    for title, make, cases in groups:
        is_right: dict[bool, list[bool]] = {False: [], True: []}
        for case in cases:
            folder = Path(sys.argv[2]) / f"decodes-{seed}/{case.name}"
            if not folder.exists():
                with torch.no_grad():
                    make(case, seed, folder)
            if wrong := verdict(driftscope, folder):
                print(f"{folder.name}: {wrong}", flush=True)
            is_right[bool(case.fault)].append(not wrong)
        healthy, faulty = is_right[False], is_right[True]
        print(f"{title}: {sum(faulty)} of {len(faulty)} faults named, {sum(healthy)} of {len(healthy)} healthy pass")
        met.append(all(healthy) and sum(faulty) >= LEAST_SHARE * len(faulty))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
