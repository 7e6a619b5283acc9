//! Aligns two artifacts by topology and by value, on one sample. Names only break ties.
//!
//! The candidate is walked in order. Each of its tensors is compared with the baseline's tensors that follow from what
//! its own sources were paired with. Once paired it is replaced by the baseline's, so that no error accumulates. A
//! faulty node matches nothing; it is paired if replacing it brings the nodes after it back in step.

mod guesses;
mod links;
mod namesakes;
mod outputs;
mod remainder;
mod repeats;
mod topology;
mod window;

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap, HashSet};

use driftscope_graph::op::{Binary, Unary};
use driftscope_graph::{DType, Graph, Node, Op, Tensor, ValueId};
use driftscope_reference::Program;

use self::repeats::Repeats;
use self::topology::Sight;
use self::window::Window;
use super::{Alignment, BETTER_DB, Feed, Layout, Likeness, Pair, Scale};
use crate::report::{Found, Side};
use crate::{AnalysisError, Result};

/// The least likeness of a pair, and the least of one that shows no fault.
const WEAK_DB: f64 = 6.0;
const STRONG_DB: f64 = 20.0;
/// A pair that the edges speak against needs more: one that follows from other sources, one that repeats a pair, and
/// one that skips a matrix product.
const FAR_DB: f64 = 30.0;
const ECHO_DB: f64 = 40.0;
const SKIPPING_DB: f64 = 60.0;
/// No later node takes the partner of a pair that is this good, and none unless it fits that this much better.
const SETTLED_DB: f64 = 90.0;
const CLEARLY_BETTER_DB: f64 = 3.0;
/// A change to the pairs is right if a later pair gains this much by it.
const HELPED_DB: f64 = 10.0;
/// How many operators one side may spell out for one of the other's.
const REACH: usize = 20;
const LOST_AFTER: usize = 64;
/// The baseline runs on beside a round of visits. They are too few to overtake it, or to leave the window.
const VISITS_IN_A_ROUND: usize = 24;
const COMPUTED_BYTES: usize = 16 << 20;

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
    window: RefCell<Window<'a>>,
    /// The baseline's value of the last pair.
    latest: Option<ValueId>,
    candidate: &'a Program,
    inputs: HashMap<ValueId, Tensor>,
    links: BTreeMap<ValueId, Link>,
    /// By the baseline's value.
    partners: HashMap<ValueId, ValueId>,
    /// The user's pairs, by the candidate's value.
    dictated: HashMap<ValueId, ValueId>,
    /// The nodes that say they are the same: by the candidate's value, and by the baseline's.
    namesakes: [HashMap<ValueId, ValueId>; 2],
    /// Recent values of the candidate, before they are replaced.
    computed: BTreeMap<ValueId, Tensor>,
    repeats: Repeats,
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

fn clamps(op: &Op) -> bool {
    matches!(op, Op::Unary(Unary::Clamp { .. }) | Op::Binary(Binary::Min | Binary::Max))
}

fn computes(op: &Op) -> bool {
    !rearranges(op) && !op.only_moves_data() || matches!(op, Op::Where | Op::Scatter { .. } | Op::Pad(_))
}

impl Search<'_> {
    fn graph(&self) -> &Graph {
        self.candidate.graph()
    }

    /// The baseline's reals.
    fn truth(&self, value: ValueId) -> Option<Tensor> {
        self.window.borrow_mut().reals(value)
    }

    /// How many elements the baseline's value has, if it may be paired.
    fn length(&self, value: ValueId) -> Option<usize> {
        Some(self.window.borrow().shape(value)?.iter().product())
    }

    fn pair_of(&self, value: ValueId) -> Option<&Link> {
        self.links.get(&value).filter(|link| !link.is_echo)
    }

    /// The candidate's value from replaced operands.
    fn own(&mut self, value: ValueId) -> Option<Tensor> {
        if let Some(known) = self.inputs.get(&value).or(self.computed.get(&value)) {
            return Some(known.clone());
        }
        let tensor = self.computed_from(value, None, &mut Self::own)?;
        if !self.candidate.is_fixed(value) {
            self.computed.insert(value, tensor.clone());
        }
        Some(tensor)
    }

    /// The same, but with the candidate's own value at `restored`. `known` has what follows from that.
    fn loose(&mut self, value: ValueId, restored: ValueId, known: &mut HashMap<ValueId, Tensor>) -> Option<Tensor> {
        if value <= restored || self.inputs.contains_key(&value) {
            return self.own(value);
        }
        if !known.contains_key(&value) {
            let mut operand = |search: &mut Self, operand: ValueId| search.loose(operand, restored, known);
            let tensor = self.computed_from(value, Some(restored), &mut operand)?;
            known.insert(value, tensor);
        }
        known.get(&value).cloned()
    }

    /// From the baseline's tensor for each operand that is paired and not `restored`, and from `other` for the rest.
    fn computed_from(
        &mut self,
        value: ValueId,
        restored: Option<ValueId>,
        other: &mut dyn FnMut(&mut Self, ValueId) -> Option<Tensor>,
    ) -> Option<Tensor> {
        let candidate = self.candidate;
        if candidate.is_fixed(value) || candidate.operands(value).is_empty() {
            return candidate.fixed_value(value).ok();
        }
        let mut operands = Vec::new();
        for &operand in candidate.operands(value) {
            let Some(link) = self.pair_of(operand).filter(|_| restored != Some(operand)) else {
                operands.push(other(self, operand)?);
                continue;
            };
            let truth = self.truth(link.pair.baseline)?;
            // The baseline's reals go in unquantized, in case the encoding is the fault.
            if matches!(self.graph()[value].op, Op::Dequantize(_)) && link.pair.encoding.is_some() {
                return Some(link.pair.layout.inverse().apply(&truth, &link.shape)?.cast(DType::F32));
            }
            operands.push(link.pair.substitute(&truth, &link.shape, self.graph()[operand].dtype)?);
        }
        candidate.compute(value, &operands).ok()
    }

    /// Forgets all pairs but those of the inputs.
    fn start(&mut self, feed: &Feed, sample: &[Tensor]) {
        let inputs = &self.candidate.graph().inputs;
        (self.links, self.partners, self.computed, self.repeats) = Default::default();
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
        link.pair.layout == Layout::Same && Some(&link.shape[..]) == self.window.borrow().shape(link.pair.baseline)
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
            self.latest = Some(link.pair.baseline);
        }
        self.repeats.note(self.classes[link.pair.baseline.index()], link.pair.candidate);
        self.links.insert(link.pair.candidate, link);
    }

    fn visit(&mut self, value: ValueId) -> Option<()> {
        if let Some(&option) = self.dictated.get(&value) {
            let tensor = self.own(value)?;
            let link = self.link(value, &tensor, option, true, None)?;
            self.insert(Link {
                pair: Pair { found: Found::Mapping, ..link.pair.clone() },
                is_echo: false,
                db: f64::INFINITY,
                ..link
            });
            return Some(());
        }
        let (mut options, is_computed, anchors) = self.options(value, Sight::Near)?;
        let (tensor, node) = (self.own(value)?, &self.candidate.graph()[value]);
        let matches = |&(option, _): &Choice| {
            self.link(value, &tensor, option, is_computed, None)
                .is_some_and(|link| link.db >= STRONG_DB && !link.is_echo)
        };
        if anchors.iter().any(|anchor| self.is_crowded(self.links[anchor].pair.baseline))
            && !options.iter().any(matches)
        {
            options = self.options(value, Sight::All)?.0;
        }
        options.retain(|(option, _)| !self.dictated.values().any(|taken| taken == option));
        let best_of = |search: &Self, links: Vec<Link>| {
            let passable = links.into_iter().filter(|link| {
                link.db >= if link.is_echo && is_computed { ECHO_DB } else { WEAK_DB }
                    && search.is_plausible(link)
                    && !search.is_spoken_for(link)
            });
            passable.reduce(|best, next| if search.merit(&next) > search.merit(&best) { next } else { best })
        };
        let links: Vec<Link> = (options.iter().zip(self.links_to((value, &tensor), &options, is_computed)))
            .filter_map(|(&(option, is_near), link)| {
                let is_namesake = self.namesakes[0].get(&value) == Some(&option);
                link.filter(|link| is_near || is_namesake || link.db >= FAR_DB)
            })
            .collect();
        let mut best = best_of(self, links.clone());
        // Values that an encoding ruins are still right just before it.
        if let Some(reals) =
            (best.is_none() && matches!(node.op, Op::Quantize(_))).then(|| self.own(node.inputs[0])).flatten()
        {
            let rescored = |link: &Link| {
                let Likeness { db, layout, .. } = Likeness::of(&self.truth(link.pair.baseline)?, &reals, None);
                Some(Link { db, pair: Pair { layout, ..link.pair.clone() }, ..link.clone() })
            };
            best = best_of(self, links.iter().filter_map(rescored).collect());
        }
        if let Some(twin) = self.twin(value, &tensor, &links) {
            let least_db = ECHO_DB.min(twin.db + HELPED_DB).max(STRONG_DB);
            best = best
                .filter(|best| best.db >= least_db && !best.is_echo && best.pair.baseline != twin.pair.baseline)
                .or(Some(twin));
        }

        for anchor in anchors.into_iter().filter(|_| is_computed) {
            best = self.without_false_pair(value, anchor, &links, best);
        }
        // A clamp that changes nothing is no step of its own, however like a later tensor its values are.
        let has_partner = best.as_ref().is_some_and(|best| best.db >= ECHO_DB)
            || links.iter().any(|link| clamps(&self.baseline[link.pair.baseline].op) && self.is_next(link));
        if !has_partner && let Some(idle) = self.idle(value, &tensor) {
            best = Some(idle);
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

    /// An earlier step of a spelled-out operator may have taken this node's partner, or a tensor that is only like
    /// its own. Then this node matches better from that step's own values, and that pair is undone.
    fn without_false_pair(
        &mut self,
        value: ValueId,
        anchor: ValueId,
        links: &[Link],
        best: Option<Link>,
    ) -> Option<Link> {
        let holder = self.links.get(&anchor).and_then(|link| self.partners.get(&link.pair.baseline));
        let earlier = holder.and_then(|&holder| self.pair_of(holder)).cloned();
        let Some(earlier) = earlier.filter(|link| link.computes && link.pair.found != Found::Mapping) else {
            return best;
        };
        let (holder, known_db) = (earlier.pair.candidate, best.as_ref().map_or(f64::NEG_INFINITY, |best| best.db));
        let is_rival =
            earlier.db < SETTLED_DB && self.computed.get(&value).map(Tensor::len) == self.length(earlier.pair.baseline);
        let is_doubted = earlier.db < ECHO_DB && known_db < ECHO_DB;
        let Some(loose) = (is_rival || is_doubted).then(|| self.loose(value, holder, &mut HashMap::new())).flatten()
        else {
            return best;
        };
        let again = |option: ValueId| self.link(value, &loose, option, true, None);
        let rival = again(earlier.pair.baseline)
            .filter(|rival| rival.db > (earlier.db + BETTER_DB).max(WEAK_DB).max(known_db + CLEARLY_BETTER_DB));
        let others =
            links.iter().filter(|link| is_doubted && !link.is_echo).filter_map(|link| again(link.pair.baseline));
        let clear = others.filter(|link| link.db > STRONG_DB.max(known_db.max(earlier.db) + HELPED_DB));
        let Some(better) = rival.into_iter().chain(clear).max_by(|a, b| a.db.total_cmp(&b.db)) else { return best };
        self.links.retain(|_, link| link.pair.baseline != earlier.pair.baseline);
        self.partners.remove(&earlier.pair.baseline);
        self.computed.retain(|&cached, _| cached <= holder);
        self.computed.insert(value, loose);
        Some(Link { is_echo: false, ..better })
    }

    /// An echo of the operand's pair, for a clamp that leaves it as it is.
    fn idle(&mut self, value: ValueId, tensor: &Tensor) -> Option<Link> {
        let graph = self.candidate.graph();
        let source = graph
            .behind(value)
            .find(|&step| step != value && self.links.contains_key(&step) || !clamps(&graph[step].op))?;
        let link = self.links.get(&source).filter(|_| source != value)?.clone();
        let held = link.pair.substitute(&self.truth(link.pair.baseline)?, &link.shape, graph[source].dtype)?;
        let is_same =
            held.shape() == tensor.shape() && Likeness::among(&held, tensor, None, vec![Layout::Same]).db >= SETTLED_DB;
        is_same.then(|| Link {
            pair: Pair { candidate: value, ..link.pair.clone() },
            is_echo: true,
            computes: false,
            ..link
        })
    }

    fn is_eligible(&self, value: ValueId) -> bool {
        self.graph()[value].name.is_some() && !self.candidate.is_fixed(value)
    }

    /// What lies before the last pair is soon computed again from the pairs there, so it goes first.
    fn forget_old_values(&mut self) {
        let last_pair = self.links.iter().rfind(|(_, link)| link.computes).map(|(&value, _)| value);
        let mut bytes: usize = self.computed.values().map(|tensor| tensor.bytes().len()).sum();
        while let Some(&oldest) = self.computed.keys().next()
            && (self.computed.len() > 4 * LOST_AFTER || (bytes > COMPUTED_BYTES && Some(oldest) < last_pair))
        {
            bytes -= self.computed.remove(&oldest).map_or(0, |tensor| tensor.bytes().len());
        }
    }

    /// Visits the next so many values, and gives the last.
    fn scan(&mut self, after: Option<ValueId>, count: usize) -> Option<ValueId> {
        let later = self.graph().nodes().map(|(value, _)| value).skip(after.map_or(0, |after| after.index() + 1));
        let values: Vec<ValueId> = later.filter(|&value| self.is_eligible(value)).take(count).collect();
        let visit_all = |search: &mut Self, values: &[ValueId]| {
            for &value in values {
                search.visit(value);
                search.forget_old_values();
            }
        };
        let (rounds, rest) = values.as_chunks::<VISITS_IN_A_ROUND>();
        for round in rounds {
            let stretch = self.window.borrow().next_stretch();
            if let ((), Some(stretch)) = rayon::join(|| visit_all(self, round), || stretch?.computed()) {
                self.window.borrow_mut().go_on_from(stretch);
            }
            self.judge_passed_repeats();
        }
        visit_all(self, rest);
        values.last().copied()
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
    let wanted = graph.nodes().filter(is_wanted).map(|(value, _)| value);
    let window = Window::new(baseline, sample, wanted.chain(graph.results()))?.into();
    let ((inputs, links, partners, computed), varies) =
        (Default::default(), graph.fixed_values().into_iter().map(|fixed| !fixed).collect());
    let (classes, mut equals) = (repeats::equal_values(graph), HashMap::<_, Vec<_>>::new());
    for (value, _) in graph.nodes() {
        equals.entry(classes[value.index()]).or_default().push(value);
    }
    let namesakes = namesakes::namesakes(graph, candidate.graph());
    let namesakes = [namesakes.clone(), namesakes.into_iter().map(|(own, other)| (other, own)).collect()];
    let mut search = Search {
        classes,
        equals,
        baseline: graph,
        consumers: graph.consumers(),
        varies,
        window,
        latest: None,
        candidate,
        inputs,
        links,
        partners,
        dictated,
        namesakes,
        computed,
        repeats: Repeats::default(),
    };
    search.fit_inputs(&mut feed, sample);
    search.start(&feed, sample);
    search.scan(None, usize::MAX);
    search.get_back_in_step();
    search.window.borrow_mut().check()?;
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
    let (outputs, breaches) = search.output_pairs(&feed);
    search.window.borrow_mut().check()?;
    let mut pairs: Vec<Pair> =
        search.links.values().filter(|link| !link.is_echo).map(|link| link.pair.clone()).collect();
    pairs.extend(search.constant_pairs(baseline)?);
    pairs.extend(search.repeated_pairs());
    pairs.retain(|pair| !barred.contains(&pair.baseline));
    pairs.sort_by_key(|pair| pair.candidate);
    let mut left = remainder::unaligned(baseline, Side::Baseline, &pairs.iter().map(|pair| pair.baseline).collect());
    left.extend(remainder::unaligned(candidate, Side::Candidate, &pairs.iter().map(|pair| pair.candidate).collect()));
    Ok(Alignment { pairs, outputs, breaches, unaligned: left, feed })
}
