//! Whisper's log-mel spectrogram.

use std::f64::consts::TAU;

use driftscope_graph::Tensor;
use realfft::RealFftPlanner;
use serde::Deserialize;

use crate::Result;

/// Slaney's scale is linear up to 1 kHz, which is 15 mels, and then has 27 mels for each factor of 6.4.
const KNEE_HZ: f64 = 1000.0;
const KNEE_MELS: f64 = 15.0;
const OCTAVE_MELS: f64 = 27.0;
const OCTAVE: f64 = 6.4;
const LEAST_POWER: f64 = 1e-10;
/// In powers of ten below the loudest bin.
const DYNAMIC_RANGE: f32 = 8.0;

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LogMel {
    pub bins: usize,
    pub window: usize,
    pub hop: usize,
}

fn mels(hertz: f64) -> f64 {
    if hertz < KNEE_HZ { KNEE_MELS * hertz / KNEE_HZ } else { KNEE_MELS + OCTAVE_MELS * (hertz / KNEE_HZ).log(OCTAVE) }
}

fn hertz(mels: f64) -> f64 {
    if mels < KNEE_MELS { KNEE_HZ * mels / KNEE_MELS } else { KNEE_HZ * OCTAVE.powf((mels - KNEE_MELS) / OCTAVE_MELS) }
}

impl LogMel {
    pub fn check(&self) -> Result<()> {
        let is_sound = (1..=512).contains(&self.bins)
            && (2..=1 << 16).contains(&self.window)
            && (self.window / 64..=self.window).contains(&self.hop)
            && self.hop > 0;
        is_sound.then_some(()).ok_or_else(|| "`log_mel` needs 1 to 512 bins, a window of 2 to 65536, and a hop from a 64th of the window to all of it".to_owned())
    }

    /// Triangles of equal area: for each bin, the frequencies that it weighs.
    fn filters(&self, rate: usize) -> Vec<Vec<(usize, f64)>> {
        let corner = |at: usize| hertz(mels(rate as f64 / 2.0) * at as f64 / (self.bins + 1) as f64);
        let triangle = |bin: usize| {
            let [low, peak, high] = [bin, bin + 1, bin + 2].map(corner);
            let weight = |at: usize| {
                let own = (at * rate) as f64 / self.window as f64;
                (at, ((own - low) / (peak - low)).min((high - own) / (high - peak)) * 2.0 / (high - low))
            };
            (0..=self.window / 2).map(weight).filter(|(_, weight)| *weight > 0.0).collect()
        };
        (0..self.bins).map(triangle).collect()
    }

    /// By frame and bin.
    pub fn of(&self, samples: &[f32], rate: usize) -> Result<Tensor> {
        if samples.len() < self.window {
            return Err(format!("it has fewer samples than the window's {}", self.window));
        }
        let (transform, filters) = (RealFftPlanner::<f64>::new().plan_fft_forward(self.window), self.filters(rate));
        let (mut frame, mut spectrum) = (transform.make_input_vec(), transform.make_output_vec());
        let hann = Vec::from_iter((0..self.window).map(|at| 0.5 - 0.5 * (TAU * at as f64 / self.window as f64).cos()));
        let (last, frames, mut values) = (samples.len() - 1, samples.len() / self.hop, Vec::new());
        for centre in (0..frames).map(|at| at * self.hop) {
            for (at, (own, weight)) in frame.iter_mut().zip(&hann).enumerate() {
                let mirrored = last - last.abs_diff((centre + at).abs_diff(self.window / 2));
                *own = f64::from(samples[mirrored]) * weight;
            }
            transform.process(&mut frame, &mut spectrum).map_err(|error| error.to_string())?;
            let power = |filter: &Vec<(usize, f64)>| {
                filter.iter().map(|&(at, weight)| weight * spectrum[at].norm_sqr()).sum::<f64>()
            };
            values.extend(filters.iter().map(|filter| power(filter).max(LEAST_POWER).log10() as f32));
        }
        let floor = values.iter().copied().fold(f32::MIN, f32::max) - DYNAMIC_RANGE;
        Ok(Tensor::new([frames, self.bins], values.into_iter().map(|own| (own.max(floor) + 4.0) / 4.0).collect()))
    }
}
