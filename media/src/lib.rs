//! Turns images and sound into a model's inputs, as its own pipeline would.

mod configs;
mod mel;
mod picture;
mod pixels;
mod sound;

use std::path::Path;

use driftscope_graph::{DType, Tensor};
pub use pixels::thumbnail;
use serde::Deserialize;

use crate::picture::ImageSteps;
use crate::sound::SoundSteps;

/// What is wrong, and what to do. The caller names the file.
type Result<T> = std::result::Result<T, String>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Medium {
    Image,
    Sound,
}

impl Medium {
    /// By the file's extension.
    pub fn of(path: &Path) -> Option<Self> {
        match &*path.extension()?.to_str()?.to_lowercase() {
            "jpg" | "jpeg" | "jpe" | "jfif" | "png" | "webp" => Some(Self::Image),
            "wav" | "wave" => Some(Self::Sound),
            _ => None,
        }
    }

    /// What to tell a user who has given no preprocessing.
    pub fn advice(self) -> String {
        let (what, config, lines) = match self {
            Self::Image => ("an image", "preprocessor_config.json or timm config.json", picture::EXAMPLE),
            Self::Sound => ("a recording", "preprocessor_config.json", sound::EXAMPLE),
        };
        format!(
            "{what} needs the model's preprocessing, which is never guessed. Give --preprocess with its {config}, or \
             with a TOML file like this, in which you put the model's own values:\n\nversion = 1\n{lines}"
        )
    }
}

/// The input that a file is to fill.
#[derive(Clone, Copy)]
pub struct Slot<'a> {
    pub dtype: DType,
    pub dims: &'a [Option<usize>],
    /// Whether the model also takes a mask of the padding.
    pub has_mask: bool,
}

impl Slot<'_> {
    fn unfit(&self, need: &str) -> String {
        let sizes = self.dims.iter().map(|size| size.map_or("?".to_owned(), |size| size.to_string()));
        format!("{need}, and the model's is {} [{}]", self.dtype, sizes.collect::<Vec<_>>().join(", "))
    }
}

pub struct Prepared {
    pub tensor: Tensor,
    /// Ones where it is no padding: over the height and width, or over time.
    pub mask: Tensor,
    /// What was done that the preprocessing does not say.
    pub note: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Preprocess {
    image: Option<ImageSteps>,
    sound: Option<SoundSteps>,
}

impl Preprocess {
    /// Refuses values that make no sense.
    pub fn checked(self) -> Result<Self> {
        if self.image.is_none() && self.sound.is_none() {
            return Err("expected a table [image] or [sound]".to_owned());
        }
        self.image.iter().try_for_each(ImageSteps::check)?;
        self.sound.iter().try_for_each(SoundSteps::check)?;
        Ok(self)
    }

    pub fn is_for(&self, medium: Medium) -> bool {
        if medium == Medium::Image { self.image.is_some() } else { self.sound.is_some() }
    }

    pub fn apply(&self, medium: Medium, file: &[u8], slot: Slot) -> Result<Prepared> {
        match (medium, &self.image, &self.sound) {
            (Medium::Image, Some(steps), _) => steps.apply(file, slot),
            (Medium::Sound, _, Some(steps)) => steps.apply(file, slot),
            _ => Err(medium.advice()),
        }
    }
}
