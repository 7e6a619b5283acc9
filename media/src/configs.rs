//! Reads Hugging Face's `preprocessor_config.json` and timm's `config.json`. A step that we do not have is refused.

use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::mel::LogMel;
use crate::picture::{ByChannel, Channels, Extent, ImageSteps};
use crate::pixels::Filter;
use crate::sound::SoundSteps;
use crate::{Preprocess, Result};

/// By Pillow's numbers.
const FILTERS: [Filter; 6] =
    [Filter::Nearest, Filter::Lanczos, Filter::Bilinear, Filter::Bicubic, Filter::Box, Filter::Hamming];
/// Those that are carried out, or that concern only the labels.
const KNOWN_SWITCHES: [&str; 10] = [
    "do_resize",
    "do_center_crop",
    "do_rescale",
    "do_normalize",
    "do_convert_rgb",
    "do_flip_channel_order",
    "do_convert_annotations",
    "do_reduce_labels",
    "do_lower_case",
    "do_pad",
];
/// From this size on, ConvNeXt's processor stretches an image, and crops nothing.
const STRETCHED_FROM: usize = 384;
const WRITE_TOML: &str = "write the steps as TOML, or save the samples as tensors";

struct Config<'a>(&'a Value);

impl Config<'_> {
    fn optional<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        serde_json::from_value(self.0[key].clone()).map_err(|error| format!("`{key}`: {error}"))
    }

    fn required<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.optional(key)?.ok_or_else(|| format!("it has no `{key}`, which is never guessed; {WRITE_TOML}"))
    }

    fn is_on(&self, key: &str, default: bool) -> Result<bool> {
        Ok(self.optional(key)?.unwrap_or(default))
    }

    fn processor(&self) -> &str {
        self.0["image_processor_type"].as_str().or(self.0["feature_extractor_type"].as_str()).unwrap_or_default()
    }

    /// A number, `[height, width]`, or a table of both.
    fn square(&self, key: &str) -> Result<Extent> {
        match self.0[key].is_object() {
            true => {
                Ok(Extent::Both([Config(&self.0[key]).required("height")?, Config(&self.0[key]).required("width")?]))
            }
            false => Ok(Extent::Both(self.required::<Extent>(key)?.both())),
        }
    }

    fn timm(&self) -> Result<ImageSteps> {
        let [_, height, width]: [usize; 3] = self.required("input_size")?;
        let share = self.optional::<f64>("crop_pct")?.unwrap_or(1.0);
        let scaled = [height, width].map(|side| (side as f64 / share) as usize);
        let resize = match self.optional::<String>("crop_mode")?.as_deref() {
            Some("squash") => Extent::Both(scaled),
            Some("center") | None if height == width => Extent::Side(scaled[0]),
            mode => {
                return Err(format!(
                    "its crop `{}` is not supported at this size; {WRITE_TOML}",
                    mode.unwrap_or("center")
                ));
            }
        };
        Ok(ImageSteps {
            resize: Some(resize),
            crop: Some(Extent::Both([height, width])),
            filter: self.required("interpolation")?,
            ..ImageSteps::normalising(1.0 / 255.0, self.required("mean")?, self.required("std")?)
        })
    }

    fn sizes(&self, steps: &mut ImageSteps) -> Result<()> {
        let size = Config(&self.0["size"]);
        steps.crop = self.is_on("do_center_crop", false)?.then(|| self.square("crop_size")).transpose()?;
        if !self.is_on("do_resize", true)? {
            return Ok(());
        }
        steps.longest = size.optional("longest_edge")?.or(self.optional("max_size")?);
        let share = self.optional::<f64>("crop_pct")?;
        // In old files a bare number is the shorter side wherever something else settles the longer one.
        let is_shorter =
            (steps.crop.is_some() && !self.processor().starts_with("DeiT") && !self.processor().starts_with("Beit"))
                || steps.longest.is_some()
                || share.is_some();
        let shorter =
            size.optional::<usize>("shortest_edge")?.or(size.0.as_u64().filter(|_| is_shorter).map(|own| own as usize));
        steps.resize = Some(match (shorter, share) {
            (Some(side), Some(_)) if side >= STRETCHED_FROM => Extent::Both([side; 2]),
            (Some(side), Some(share)) => {
                steps.crop = Some(Extent::Both([side; 2]));
                Extent::Side((side as f64 / share) as usize)
            }
            (Some(side), None) => Extent::Side(side),
            (None, None) => self.square("size")?,
            (None, Some(_)) => return Err(format!("`crop_pct` with two sizes is not supported; {WRITE_TOML}")),
        });
        Ok(())
    }

    fn image(&self) -> Result<ImageSteps> {
        let is_beyond = |key: &str| match key {
            "include_top" | "rescale_offset" | "keep_aspect_ratio" => true,
            "do_pad" => self.0["size"]["longest_edge"].is_null() && self.0["max_size"].is_null(),
            _ => key.starts_with("do_") && !KNOWN_SWITCHES.contains(&key),
        };
        if let Some((key, _)) =
            self.0.as_object().into_iter().flatten().find(|(key, own)| **own == true && is_beyond(key))
        {
            return Err(format!("its step `{key}` is not supported; {WRITE_TOML}"));
        }
        let flips = self.is_on("do_flip_channel_order", false)?;
        let (mean, std) = match self.is_on("do_normalize", !flips)? {
            true => (self.required("image_mean")?, self.required("image_std")?),
            false => (ByChannel::All(0.0), ByChannel::All(1.0)),
        };
        let scale =
            if self.is_on("do_rescale", true)? { self.optional("rescale_factor")?.unwrap_or(1.0 / 255.0) } else { 1.0 };
        let filter =
            FILTERS.get(self.optional("resample")?.unwrap_or(2usize)).ok_or("`resample` must be from 0 to 5")?;
        let channels = if flips { Channels::Bgr } else { Channels::Rgb };
        let mut steps =
            ImageSteps { filter: *filter, channels, floors_crop: true, ..ImageSteps::normalising(scale, mean, std) };
        self.sizes(&mut steps).map(|()| steps)
    }

    fn sound(&self) -> Result<SoundSteps> {
        let rate = self.required("sampling_rate")?;
        if self.processor() == "WhisperFeatureExtractor" {
            let [bins, window, hop] = ["feature_size", "n_fft", "hop_length"].map(|key| self.required(key));
            let log_mel = Some(LogMel { bins: bins?, window: window?, hop: hop? });
            return Ok(SoundSteps { rate, length: self.optional("n_samples")?, normalize: false, log_mel });
        }
        if self.0["feature_size"] != 1 || !["", "Wav2Vec2FeatureExtractor"].contains(&self.processor()) {
            return Err(format!("only the features of Whisper and wav2vec2 are supported; {WRITE_TOML}"));
        }
        Ok(SoundSteps { rate, length: None, normalize: self.required("do_normalize")?, log_mel: None })
    }
}

impl ImageSteps {
    fn normalising(scale: f32, mean: ByChannel, std: ByChannel) -> Self {
        let (resize, longest, crop, letterbox, fill, filter, channels, floors_crop) = Default::default();
        Self { resize, longest, crop, letterbox, fill, filter, channels, scale, mean, std, floors_crop }
    }
}

impl Preprocess {
    pub fn of_config(json: &Value) -> Result<Self> {
        let (config, has) = (Config(json), |key: &str| !json[key].is_null());
        let (image, sound) =
            match () {
                () if has("pretrained_cfg") => (Some(Config(&json["pretrained_cfg"]).timm()?), None),
                () if has("input_size") && has("mean") => (Some(config.timm()?), None),
                () if has("sampling_rate") => (None, Some(config.sound()?)),
                () if has("size") || has("image_mean") => (Some(config.image()?), None),
                () => return Err(
                    "expected a preprocessor_config.json, or timm's config.json; this has no sizes or sampling rate"
                        .to_owned(),
                ),
            };
        Self { image, sound }.checked()
    }
}
