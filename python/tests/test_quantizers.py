"""Recipes in ExecuTorch's real quantizers, against what the command predicts."""

import os
from pathlib import Path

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
    if target.startswith("xnnpack"):
        import driftscope.xnnpack

        return driftscope.xnnpack.quantizer(recipe, program, target)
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


def exported(model, x):
    import torch

    return torch.export.export(model.eval(), (x,))


def real_and_predicted_db(model, x, target, rules, tmp_path):
    import torch
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    (recipe := tmp_path / "recipe.toml").write_text(rules)
    with torch.no_grad():
        report = driftscope.diff(exported(model, x), targets=target, inputs=[x], recipe=recipe, diagnose=False)
        expected, program = model(x), exported(model, x)
        observed = prepare_pt2e(program.module(check_guards=False), quantizer(target, recipe, program))
        observed(x)
        noise = (expected - convert_pt2e(observed)(x)).square().sum()
    return float(10 * torch.log10(expected.square().sum() / noise)), report.comparisons[-2].outputs[0].sqnr_db


def computing(function, **parts):
    from torch import nn

    model = type("Model", (nn.Module,), {"forward": function})()
    for name, part in parts.items():
        setattr(model, name, part)
    return model


def assert_mended(model, x, target, rules, tmp_path, start=""):
    plain, _ = real_and_predicted_db(model, x, target, start, tmp_path)
    real, predicted = real_and_predicted_db(model, x, target, start + rules, tmp_path)
    assert real > plain + 10
    assert real == pytest.approx(predicted, abs=2)


def test_a_mask_that_is_an_integer_is_replaced(tmp_path):
    import torch

    torch.manual_seed(0)
    hidden = torch.nn.Buffer(torch.ones(8, 8).triu(1).bool())
    model = computing(
        lambda own, x: (x + torch.zeros_like(x).masked_fill(own.hidden, -50000)).softmax(-1), hidden=hidden
    )
    assert_mended(
        model, torch.randn(4, 8, 8), "htp:16a8w", '[[rule]]\nop = "masked_fill"\nmask_value = -20\n', tmp_path
    )


def test_a_concatenation_gets_16_bits_in_arms_quantizer(tmp_path):
    import torch

    torch.manual_seed(0)
    model = computing(
        lambda own, x: (torch.cat([own.layer(x), own.large], -1) * own.weights).sum(-1),
        layer=torch.nn.Linear(8, 8),
        large=torch.nn.Buffer(torch.full((16, 1), 60.0)),
        weights=torch.nn.Buffer(torch.tensor([1.0] * 8 + [0.0])),
    )
    rules = '[[rule]]\nnode = ["cat", "mul", "b_large", "b_weights"]\nactivation_bits = 16\n'
    assert_mended(model, torch.randn(16, 8), "tosa:8a8w", rules, tmp_path)


def test_a_least_weight_scale_makes_room_for_the_bias(tmp_path):
    import torch

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3))
    model[0].weight.data[:4] *= 1e-7
    model[0].bias.data[:4] = 2
    assert_mended(model, torch.randn(1, 3, 8, 8), "htp:16a8w", "[[rule]]\nmin_weight_scale = 2e-5\n", tmp_path)


@pytest.mark.parametrize("target", ["tosa:8a8w", "htp:16a8w"])
def test_a_rule_without_effect_is_refused(target, tmp_path):
    import torch

    model, rules = torch.nn.Sequential(torch.nn.Linear(4, 4)), '[[rule]]\nop = "linear"\nmask_value = -20\n'
    with pytest.raises(driftscope.DriftscopeError, match="rule 1: `mask_value` has no effect"):
        real_and_predicted_db(model, torch.randn(2, 4), target, rules, tmp_path)


def test_rescaled_norms_survive_fp16_in_pytorch(tmp_path):
    import driftscope.transforms
    import torch

    torch.manual_seed(0)
    model = computing(
        lambda own, x: own.whole(x) + x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 50.0),
        whole=torch.nn.LayerNorm(16, eps=50.0),
    )
    x, recipe = 400 * torch.randn(4, 16), tmp_path / "recipe.toml"
    recipe.write_text("[[rule]]\nnorm_scale = 0.125\n")
    rescaled = driftscope.transforms.transformed(recipe, exported(model, x), "float:fp16")
    with torch.no_grad():
        expected = model(x)
        errors = [(own.half()(x.half()) - expected).abs().max() for own in (rescaled, model)]
    assert errors[0] < 0.01
    assert errors[1] > 1


TRANSFORMS = {
    "uneven": "smooth = true\nequalize = true\ncorrect_bias = true",
    "outlier": "mask_value = -20\nrotate = true\nsmooth = true\nequalize = true\nstream_scale = 0.5",
    "joined": "split_output = true",
}


@pytest.mark.parametrize("target", ["tosa:16a8w", "htp:8a8w"])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_give_in_the_real_quantizer_what_diff_predicts(name, target, tmp_path):
    import numpy as np
    import torch
    from safetensors.torch import save_file
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    torch.manual_seed(0)
    folder, recipe = Path(__file__).parents[2] / "fixtures/transforms" / name, tmp_path / "recipe.toml"
    model, samples = folder.with_suffix(".pt2"), [torch.from_numpy(np.load(own)) for own in sorted(folder.iterdir())]
    program, vectors = torch.export.load(model), {}
    for layer in (node for node in program.graph.nodes if node.name.startswith(("conv", "linear"))):
        inputs, results = (own.meta["val"].shape[1 if "conv" in layer.name else -1] for own in (layer.args[0], layer))
        for key, count, size in (("smooth", inputs, 1), ("equalize", results, 1), ("correct_bias", results, 0.002)):
            vectors[f"{layer.name}/{key}/{count}"] = size * (torch.rand(count) + 0.5)
    save_file(vectors, tmp_path / "vectors.safetensors")
    recipe.write_text(f"scales = 'vectors.safetensors'\n[[rule]]\nobserver = 'min-max'\n{TRANSFORMS[name]}\n")
    report = driftscope.diff(model, targets=target, inputs=folder, recipe=recipe, diagnose=False)
    with torch.no_grad():
        expected = torch.stack(list(map(torch.export.load(model).module(), samples)))
        observed = prepare_pt2e(program.module(check_guards=False), quantizer(target, recipe, program))
        for sample in samples:
            observed(sample)
        noise = (expected - torch.stack(list(map(convert_pt2e(observed), samples)))).square().sum()
    real = float(10 * torch.log10(expected.square().sum() / noise))
    assert real == pytest.approx(report.comparisons[-2].outputs[0].sqnr_db, abs=1)


@pytest.mark.parametrize(
    "rule", ["", 'module = "0"\nweight_bits = 4', 'module = "2"\nfloat = true', 'granularity = "tensor"']
)
def test_a_recipe_reaches_both_of_xnnpacks_flows(rule, tmp_path):
    import driftscope.xnnpack
    import torch
    from torch import nn
    from torchao.quantization import quantize_

    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 40), nn.Tanh()), torch.randn(32, 64)
    rules = "version = 1\n" + (rule and f"[[rule]]\n{rule}\n")
    real, predicted = real_and_predicted_db(model, x, "xnnpack:8a8w", rules, tmp_path)
    assert real == pytest.approx(predicted, abs=0.5)

    program, recipe, expected = exported(model, x), tmp_path / "recipe.toml", model(x).detach()
    if "tensor" in rule:
        with pytest.raises(driftscope.DriftscopeError, match="rule 1: XNNPACK can"):
            driftscope.xnnpack.torchao_config(recipe, program)
        return
    report = driftscope.diff(program, targets="xnnpack:8da4w", inputs=[x], recipe=recipe, diagnose=False)
    quantize_(model, driftscope.xnnpack.torchao_config(recipe, program), filter_fn=None)
    real = 10 * torch.log10(expected.square().sum() / (expected - model(x).detach()).square().sum())
    assert report.comparisons[-1].outputs[0].sqnr_db == pytest.approx(float(real), abs=0.5)


@pytest.mark.parametrize("observer", ["min-max", "moving-average"])
def test_ai_edge_quantizer_calibrates_by_the_recipes_observer(observer, tmp_path):
    pytest.importorskip("ai_edge_quantizer")
    import driftscope.litert
    import numpy as np
    from driftscope._command import run

    model, recipe, entries = Path(__file__).parents[2] / "fixtures/mobile/float.tflite", tmp_path / "r", tmp_path / "j"
    recipe.write_text(f'version = 1\n[[rule]]\nobserver = "{observer}"\n')
    run("export", model, "--target=litert:8a8w", f"--recipe={recipe}", f"--litert-recipe={entries}")
    x = np.load(next((model.parent / "samples").iterdir()))
    ranges = driftscope.litert.calibrate(model, entries, {"serving_default": [{"args_0": x}, {"args_0": 3 * x}]})
    share = ranges["serving_default_args_0"]["max"].item() / x.max()
    assert share == pytest.approx(3 if observer == "min-max" else 1.1)
