//! How well one of the candidate's tensors matches some of the baseline's.

use driftscope_graph::{Tensor, ValueId};

use super::{CLEARLY_BETTER_DB, Choice, ECHO_DB, Link, SETTLED_DB, STRONG_DB, Search, WEAK_DB};
use crate::align::likeness::Effort;
use crate::align::{Layout, Likeness, Pair, Scale, real};
use crate::report::Found;

impl Search<'_> {
    pub(super) fn link(
        &self,
        value: ValueId,
        tensor: &Tensor,
        option: ValueId,
        computes: bool,
        layouts: Option<Vec<Layout>>,
    ) -> Option<Link> {
        self.link_with(Effort::Look, (value, tensor), option, computes, layouts)
    }

    /// A link to each option. Once one matches closely, those that are hopeless at a glance get no closer look.
    pub(super) fn links_to(&self, own: (ValueId, &Tensor), options: &[Choice], computes: bool) -> Vec<Option<Link>> {
        if let Some(links) = self.links_with_exact_one(own, options, computes) {
            return links;
        }
        let link = |effort, option| self.link_with(effort, own, option, computes, None);
        let glances = Vec::from_iter(options.iter().map(|&(option, _)| link(Effort::Glance, option)));
        let is_hopeless =
            |glance: &Option<Link>| glance.as_ref().is_some_and(|own| own.db.is_finite() && own.db < WEAK_DB);
        let closer = |(glance, &(option, _)): (&Option<Link>, &Choice)| match is_hopeless(glance) {
            true => glance.clone(),
            false => link(Effort::Look, option),
        };
        let mut links = Vec::from_iter(glances.iter().zip(options).map(closer));
        if !links.iter().flatten().any(|link| link.db >= ECHO_DB) {
            for at in (0..options.len()).filter(|&at| is_hopeless(&glances[at])) {
                links[at] = link(Effort::Look, options[at].0);
            }
        }
        links
    }

    /// Between healthy float graphs one option matches exactly, and a few elements rule out the others.
    fn links_with_exact_one(
        &self,
        own: (ValueId, &Tensor),
        options: &[Choice],
        computes: bool,
    ) -> Option<Vec<Option<Link>>> {
        let link = |effort, option| self.link_with(effort, own, option, computes, None);
        let is_exact = |link: &Link| link.db >= SETTLED_DB && !self.is_spoken_for(link);
        let mut links = Vec::from_iter(options.iter().map(|&(option, _)| link(Effort::Peek, option)));
        if !links.iter().flatten().any(is_exact) {
            return None;
        }
        for (peek, (option, _)) in links.iter_mut().zip(options) {
            let is_ruled_out = peek.as_ref().is_some_and(|peek| peek.db.is_finite() && peek.db < ECHO_DB);
            if !is_ruled_out || self.namesakes[0].get(&own.0) == Some(option) {
                *peek = link(Effort::Look, *option);
            }
        }
        links.iter().flatten().any(is_exact).then_some(links)
    }

    fn link_with(
        &self,
        effort: Effort,
        (value, tensor): (ValueId, &Tensor),
        option: ValueId,
        computes: bool,
        layouts: Option<Vec<Layout>>,
    ) -> Option<Link> {
        self.length(option).filter(|&length| length == tensor.len() && length > 0)?;
        let (truth, stored) = (&self.truth(option)?, self.graph()[value].encoding.clone());
        let reals = real(self.graph(), value, tensor.clone());
        // Wide integers are accumulators or indices, never a quantized tensor.
        let comparable = reals.dtype().is_float() == truth.dtype().is_float()
            || (truth.dtype().is_float() && tensor.dtype().size() <= 2);
        comparable.then_some(())?;
        let known = self.baseline[option].encoding.as_ref();
        let among = |layouts| Likeness::with_effort(truth, &reals, known, layouts, effort);
        let is_image = matches!(*reals.shape(), [n, h, w, c] if truth.shape() == [n, c, h, w]);
        let has_usual = layouts.is_none() && is_image && self.graph()[value].origin.class.is_channels_last();
        let best = among(layouts.unwrap_or_else(|| Layout::options(reals.shape(), truth.shape())));
        // Between tensors that differ, an unusual order of axes may be a little better by chance.
        let usual = (has_usual && best.db < STRONG_DB).then(|| among(vec![Layout::Own(vec![0, 3, 1, 2])]));
        let Likeness { db, layout, encoding } =
            usual.filter(|own| own.db + CLEARLY_BETTER_DB > best.db).unwrap_or(best);
        let (encoding, scale) = encoding.map_or((stored, Scale::Stored), |(encoding, scale)| (Some(encoding), scale));
        (encoding.is_some() || reals.dtype().is_float() == truth.dtype().is_float()).then_some(())?;
        let pair = Pair { baseline: option, candidate: value, encoding, scale, layout, found: Found::Values };
        Some(Link { pair, db, shape: tensor.shape().to_vec(), computes, is_echo: self.partners.contains_key(&option) })
    }
}
