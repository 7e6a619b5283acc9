"""Makes the changes of a recipe that leave a model's float function as it is."""

import copy

from torch.export import ExportedProgram
from torch.fx import GraphModule

from driftscope._amend import amend, check_same
from driftscope._diff import File
from driftscope._recipe import Recipe

__all__ = ["transformed"]


def transformed(recipe: File, program: ExportedProgram, target: str) -> GraphModule:
    """`program.module()` with the recipe's transforms, checked against the program on its example inputs.

    Bias corrections are left out, since they are for quantized weights.
    """
    resolved, model = Recipe(recipe, program, target), copy.deepcopy(program).module()
    resolved.mark(model)
    amend(resolved, model)
    check_same(resolved, program.module(), model)
    return model
