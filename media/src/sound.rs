//! From a WAV file to a waveform or a spectrogram of the model's length.

use std::io::Cursor;

use driftscope_graph::Tensor;
use hound::{SampleFormat, WavReader};
use rubato::audioadapter_buffers::direct::InterleavedSlice;
use rubato::{Fft, FixedSync, Resampler};
use serde::Deserialize;

use crate::mel::LogMel;
use crate::{Prepared, Result, Slot};

pub const EXAMPLE: &str = "\
[sound]
rate = 16000
normalize = false    # whether each recording gets a mean of 0 and a variance of 1
# log_mel = { bins = 80, window = 400, hop = 160 }    # for Whisper's spectrogram";

const RATES: std::ops::RangeInclusive<usize> = 1_000..=768_000;
const MOST_SAMPLES: usize = 1 << 27;
const LEAST_VARIANCE: f64 = 1e-7;

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SoundSteps {
    pub rate: usize,
    /// In samples, for a model that takes any length.
    pub length: Option<usize>,
    pub normalize: bool,
    pub log_mel: Option<LogMel>,
}

/// The mean of its channels, between -1 and 1, and its rate.
fn decoded(file: &[u8]) -> Result<(Vec<f32>, usize)> {
    let unreadable = |error: hound::Error| format!("expected a WAV file of integers or 32-bit floats: {error}");
    let reader = WavReader::new(Cursor::new(file)).map_err(unreadable)?;
    let (spec, count) = (reader.spec(), reader.len() as usize);
    if !RATES.contains(&(spec.sample_rate as usize)) || !(1..=MOST_SAMPLES).contains(&count) {
        return Err(format!(
            "it has {count} samples at {} Hz; a recording may have from 1 to 2²⁷, at 1 to 768 kHz",
            spec.sample_rate
        ));
    }
    let unit = 2f32.powi(1 - i32::from(spec.bits_per_sample));
    let samples: hound::Result<Vec<f32>> = match spec.sample_format {
        SampleFormat::Float => reader.into_samples().collect(),
        SampleFormat::Int => reader.into_samples::<i32>().map(|own| Ok(own? as f32 * unit)).collect(),
    };
    let mean = |frame: &[f32]| frame.iter().sum::<f32>() / frame.len() as f32;
    Ok((samples.map_err(unreadable)?.chunks(spec.channels.into()).map(mean).collect(), spec.sample_rate as usize))
}

fn resampled(samples: Vec<f32>, from: usize, to: usize) -> Option<Vec<f32>> {
    if from == to {
        return Some(samples);
    }
    (samples.len() as u64 * to as u64 / from as u64 <= MOST_SAMPLES as u64).then_some(())?;
    // One long block keeps the filter steep. An even one keeps its delay a whole number of samples.
    let mut resampler = Fft::<f32>::new_custom(
        from,
        to,
        from.next_multiple_of(2),
        1,
        1,
        rubato::WindowFunction::BlackmanHarris2,
        FixedSync::Both,
    )
    .ok()?;
    let input = InterleavedSlice::new(&samples, 1, samples.len()).ok()?;
    Some(resampler.process_all(&input, samples.len(), None).ok()?.take_data())
}

fn normalize(samples: &mut [f32]) {
    let mean_of =
        |each: &dyn Fn(f64) -> f64| samples.iter().map(|&own| each(own.into())).sum::<f64>() / samples.len() as f64;
    let mean = mean_of(&|own| own);
    let deviation = (mean_of(&|own| (own - mean).powi(2)) + LEAST_VARIANCE).sqrt();
    for own in samples.iter_mut() {
        *own = ((f64::from(*own) - mean) / deviation) as f32;
    }
}

impl SoundSteps {
    pub fn check(&self) -> Result<()> {
        if !RATES.contains(&self.rate) || self.length.is_some_and(|length| !(1..=MOST_SAMPLES).contains(&length)) {
            return Err("`rate` must be from 1000 to 768000, and `length` from 1 to 2²⁷".to_owned());
        }
        self.log_mel.iter().try_for_each(LogMel::check)
    }

    pub fn apply(&self, file: &[u8], slot: Slot) -> Result<Prepared> {
        let dims = slot.dims;
        let is_bins = |axis: usize| self.log_mel.is_some_and(|mel| dims[axis] == Some(mel.bins));
        let time_axis = match (self.log_mel, dims.len()) {
            (None, 1..) => Some(dims.len() - 1),
            (Some(_), rank @ 2..) if is_bins(rank - 1) && !is_bins(rank - 2) => Some(rank - 2),
            (Some(_), rank @ 2..) => Some(rank - 1).filter(|_| is_bins(rank - 2) || dims[rank - 2].is_none()),
            _ => None,
        };
        let batch = &dims[..dims.len().saturating_sub(1 + usize::from(self.log_mel.is_some()))];
        let fits = slot.dtype.is_float() && batch.iter().all(|size| size.is_none_or(|size| size == 1));
        let time_axis = time_axis.filter(|_| fits).ok_or_else(|| {
            slot.unfit("a recording needs a float input with a batch of one, and with the mel bins if there are any")
        })?;
        let (samples, rate) = decoded(file)?;
        let mut samples = resampled(samples, rate, self.rate).ok_or("it is too long to resample")?;
        let hop = self.log_mel.map_or(1, |mel| mel.hop);
        let length = dims[time_axis].map(|steps| steps * hop).or(self.length).unwrap_or(samples.len());
        let note = (samples.len() > length).then(|| format!("recordings were cut to the model's {length} samples"));
        let heard = samples.len().min(length);
        samples.resize(length, 0.0);
        if self.normalize {
            normalize(&mut samples[..if slot.has_mask { heard } else { length }]);
        }
        let values = match self.log_mel {
            None => Tensor::vector(samples),
            Some(mel) if time_axis + 1 == dims.len() => {
                mel.of(&samples, self.rate)?.permuted(&[1, 0]).map_err(|error| error.to_string())?
            }
            Some(mel) => mel.of(&samples, self.rate)?,
        };
        let tensor =
            values.reshaped([&vec![1; batch.len()][..], values.shape()].concat()).map_err(|error| error.to_string())?;
        let mask = Tensor::vector((0..length / hop).map(|step| u8::from(step * hop < heard)).collect());
        Ok(Prepared { tensor: tensor.cast(slot.dtype), mask, note })
    }
}
