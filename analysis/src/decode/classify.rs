//! Names the fault of one attention whose result is wrong, from what it sees.

use driftscope_graph::{DType, Tensor};
use driftscope_measures::metrics::affine_fit;

use super::driver::Call;
use super::io::Role;
use super::sites::{View, entry, picked, sqnr_db};
use super::truth::{Layer, Row};
use crate::figure;
use crate::report::Kind;

/// Entries are rotated if their pairs' lengths agree this much better than their values.
const ROTATED_DB: f64 = 12.0;
/// Another order of reading must gain this and reach that. It restores only some entries, so little is asked.
const REORDERED_GAIN_DB: f64 = 3.0;
const REORDERED_DB: f64 = 4.0;
/// An entry below the first is another token's, and below the second no rounding of the right one.
const FOREIGN_ENTRY_DB: f64 = 6.0;
const DOUBTFUL_ENTRY_DB: f64 = 20.0;

#[derive(Clone)]
pub struct Fault {
    pub kind: Kind,
    /// Whether it is in the keys (1) or the values (2).
    pub operand: usize,
    /// What is wrong, as a sentence about "it", the layer.
    pub what: String,
    pub advice: Advice,
    pub repair: Repair,
}

/// What is put right to prove a fault.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Repair {
    Mask,
    /// The keys and values, with the layer's own query.
    Entries,
    Everything,
}

pub struct Scene<'a> {
    pub call: &'a Call<'a>,
    pub view: &'a View,
    pub layers: &'a [Layer],
    pub layer: usize,
    /// Where each of the truth's entries belongs.
    pub slots: &'a [Option<usize>],
    pub position: usize,
    /// Tensors that agree to this are the same.
    pub same_db: f64,
}

/// How many heads in a row are copies of one, as in grouped-query attention.
pub fn copies(tensor: &Tensor) -> usize {
    let (heads, values) = (tensor.shape()[0], tensor.values::<f32>());
    let head = |at: usize| &values[at * values.len() / heads..][..values.len() / heads];
    (1..heads).take_while(|&at| head(at) == head(0)).count() + 1
}

impl Fault {
    pub fn new(kind: Kind, operand: usize, what: String, advice: Advice) -> Self {
        Self { kind, operand, what, advice, repair: Repair::Entries }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Advice {
    Position,
    Mask,
    Crossed,
    Encoding,
    Order,
    Slot,
    Stale,
    Elsewhere,
    Follow,
    Window,
    Wrap,
    Renew,
    Carry,
    Reset,
    Base,
}

impl Advice {
    pub fn text(self) -> &'static str {
        match self {
            Self::Position => "Give each token its own position, counted from the start of the prompt.",
            Self::Mask => "Unmask just the slots that hold the tokens so far, the current one included.",
            Self::Crossed => "Feed each cache from its own output, and read it in its own place.",
            Self::Encoding => "Give the cache one encoding in both graphs, or requantize it between them.",
            Self::Order => "Read the cache in the order of axes in which it is written.",
            Self::Slot => "Write each token's entry at the slot that the mask shows for it.",
            Self::Stale => "Keep each step's new entries: write them, return them, and feed them to the next step.",
            Self::Elsewhere => "Compare the two graphs up to this layer; the cache is not the cause.",
            Self::Follow => "Follow these entries from their write to this read, for a cast or a rounding on the way.",
            Self::Window => "Show this layer as many of the latest tokens as its window has, the current one included.",
            Self::Wrap => "Write each entry at its position modulo the ring's length.",
            Self::Renew => {
                "Compute the cross-attention's keys and values from each new encoder output, and keep them for every step."
            }
            Self::Carry => "Write this state in each call, return it, and feed it to the next.",
            Self::Reset => "Set this state to zeros before each prompt.",
            Self::Base => "Compute the rotary angles with the model's own base, `rope_theta`.",
        }
    }
}

/// The orders of heads, positions and width. The first three are in use.
pub const ORDERS: [[usize; 3]; 6] = [[0, 1, 2], [1, 0, 2], [0, 2, 1], [1, 2, 0], [2, 0, 1], [2, 1, 0]];

pub fn layout_words(parts: &str, written: [usize; 3], read: [usize; 3]) -> String {
    let [written, read] =
        [written, read].map(|order| format!("[B,{}]", order.map(|axis| ["N", "S", "H"][axis]).join(",")));
    format!(
        "its {parts} are stored as {written} and read as {read}, for N heads, S positions and H values a head. A reshape stands in for a transposition, or the graphs disagree."
    )
}

const PARTS: [&str; 3] = ["query", "keys", "values"];

impl Scene<'_> {
    fn seen(&self, operand: usize) -> &Tensor {
        [&self.view.query, &self.view.keys, &self.view.values][operand]
    }

    fn right(&self, layer: usize, operand: usize) -> &Tensor {
        let layer = &self.layers[layer];
        [&layer.query, &layer.keys, &layer.values][operand]
    }

    fn is_same(&self, expected: &[f32], got: &[f32]) -> bool {
        sqnr_db(expected, got) >= self.same_db
    }

    /// What the truth attends to at this position.
    fn due(&self) -> &Row {
        &self.layers[self.layer].rows[self.position]
    }

    fn is_cross(&self) -> bool {
        self.layers[self.layer].is_cross
    }

    /// The truth's entry for a position, and what the attention has in its place.
    fn entries(&self, operand: usize, position: usize) -> [Vec<f32>; 2] {
        let at = if operand == 0 { Some(position - self.call.positions.start) } else { self.slots[position] };
        [entry(self.right(self.layer, operand), position), at.map_or(Vec::new(), |at| entry(self.seen(operand), at))]
    }

    fn is_right(&self, operand: usize, position: usize) -> bool {
        let [right, seen] = self.entries(operand, position);
        self.is_same(&right, &seen)
    }

    fn wrong_positions(&self, operand: usize) -> Vec<usize> {
        self.due().entries().filter(|&at| self.slots[at].is_some() && !self.is_right(operand, at)).collect()
    }

    /// The position that the runner gives, if it is not the one that is due.
    fn wrongly_fed(&self) -> Option<String> {
        let fed = *self.call.inputs[self.call.phase.having(Role::Position).next()?].values::<i64>().first()?;
        let due = self.call.positions.start;
        (fed != due as i64).then(|| format!("The runner gives position {fed} where {due} is due."))
    }

    /// A rotary embedding turns pairs of a head's values, either neighbours or half a head apart, and keeps their lengths.
    fn is_rotated(&self, operand: usize, position: usize) -> bool {
        let width = self.seen(operand).shape()[2];
        let lengths = |entry: &[f32], apart: usize| -> Vec<f32> {
            (0..entry.len())
                .filter(|at| (at % width / apart).is_multiple_of(2))
                .map(|at| entry[at].hypot(*entry.get(at + apart).unwrap_or(&0.0)))
                .collect()
        };
        let [right, seen] = self.entries(operand, position);
        [1, width / 2, width / 4, width / 8].into_iter().any(|apart| {
            apart > 0
                && sqnr_db(&lengths(&right, apart), &lengths(&seen, apart))
                    >= self.same_db.max(sqnr_db(&right, &seen) + ROTATED_DB)
        })
    }

    fn rotation(&self, operand: usize, position: usize) -> Fault {
        let cause = self.wrongly_fed().unwrap_or_else(|| {
            "The rotary angles are looked up at another position than the token's, or have another base.".to_owned()
        });
        let what = format!(
            "its {} for position {position} have the right lengths and another rotation. {cause}",
            ["queries", "keys"][operand]
        );
        Fault { repair: Repair::Everything, ..Fault::new(Kind::KvPosition, 1, what, Advice::Position) }
    }

    /// Set if the mask shows an unbroken run of the latest tokens, and another number of them than the truth's.
    fn window(&self, own: &Row) -> Option<Fault> {
        let latest = |row: &Row| {
            Some(row.visible.iter().rev().take_while(|&&shown| shown).count())
                .filter(|&count| count == row.entries().count())
        };
        let (count, due) = (latest(own)?, latest(self.due())?);
        let window = self.layers[self.layer].window();
        // A mask that hides the first token from the first step on has no window.
        if count == due || self.is_cross() || (window.is_none() && self.call.positions.start > count) {
            return None;
        }
        let due = window.map_or("all of them".to_owned(), |window| format!("{window}"));
        let has_room = self.due().entries().all(|at| self.slots[at].is_some());
        let what = format!(
            "its {} the last {count} tokens, and its window should have {due}.",
            if has_room { "mask shows" } else { "cache has room for" }
        );
        let repair = if has_room { Repair::Mask } else { Repair::Entries };
        Some(Fault { repair, ..Fault::new(Kind::KvMask, 1, what, Advice::Window) })
    }

    fn mask(&self) -> Option<Fault> {
        let (row, due) = (self.position - self.call.positions.start, self.due());
        let slots = &self.slots[..due.visible.len()];
        let (visible, own) = (self.view.visible.get(row)?, Row::of(self.view, row, slots));
        let empty = Vec::from_iter((0..visible.len()).filter(|&slot| visible[slot] && !slots.contains(&Some(slot))));
        if let Some(fault) = self.window(&own).filter(|_| empty.is_empty()) {
            return Some(fault);
        }
        let hidden = Vec::from_iter(due.entries().filter(|&at| !own.visible[at]));
        let shown = Vec::from_iter(own.entries().filter(|&at| !due.visible[at]));
        if [&hidden, &shown, &empty].iter().all(|all| all.is_empty()) {
            return self.bias(&own);
        }
        let list = |all: &[usize]| {
            all.iter().take(4).map(usize::to_string).collect::<Vec<_>>().join(", ")
                + if all.len() > 4 { " and more" } else { "" }
        };
        let parts = [
            (&hidden, "hides the token at position"),
            (&shown, "shows the token at position"),
            (&empty, "shows the empty slot"),
        ]
        .into_iter()
        .filter(|(all, _)| !all.is_empty());
        let what = parts
            .map(|(all, words)| format!("{words} {}", list(all)))
            .reduce(|first, second| format!("{first}, and {second}"))?;
        let what = format!("its mask {what}. The cache itself is right.");
        Some(Fault { repair: Repair::Mask, ..Fault::new(Kind::KvMask, 1, what, Advice::Mask) })
    }

    fn bias(&self, own: &Row) -> Option<Fault> {
        let due = &self.due().bias;
        if due.is_empty() && !own.bias.is_empty() {
            let what = "its mask adds something to the scores of real tokens.".to_owned();
            return Some(Fault { repair: Repair::Mask, ..Fault::new(Kind::KvMask, 1, what, Advice::Mask) });
        }
        let what = format!("its scores get the bias of another position. {}", self.wrongly_fed().unwrap_or_default());
        let is_wrong = !due.is_empty() && !self.is_same(due, &own.bias);
        is_wrong.then(|| Fault { repair: Repair::Mask, ..Fault::new(Kind::KvPosition, 1, what, Advice::Position) })
    }

    fn crossed(&self, operand: usize, position: usize) -> Option<Fault> {
        let seen = &self.entries(operand, position)[1];
        let mut others = (0..self.layers.len()).flat_map(|layer| [(layer, 1), (layer, 2)]);
        let (layer, part) =
            others.find(|&(layer, part)| self.is_same(&entry(self.right(layer, part), position), seen))?;
        let whose = if layer == self.layer { "its own" } else { "another layer's" };
        let what = format!(
            "where it expects its {} it finds {whose} {}. Two caches of the same shape are wired the wrong way round.",
            PARTS[operand], PARTS[part]
        );
        Some(Fault::new(Kind::KvLayout, operand, what, Advice::Crossed))
    }

    fn rescaled(&self, operand: usize, wrong: &[usize]) -> Option<Fault> {
        let [right, seen]: [Vec<f32>; 2] = [0, 1]
            .map(|side| wrong.iter().flat_map(|&position| self.entries(operand, position)[side].clone()).collect());
        let fit = affine_fit(&Tensor::vector(right), &Tensor::vector(seen))?;
        let change = if fit.is_shift() {
            format!("shifted by {}", figure(fit.offset))
        } else {
            format!("{} times as large as they were written", figure(fit.slope))
        };
        let what = format!(
            "it reads its {} {change}. The cache's codes are written with one scale or zero point, and read with another.",
            PARTS[operand]
        );
        Some(Fault::new(Kind::KvEncoding, operand, what, Advice::Encoding))
    }

    /// Tries every order of heads, positions and width in which the cache may be written, against every order of reading.
    fn reordered(&self, operand: usize) -> Option<Fault> {
        // In the first call there is no past, so the call's own entries have to do.
        let past = if self.call.positions.start > 0 { self.call.positions.start } else { self.call.positions.end };
        let past = Vec::from_iter(
            (0..if self.is_cross() { self.slots.len() } else { past }).filter(|&at| self.slots[at].is_some()),
        );
        let (right, seen) = (self.right(self.layer, operand), self.seen(operand));
        let heads = || (0..right.shape()[0]).step_by(copies(right));
        let wanted = picked(&picked(right, 0, heads())?, 1, past.clone())?.cast(DType::F32);
        // The current tokens may be appended to the cache proper.
        let lengths = [seen.shape()[1], seen.shape()[1].saturating_sub(self.call.rows)];
        let trials = lengths
            .into_iter()
            .flat_map(|length| ORDERS.into_iter().flat_map(move |read| ORDERS.map(|written| (length, read, written))));
        let judge = |(length, read, written): (usize, [usize; 3], [usize; 3])| {
            let own = picked(&picked(seen, 0, heads())?, 1, 0..length)?;
            let back = [0, 1, 2].map(|axis| written.iter().position(|&from| from == axis).unwrap_or(0));
            let restored =
                own.permuted(&read).ok()?.reshaped(written.map(|axis| own.shape()[axis])).ok()?.permuted(&back).ok()?;
            Some((
                sqnr_db(wanted.bits(), picked(&restored, 1, past.iter().filter_map(|&at| self.slots[at]))?.bits()),
                read,
                written,
            ))
        };
        let (as_is, ..) = judge((lengths[0], ORDERS[0], ORDERS[0]))?;
        let (_, read, written) = trials
            .filter_map(judge)
            .filter(|(db, ..)| *db > (as_is + REORDERED_GAIN_DB).max(REORDERED_DB))
            .reduce(|best, next| if next.0 > best.0 { next } else { best })?;
        Some(Fault::new(Kind::KvLayout, operand, layout_words(PARTS[operand], written, read), Advice::Order))
    }

    fn misplaced(&self, operand: usize, position: usize) -> Option<Fault> {
        // Two equal tokens have equal values in the first layer, so a slot that belongs to another does not count.
        let is_taken = |slot: usize| {
            (0..self.due().visible.len()).any(|other| self.slots[other] == Some(slot) && self.is_right(operand, other))
        };
        let right = &self.entries(operand, position)[0];
        let slot = (0..self.seen(operand).shape()[1])
            .find(|&slot| self.is_same(right, &entry(self.seen(operand), slot)) && !is_taken(slot))?;
        let count = self.seen(operand).shape()[1];
        let (cause, advice) = match position >= count {
            true => (format!("Its ring of {count} slots wraps wrongly."), Advice::Wrap),
            false => ("The write goes to the wrong place.".to_owned(), Advice::Slot),
        };
        let what = format!(
            "its {} for position {position} are in slot {slot}, and belong in slot {}. {cause}",
            PARTS[operand], self.slots[position]?
        );
        Some(Fault::new(Kind::KvPosition, operand, what, advice))
    }

    /// Keys that the graph computes in this call cannot be old.
    fn stale_cross(&self, operand: usize, position: usize) -> Option<Fault> {
        let (phase, [right, seen]) = (self.call.phase, self.entries(operand, position));
        phase.sites[self.layer].cache(phase.graph(), operand)?;
        let found = if seen.iter().all(|&value| value == seen[0]) {
            "are blank"
        } else {
            "are not those of this encoder output"
        };
        let what = format!(
            "the cached {} of its cross-attention {found}. They were never written, or are left from another input.",
            PARTS[operand]
        );
        (sqnr_db(&right, &seen) < DOUBTFUL_ENTRY_DB).then(|| Fault::new(Kind::KvStale, operand, what, Advice::Renew))
    }

    fn stale(&self, operand: usize, position: usize) -> Option<Fault> {
        if self.is_cross() {
            return self.stale_cross(operand, position);
        }
        let [right, seen] = &self.entries(operand, position);
        let was_fed = |value: f32| {
            self.call
                .inputs
                .iter()
                .any(|input| input.dtype().is_float() && input.rank() >= 3 && input.values::<f32>().contains(&value))
        };
        let is_past = position < self.call.positions.start;
        // What padding left in the slot may resemble the entry, but rounding would have spoilt those before it too.
        let is_alone = is_past && position > 0 && self.wrong_positions(operand) == [position];
        let is_lost = seen.iter().all(|&value| value == seen[0])
            || (is_alone && sqnr_db(right, seen) < DOUBTFUL_ENTRY_DB)
            || (sqnr_db(right, seen) < FOREIGN_ENTRY_DB
                && (is_past || seen.iter().take(3).all(|&value| was_fed(value))));
        let what = format!(
            "its cache never got the {} of position {position}: that slot holds something older. The new entries are not written, not returned or not fed back.",
            PARTS[operand]
        );
        is_lost.then(|| Fault::new(Kind::KvStale, operand, what, Advice::Stale))
    }

    pub fn fault(&self) -> Fault {
        let elsewhere = |what: &str| Fault {
            repair: Repair::Everything,
            ..Fault::new(Kind::OpMismatch, 0, what.to_owned(), Advice::Elsewhere)
        };
        if !self.is_right(0, self.position) {
            return match self.wrongly_fed() {
                _ if self.is_rotated(0, self.position) => self.rotation(0, self.position),
                Some(cause) => Fault {
                    kind: Kind::KvPosition,
                    advice: Advice::Position,
                    ..elsewhere(&format!("its query is wrong already. {cause}"))
                },
                None => elsewhere(
                    "its query is wrong already. The graphs differ before it, in a weight, an operator or a learned position.",
                ),
            };
        }
        let Some((operand, wrong)) = [1, 2]
            .into_iter()
            .map(|operand| (operand, self.wrong_positions(operand)))
            .find(|(_, wrong)| !wrong.is_empty())
        else {
            return self.mask().unwrap_or_else(|| {
                elsewhere(
                    "its query, cache and mask are right, and its result is not. Its scale or its operator differs.",
                )
            });
        };
        let first = wrong[0];
        (self.crossed(operand, first))
            .or_else(|| {
                self.misplaced(operand, first)
                    .filter(|_| wrong.iter().take(4).all(|&other| self.misplaced(operand, other).is_some()))
            })
            // A wrong write also spoils the entry that it lands on, which is then nowhere.
            .or_else(|| self.misplaced(operand, *wrong.last()?).filter(|fault| fault.advice == Advice::Wrap))
            .or_else(|| self.rescaled(operand, &wrong))
            .or_else(|| self.reordered(operand))
            .or_else(|| (operand == 1 && self.is_rotated(1, first)).then(|| self.rotation(1, first)))
            .or_else(|| self.stale(operand, first))
            .unwrap_or_else(|| {
                match self.is_cross() || wrong.iter().any(|position| self.call.positions.contains(position)) {
                    true => elsewhere(
                        "its new keys or values are wrong as they are computed. \
                     The graphs differ in that projection.",
                    ),
                    false => Fault::new(
                        Kind::OpMismatch,
                        operand,
                        format!(
                            "its cached {} of position {first} are wrong, and its new ones are right. \
                         No known fault of a cache explains what changed them.",
                            PARTS[operand]
                        ),
                        Advice::Follow,
                    ),
                }
            })
    }
}
