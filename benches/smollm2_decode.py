"""`decode` on SmolLM2: python -m benches.smollm2_decode DRIFTSCOPE DATA_DIR

Exits 1 unless the healthy export passes at 80 dB in twice the time of PyTorch's cached steps and whole pass, a layer
whose cache is not written is named, and on htp:16a4w for the SA8295 the weights are blamed and the 16-bit matmuls
refused.
"""

import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from benches.workloads import exported
from fixtures.saving import save_program

BROKEN_LAYER = 17
PROMPT = "What is the capital of France, and what is it known for?"


def unwritten(folder: Path) -> Path:
    """The decode graph with one layer's writes made to a copy of its cache."""
    if not (path := folder / "decode-unwritten.pt2").exists():
        program = torch.export.load(folder / "decode.pt2")
        writes = [node for node in program.graph.nodes if node.target == torch.ops.aten.index_copy_.default]
        for node in writes[2 * BROKEN_LAYER : 2 * BROKEN_LAYER + 2]:
            node.target = torch.ops.aten.index_copy.default
        save_program(program, path, compress=False)
    return path


def decoded(driftscope: str, graph: Path, *arguments: str) -> tuple[float, float, list[dict[str, Any]]]:
    """The seconds, the last comparison's logits in dB, and the errors."""
    start, reference = time.perf_counter(), graph.with_name("exported.pt2")
    command = [driftscope, "decode", f"--decode={graph}", f"--reference={reference}", *arguments, "--json=-"]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)
    seconds, db = time.perf_counter() - start, float(report["comparisons"][-1]["outputs"][0]["sqnr_db"])
    errors = [each for each in report["findings"] if each["severity"] == "error"]
    first = f"{errors[0]['kind']} in {errors[0]['module']}" if errors else "no error"
    print(f"{graph.name} {report['comparisons'][-1]['candidate']}: {db:.1f} dB, {seconds:.0f} s, {first}", flush=True)
    return seconds, db, errors


@torch.no_grad()
def seconds_in_pytorch(tokens: torch.Tensor) -> float:
    """A cached step for each token, and all of them in one pass. The model is loaded and warm."""
    model: Any = transformers.AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").float()
    model(tokens[:, :4])
    start, steps = time.perf_counter(), tokens.shape[1] - 1
    model.generate(tokens[:, :1], max_new_tokens=steps, min_new_tokens=steps, do_sample=False)
    model(tokens, use_cache=False)
    return time.perf_counter() - start


def main() -> int:
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    driftscope, folder = sys.argv[1], exported("smollm2", Path(sys.argv[2]))
    tokens = f"--tokens={folder / 'tokens.npy'}"
    seconds, db, errors = decoded(driftscope, folder / "decode.pt2", tokens, "--prompt-len=1")
    peer = seconds_in_pytorch(torch.from_numpy(np.load(folder / "tokens.npy")).view(1, -1))
    print(f"{seconds / peer:.2f} times as long as PyTorch's {peer:.1f} s", flush=True)
    met = [seconds <= 2 * peer and db >= 80 and not errors]
    errors = decoded(driftscope, unwritten(folder), tokens)[2]
    met.append([(each["kind"], each["evidence"].get("layers")) for each in errors] == [("kv-stale", [BROKEN_LAYER])])
    text = [f"--prompt={PROMPT}", "--chat", f"--tokenizer={folder / 'tokenizer.json'}"]
    errors = decoded(driftscope, folder / "decode.pt2", *text, "--target=htp:16a4w", "--soc=SA8295")[2]
    kinds = [each["kind"] for each in errors]
    met.append(kinds[:1] == ["weight-precision"] and "unsupported" in kinds)
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
