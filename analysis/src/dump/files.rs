//! A dump's tensors: which values they are for, and how to read them.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use driftscope_graph::{DType, Encoding, Graph, Tensor, ValueId};

use crate::Result;
use crate::align::{BETTER_DB, Layout, Likeness, Pair, Scale};
use crate::report::Found;

pub struct DumpedTensor {
    /// Bytes, if it is raw.
    pub tensor: Tensor,
    pub is_raw: bool,
    pub encoding: Option<Encoding>,
}

pub trait DumpSource: Sync {
    fn count(&self) -> usize;
    fn load(&self, sample: usize) -> Result<BTreeMap<String, DumpedTensor>>;
}

/// Runtimes make names fit for files, and Qualcomm's adds `@index`.
pub(crate) fn plain_name(name: &str) -> String {
    let name = name.rsplit_once('@').filter(|(_, index)| index.parse::<u32>().is_ok()).map_or(name, |(name, _)| name);
    name.replace(|letter: char| !letter.is_alphanumeric(), "_").trim_start_matches('_').to_owned()
}

/// The dump's name for each value that it has. `aliases` maps other names to the graph's.
pub fn dumped_names<'a>(
    graph: &Graph,
    aliases: &HashMap<String, String>,
    names: impl Iterator<Item = &'a String>,
) -> BTreeMap<ValueId, String> {
    let own = graph.by_name();
    let outputs = graph.outputs.iter().enumerate().map(|(index, output)| (format!("output_{index}"), output.value));
    let aliased = aliases.iter().filter_map(|(alias, name)| Some((alias.clone(), *own.get(name.as_str())?)));
    let exact: BTreeMap<String, ValueId> =
        outputs.chain(aliased).chain(own.iter().map(|(name, value)| ((*name).to_owned(), *value))).collect();
    let plain: HashMap<String, ValueId> = exact.iter().map(|(name, value)| (plain_name(name), *value)).collect();
    // A value that is there both as an output and under its own name is taken as the output.
    let (mut found, (outputs, others)): (_, (Vec<_>, Vec<_>)) =
        (BTreeMap::new(), names.partition(|name| name.starts_with("output_")));
    outputs.into_iter().chain(others).for_each(|name| {
        exact
            .get(name)
            .or(plain.get(&plain_name(name)))
            .into_iter()
            .for_each(|&value| _ = found.entry(value).or_insert(name.clone()))
    });
    found
}

impl DumpedTensor {
    /// The types that it may be read in, for a tensor like `like`. A raw file's size tells only their width.
    pub(crate) fn readings(&self, like: &Tensor) -> Vec<Tensor> {
        if !self.is_raw {
            return Vec::from_iter((self.tensor.len() == like.len()).then(|| self.tensor.clone()));
        }
        let types = [like.dtype(), DType::F32, DType::F16, DType::U16, DType::I16, DType::U8, DType::I8];
        let storage = Arc::new(self.tensor.bytes().to_vec());
        types
            .into_iter()
            .filter_map(|dtype| Tensor::from_storage(dtype, vec![like.len()], storage.clone(), 0..storage.len()).ok())
            .collect()
    }

    /// How to read it as `value`, whose reals should be `expected`.
    pub(super) fn paired(&self, graph: &Graph, value: ValueId, expected: &Tensor) -> Option<(Pair, DType)> {
        let judge = |tensor: Tensor| {
            // A tensor of the right shape is taken as it is, so that a wrong order shows as a fault.
            let layouts = if tensor.shape() == expected.shape() && !self.is_raw {
                vec![Layout::Same]
            } else {
                Layout::options(tensor.shape(), expected.shape())
            };
            let reals =
                self.encoding.as_ref().and_then(|encoding| driftscope_reference::dequantize(&tensor, encoding).ok());
            (
                Likeness::among(expected, reals.as_ref().unwrap_or(&tensor), graph[value].encoding.as_ref(), layouts),
                tensor.dtype(),
            )
        };
        let (Likeness { layout, encoding, .. }, dtype) = self
            .readings(expected)
            .into_iter()
            .map(judge)
            .reduce(|best, next| if next.0.db > best.0.db + BETTER_DB { next } else { best })?;
        let (encoding, scale) = encoding
            .map_or((self.encoding.clone().map(Arc::new), Scale::Stored), |(encoding, scale)| (Some(encoding), scale));
        Some((Pair { baseline: value, candidate: value, encoding, scale, layout, found: Found::Name }, dtype))
    }
}
