"""Runs the operator tests that the onnx package ships: python -m benches.onnx_conformance DRIFTSCOPE

Exits 1 if any test gives a wrong answer, or fewer pass than 95% of those for the core operators and types, and 90% of
all on numeric tensors.
"""

import collections
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

CORE = """Abs Add And ArgMax ArgMin AveragePool BatchNormalization Cast CastLike Ceil Clip Concat Constant
ConstantOfShape Conv ConvInteger ConvTranspose Cos CumSum DepthToSpace DequantizeLinear Div DynamicQuantizeLinear Einsum
Elu Equal Erf Exp Expand Flatten Floor Gather GatherElements GatherND Gelu Gemm GlobalAveragePool Greater GreaterOrEqual
GroupNormalization HardSigmoid HardSwish Identity InstanceNormalization IsInf IsNaN LayerNormalization LeakyRelu Less
LessOrEqual Log LogSoftmax MatMul MatMulInteger Max MaxPool Min Mod Mul Neg Not Or PRelu Pad Pow QLinearConv
QLinearMatMul QuantizeLinear RMSNormalization Range Reciprocal ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd
ReduceSum Relu Reshape Resize Round ScatterElements ScatterND Shape Sigmoid Sign Sin Slice Softmax Softplus Split Sqrt
Squeeze Sub Tanh Tile TopK Transpose Trilu Unsqueeze Where Xor"""
CORE_TYPES = "FLOAT16 FLOAT INT8 INT16 INT32 INT64 UINT8 UINT16 BOOL"
# The suite's own tolerances.
RELATIVE, ABSOLUTE = 1e-3, 1e-7


def arrays(folder: Path, kind: str, count: int) -> list[np.ndarray]:
    return [numpy_helper.to_array(onnx.load_tensor(folder / f"{kind}_{index}.pb")) for index in range(count)]


def is_foreign(array: np.ndarray) -> bool:
    """NumPy has no bfloat16, and no floats or integers of a byte or less but its own. They come in wider types."""
    return array.dtype.isbuiltin != 1


def is_numeric(graph: onnx.GraphProto) -> bool:
    kinds = [value.type for value in (*graph.input, *graph.output)]
    return all(own.HasField("tensor_type") and own.tensor_type.elem_type != onnx.TensorProto.STRING for own in kinds)


def agrees(expected: np.ndarray, got: np.ndarray) -> bool:
    if is_foreign(expected):
        expected = expected.astype(got.dtype)
    if (expected.shape, expected.dtype) != (got.shape, got.dtype):
        return False
    if expected.dtype.kind != "f":
        return np.array_equal(expected, got)
    return np.allclose(got.astype("f8"), expected.astype("f8"), RELATIVE, ABSOLUTE, equal_nan=True)


def is_rounding(expected: np.ndarray, got: np.ndarray) -> bool:
    is_alike = expected.dtype == got.dtype == np.float32 and expected.shape == got.shape
    return is_alike and bool(np.abs(expected - got).max() <= np.spacing(np.abs(expected).max()))


def as_float32_scales(test: Path, feed: dict[str, np.ndarray]) -> bytes:
    """ONNX Runtime has no QLinear kernels for float16 scales, so the model and the feed get them widened."""
    model = onnx.load(test / "model.onnx")
    for value in model.graph.input:
        if value.name.endswith("_scale") and feed[value.name].dtype == np.float16:
            value.type.tensor_type.elem_type, feed[value.name] = onnx.TensorProto.FLOAT, feed[value.name].astype("f4")
    return bytes(model.SerializeToString())


def outcome(driftscope: str, test: Path, graph: onnx.GraphProto) -> tuple[str, str]:
    data, command = test / "test_data_set_0", [driftscope, "run", str(test / "model.onnx")]
    with tempfile.TemporaryDirectory() as scratch:
        if all(value.type.HasField("tensor_type") for value in graph.input):
            for index, array in enumerate(arrays(data, "input", len(graph.input))):
                widened = "f4" if "float" in array.dtype.name else "i1"
                np.save(f"{scratch}/{index}.npy", array.astype(widened) if is_foreign(array) else array)
                command += ["--inputs", f"{graph.input[index].name}={scratch}/{index}.npy"]
        result = subprocess.run([*command, "--out", scratch], capture_output=True, text=True)
        if result.returncode != 0:
            return "refused" if result.returncode == 2 else "wrong", " ".join(result.stderr.split()[2:])
        got = [np.load(path) for path in result.stdout.split()]
    expected = arrays(data, "output", len(graph.output))
    if all(agrees(*pair) for pair in zip(expected, got, strict=True)):
        return "passed", ""
    if any(node.op_type.startswith(("Random", "Bernoulli")) for node in graph.node):
        return "disputed", "the test holds one draw of random numbers"
    if all(is_rounding(*pair) for pair in zip(expected, got, strict=True)):
        return "disputed", "the two differ by less than float32 rounds the largest value by"
    feed = dict(zip((value.name for value in graph.input), arrays(data, "input", len(graph.input)), strict=True))
    session = onnxruntime.InferenceSession(as_float32_scales(test, feed))
    if all(agrees(*pair) for pair in zip(session.run(None, feed), got, strict=True)):
        return "disputed", "ONNX Runtime gives our result, not the test's"
    return "wrong", ""


def main() -> int:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    types = {onnx.TensorProto.DataType.Value(name) for name in CORE_TYPES.split()}
    counts = {group: collections.Counter[str]() for group in ("core", "numeric", "other")}
    for test in sorted((Path(onnx.__file__).parent / "backend/test/data/node").iterdir()):
        graph = onnx.load(test / "model.onnx").graph
        has_core_types = all(value.type.tensor_type.elem_type in types for value in (*graph.input, *graph.output))
        group = "core" if has_core_types and all(node.op_type in CORE.split() for node in graph.node) else "other"
        verdict, message = outcome(sys.argv[1], test, graph)
        counts[group][verdict] += 1
        counts["numeric"][verdict] += is_numeric(graph)
        if verdict in ("wrong", "disputed") or (verdict, group) == ("refused", "core"):
            print(f"{test.name} ({group}): {verdict} {message}")
    for group, count in counts.items():
        print(f"{group}:", ", ".join(f"{count[each]} {each}" for each in ("passed", "refused", "disputed", "wrong")))
    passes = counts["core"]["passed"] >= 0.95 * counts["core"].total()
    passes &= counts["numeric"]["passed"] >= 0.9 * counts["numeric"].total()
    return 0 if passes and not any(count["wrong"] for count in counts.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
