//! Aligns two artifacts by topology and by value, on one sample. Names only break ties.
//!
//! The candidate is walked in order. Each of its tensors is compared with the baseline's tensors that follow from what
//! its own sources were paired with. Once paired it is replaced by the baseline's, so that no error accumulates. A
//! faulty node matches nothing; it is paired if replacing it brings the nodes after it back in step.

mod remainder;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use driftscope_graph::{DType, Graph, Node, Op, Tensor, ValueId};
use driftscope_reference::{Program, Run};

use super::{Alignment, Feed, Layout, Likeness, Pair, Scale, real};
use crate::report::{Found, Side, Unaligned};
use crate::{AnalysisError, Result};

/// The least likeness of a pair, and the least of one that shows no fault.
const WEAK_DB: f64 = 6.0;
const STRONG_DB: f64 = 20.0;
/// How many operators one side may spell out for one of the other's.
const REACH: usize = 20;
const LOST_AFTER: usize = 64;
/// How far a guess is followed, and how many are made.
const LOOK_AHEAD: usize = 80;
const GUESSES: usize = 300;

#[derive(Clone)]
struct Link {
    pair: Pair,
    db: f64,
    shape: Vec<usize>,
    /// Whether the two sides compute on the way here, and do not only move elements.
    computes: bool,
    /// The same values as a pair that exists already.
    is_echo: bool,
}

/// A tensor of the baseline, and whether it follows from all the same sources. One side may merge or repeat steps.
type Choice = (ValueId, bool);

struct Search<'a> {
    baseline: &'a Graph,
    consumers: Vec<Vec<ValueId>>,
    varies: Vec<bool>,
    /// For each value, the first with the same elements in any order; and for each such first, all of them.
    classes: Vec<ValueId>,
    equals: HashMap<ValueId, Vec<ValueId>>,
    /// The baseline's reals.
    truth: HashMap<ValueId, Tensor>,
    candidate: &'a Program,
    inputs: HashMap<ValueId, Tensor>,
    links: BTreeMap<ValueId, Link>,
    /// By the baseline's value.
    partners: HashMap<ValueId, ValueId>,
    /// The user's pairs, by the candidate's value.
    dictated: HashMap<ValueId, ValueId>,
    /// Recent values of the candidate, before they are replaced.
    computed: BTreeMap<ValueId, Tensor>,
}

fn rearranges(op: &Op) -> bool {
    matches!(
        op,
        Op::Identity
            | Op::Reshape
            | Op::Permute(_)
            | Op::Quantize(_)
            | Op::Dequantize(_)
            | Op::Cast(_)
            | Op::RoundTo(_)
    )
}

fn computes(op: &Op) -> bool {
    !rearranges(op) && !op.only_moves_data() || matches!(op, Op::Where | Op::Scatter { .. } | Op::Pad(_))
}

/// The nodes from `end` back to where `stops` holds, and the nodes that it holds for. Sizes lead nowhere.
fn region(graph: &Graph, end: ValueId, stops: impl Fn(ValueId) -> bool) -> (Vec<ValueId>, Vec<ValueId>) {
    let (mut inside, mut border, mut seen, mut at) = (vec![end], Vec::new(), HashSet::new(), 0);
    while let Some(&next) = inside.get(at).filter(|_| at < 8 * LOST_AFTER) {
        for &input in graph[next]
            .inputs
            .iter()
            .filter(|&&input| !matches!(graph[input].op, Op::Size { .. }) && seen.insert(input))
        {
            if stops(input) { border.push(input) } else { inside.push(input) }
        }
        at += 1;
    }
    (inside, border)
}

impl Search<'_> {
    fn graph(&self) -> &Graph {
        self.candidate.graph()
    }

    fn pair_of(&self, value: ValueId) -> Option<&Link> {
        self.links.get(&value).filter(|link| !link.is_echo)
    }

    /// The candidate's value from replaced operands, except those in `restored`.
    fn own(&mut self, value: ValueId, restored: &[ValueId]) -> Option<Tensor> {
        if let Some(known) = self.inputs.get(&value).or(self.computed.get(&value).filter(|_| restored.is_empty())) {
            return Some(known.clone());
        }
        let candidate = self.candidate;
        if candidate.is_fixed(value) || candidate.operands(value).is_empty() {
            return candidate.fixed_value(value).ok();
        }
        let mut operands = Vec::new();
        for &operand in candidate.operands(value) {
            operands.push(match self.pair_of(operand) {
                // The baseline's reals go in unquantized, in case the encoding is the fault.
                Some(link)
                    if !restored.contains(&operand)
                        && matches!(self.graph()[value].op, Op::Dequantize(_))
                        && link.pair.encoding.is_some() =>
                {
                    return Some(
                        link.pair
                            .layout
                            .inverse()
                            .apply(&self.truth[&link.pair.baseline], &link.shape)?
                            .cast(DType::F32),
                    );
                }
                Some(link) if !restored.contains(&operand) => {
                    link.pair.substitute(&self.truth[&link.pair.baseline], &link.shape, self.graph()[operand].dtype)?
                }
                Some(_) => self.own(operand, &[])?,
                None => {
                    self.own(operand, if restored.iter().all(|&restored| operand < restored) { &[] } else { restored })?
                }
            });
        }
        let tensor = candidate.compute(value, &operands).ok()?;
        if restored.is_empty() {
            self.computed.insert(value, tensor.clone());
        }
        Some(tensor)
    }

    /// The baseline's tensors that follow from `anchor` with no pair between, each with whether it is computed from it.
    fn following(&self, anchor: ValueId) -> BTreeMap<ValueId, bool> {
        // One side may compute twice what the other computes once, or in the other order.
        let mut pending: BTreeSet<ValueId> = self.equals[&self.classes[anchor.index()]].iter().copied().collect();
        let mut depths: BTreeMap<ValueId, usize> = pending.iter().map(|&root| (root, 0)).collect();
        while let Some(value) = pending.pop_first() {
            let depth = depths[&value];
            for &reader in self.consumers[value.index()]
                .iter()
                .filter(|_| depth == 0 || (depth < REACH && !self.partners.contains_key(&value)))
            {
                if self.classes[reader.index()] == self.classes[anchor.index()] {
                    continue;
                }
                let own = depths.entry(reader).or_insert(0);
                *own = (depth + usize::from(computes(&self.baseline[reader].op))).max(*own);
                pending.extend((!matches!(self.baseline[reader].op, Op::Size { .. })).then_some(reader));
            }
        }
        depths
            .into_iter()
            .filter(|(value, _)| self.truth.contains_key(value) && self.baseline[*value].name.is_some())
            .map(|(value, depth)| (value, depth > 0))
            .collect()
    }

    /// What a value of the candidate may be paired with, whether it computes, and the links that it follows from.
    fn options(&self, value: ValueId) -> Option<(Vec<Choice>, bool, Vec<ValueId>)> {
        let graph = self.graph();
        let (inside, mut anchors) =
            region(graph, value, |input| self.links.contains_key(&input) || self.candidate.is_fixed(input));
        anchors.retain(|anchor| self.links.contains_key(anchor));
        anchors.extend(self.links.contains_key(&value).then_some(value));
        (inside.iter().filter(|&&inner| graph[inner].name.is_some()).count() <= LOST_AFTER).then_some(())?;
        let is_computed = inside.iter().any(|&inner| computes(&graph[inner].op) && !graph[inner].inputs.is_empty());
        let each: Vec<_> = anchors.iter().map(|anchor| self.following(self.links[anchor].pair.baseline)).collect();
        let mut all: BTreeMap<ValueId, (usize, bool)> = BTreeMap::new();
        each.iter().flatten().for_each(|(&option, &computed)| {
            _ = all
                .entry(option)
                .and_modify(|(count, any)| (*count, *any) = (*count + 1, *any || computed))
                .or_insert((1, computed))
        });
        let most = all.values().map(|(count, _)| *count).max()?;
        let fitting = all.into_iter().filter(|&(_, (_, computed))| computed == is_computed);
        Some((fitting.map(|(option, (count, _))| (option, count == most)).collect(), is_computed, anchors))
    }

    fn link(
        &self,
        value: ValueId,
        tensor: &Tensor,
        option: ValueId,
        computes: bool,
        layouts: Option<Vec<Layout>>,
    ) -> Option<Link> {
        let (truth, stored) = (self.truth.get(&option)?, self.graph()[value].encoding.clone());
        let reals = real(self.graph(), value, tensor.clone());
        // Wide integers are accumulators or indices, never a quantized tensor.
        let comparable = reals.dtype().is_float() == truth.dtype().is_float()
            || (truth.dtype().is_float() && tensor.dtype().size() <= 2);
        (comparable && truth.len() == tensor.len() && !truth.is_empty()).then_some(())?;
        let layouts = layouts.unwrap_or_else(|| Layout::options(reals.shape(), truth.shape()));
        let Likeness { db, layout, encoding } =
            Likeness::among(truth, &reals, self.baseline[option].encoding.as_ref(), layouts);
        let (encoding, scale) = encoding.map_or((stored, Scale::Stored), |(encoding, scale)| (Some(encoding), scale));
        (encoding.is_some() || reals.dtype().is_float() == truth.dtype().is_float()).then_some(())?;
        let pair = Pair { baseline: option, candidate: value, encoding, scale, layout, found: Found::Values };
        Some(Link { pair, db, shape: tensor.shape().to_vec(), computes, is_echo: self.partners.contains_key(&option) })
    }

    /// The nodes that each side computes for a link, back to the pairs before it.
    fn regions(&self, link: &Link) -> [Vec<&Node>; 2] {
        let (own, _) = region(self.baseline, link.pair.baseline, |input| {
            self.partners.contains_key(&input) || !self.varies[input.index()]
        });
        let (other, _) = region(self.graph(), link.pair.candidate, |input| {
            self.links.contains_key(&input) || self.candidate.is_fixed(input)
        });
        [
            own.into_iter().map(|value| &self.baseline[value]).collect(),
            other.into_iter().map(|value| &self.graph()[value]).collect(),
        ]
    }

    /// A residual stream looks alike from layer to layer, so a pair must also take as many matrix products to reach.
    fn is_plausible(&self, link: &Link) -> bool {
        let products = |node: &&Node| match node.op {
            Op::Attention { .. } => 2,
            _ => usize::from(node.op.has_weights() || matches!(node.op, Op::MatMul | Op::IntProduct(_))),
        };
        let [own, other] = self.regions(link).map(|nodes| nodes.iter().map(products).sum::<usize>());
        own == other || link.is_echo || link.db >= if own < other { STRONG_DB } else { 3.0 * STRONG_DB }
    }

    /// Whether a batch norm follows in the baseline, which the candidate has folded into its weights.
    fn is_folded(&self, option: ValueId) -> bool {
        let is_norm = |node: &Node| matches!(node.op, Op::BatchNorm { .. });
        matches!(self.consumers[option.index()][..], [reader] if is_norm(&self.baseline[reader]))
            && !self.graph().nodes().any(|(_, node)| is_norm(node))
    }

    /// Whether both sides are one operator away from pairs.
    fn is_next(&self, link: &Link) -> bool {
        self.regions(link)
            .iter()
            .all(|nodes| nodes.iter().skip(1).all(|node| node.name.is_none() || !computes(&node.op)))
    }

    /// Finds the scale of an input that neither side holds: the one at which the first nodes agree best.
    fn fit_inputs(&mut self, feed: &mut Feed, sample: &[Tensor]) {
        for at in
            (0..feed.0.len()).filter(|&at| matches!(feed.0[at].encoding, Some((_, Scale::Fitted)))).collect::<Vec<_>>()
        {
            for (steps, octave) in [(-2..16, 4.0), (-8..9, 40.0), (-4..5, 300.0)] {
                let trial = |step: i32| {
                    let mut trial = feed.clone();
                    trial.0[at].encoding.iter_mut().for_each(|(encoding, _)| {
                        Arc::make_mut(encoding).scales[0] *= 2f64.powf(f64::from(step) / octave)
                    });
                    self.start(&trial, sample);
                    self.scan(None, REACH);
                    (self.links.values().filter(|link| link.computes).take(2).map(|link| link.db).sum::<f64>(), trial)
                };
                if let Some((_, best)) = steps.map(trial).max_by(|a, b| a.0.total_cmp(&b.0)) {
                    *feed = best;
                }
            }
        }
    }

    /// Forgets all pairs but those of the inputs.
    fn start(&mut self, feed: &Feed, sample: &[Tensor]) {
        let inputs = &self.candidate.graph().inputs;
        (self.links, self.partners, self.computed) = Default::default();
        self.inputs = inputs.iter().map(|input| input.value).zip(feed.apply(sample)).collect();
        for (input, fed) in inputs.iter().zip(&feed.0) {
            let (encoding, scale) =
                fed.encoding.clone().map_or((None, Scale::Stored), |(encoding, scale)| (Some(encoding), scale));
            let pair = Pair {
                baseline: self.baseline.inputs[fed.source].value,
                candidate: input.value,
                encoding,
                scale,
                layout: fed.layout.inverse(),
                found: Found::Topology,
            };
            self.insert(Link {
                pair,
                db: f64::INFINITY,
                shape: self.inputs[&input.value].shape().to_vec(),
                computes: false,
                is_echo: true,
            });
        }
    }

    fn is_plain(&self, link: &Link) -> bool {
        link.pair.layout == Layout::Same && link.shape == self.truth[&link.pair.baseline].shape()
    }

    /// The likeness, with a little for each sign that two tensors of the same values are the very same node.
    fn merit(&self, link: &Link) -> f64 {
        let (own, other) = (&self.baseline[link.pair.baseline], &self.graph()[link.pair.candidate]);
        let mut sources = std::iter::successors(Some(own), |node| {
            node.inputs.first().map(|&input| &self.baseline[input]).filter(|node| node.name.is_none())
        });
        let is_head = link.computes && sources.any(|node| !rearranges(&node.op));
        let signs = [
            (is_head, 0.8),
            (self.is_plain(link), 0.3),
            (!link.is_echo, 0.2),
            (link.pair.layout == Layout::Same, 0.1),
            (own.name == other.name, 0.05),
        ];
        link.db + signs.into_iter().filter(|(holds, _)| *holds).map(|(_, worth)| worth).sum::<f64>()
    }

    fn insert(&mut self, link: Link) {
        if !link.is_echo {
            self.partners.insert(link.pair.baseline, link.pair.candidate);
        }
        self.links.insert(link.pair.candidate, link);
    }

    fn visit(&mut self, value: ValueId) -> Option<()> {
        if let Some(&option) = self.dictated.get(&value) {
            let tensor = self.own(value, &[])?;
            let link = self.link(value, &tensor, option, true, None)?;
            self.insert(Link {
                pair: Pair { found: Found::Mapping, ..link.pair.clone() },
                is_echo: false,
                db: f64::INFINITY,
                ..link
            });
            return Some(());
        }
        let ((mut options, is_computed, anchors), node) = (self.options(value)?, &self.candidate.graph()[value]);
        options.retain(|(option, _)| !self.dictated.values().any(|taken| taken == option));
        let tensor = self.own(value, &[])?;
        let best_of = |search: &Self, links: Vec<Link>| {
            let passable = links.into_iter().filter(|link| {
                link.db >= if link.is_echo && is_computed { 2.0 * STRONG_DB } else { WEAK_DB }
                    && search.is_plausible(link)
            });
            passable.reduce(|best, next| if search.merit(&next) > search.merit(&best) { next } else { best })
        };
        let links: Vec<Link> = options
            .into_iter()
            .filter_map(|(option, is_near)| {
                self.link(value, &tensor, option, is_computed, None)
                    .filter(|link| is_near || link.db >= 1.5 * STRONG_DB)
            })
            .collect();
        let mut best = best_of(self, links.clone());
        // Values that an encoding ruins are still right just before it.
        if let Some(reals) =
            (best.is_none() && matches!(node.op, Op::Quantize(_))).then(|| self.own(node.inputs[0], &[])).flatten()
        {
            let rescored = |link: &Link| {
                let Likeness { db, layout, .. } = Likeness::of(&self.truth[&link.pair.baseline], &reals, None);
                Link { db, pair: Pair { layout, ..link.pair.clone() }, ..link.clone() }
            };
            best = best_of(self, links.iter().map(rescored).collect());
        }
        // With nothing else to go by, the same node of the same line in the same place is its own partner.
        let is_twin = |link: &&Link| {
            !link.is_echo
                && self.baseline[link.pair.baseline].origin == node.origin
                && self.is_next(link)
                && !self.is_folded(link.pair.baseline)
        };
        let twin = links
            .iter()
            .find(is_twin)
            .map(|link| Link { pair: Pair { found: Found::Topology, ..link.pair.clone() }, ..link.clone() });
        best = best.or(twin);

        // An earlier step of a spelled-out operator may have taken this node's partner.
        for anchor in anchors.into_iter().filter(|_| is_computed) {
            let Some(earlier) = self
                .pair_of(anchor)
                .filter(|link| {
                    link.computes
                        && link.pair.found != Found::Mapping
                        && link.db < 90.0
                        && link.shape.iter().product::<usize>() == tensor.len()
                })
                .cloned()
            else {
                continue;
            };
            let rival = self
                .own(value, &[anchor])
                .and_then(|loose| Some((self.link(value, &loose, earlier.pair.baseline, true, None)?, loose)));
            if let Some((rival, loose)) = rival.filter(|(rival, _)| {
                rival.db > (earlier.db + 1.0).max(WEAK_DB) && best.as_ref().is_none_or(|best| rival.db > best.db + 3.0)
            }) {
                self.links.retain(|_, link| link.pair.baseline != earlier.pair.baseline);
                self.computed.retain(|&cached, _| cached <= anchor);
                self.computed.insert(value, loose);
                best = Some(Link { is_echo: false, ..rival });
            }
        }
        let mut best = best?;
        let holder = self.partners.get(&best.pair.baseline).copied();
        if let Some(holder) = holder.filter(|holder| {
            best.is_echo
                && self.is_plain(&best)
                && self.links.get(holder).is_some_and(|link| !link.computes && !self.is_plain(link))
        }) {
            (self.links.get_mut(&holder)?.is_echo, best.is_echo) = (true, false);
        }
        self.insert(best);
        Some(())
    }

    fn is_eligible(&self, value: ValueId) -> bool {
        self.graph()[value].name.is_some() && !self.candidate.is_fixed(value)
    }

    fn scan(&mut self, after: Option<ValueId>, count: usize) {
        let values: Vec<ValueId> = self
            .graph()
            .nodes()
            .map(|(value, _)| value)
            .filter(|&value| Some(value) > after && self.is_eligible(value))
            .take(count)
            .collect();
        for value in values {
            self.visit(value);
            while self.computed.len() > 4 * LOST_AFTER {
                self.computed.pop_first();
            }
        }
    }

    fn restore(&mut self, links: BTreeMap<ValueId, Link>, after: ValueId) {
        self.partners =
            links.values().filter(|link| !link.is_echo).map(|link| (link.pair.baseline, link.pair.candidate)).collect();
        self.links = links;
        self.computed.retain(|&cached, _| cached <= after);
    }

    /// Pairs unmatched nodes before a poor pair or an unmatched output, where that brings later nodes back in step.
    fn get_back_in_step(&mut self) {
        let (mut tried, mut guesses) = (HashSet::new(), 0);
        while guesses < GUESSES {
            let poor = self
                .links
                .values()
                .filter(|link| link.db < STRONG_DB && link.pair.found == Found::Values)
                .map(|link| link.pair.candidate);
            let mut before: BTreeSet<ValueId> =
                poor.chain(self.graph().results().filter(|result| !self.links.contains_key(result))).collect();
            for (value, node) in self.graph().nodes().rev() {
                if before.contains(&value) {
                    before.extend(node.inputs.iter().filter(|input| !self.links.contains_key(input)));
                }
            }
            let Some(value) = before
                .into_iter()
                .find(|&value| self.is_eligible(value) && !self.links.contains_key(&value) && tried.insert(value))
            else {
                return;
            };
            let (saved, upstream) = (
                self.links.clone(),
                self.links
                    .iter()
                    .filter(|(own, _)| **own < value || self.inputs.contains_key(own))
                    .map(|(own, link)| (*own, link.clone()))
                    .collect::<BTreeMap<_, _>>(),
            );
            self.restore(upstream.clone(), value);
            let (options, is_computed, _) = self.options(value).unwrap_or_default();
            let tensor = self.own(value, &[]);
            let each_layout = |&(option, _): &Choice| {
                let (tensor, truth) = (tensor.as_ref()?, &self.truth[&option]);
                let links = Layout::options(tensor.shape(), truth.shape())
                    .into_iter()
                    .take(6)
                    .filter_map(|layout| self.link(value, tensor, option, is_computed, Some(vec![layout])));
                Some(links.filter(|link| !link.is_echo && self.is_plausible(link)).collect::<Vec<_>>())
            };
            let proposals: Vec<Link> = options
                .iter()
                .filter(|&&(option, is_near)| is_near && !self.is_folded(option))
                .filter_map(each_layout)
                .filter(|links| !links.is_empty())
                .take(4)
                .flatten()
                .collect();
            let helped = proposals.into_iter().any(|link| {
                guesses += 1;
                self.restore(upstream.clone(), value);
                self.insert(Link { pair: Pair { found: Found::Topology, ..link.pair.clone() }, ..link });
                self.scan(Some(value), LOOK_AHEAD);
                let is_better = |(own, link): (&ValueId, &Link)| {
                    link.computes && link.db >= STRONG_DB && saved.get(own).is_none_or(|old| link.db > old.db + 10.0)
                };
                self.links.range(value..).skip(1).any(is_better)
            });
            if helped {
                let last = self.links.keys().rfind(|own| !self.inputs.contains_key(own)).copied();
                self.scan(last, usize::MAX);
            } else {
                self.restore(saved, value);
            }
        }
    }
}

/// `mapping` has the user's pairs of a baseline's and a candidate's node. One with no candidate is left unpaired.
pub fn by_value(
    baseline: &Program,
    candidate: &Program,
    sample: &[Tensor],
    mapping: &BTreeMap<String, Option<String>>,
) -> Result<Alignment> {
    let (graph, mut feed) = (baseline.graph(), Feed::new(baseline.graph(), candidate.graph(), sample)?);
    let find = |graph: &Graph, name: &str, side: &str| {
        let names = graph.by_name();
        let missing = || {
            format!(
                "the mapping names `{name}`, which the {side} does not have{}",
                driftscope_graph::did_you_mean(name, names.keys().copied())
            )
        };
        names.get(name).copied().ok_or_else(|| AnalysisError::Mismatch(missing()))
    };
    let (mut dictated, mut barred) = (HashMap::new(), HashSet::new());
    for (own, other) in mapping {
        match (find(graph, own, "baseline")?, other) {
            (own, Some(other)) => _ = dictated.insert(find(candidate.graph(), other, "candidate")?, own),
            (own, None) => _ = barred.insert(own),
        }
    }
    let is_wanted = |(value, node): &(ValueId, &Node)| {
        (node.name.is_some() || matches!(node.op, Op::Input)) && !baseline.is_fixed(*value)
    };
    let wanted: BTreeSet<ValueId> = graph
        .nodes()
        .filter(is_wanted)
        .map(|(value, _)| value)
        .chain(graph.outputs.iter().map(|output| output.value))
        .collect();
    let mut run = Run::new(baseline, sample);
    wanted.iter().for_each(|&value| run.watch(value));
    let truth =
        wanted.into_iter().map(|value| Ok((value, real(graph, value, run.take(value)?)))).collect::<Result<_>>()?;
    let ((inputs, links, partners, computed), varies) =
        (Default::default(), graph.fixed_values().into_iter().map(|fixed| !fixed).collect());
    let (classes, mut equals) = (remainder::equal_values(graph), HashMap::<_, Vec<_>>::new());
    graph.nodes().for_each(|(value, _)| equals.entry(classes[value.index()]).or_default().push(value));
    let mut search = Search {
        classes,
        equals,
        baseline: graph,
        consumers: graph.consumers(),
        varies,
        truth,
        candidate,
        inputs,
        links,
        partners,
        dictated,
        computed,
    };
    search.fit_inputs(&mut feed, sample);
    search.start(&feed, sample);
    search.scan(None, usize::MAX);
    search.get_back_in_step();
    if let Some((&value, _)) = search.dictated.iter().find(|(value, _)| search.pair_of(**value).is_none()) {
        return Err(AnalysisError::Mismatch(format!(
            "the mapping pairs `{}` with a tensor of another size or kind",
            candidate.graph()[value].label()
        )));
    }
    let operators =
        candidate.graph().nodes().filter(|&(value, node)| search.is_eligible(value) && !node.inputs.is_empty());
    if operators.count() > 2 && !search.links.values().any(|link| link.computes) {
        return Err(AnalysisError::Mismatch("nothing aligns: no tensor of the candidate has the values of one of the baseline's. Check that they are the same model with the same weights, or pair nodes with --mapping".to_owned()));
    }
    let outputs = search.output_pairs();
    let mut pairs: Vec<Pair> =
        search.links.values().filter(|link| !link.is_echo).map(|link| link.pair.clone()).collect();
    pairs.extend(search.constant_pairs(baseline)?);
    pairs.extend(search.reshaped_pairs());
    pairs.retain(|pair| !barred.contains(&pair.baseline));
    pairs.sort_by_key(|pair| pair.candidate);
    let mut left = remainder::unaligned(baseline, Side::Baseline, &pairs.iter().map(|pair| pair.baseline).collect());
    left.extend(remainder::unaligned(candidate, Side::Candidate, &pairs.iter().map(|pair| pair.candidate).collect()));
    let lone = graph.outputs.iter().filter(|output| outputs.iter().all(|(name, _)| *name != output.name));
    left.extend(
        lone.map(|output| Unaligned::new(&output.name, Side::Baseline, "the candidate has no output of its size")),
    );
    Ok(Alignment { pairs, outputs, unaligned: left, feed })
}
