//! Greedy generation, and the signs of a broken one.

use driftscope_graph::Tensor;

use super::driver::{Call, Driver};
use super::io::Io;
use super::phase::Phase;
use super::truth::logits;
use crate::report::Generated;
use crate::{AnalysisError, Result};

pub trait Vocabulary {
    fn text(&self, tokens: &[i64]) -> String;
    fn is_end(&self, token: i64) -> bool;
}

fn best(logits: Option<&Tensor>, label: &str) -> Result<i64> {
    let missing =
        || AnalysisError::Mismatch(format!("{label} gives logits only for its last row, which is padding here"));
    let scores = logits.ok_or_else(missing)?.values::<f32>();
    Ok((0..scores.len()).fold(0, |best, at| if scores[at] > scores[best] { at } else { best }) as i64)
}

fn extend(
    prompt: &[i64],
    steps: usize,
    vocabulary: &dyn Vocabulary,
    mut next: impl FnMut(&[i64]) -> Result<i64>,
) -> Result<Vec<i64>> {
    let mut tokens = prompt.to_vec();
    while tokens.len() < prompt.len() + steps
        && tokens[prompt.len()..].last().is_none_or(|&last| !vocabulary.is_end(last))
    {
        tokens.push(next(&tokens)?);
    }
    Ok(tokens.split_off(prompt.len()))
}

/// Without a cache: all the tokens again for each new one.
pub fn by_truth(phase: &Phase, io: &Io, prompt: &[i64], steps: usize, vocabulary: &dyn Vocabulary) -> Result<Vec<i64>> {
    extend(prompt, steps, vocabulary, |tokens| {
        best(logits(phase, tokens, io, &mut |call| call.run())?.get(&(tokens.len() - 1)), &phase.label)
    })
}

pub fn by_driver(driver: Driver, prompt: &[i64], steps: usize, vocabulary: &dyn Vocabulary) -> Result<Vec<i64>> {
    let mut memory = driver.at_start(prompt)?;
    extend(prompt, steps, vocabulary, |tokens| {
        let (is_prompt, mut last) = (tokens.len() == prompt.len(), None);
        driver.feed(
            tokens,
            if is_prompt { 0 } else { tokens.len() - 1 }..tokens.len(),
            is_prompt,
            &mut memory,
            &mut |call: &mut Call| {
                let outputs = call.phase.program.run(&call.inputs)?;
                last = call.logits(&outputs).pop();
                Ok(outputs)
            },
        )?;
        best(last.as_ref().map(|(_, logits)| logits), &driver.prefill.label)
    })
}

/// The length of a run that the tokens end by repeating three times, over six tokens at least.
fn repeats(tokens: &[i64]) -> Option<usize> {
    let is_period = |period: usize| {
        let span = (3 * period).max(6);
        tokens.len() >= span
            && tokens[tokens.len() - span..].windows(period + 1).all(|window| window[0] == window[period])
    };
    (1..=tokens.len() / 3).find(|&period| is_period(period))
}

/// `right` is the truth's continuation.
pub fn described(tokens: Vec<i64>, right: &[i64], vocabulary: &dyn Vocabulary) -> Generated {
    let first = (0..tokens.len().max(right.len())).find(|&at| tokens.get(at) != right.get(at));
    Generated {
        text: vocabulary.text(&tokens),
        first_difference: first.map(|at| [at, vocabulary.text(&tokens[..at]).chars().count()]),
        repeats: repeats(&tokens),
        ends: tokens.last().is_some_and(|&last| vocabulary.is_end(last)),
        tokens,
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_loop_is_three_repeats_at_the_end() {
        assert_eq!(super::repeats(&[5, 1, 2, 1, 2, 1, 2]), Some(2));
        assert_eq!(super::repeats(&[5, 7, 7, 7, 7, 7, 7]), Some(1));
        assert_eq!(super::repeats(&[7, 7, 7, 7, 7, 7, 5]), None);
    }
}
