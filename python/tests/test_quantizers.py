"""Recipes in ExecuTorch's real quantizers, against what the command predicts."""

import os

import driftscope
import pytest

# Keeps ExecuTorch's Qualcomm back end from downloading an SDK.
os.environ.setdefault("QNN_SDK_ROOT", "")
pytest.importorskip("executorch")

RECIPES = {
    "plain": "",
    "coarse": '[[rule]]\nmodule = "0"\nweight_bits = 4\nactivation_bits = 16\n',
    "clipped": '[[rule]]\nmodule = "1"\nencoding = { min = -0.4, max = 0.8 }\n',
    "observed": '[[rule]]\nmodule = "1"\npercentile = 90\n',
}


def quantizer(target, recipe, program):
    if target.startswith("htp"):
        import driftscope.qualcomm

        return driftscope.qualcomm.quantizer(recipe, program, target)
    import driftscope.arm
    from executorch.backends.arm.tosa.compile_spec import TosaCompileSpec

    return driftscope.arm.quantizer(recipe, program, target, TosaCompileSpec("TOSA-1.0+INT+int16"))


@pytest.mark.parametrize("target", ["tosa:8a8w", "htp:16a8w"])
def test_a_recipe_gives_in_the_real_quantizer_what_diff_predicts(target, tmp_path):
    import torch
    from torch import nn
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 16, 3), nn.Hardswish(), nn.MaxPool2d(2), nn.Flatten(2), nn.Linear(49, 32), nn.LayerNorm(32)]
    model, samples = nn.Sequential(*layers).eval(), [torch.randn(2, 3, 16, 16) * spread for spread in (1.5, 1, 1.2)]
    program, recipe, real = torch.export.export(model, (samples[0],)), tmp_path / "recipe.toml", {}
    for name, rules in RECIPES.items():
        recipe.write_text(f"version = 1\n{rules}")
        with torch.no_grad():
            observed = prepare_pt2e(program.module(check_guards=False), quantizer(target, recipe, program))
            for sample in samples:
                observed(sample)
            expected = torch.stack(list(map(model, samples)))
            got = torch.stack(list(map(convert_pt2e(observed), samples)))
            program = torch.export.export(model, (samples[0],))
        real[name] = float(10 * torch.log10(expected.square().sum() / (expected - got).square().sum()))
        report = driftscope.diff(program, targets=target, inputs=samples, recipe=recipe, diagnose=False)
        assert report.comparisons[-2].outputs[0].sqnr_db == pytest.approx(real[name], abs=0.5), name
    plain = real.pop("plain")
    assert plain > 25
    assert all(changed < plain - 3 for changed in real.values()), real
