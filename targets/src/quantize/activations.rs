//! The encoding of each group of activations.

use std::collections::HashMap;
use std::sync::Arc;

use driftscope_graph::{Encoding, ValueId};
use driftscope_reference::Program;

use super::encodings::{activation_encoding, as_activation, fixed_encoding, ruled_encoding};
use super::roles::Roles;
use super::sharing::Sharing;
use super::{Memo, given, running};
use crate::Result;
use crate::calibrate::{Calibration, Extent};
use crate::change::{Format, ObserverKind, Settings};
use crate::settings::SettingsTable;
use crate::vendors::Tools;

/// All that a plan is made from.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub program: &'a Program,
    pub calibration: &'a Calibration,
    pub settings: &'a SettingsTable,
    pub tools: &'a Tools,
    pub memo: &'a Memo,
}

impl<'a> Context<'a> {
    pub fn settings_of(self, value: ValueId) -> &'a Settings {
        self.settings.of(&self.program.graph()[value].origin)
    }

    /// A rule for any tensor of a group sets the group's observer.
    fn observer_of(self, members: &[ValueId]) -> &'a Settings {
        let mut all = members.iter().map(|&member| self.settings_of(member));
        all.find(|own| !self.settings.observes_by_default(own)).unwrap_or(self.settings_of(members[0]))
    }
}

pub struct Activations<'a> {
    context: Context<'a>,
    pub sharing: Sharing,
    /// By group, for those whose observer counts no values.
    running: Vec<Extent>,
    /// By the first tensor of a group, and whether that stands apart from it.
    known: HashMap<(ValueId, bool, Format), Arc<Encoding>>,
}

/// Whether it is a moving average or a min/max, if it is either.
fn averages(settings: &Settings) -> Option<bool> {
    match settings.observer {
        ObserverKind::MovingAverage => Some(true),
        ObserverKind::MinMax => Some(false),
        ObserverKind::Histogram | ObserverKind::Percentile => None,
    }
}

impl<'a> Activations<'a> {
    pub fn new(context: Context<'a>, roles: &Roles) -> Self {
        let graph = context.program.graph();
        let sharing = Sharing::new(graph, roles, context.settings, context.tools);
        let kind = |first: ValueId| {
            let format = context.settings_of(first).activation(context.tools);
            let is_fixed = (context.tools.quantizer.fixed_encoding)(&graph[first].op, format).is_some();
            Some((averages(context.observer_of(&sharing.group(first).members))?, is_fixed))
        };
        let running =
            running::ranges(graph, context.calibration, roles, &sharing, context.tools.quantizer.averaging, kind);
        Self { context, sharing, running, known: HashMap::new() }
    }

    /// The encoding of the group that `value` is in.
    pub fn shared(&mut self, value: ValueId, format: Format) -> Result<Arc<Encoding>> {
        let Context { program, calibration, settings, tools, memo } = self.context;
        let (graph, group) = (program.graph(), self.sharing.group(value));
        let is_given = given(graph, settings, value).is_some();
        let members = if is_given { &[value] } else { &group.members[..] };
        let imported = members.iter().find_map(|&member| given(graph, settings, member));
        // One given encoding serves every reader, whatever format it asks for.
        let format = imported.map_or(format, |own| Format { bits: own.bits(), symmetric: false });
        let key = (members[0], is_given, format);
        if let Some(encoding) = self.known.get(&key) {
            return Ok(encoding.clone());
        }
        let ruled = |&member: &ValueId| ruled_encoding(&graph[member], self.context.settings_of(member), format, tools);
        // A group has the observer of its first tensor, so a sigmoid that comes later fixes nothing.
        let prescribed = (imported.map(|own| as_activation(own, tools)))
            .or_else(|| members.iter().find_map(ruled))
            .or_else(|| fixed_encoding(&graph[members[0]].op, format, tools));
        let observer = self.context.observer_of(members);
        let encoding = Arc::new(match prescribed {
            Some(prescribed) => prescribed,
            None if averages(observer).is_some() => {
                activation_encoding(self.running[self.sharing.number(value)], format, tools)
            }
            None => activation_encoding(
                memo.range(program, calibration, &group.observed, observer, format.bits)?,
                format,
                tools,
            ),
        });
        self.known.insert(key, encoding.clone());
        Ok(encoding)
    }

    /// By the least and greatest value of this tensor alone.
    pub fn apart(&mut self, value: ValueId, format: Format) -> Arc<Encoding> {
        let extent = self.context.calibration.observer(value).extent;
        let encoding = || Arc::new(activation_encoding(extent, format, self.context.tools));
        self.known.entry((value, true, format)).or_insert_with(encoding).clone()
    }
}
