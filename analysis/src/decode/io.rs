//! The `--io` file: the roles that overrule what is inferred, and the habits of the user's own runner.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;

use driftscope_targets::{TargetError, parse_versioned};
use serde::Deserialize;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Io {
    /// Without one, the rule that the graph's own mask follows, or else SmartMask.
    pub(super) update: Option<Update>,
    /// The rule by which the mask is built, if it is not the one by which the cache is.
    pub(super) mask_update: Option<Update>,
    pub(super) mask_value: Option<f64>,
    pub(super) first_position: i64,
    /// Added to the positions after the prompt.
    pub(super) decode_offset: i64,
    /// Whether the runner clears the recurrent state before each prompt. By default it does.
    pub(super) resets: Option<bool>,
    pub(super) logits: Option<String>,
    pub(super) inputs: BTreeMap<String, Role>,
    /// By input: the output that it is fed from.
    pub(super) caches: BTreeMap<String, String>,
    pub(super) sequence_axes: BTreeMap<String, usize>,
    /// By mask input: how many of the latest tokens it shows, the current one included.
    pub(super) windows: BTreeMap<String, NonZeroUsize>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Update {
    /// Entries fill the cache from its start.
    #[default]
    SmartMask,
    /// The newest entry is at the cache's end.
    ShiftPointer,
    /// Nothing is fed back after the prompt.
    Never,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Role {
    Tokens,
    /// The tokens, after the embedding.
    Embeddings,
    Position,
    Mask,
    Cache,
    /// The same in every call, such as what an encoder gave.
    Given,
    Zeros,
    Ones,
}

impl Io {
    pub fn parse(text: &str) -> Result<Self, TargetError> {
        parse_versioned(text, "an --io file")
    }

    /// Without the runner's habits.
    pub(super) fn roles_only(&self) -> Self {
        let Self { logits, inputs, caches, sequence_axes, windows, .. } = self.clone();
        Self { logits, inputs, caches, sequence_axes, windows, ..Self::default() }
    }

    /// The names that it gives to inputs.
    pub(super) fn input_names(&self) -> impl Iterator<Item = &String> {
        self.inputs.keys().chain(self.caches.keys()).chain(self.sequence_axes.keys()).chain(self.windows.keys())
    }
}

/// A file with what is known filled in. `roles` and `caches` have a name and what goes with it, if that is known.
pub fn template(roles: &[(&str, Option<Role>)], caches: &[(&str, Option<&str>)]) -> String {
    let quoted = |text: &str| serde_json::json!(text).to_string();
    let role = |(name, role): &(&str, Option<Role>)| {
        format!("{} = \"{}\"\n", quoted(name), role.map_or("?".to_owned(), |role| format!("{role:?}").to_lowercase()))
    };
    let cache =
        |(input, output): &(&str, Option<&str>)| format!("{} = {}\n", quoted(input), quoted(output.unwrap_or("?")));
    format!(
        "version = 1\n# update = \"smart-mask\"\n# mask_value = -255.0\n# first_position = 0\n\n\
         [inputs] # tokens, embeddings, position, mask, cache, given, zeros or ones\n{}\n[caches] # the output that feeds each cache\n{}\n\
         [sequence_axes] # for a cache whose axis of positions cannot be told\n",
        roles.iter().map(role).collect::<String>(),
        caches.iter().map(cache).collect::<String>()
    )
}
