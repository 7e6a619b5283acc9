"""Runs an ONNX file on Qualcomm's simulator through ONNX Runtime's public API: simulate.py JOB.json

Each sample's folder has its inputs, and gets `output_N.npy` from the model as it is. If there are taps it also gets
`tap_N.npy`, and `tapped_output_N.npy` from the model that exposes them.
"""

import json
import sys
from pathlib import Path
from typing import Any

NOT_INSTALLED = 3

try:
    import numpy as np
    import onnxruntime
    import onnxruntime_qnn
except ImportError:
    sys.exit(NOT_INSTALLED)


def field(number: int, payload: bytes) -> bytes:
    """A protocol buffer's field that has a length."""
    length, encoded = len(payload), bytearray([number << 3 | 2])
    while length > 127:
        encoded.append(length & 127 | 128)
        length >>= 7
    return bytes([*encoded, length]) + payload


def session(job: dict[str, Any], taps: list[str]) -> Any:
    model, options = Path(job["model"]), onnxruntime.SessionOptions()
    options.log_severity_level = 2
    options.add_session_config_entry("session.disable_cpu_ep_fallback", str(int(not job["allows_cpu"])))
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(model.parent))
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == onnxruntime_qnn.EP_NAME]
    settings = {"soc_model": str(job["soc_model"]), "offload_graph_io_quantization": "0"}
    options.add_provider_for_devices(devices, settings | {"backend_path": onnxruntime_qnn.get_qnn_htp_path()})
    # Messages that follow each other merge, so this adds to `model.graph.output` without the onnx package.
    outputs = field(7, b"".join(field(12, field(1, name.encode())) for name in taps))
    return onnxruntime.InferenceSession(model.read_bytes() + outputs, options, enable_fallback=False)


def run(job: dict[str, Any], taps: list[str], files: list[str]) -> None:
    runner = session(job, taps)
    for folder in map(Path, job["samples"]):
        feed = {name: np.load(folder / f"input_{at}.npy") for at, name in enumerate(job["inputs"])}
        for file, tensor in zip(files, runner.run(None, feed), strict=True):
            np.save(folder / file, tensor)


def main() -> None:
    job = json.loads(Path(sys.argv[1]).read_text(encoding="utf-8"))
    onnxruntime.register_execution_provider_library(onnxruntime_qnn.EP_NAME, onnxruntime_qnn.get_library_path())
    outputs = [f"output_{at}.npy" for at in range(job["outputs"])]
    run(job, [], outputs)
    if job["taps"]:
        taps = [f"tap_{at}.npy" for at in range(len(job["taps"]))]
        run(job, job["taps"], [f"tapped_{file}" for file in outputs] + taps)


if __name__ == "__main__":
    main()
