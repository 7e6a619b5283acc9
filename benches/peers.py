"""Does one job with the tool that a user would pick today: python -m benches.peers JOB DATA_DIR

The last line printed is the job's seconds, without Python's imports. Each job imports only what it needs, since the
process's memory is measured too.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np


def timed(job: Callable[[], object], repeats: int = 1) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        job()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def photos(data: Path) -> list[np.ndarray]:
    return [np.load(path) for path in sorted((data / "resnet18/samples").glob("*.npy"))]


def torch_resnet18(data: Path) -> float:
    """One warm fp32 inference."""
    import torch

    module, x = torch.export.load(data / "resnet18/exported.pt2").module(), torch.from_numpy(photos(data)[0])
    with torch.no_grad():
        return timed(lambda: module(x), 15)


def torch_smollm2(data: Path) -> float:
    """One warm fp32 pass over 128 tokens."""
    import torch

    module = torch.export.load(data / "smollm2/exported.pt2").module()
    ids = torch.from_numpy(np.load(data / "smollm2/tokens.npy"))[None]
    with torch.no_grad():
        return timed(lambda: module(ids), 7)


def ort_pass(data: Path, workload: str) -> float:
    """One warm fp32 inference, with every fusion on."""
    import onnxruntime

    session, feed = onnxruntime.InferenceSession(data / workload / "float.onnx"), {"x": photos(data)[0]}
    return timed(lambda: session.run(None, feed), 15)


def ort_resnet18(data: Path) -> float:
    return ort_pass(data, "resnet18")


def ort_mobilenetv2(data: Path) -> float:
    return ort_pass(data, "mobilenetv2")


def both_runs(data: Path) -> float:
    """The least that comparing two files can cost: a run of each by the binary that DRIFTSCOPE names."""

    def job() -> None:
        for model in ("exported.pt2", "model.onnx"):
            with tempfile.TemporaryDirectory() as out:
                command = [os.environ["DRIFTSCOPE"], "run", model, "--inputs=inputs.safetensors", f"--out={out}"]
                subprocess.run(command, cwd=data / "smollm2", check=True, capture_output=True)

    return timed(job, 3)


def ort_debug(data: Path) -> float:
    """qdq_loss_debug: per-tensor SQNR of 8a8w.onnx against float.onnx on eight photographs."""
    from onnxruntime.quantization import qdq_loss_debug as debug

    def job() -> None:
        with tempfile.TemporaryDirectory() as scratch:
            tensors = {}
            for name in ("float", "8a8w"):
                tapped = f"{scratch}/{name}.onnx"
                debug.modify_model_output_intermediate_tensors(data / f"resnet18/{name}.onnx", tapped)
                tensors[name] = debug.collect_activations(tapped, ({"x": x} for x in photos(data)))
            rows = debug.compute_activation_error(debug.create_activation_matching(tensors["8a8w"], tensors["float"]))
            assert rows

    return timed(job)


def pt2e_debug(data: Path) -> float:
    """PT2E: quantize to 16a8w on eight samples, then the numeric debugger on one."""
    import copy

    import torch
    from executorch.backends.arm.quantizer import TOSAQuantizer, get_symmetric_a16w8_quantization_config
    from executorch.backends.arm.tosa.compile_spec import TosaCompileSpec
    from safetensors.torch import load_file
    from torchao.quantization import pt2e
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    def job() -> None:
        baseline = torch.export.load(data / "smollm2/exported.pt2").module(check_guards=False)
        quantizer = TOSAQuantizer(TosaCompileSpec("TOSA-1.0+INT+int16"))
        quantizer.set_global(get_symmetric_a16w8_quantization_config())
        observed = prepare_pt2e(copy.deepcopy(baseline), quantizer)
        for path in sorted((data / "smollm2/calibration").iterdir()):
            observed(load_file(path)["input_ids"])
        ids = load_file(data / "smollm2/inputs.safetensors")["input_ids"]
        logs = []
        for module in (baseline, convert_pt2e(observed)):
            logged = pt2e.prepare_for_propagation_comparison(module)
            logits = logged(ids)
            logs.append((pt2e.extract_results_from_loggers(logged), logits))
        rows = pt2e.compare_results(logs[0][0], logs[1][0])
        error = (logs[0][1] - logs[1][1]).double().square().sum()
        print(len(rows), "rows; logits at", float(10 * torch.log10(logs[0][1].double().square().sum() / error)), "dB")

    with torch.no_grad():
        return timed(job)


def tosa_reference(data: Path) -> float:
    """Arm's TOSA reference model on int8.tosa, one image, as a whole process."""
    import tosa_tools

    binary = Path(tosa_tools.__path__[0]) / "bin/tosa_reference_model"
    return timed(lambda: subprocess.run([binary, "--test_desc", data / "resnet18/desc.json"], check=True), 3)


def htp_session(model: Path, soc_model: int = 57) -> Any:
    """A session on Qualcomm's x86 simulator, with no fallback to the CPU. 57 is SM8650."""
    import onnxruntime
    import onnxruntime_qnn as qnn

    onnxruntime.register_execution_provider_library(qnn.EP_NAME, qnn.get_library_path())
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    options.add_provider_for_devices(
        [device for device in onnxruntime.get_ep_devices() if device.ep_name == qnn.EP_NAME],
        {"backend_path": qnn.get_qnn_htp_path(), "soc_model": str(soc_model), "offload_graph_io_quantization": "0"},
    )
    return onnxruntime.InferenceSession(model, options, enable_fallback=False)


def htp_simulator(data: Path) -> float:
    """Qualcomm's simulator on 16a8w.onnx: prepare, and one image."""

    def job() -> None:
        htp_session(data / "resnet18/16a8w.onnx").run(None, {"x": photos(data)[0]})

    return timed(job)


if __name__ == "__main__":
    print(globals()[sys.argv[1]](Path(sys.argv[2]).resolve()))
