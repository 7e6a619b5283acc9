"""Calibration for ai-edge-quantizer by the observer that a recipe asks for."""

import json
from pathlib import Path
from typing import Any

from ai_edge_quantizer.calibrator import Calibrator
from ai_edge_quantizer.recipe_manager import RecipeManager
from ai_edge_quantizer.utils import qsv_utils

from driftscope._diff import File

__all__ = ["calibrate"]


def calibrate(model: File, recipe: File, data: Any) -> Any:
    """As `Quantizer(model, recipe).calibrate(data)`, for a recipe from `driftscope export --litert-recipe`."""
    entries, manager = json.loads(Path(recipe).read_text()), RecipeManager()
    manager.load_quantization_recipe(entries)
    is_min_max = entries[0].get("driftscope_observer") == "min-max"
    update = qsv_utils.min_max_update if is_min_max else qsv_utils.moving_average_update
    calibrator = Calibrator(Path(model).read_bytes(), qsv_update_func=update)
    calibrator.calibrate(data, manager)
    return calibrator.get_model_qsvs()
