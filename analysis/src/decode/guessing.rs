//! A device's fault that its saved tensors do not show. Each twist is put into the graphs in turn, and its number
//! fitted, until they give the device's logits.

use driftscope_measures::judgement::{FLOAT32_PAIR_DB, compare_output};

use super::Session;
use super::driver::{Call, Memory};
use super::faults::Place;
use super::rotary::Rotary;
use super::truth::{Logits, Truth, stacked};
use super::twists::{Change, Twist, changes, cross_changes};
use crate::Result;
use crate::diagnose::suspect::grouped;
use crate::lab::{Attempt, Failure, Lab, Probe, Probes, Runner, Subject};

/// How many steps are looked at, and how many of them come before the first wrong one.
const STEPS: usize = 6;
const STEPS_BEFORE: usize = 2;
/// How many guesses that fit one step are followed over all of those.
const FINALISTS: usize = 8;
/// A guess holds if the graphs then agree with the device to this, and by this much more than without it.
const AGREES_DB: f64 = 22.0;
const GAIN_DB: f64 = 12.0;
/// A fitted factor explains a part of any fault.
const FITTED_GAIN_DB: f64 = 16.0;
/// A factor is fitted to within the 128th root of 2.
const REFINEMENTS: usize = 8;
const ABOUT_AS_BAD_DB: f64 = 20.0;
/// Keeps a sum of agreements finite.
const EXACT_DB: f64 = 200.0;
/// A guess that agrees to this ends the search before the costly fits.
const CONVINCING_DB: f64 = 45.0;
const LARGEST_OFFSET: usize = 512;
/// The rotary bases that a fit starts from.
const BASES: [f64; 7] = [1e2, 1e3, 1e4, 1e5, 5e5, 1e6, 1e7];

/// A twist, the first position at which it shows, and how well the graphs give the dump's logits without and with it.
pub struct Explanation {
    pub twist: Twist,
    pub position: usize,
    pub sqnr_db: [f64; 2],
}

/// The graphs with a fault put in: at one step of the right run, or over some steps.
struct Twisting<'a> {
    session: &'a Session<'a>,
    /// The right run's state before this position.
    start: (usize, &'a Memory),
    /// Those that are judged.
    positions: Vec<usize>,
    step: Option<&'a Call<'a>>,
}

impl Subject<Option<Twist>> for Twisting<'_> {
    fn set_up<'a>(&'a self, twist: &'a Option<Twist>, _: Option<usize>) -> Attempt<Runner<'a>> {
        let Session { driver, tokens, prompt_len, .. } = *self.session;
        Ok(Box::new(move |_| {
            let (mut logits, mut has_applied) = (Logits::new(), false);
            let mut execute = |call: &Call| {
                let twisted = twist.as_ref().and_then(|twist| twist.outputs(self.session, call));
                has_applied |= twisted.is_some();
                let outputs = twisted.map_or_else(|| call.run(), Ok)?;
                logits.extend(call.logits(&outputs));
                Ok(outputs)
            };
            let (end, (start, memory)) = (self.positions.last().map_or(0, |last| last + 1), self.start);
            match self.step {
                Some(call) => drop(execute(call)?),
                None if twist.as_ref().is_some_and(|own| own.change.is_in_prompt()) => {
                    driver.drive(&tokens[..end], prompt_len, &mut |call| execute(call))?;
                }
                None => driver.feed(tokens, start..end, false, &mut memory.clone(), &mut |call| execute(call))?,
            }
            if twist.is_some() && !has_applied {
                return Err(Failure::Inexpressible);
            }
            Ok(vec![stacked(&logits, &self.positions)])
        }))
    }
}

impl Twisting<'_> {
    /// Judges against the device's logits.
    fn lab(&self, dumped: &Logits) -> Lab<'_, Option<Twist>> {
        let probe = Probe { inputs: Vec::new(), expected: vec![stacked(dumped, &self.positions).into()] };
        Lab::new(
            self,
            Probes::given(probe, vec![self.session.logits_row("logits")]),
            self.session.limits,
            self.session.job.progress,
        )
    }
}

/// Those that could be tried, each with how well it gives the device's logits, the best first.
fn ranked(lab: &Lab<Option<Twist>>, twists: impl Iterator<Item = Twist>) -> Vec<(f64, Twist)> {
    let twists: Vec<Option<Twist>> = twists.map(Some).collect();
    let each = lab.measure_all(&twists).into_iter().zip(twists);
    let mut ranked: Vec<(f64, Twist)> =
        each.filter_map(|(judgement, twist)| Some((judgement?.sqnr_db, twist?))).collect();
    ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
    ranked
}

/// The positive number that fits best, within a factor of four of this one.
fn fitted(lab: &Lab<Option<Twist>>, mut number: f64, with: &dyn Fn(f64) -> Twist) -> f64 {
    let mut ratio = 2f64;
    for _ in 0..REFINEMENTS {
        let near = [number, number * ratio, number / ratio];
        if let Some((_, best)) = ranked(lab, near.into_iter().map(with)).first() {
            number = near.into_iter().find(|&own| with(own) == *best).unwrap_or(number);
        }
        ratio = ratio.sqrt();
    }
    number
}

/// A scaling with the factor that fits best, for the prompt's entries and for all. Any other twist as it is.
fn refined(lab: &Lab<Option<Twist>>, twist: Twist) -> Vec<Twist> {
    let Change::Scaled { operands, factor, .. } = twist.change else { return vec![twist] };
    let with =
        |factor, only_prompt| Twist { change: Change::Scaled { operands, factor, only_prompt }, ..twist.clone() };
    let factor = fitted(lab, factor, &|factor| with(factor, true));
    vec![with(factor, true), with(factor, false)]
}

/// Each change in each place alone, and in all together.
fn spread(changes: Vec<Change>, places: Vec<Place>) -> impl Iterator<Item = Twist> {
    let groups =
        Vec::from_iter(places.iter().map(|&place| vec![place]).chain((places.len() > 1).then(|| places.clone())));
    changes.into_iter().flat_map(move |change| {
        let skipped = if matches!(change, Change::Positions { .. }) { groups.len().saturating_sub(1) } else { 0 };
        groups.clone().into_iter().skip(skipped).map(move |places| Twist { places, change })
    })
}

impl Session<'_> {
    /// By attention.
    pub(super) fn rotaries(&self) -> &[Option<Rotary>] {
        self.rotaries.get_or_init(|| {
            let twice = Truth::new(self.driver.decode, &[self.tokens[0]; 2], 2, &[], &self.driver.io.roles_only());
            twice.map_or(Vec::new(), |own| own.layers.iter().map(|layer| Rotary::of(&layer.query)).collect())
        })
    }

    fn self_attentions(&self) -> Vec<Place> {
        (0..self.driver.decode.sites.len()).map(Place::Attention).filter(|&own| !self.is_cross(own)).collect()
    }

    /// All that need no fit, for a device that first goes wrong at `position`.
    fn twists(&self, position: usize) -> Vec<Twist> {
        let (phase, layers) = (self.driver.decode, &self.truth.layers);
        let crosses = Vec::from_iter((0..layers.len()).filter(|&layer| layers[layer].is_cross));
        let mut twists = Vec::from_iter(spread(changes(self.prompt_len), self.self_attentions()));
        twists.extend(spread(cross_changes(&crosses), crosses.iter().copied().map(Place::Attention).collect()));
        twists.extend(spread(
            [true, false].map(|in_prompt| Change::Forgotten { in_prompt }).into(),
            (0..phase.mixers.len()).map(Place::Mixer).collect(),
        ));
        let window_of =
            |place: &Place| if let Place::Attention(layer) = place { layers.get(*layer)?.window() } else { None };
        let (sliding, full): (Vec<_>, Vec<_>) =
            self.self_attentions().into_iter().partition(|own| window_of(own).is_some());
        // A window first hides something at the position that is its length.
        let near = sliding
            .iter()
            .filter_map(window_of)
            .flat_map(|own| [own.saturating_sub(1), own, own + 1, own + 2, usize::MAX]);
        let counts: std::collections::BTreeSet<usize> = near.chain([position]).filter(|&count| count > 0).collect();
        let windows = Vec::from_iter(counts.into_iter().map(Change::Window).chain([Change::Unwrapped]));
        twists.extend(spread(windows.clone(), sliding).chain(spread(windows, full)));
        twists
    }

    /// The offsets of the position, and the windows shorter than the prompt, that fit one step best.
    fn scanned(&self, lab: &Lab<Option<Twist>>, position: usize) -> Vec<Twist> {
        let reach = self.driver.decode.context().saturating_sub(position).min(LARGEST_OFFSET) as i64;
        let offsets =
            (-(position.min(LARGEST_OFFSET) as i64)..reach).map(|offset| Change::Positions { offset, drift: 0 });
        let windows = (1..position.min(LARGEST_OFFSET)).map(Change::Window);
        let twists = offsets.chain(windows).map(|change| Twist { places: self.self_attentions(), change });
        ranked(lab, twists).into_iter().take(FINALISTS).map(|(_, twist)| twist).collect()
    }

    /// The base that fits best, for all layers and for each group that shares one.
    fn rebased(&self, lab: &Lab<Option<Twist>>) -> Vec<Twist> {
        let (rotaries, mut twists) = (self.rotaries(), Vec::new());
        let turned = (0..rotaries.len()).filter(|&layer| rotaries[layer].is_some());
        let mut groups =
            grouped(turned.clone(), |&layer| rotaries[layer].as_ref().map(|own| own.base.ln().round() as i64));
        if groups.len() > 1 {
            groups.push(turned.collect());
        }
        for (layers, in_prompt) in groups.iter().flat_map(|layers| [(layers, true), (layers, false)]) {
            let with = |base| Twist {
                places: layers.iter().copied().map(Place::Attention).collect(),
                change: Change::Rebased { base, in_prompt },
            };
            if let Some((_, Twist { change: Change::Rebased { base, .. }, .. })) =
                ranked(lab, BASES.into_iter().map(with)).first()
            {
                twists.push(with(fitted(lab, *base, &with)));
            }
        }
        twists
    }

    /// The first step that is about as wrong as the worst, which has the fewest echoes of the steps before it.
    fn first_wrong_position(&self, dumped: &Logits) -> Result<Option<usize>> {
        let mut steps = Vec::new();
        self.driver.drive(self.tokens, self.prompt_len, &mut |call| {
            let outputs = call.run()?;
            for (position, own) in call.logits(&outputs) {
                steps.extend(dumped.get(&position).map(|got| (position, compare_output(got, &own).sqnr_db())));
            }
            Ok(outputs)
        })?;
        let bar = steps.iter().map(|(_, db)| db + ABOUT_AS_BAD_DB).fold(FLOAT32_PAIR_DB, f64::min);
        Ok(steps.iter().find(|(_, db)| *db < bar).map(|(position, _)| *position))
    }

    /// `dumped` has the logits that the device saved for the steps.
    pub(super) fn explaining_twist(&self, dumped: &Logits) -> Result<Option<Explanation>> {
        let Some(position) = self.first_wrong_position(dumped)? else { return Ok(None) };
        let start = position.saturating_sub(STEPS_BEFORE).max(self.prompt_len);
        let at_start = self.driver.drive(&self.tokens[..start], self.prompt_len, &mut |call| call.run())?;
        let mut last = None;
        self.driver.feed(self.tokens, start..position + 1, false, &mut at_start.clone(), &mut |call| {
            last.insert(call.clone()).run()
        })?;
        self.job.progress.start("trying faults", None);
        let at_step =
            Twisting { session: self, start: (start, &at_start), positions: vec![position], step: last.as_ref() };
        let over_steps = Twisting {
            positions: dumped.range(start..).take(STEPS).map(|own| *own.0).collect(),
            step: None,
            ..at_step
        };
        let labs = [over_steps.lab(dumped), at_step.lab(dumped)];
        let judge = |twist: Twist| {
            let both = |lab: &Lab<_>| Some([lab.measure(&None)?.sqnr_db, lab.measure(&Some(twist.clone()))?.sqnr_db]);
            let figures = [both(&labs[0])?, both(&labs[1])?];
            let is_fitted = matches!(twist.change, Change::Scaled { .. } | Change::Rebased { .. });
            let gain = if is_fitted { FITTED_GAIN_DB } else { GAIN_DB };
            // Among hundreds of offsets one may suit a single step by chance.
            let is_scanned = matches!(twist.change, Change::Positions { offset, .. } if offset.abs() > 1);
            let sqnr_db = figures
                .into_iter()
                .take(if is_scanned { 1 } else { 2 })
                .find(|&[before, after]| after > AGREES_DB.max(before + gain))?;
            let merit: f64 = figures.iter().map(|[_, after]| after.min(EXACT_DB)).sum();
            Some((merit, Explanation { twist, position, sqnr_db }))
        };
        let better = |best: (f64, Explanation), next: (f64, Explanation)| if next.0 > best.0 { next } else { best };
        let finalists = ranked(&labs[1], self.twists(position).into_iter()).into_iter().take(FINALISTS);
        let mut best = finalists.flat_map(|(_, twist)| refined(&labs[1], twist)).filter_map(judge).reduce(better);
        let fits: [&dyn Fn() -> Vec<Twist>; 2] = [&|| self.scanned(&labs[1], position), &|| self.rebased(&labs[0])];
        for fit in fits {
            if best.as_ref().is_none_or(|(_, own)| own.sqnr_db[1] < CONVINCING_DB) {
                best = best.into_iter().chain(fit().into_iter().filter_map(judge)).reduce(better);
            }
        }
        Ok(best.map(|(_, explanation)| explanation))
    }
}
