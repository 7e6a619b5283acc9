"""Exports one workload, or converts it if NAME ends in onnx or pte: python -m benches.workloads NAME OUT_DIR"""

import sys
from pathlib import Path

from benches.workloads import (
    conversion,
    mobilenetv2,
    mobilenetv3,
    pretrained,
    resnet18,
    small_transformers,
    smollm2,
    stacks,
)

EXPORTERS = {
    "mobilenetv2": mobilenetv2.export,
    "mobilenetv3": mobilenetv3.export,
    "resnet18": resnet18.export,
    "smollm2": smollm2.export,
    "small": small_transformers.export,
    "stacks": stacks.export,
}

if len(sys.argv) != 3:
    sys.exit(__doc__)
name, out = sys.argv[1], Path(sys.argv[2]).resolve()
if name in EXPORTERS:
    EXPORTERS[name](out)
elif name.endswith(("onnx", "pte")):
    conversion.export(name, out)
else:
    pretrained.export(name, out)
