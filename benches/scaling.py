"""How time and memory grow with weights, samples and nodes: python -m benches.scaling DRIFTSCOPE DATA_DIR [WORD]

With WORD, only the rows that have it are run. Exits 1 if time or memory grow faster than a row allows.
"""

import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from benches.workloads import exported
from benches.workloads.synthetic import heads, llama

# What the noise of one measurement may add to a ratio.
SLACK = 1.25
# How many times as long ten times the nodes may take.
TENFOLD_NODES = 15
DEFAULT_MEMORY_MB = 320 * 1.048576
# A shared machine's speed drifts, so the two sizes take turns, and each figure is the median of its rounds.
ROUNDS = 3

Command = list[str | Path]


@dataclass
class Row:
    name: str
    command: Callable[[int], Command]
    sizes: tuple[int, int]
    most_times_as_long: float
    # From the smaller size's megabytes and the larger one's command.
    most_megabytes: Callable[[float, Command], float] | None = None


def cost(driftscope: str, arguments: Command) -> tuple[float, float]:
    """Seconds, and the peak megabytes that are not mapped from a file."""
    start, peak = time.perf_counter(), 0
    with subprocess.Popen([driftscope, *arguments], stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak = max(
                [peak, *map(int, re.findall(r"RssAnon:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()))]
            )
            time.sleep(0.005)
    assert process.returncode in (0, 1)
    return time.perf_counter() - start, peak / 1000


def rows(driftscope: str, data: Path, out: Path) -> list[Row]:
    def large(layers: int) -> Command:
        return ["diff", llama(data, layers, 2048, torch.bfloat16), "--target=htp:16a8w", "--no-diagnose"]

    def photos(copies: int) -> Command:
        resnet = exported("resnet18", data)
        samples = [f"--inputs={resnet}/samples"] * copies
        return ["diff", resnet / "exported.pt2", "--target=tosa:8a8w", "--no-diagnose", *samples]

    def two_files(layers: int) -> Command:
        return ["diff", *[llama(data, layers, 64, tokens=512)] * 2]

    def diagnosis(layers: int) -> Command:
        return ["diff", llama(data, layers, 64), "--target=tosa:8a8w"]

    def comparison_and_budget(_: float, command: Command) -> float:
        return cost(driftscope, [*command, "--no-diagnose"])[1] + DEFAULT_MEMORY_MB

    def two_heads(verb: str) -> Callable[[int], Command]:
        return lambda count: [verb, heads(data, count) / "right.pt2", heads(data, count) / "wrong.pt2"]

    def tuned_heads(count: int) -> Command:
        folder, goal = heads(data, count), ["--target=htp:16a4w", "--max-weight-bits=6", f"--out={out}/r.toml"]
        return ["tune", folder / "right.pt2", f"--calibrate={folder}/samples", *goal]

    return [
        Row("0.34 to 1.31 billion bf16 weights, `htp:16a8w`", large, (4, 23), SLACK * 3.87, lambda *_: 3000),
        Row("8 to 80 samples, ResNet-18", photos, (1, 10), SLACK * 10, lambda least, _: SLACK * least),
        # Ten times the tensors are never alive together, so only the graphs and the report may grow.
        Row("4 to 40 layers on 512 tokens, two files", two_files, (4, 40), TENFOLD_NODES, lambda least, _: 2 * least),
        # Four layers have one cause of damage and need no search, so diagnosis is timed on models that both need it.
        Row("40 to 400 layers, diagnosis", diagnosis, (40, 400), TENFOLD_NODES, comparison_and_budget),
        Row("100 to 1,000 heads, `diff A B`", two_heads("diff"), (100, 1000), TENFOLD_NODES),
        Row("100 to 1,000 heads, `bisect`", two_heads("bisect"), (100, 1000), TENFOLD_NODES),
        Row("100 to 1,000 heads, `tune`", tuned_heads, (100, 1000), TENFOLD_NODES),
    ]


def main() -> int:
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    driftscope, data, word, met = sys.argv[1], Path(sys.argv[2]), "".join(sys.argv[3:]), []
    print("| growth | seconds | times as long | bound | anonymous MB | bound |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as out:
        for row in (row for row in rows(driftscope, data, Path(out)) if word in row.name):
            small, large = map(row.command, row.sizes)
            rounds = [(*cost(driftscope, small), *cost(driftscope, large)) for _ in range(ROUNDS)]
            short, least, long, most = map(statistics.median, zip(*rounds, strict=True))
            allowed = row.most_megabytes(least, large) if row.most_megabytes else None
            times = f"{short:.2g} to {long:.3g} | {long / short:.1f} | {row.most_times_as_long:.3g}"
            bound = f"{allowed:.0f}" if allowed else ""
            print(f"| {row.name} | {times} | {least:.0f} to {most:.0f} | {bound} |", flush=True)
            met += [long / short <= row.most_times_as_long, most <= (allowed or most)]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
