//! From an image to a tensor of the model's own layout and size.

use driftscope_graph::Tensor;
use serde::Deserialize;

use crate::pixels::{Filter, decoded, resized};
use crate::{Prepared, Result, Slot};

pub const EXAMPLE: &str = "\
[image]
resize = 256         # the shorter side, before the centre is cropped; leave it out to stretch, or set letterbox = true
filter = \"bilinear\"  # or \"bicubic\"
channels = \"rgb\"     # or \"bgr\"
scale = 0.00392156862745098    # 1/255
mean = [0.485, 0.456, 0.406]
std = [0.229, 0.224, 0.225]";

const LONGEST_SIDE: usize = 1 << 13;

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(untagged, expecting = "expected a number of pixels, or [height, width]")]
pub enum Extent {
    Side(usize),
    Both([usize; 2]),
}

impl Extent {
    pub fn both(self) -> [usize; 2] {
        match self {
            Self::Side(side) => [side; 2],
            Self::Both(both) => both,
        }
    }
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(untagged, expecting = "expected a number, or one for each of three channels")]
pub enum ByChannel {
    All(f32),
    One([f32; 1]),
    Each([f32; 3]),
}

impl ByChannel {
    fn each(self) -> [f32; 3] {
        match self {
            Self::All(all) | Self::One([all]) => [all; 3],
            Self::Each(each) => each,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Channels {
    #[default]
    #[serde(alias = "RGB")]
    Rgb,
    #[serde(alias = "BGR")]
    Bgr,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ImageSteps {
    /// The shorter side, or both.
    pub resize: Option<Extent>,
    /// The most that the longer side may then have. Such an image is padded to the model's size, and never cropped.
    pub longest: Option<usize>,
    /// Only for a model that takes any size.
    pub crop: Option<Extent>,
    #[serde(default)]
    pub letterbox: bool,
    /// The grey of a letterbox's bars.
    #[serde(default)]
    pub fill: u8,
    #[serde(default)]
    pub filter: Filter,
    #[serde(default)]
    pub channels: Channels,
    pub scale: f32,
    /// In the order of `channels`.
    pub mean: ByChannel,
    pub std: ByChannel,
    /// Hugging Face leaves an odd pixel at the far end of a crop, and torchvision rounds to even.
    #[serde(skip)]
    pub floors_crop: bool,
}

/// Where a model has its channels, and what it fixes.
struct Layout {
    batch_axes: usize,
    is_channels_first: bool,
    channels: usize,
    size: Option<[usize; 2]>,
}

impl Layout {
    fn of(dims: &[Option<usize>]) -> Option<Self> {
        let (batch, &[first, middle, last]) = dims.split_last_chunk()?;
        batch.iter().all(|size| size.is_none_or(|size| size == 1)).then_some(())?;
        let is_channels = |size: Option<usize>| matches!(size, Some(1 | 3));
        let (is_channels_first, channels, size) = match (is_channels(first), is_channels(last)) {
            (_, true) if !is_channels(first) || batch.is_empty() => (false, last, first.zip(middle)),
            (true, _) => (true, first, middle.zip(last)),
            _ if first.is_none() && middle.is_none() && last.is_none() => (true, Some(3), None),
            _ => return None,
        };
        Some(Self { batch_axes: batch.len(), is_channels_first, channels: channels?, size: size.map(Into::into) })
    }
}

/// An image's size once it is resized, the tensor's, and where the image starts in that.
struct Placement {
    resized: [usize; 2],
    canvas: [usize; 2],
    start: [isize; 2],
    note: Option<String>,
}

fn times(size: [usize; 2], numerator: f64, denominator: usize) -> [f64; 2] {
    size.map(|side| numerator * side as f64 / denominator as f64)
}

/// The largest size of the same proportions that fits `canvas`.
fn within(size: [usize; 2], canvas: [usize; 2]) -> [usize; 2] {
    let tight = usize::from(canvas[1] * size[0] < canvas[0] * size[1]);
    times(size, canvas[tight] as f64, size[tight]).map(|side| (side.round_ties_even() as usize).max(1))
}

impl ImageSteps {
    pub fn check(&self) -> Result<()> {
        let sides = self.resize.into_iter().chain(self.crop).flat_map(Extent::both).chain(self.longest);
        let numbers = [self.mean.each(), self.std.each(), [self.scale; 3]];
        let problems = [
            (sides.into_iter().any(|side| !(1..=LONGEST_SIDE).contains(&side)), "a size must be from 1 to 8192 pixels"),
            (numbers.as_flattened().iter().any(|own| !own.is_finite()), "`scale`, `mean` and `std` must be finite"),
            (self.std.each().iter().any(|&own| own <= 0.0), "`std` must be positive"),
            (
                self.scale <= 0.0 || self.scale > 1.0,
                "`scale` multiplies bytes, so it must be above 0 and at most 1; for 1/255 write 0.00392157",
            ),
            (self.letterbox && self.longest.is_some(), "`letterbox` and `longest` both say how to pad; keep one"),
        ];
        problems.into_iter().find(|(holds, _)| *holds).map_or(Ok(()), |(_, problem)| Err(problem.to_owned()))
    }

    fn by_shorter_side(&self, size: [usize; 2], side: usize) -> [usize; 2] {
        let (shorter, longer) = (size[0].min(size[1]), size[0].max(size[1]));
        let capped = self.longest.filter(|&most| longer * side > most * shorter);
        let side = capped.map_or(side as f64, |most| (most * shorter) as f64 / longer as f64);
        let long = times(size, side, shorter);
        std::array::from_fn(|axis| if size[axis] == shorter { side.round_ties_even() } else { long[axis] } as usize)
    }

    fn placement(&self, size: [usize; 2], fixed: Option<[usize; 2]>) -> Placement {
        let stated = self.crop.or(self.resize.filter(|own| self.letterbox || matches!(own, Extent::Both(_))));
        let (stated, mut note) = (stated.map(Extent::both), None);
        let mut resized = match (self.resize, fixed.or(stated)) {
            (_, Some(canvas)) if self.letterbox => within(size, canvas),
            (Some(Extent::Side(side)), _) => self.by_shorter_side(size, side),
            (Some(Extent::Both(both)), _) => both,
            (None, Some(canvas)) if self.crop.is_none() => canvas,
            (None, _) => size,
        };
        let canvas = fixed.or(stated).unwrap_or(resized);
        if self.longest.is_some() {
            if resized[0] > canvas[0] || resized[1] > canvas[1] {
                note = Some("images were made smaller than the preprocessing says, to fit the model's size".to_owned());
                resized = within(size, canvas);
            }
            return Placement { resized, canvas, start: [0; 2], note };
        }
        if let Some([height, width]) = stated.filter(|&stated| stated != canvas) {
            note = Some(format!(
                "the preprocessing is for {width} by {height} pixels, and was scaled to the model's size"
            ));
            let ratios = [canvas[0] as f64 / height as f64, canvas[1] as f64 / width as f64];
            let ratios = if self.crop.is_some() { [ratios[0].max(ratios[1]); 2] } else { ratios };
            if !self.letterbox {
                resized = std::array::from_fn(|axis| (resized[axis] as f64 * ratios[axis]).round() as usize);
            }
        }
        let start = |axis: usize| {
            let half = (canvas[axis] as f64 - resized[axis] as f64) / 2.0;
            (if self.floors_crop || half > 0.0 { half.trunc() } else { half.round_ties_even() }) as isize
        };
        Placement { resized, canvas, start: std::array::from_fn(start), note }
    }

    pub fn apply(&self, file: &[u8], slot: Slot) -> Result<Prepared> {
        let layout = Layout::of(slot.dims)
            .ok_or_else(|| slot.unfit("an image needs an input of 1 or 3 channels and a batch of one"))?;
        let image = decoded(file)?;
        let size = [image.height(), image.width()].map(|side| side as usize);
        let Placement { resized: size, canvas: [height, width], start, note } = self.placement(size, layout.size);
        let image = resized(image, size, self.filter)?;
        let (mean, std, channels) = (self.mean.each(), self.std.each(), layout.channels);
        let tables: [[f32; 256]; 3] =
            std::array::from_fn(|own| std::array::from_fn(|byte| (byte as f32 * self.scale - mean[own]) / std[own]));
        let (mut values, mut mask) = (vec![0f32; channels * height * width], vec![0u8; height * width]);
        for (at, is_image) in mask.iter_mut().enumerate() {
            let [y, x] = [(at / width) as isize - start[0], (at % width) as isize - start[1]];
            let pixel =
                u32::try_from(x).ok().zip(u32::try_from(y).ok()).and_then(|(x, y)| image.get_pixel_checked(x, y));
            *is_image = u8::from(pixel.is_some());
            // Such padding is added after the normalisation, as zeros.
            if pixel.is_none() && self.longest.is_some() {
                continue;
            }
            let [red, green, blue] = pixel.map_or([self.fill; 3], |own| own.0).map(usize::from);
            let bytes = match self.channels {
                _ if channels == 1 => [(299 * red + 587 * green + 114 * blue + 500) / 1000; 3],
                Channels::Rgb => [red, green, blue],
                Channels::Bgr => [blue, green, red],
            };
            for channel in 0..channels {
                let place =
                    if layout.is_channels_first { channel * height * width + at } else { at * channels + channel };
                values[place] = tables[channel][bytes[channel]];
            }
        }
        let last = if layout.is_channels_first { [channels, height, width] } else { [height, width, channels] };
        let reals = Tensor::new([&vec![1; layout.batch_axes][..], &last].concat(), values);
        let tensor = reals.cast(slot.dtype);
        if !slot.dtype.is_float() && tensor.values::<f32>() != reals.values::<f32>() {
            return Err(format!(
                "the model takes {}, which this preprocessing does not give; set `scale = 1` and `std = 1`",
                slot.dtype
            ));
        }
        Ok(Prepared { tensor, mask: Tensor::new([height, width], mask), note })
    }
}
