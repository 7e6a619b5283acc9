//! Decodes and resizes images, as Pillow does.

use std::io::Cursor;

use base64::Engine;
use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::pixels::U8x3;
use fast_image_resize::{FilterType, ResizeAlg, ResizeOptions, Resizer};
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, RgbImage};
use serde::Deserialize;

use crate::Result;

/// Where Pillow, too, takes a file for an attack.
const MOST_PIXELS: u64 = 1 << 27;
const THUMBNAIL_SIDE: u32 = 128;

#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Filter {
    Nearest,
    Box,
    #[default]
    Bilinear,
    Hamming,
    Bicubic,
    Lanczos,
}

/// Turned as its EXIF says, with grey as three equal channels and alpha dropped.
pub fn decoded(file: &[u8]) -> Result<RgbImage> {
    let unreadable = |error: &dyn std::fmt::Display| format!("expected a JPEG, PNG or WebP image: {error}");
    let reader = ImageReader::new(Cursor::new(file)).with_guessed_format().map_err(|error| unreadable(&error))?;
    // The decoder would fill in what is missing with grey.
    let has_end = || file[file.len() / 2..].windows(2).rev().any(|marker| marker == [0xFF, 0xD9]);
    if reader.format() == Some(ImageFormat::Jpeg) && !has_end() {
        return Err("this JPEG is cut short".to_owned());
    }
    let mut decoder = reader.into_decoder().map_err(|error| unreadable(&error))?;
    let (width, height) = decoder.dimensions();
    if !(1..=MOST_PIXELS).contains(&(u64::from(width) * u64::from(height))) {
        return Err(format!("it has {width} by {height} pixels, and an image may have from 1 to 2²⁷"));
    }
    let orientation = decoder.orientation().map_err(|error| unreadable(&error))?;
    let mut image = DynamicImage::from_decoder(decoder).map_err(|error| unreadable(&error))?;
    image.apply_orientation(orientation);
    Ok(image.into_rgb8())
}

pub fn resized(image: RgbImage, [height, width]: [usize; 2], filter: Filter) -> Result<RgbImage> {
    if height as u64 * width as u64 > MOST_PIXELS {
        return Err(format!("it would be resized to {width} by {height} pixels, and an image may have 2²⁷"));
    }
    let (width, height) = (width.max(1) as u32, height.max(1) as u32);
    if image.dimensions() == (width, height) {
        return Ok(image);
    }
    let algorithm = match filter {
        Filter::Nearest => ResizeAlg::Nearest,
        Filter::Box => ResizeAlg::Convolution(FilterType::Box),
        Filter::Bilinear => ResizeAlg::Convolution(FilterType::Bilinear),
        Filter::Hamming => ResizeAlg::Convolution(FilterType::Hamming),
        Filter::Bicubic => ResizeAlg::Convolution(FilterType::CatmullRom),
        Filter::Lanczos => ResizeAlg::Convolution(FilterType::Lanczos3),
    };
    let pass = |from: &RgbImage, width: u32, height: u32| -> Option<RgbImage> {
        let (source, mut to) =
            (TypedImageRef::<U8x3>::from_buffer(from.width(), from.height(), from).ok()?, RgbImage::new(width, height));
        let mut view = TypedImage::<U8x3>::from_buffer(width, height, &mut to).ok()?;
        Resizer::new().resize_typed(&source, &mut view, &ResizeOptions::new().resize_alg(algorithm)).ok()?;
        Some(to)
    };
    // Each pass rounds to bytes, so the order shows, and Pillow goes along the rows first.
    let both = pass(&image, width, image.height()).and_then(|narrow| pass(&narrow, width, height));
    both.ok_or_else(|| "it cannot be resized".to_owned())
}

/// A small JPEG as a `data:` URL.
pub fn thumbnail(file: &[u8]) -> Option<String> {
    let image = decoded(file).ok()?;
    let longer = image.width().max(image.height()).max(THUMBNAIL_SIDE);
    let size = [image.height(), image.width()].map(|side| side as usize * THUMBNAIL_SIDE as usize / longer as usize);
    let mut jpeg = Cursor::new(Vec::new());
    resized(image, size, Filter::Bilinear).ok()?.write_to(&mut jpeg, ImageFormat::Jpeg).ok()?;
    Some(format!("data:image/jpeg;base64,{}", base64::engine::general_purpose::STANDARD.encode(jpeg.into_inner())))
}
