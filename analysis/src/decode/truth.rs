//! What the logits and each attention should be at every position.

use std::collections::BTreeMap;

use driftscope_graph::Tensor;
use driftscope_reference::Run;

use super::driver::{Call, Driver, Memory, Phase};
use super::io::Io;
use super::sites::{joined, picked};
use crate::Result;

/// Each is `[heads, positions, width]`.
pub struct Layer {
    pub query: Tensor,
    pub keys: Tensor,
    pub values: Tensor,
    pub output: Tensor,
}

pub type Logits = BTreeMap<usize, Tensor>;

/// `[positions, classes]`, or nothing if one is missing or has other classes.
pub fn stacked(logits: &Logits, positions: &[usize]) -> Tensor {
    let row = |position| logits.get(position).and_then(|row| row.reshaped([1, row.len()]).ok());
    let rows: Option<Vec<Tensor>> = positions.iter().map(row).collect();
    rows.and_then(|rows| joined(&rows, 0)).unwrap_or(Tensor::vector(Vec::<f32>::new()))
}

pub struct Truth {
    pub logits: Logits,
    /// Empty if an attention could not be read.
    pub layers: Vec<Layer>,
}

/// An attention's result as `[heads, rows, width]`.
pub fn by_head(output: &Tensor, heads: usize) -> Option<Tensor> {
    let width = *output.shape().last()?;
    output.reshaped([heads, output.len().checked_div(heads * width)?, width]).ok()
}

impl Truth {
    /// The graph over all the tokens, in as few calls as it allows.
    pub fn new(phase: &Phase, tokens: &[i64], reads_layers: bool) -> Result<Self> {
        let sites = &phase.sites[..if reads_layers { phase.sites.len() } else { 0 }];
        let (mut logits, mut parts) = (Logits::new(), vec![Vec::<Option<[Tensor; 4]>>::new(); sites.len()]);
        let mut execute = |call: &mut Call| {
            let fresh = Run::new(&phase.program, &call.inputs);
            let mut run = fresh.clone();
            sites.iter().for_each(|site| (site.watch(&mut run), run.watch(site.output)).0);
            for (site, parts) in sites.iter().zip(&mut parts) {
                let (output, view) = (run.take(site.output)?, site.view(&mut run, &fresh));
                let (rows, slots) = (0..call.positions.len(), || call.slots[call.positions.clone()].iter().copied());
                parts.push(view.and_then(|view| {
                    let output = picked(&by_head(&output, view.query.shape()[0])?, 1, rows.clone())?;
                    Some([
                        picked(&view.query, 1, rows)?,
                        picked(&view.keys, 1, slots())?,
                        picked(&view.values, 1, slots())?,
                        output,
                    ])
                }));
            }
            let outputs = run.outputs()?;
            logits.extend(call.logits(&outputs[phase.ports.logits]));
            Ok(outputs)
        };
        Driver { prefill: phase, decode: phase, io: &Io::default() }.feed(
            tokens,
            0..tokens.len(),
            true,
            &mut Memory::default(),
            &mut execute,
        )?;
        let layer = |parts: Vec<Option<[Tensor; 4]>>| {
            let parts: Vec<[Tensor; 4]> = parts.into_iter().collect::<Option<_>>()?;
            let whole = |at: usize| joined(&parts.iter().map(|part| part[at].clone()).collect::<Vec<_>>(), 1);
            Some(Layer { query: whole(0)?, keys: whole(1)?, values: whole(2)?, output: whole(3)? })
        };
        Ok(Self { logits, layers: parts.into_iter().map(layer).collect::<Option<_>>().unwrap_or_default() })
    }
}
