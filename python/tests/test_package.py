"""The Python package on the fixtures. DRIFTSCOPE names the binary, unless the package is installed."""

import math
from pathlib import Path

import driftscope
import pytest

MODELS = Path(__file__).parents[2] / "fixtures/models"


def test_a_report_is_objects_and_fails_a_test_with_its_finding():
    report = driftscope.diff(MODELS / "llama-outlier.pt2", targets="float:fp16")
    (error,) = report.errors
    assert (error.kind, error.fix.verified) == ("overflow", True)
    assert error.fix.sqnr_db_after > 45
    assert -math.inf in [row.sqnr_db for row in report.comparisons[0].tensors]
    with pytest.raises(AssertionError, match="float16 ends at 65504"):
        report.assert_ok()
    assert report._repr_html_().startswith("<iframe sandbox")
    assert "<script" not in report._repr_html_()


def test_a_healthy_model_passes_and_a_bad_call_says_why():
    report = driftscope.diff(MODELS / "cnn.pt2", targets=["tosa:8a8w"], inputs=MODELS / "cnn-samples")
    report.assert_ok()
    assert [each.candidate for each in report.comparisons] == ["decomposed", "fakequant:8a8w", "tosa:8a8w"]
    with pytest.raises(driftscope.DriftscopeError, match="did you mean"):
        driftscope.diff(MODELS / "cnn.pt2", targets="htq:8a8w")


def test_a_module_is_exported_and_tensors_are_samples():
    torch = pytest.importorskip("torch")
    model, x = torch.nn.Linear(4, 4), torch.randn(8, 4)
    program = torch.export.export(model, (x,))
    report = driftscope.diff(model, program, example_inputs=(x,), inputs=[x, (2 * x,), {"input": x}])
    assert (report.json["samples"], report.comparisons[0].outputs[0].sqnr_db) == (3, math.inf)


def test_what_a_flow_cannot_express_names_its_rule(tmp_path):
    arm = pytest.importorskip("driftscope.arm")
    import torch
    from executorch.backends.arm.tosa.compile_spec import TosaCompileSpec
    from torchao.quantization.pt2e.quantize_pt2e import prepare_pt2e

    program, recipe = torch.export.load(MODELS / "cnn.pt2"), tmp_path / "recipe.toml"
    recipe.write_text('version = 1\n[[rule]]\nobserver = "min-max"\n[[rule]]\nmodule = "head"\nblock_size = 16\n')
    with pytest.raises(driftscope.DriftscopeError, match="rule 2: Arm's quantizer can have weight scales by tensor"):
        prepare_pt2e(
            program.module(check_guards=False),
            arm.quantizer(recipe, program, "tosa:8a8w", TosaCompileSpec("TOSA-1.0+INT")),
        )
