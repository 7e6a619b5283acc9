"""What the PT2E quantizers of both vendors have in common."""

import dataclasses
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torchao.quantization import pt2e
from torchao.quantization.pt2e.quantizer import QuantizationSpec, Quantizer, SharedQuantizationSpec

from driftscope._amend import amend, check_same, correct_biases
from driftscope._effects import ANNOTATION, LAYERS, check_effects, operand_specs, operator
from driftscope._recipe import Recipe, Settings

DROPPED_BITS = 18


class PercentileObserver(pt2e.MinMaxObserver):
    """Counts values by their top bits, as driftscope does, so that an outlier costs no resolution."""

    def __init__(self, percentile: float, **options: Any) -> None:
        super().__init__(**options)
        self.percentile, self.counts = percentile, torch.zeros(1 << (32 - DROPPED_BITS), dtype=torch.int64)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if (finite := x.detach().float()[x.isfinite()]).numel():
            bits = finite.view(torch.int32)
            keys = (bits ^ ((bits >> 31) & 0x7FFFFFFF)) >> DROPPED_BITS
            self.counts += torch.bincount(keys + len(self.counts) // 2, minlength=len(self.counts))
            super().forward(finite)
        return x

    def calculate_qparams(self) -> tuple[torch.Tensor, torch.Tensor]:
        spare, half = float(self.counts.sum()) * (1 - self.percentile / 100), len(self.counts) // 2
        first, last = (int((each.cumsum(0) > spare).int().argmax()) for each in (self.counts, self.counts.flip(0)))
        keys = torch.tensor([(first - half) << DROPPED_BITS, ((half - last) << DROPPED_BITS) - 1], dtype=torch.int32)
        low, high = (keys ^ ((keys >> 31) & 0x7FFFFFFF)).view(torch.float32)
        return self._calculate_qparams(torch.fmax(low, self.min_val), torch.fmin(high, self.max_val))


OBSERVERS = {
    "min-max": pt2e.MinMaxObserver,
    "moving-average": pt2e.MovingAverageMinMaxObserver,
    "histogram": pt2e.HistogramObserver,
}


def with_range(spec: QuantizationSpec, low: torch.Tensor, high: torch.Tensor) -> QuantizationSpec:
    """The spec's observer sees the tensor for its shape, and then keeps this range."""
    given = spec.observer_or_fake_quant_ctr.p

    def forward(observer: Any, x: torch.Tensor) -> torch.Tensor:
        given.func.forward(observer, x)
        # Copies, because the observer updates its ends in place.
        observer.min_val = low.reshape(observer.min_val.shape).clone()
        observer.max_val = high.reshape(observer.max_val.shape).clone()
        return x

    fixed: Any = type(given.func.__name__, (given.func,), {"forward": forward})
    return dataclasses.replace(spec, observer_or_fake_quant_ctr=fixed.with_args(**given.keywords))


def observed(spec: QuantizationSpec, settings: Settings) -> QuantizationSpec:
    """With the recipe's observer or fixed encoding, and the vendor's least scale."""
    eps = spec.observer_or_fake_quant_ctr.p.keywords.get("eps", 2**-23)
    if fixed := settings["encoding"]:
        codes = (spec.quant_min, spec.quant_max)
        ends = (
            (fixed["min"], fixed["max"])
            if "min" in fixed
            else [(code - fixed["zero_point"]) * fixed["scale"] for code in codes]
        )
        plain = dataclasses.replace(spec, observer_or_fake_quant_ctr=pt2e.MinMaxObserver.with_args(eps=1e-30))
        return with_range(plain, *(torch.tensor(float(end)) for end in ends))
    # The chip fixes the encoding of a sigmoid, whatever is observed.
    if spec.observer_or_fake_quant_ctr.p.func is pt2e.FixedQParamsObserver:
        return spec
    if settings["observer"] == "percentile":
        observer = PercentileObserver.with_args(percentile=settings["percentile"], eps=eps)
    else:
        observer = OBSERVERS[settings["observer"]].with_args(eps=eps)
    return dataclasses.replace(spec, observer_or_fake_quant_ctr=observer)


def with_least_scale(spec: QuantizationSpec, least: float) -> QuantizationSpec:
    given = spec.observer_or_fake_quant_ctr
    observer, options = (given.p.func, given.p.keywords) if hasattr(given, "p") else (given, {})
    options = options | {"eps": max(least, options.get("eps", 0.0))}
    return dataclasses.replace(spec, observer_or_fake_quant_ctr=observer.with_args(**options))


def observe_result(node: Node, settings: Settings) -> bool:
    """Sets the observer that a node's result ends up with, which may be that of an earlier tensor, if it has one."""
    annotation = node.meta.get(ANNOTATION)
    spec, is_set = annotation and annotation.output_qspec, False
    if isinstance(spec, QuantizationSpec):
        annotation.output_qspec = observed(spec, settings)
        return True
    if isinstance(spec, SharedQuantizationSpec):
        source, reader = spec.edge_or_node if isinstance(spec.edge_or_node, tuple) else (spec.edge_or_node, None)
        operands = operand_specs(reader) if reader else {}
        if isinstance(operands.get(source), QuantizationSpec):
            operands[source], is_set = observed(operands[source], settings), True
        return observe_result(source, settings) or is_set
    for reader in node.users:
        is_weight = operator(reader) in LAYERS and node in reader.args[1:]
        if isinstance(own := operand_specs(reader).get(node), QuantizationSpec) and not is_weight:
            operand_specs(reader)[node], is_set = observed(own, settings), True
    return is_set


class RecipeQuantizer(Quantizer):
    """A vendor's quantizer, which is `inner`, set up for each node as a recipe says."""

    def __init__(self, recipe: Recipe, inner: Quantizer) -> None:
        super().__init__()
        self.recipe, self.inner = recipe, inner

    def configure(self, model: GraphModule) -> None:
        """Tells the vendor's quantizer how to treat each of these nodes."""
        raise NotImplementedError

    def adjust(self, model: GraphModule) -> None:
        """Changes what the vendor's quantizer has no setting for."""
        raise NotImplementedError

    def transform_for_annotation(self, model: GraphModule) -> GraphModule:
        self.recipe.mark(model)
        if self.recipe.amendments:
            amend(self.recipe, model)
            check_same(self.recipe, self.recipe.program.module(), model)
        correct_biases(self.recipe, model)
        self.configure(model)
        self.recipe.replace_masks(model)
        model = self.inner.transform_for_annotation(model)
        self.recipe.mark_new_nodes(model)
        self.recipe.replace_masks(model)
        return model

    def annotate(self, model: GraphModule) -> GraphModule:
        self.configure(model)
        self.inner.annotate(model)
        self.adjust(model)
        default = self.recipe.default
        for node in reversed(model.graph.nodes):
            own = self.recipe.of(node)
            if any(own[key] != default[key] for key in ("observer", "percentile", "encoding")):
                is_step = any(self.recipe.name(reader) == self.recipe.name(node) for reader in node.users)
                if observe_result(node, own | {"encoding": None} if is_step else own):
                    self.recipe.note_applied(own, "observer", "percentile", "encoding")
            if operator(node) in LAYERS and ANNOTATION in node.meta:
                self.set_scales(node, own)
        check_effects(self.recipe, model)
        return model

    def set_scales(self, node: Node, settings: Settings) -> None:
        operands, (channels, inputs, *_) = node.meta[ANNOTATION].input_qspec_map, node.args[1].meta["val"].shape
        spec, size = operands.get(node.args[1]), settings["block_size"]
        if not isinstance(spec, QuantizationSpec):
            return
        if least := settings["min_weight_scale"]:
            spec = operands[node.args[1]] = with_least_scale(spec, least)
            self.recipe.note_applied(settings, "min_weight_scale")
        blocks = inputs // size if settings["granularity"] == "block" and inputs % size == 0 else 1
        count = channels * blocks if spec.qscheme == torch.per_channel_symmetric else 1
        if (
            scales := self.recipe.scales.get(f"{self.recipe.name(node)}/{settings['weight']['bits']}/{count}")
        ) is not None:
            extent = scales * (spec.quant_max - spec.quant_min) / 2
            operands[node.args[1]] = with_range(spec, -extent, extent)

    def validate(self, model: GraphModule) -> None:
        self.inner.validate(model)
