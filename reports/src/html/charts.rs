//! Static SVG charts. No text from the user's files goes into one, and the page's style gives them their colours.

use std::ops::Range;

use driftscope_analysis::Number;
use maud::{Markup, PreEscaped, html};
use plotters::coord::types::RangedCoordf64;
use plotters::prelude::*;

use crate::terminal::decibels;

/// Stand-ins that `page.css` maps to each theme's colours.
#[derive(Clone, Copy)]
pub enum Ink {
    Text,
    Grid,
    Alarm,
    Muted,
    Series(usize),
    /// From 0, which is fine, to 5.
    Heat(usize),
}

impl Ink {
    fn colour(self) -> RGBColor {
        match self {
            Self::Text => RGBColor(0, 0, 0),
            Self::Grid => RGBColor(0xDD, 0xDD, 0xDD),
            Self::Alarm => RGBColor(0xB0, 0, 0),
            Self::Muted => RGBColor(0x99, 0x99, 0x99),
            Self::Series(index) => RGBColor(0, 0x70, 0xB0 + (index % 5) as u8),
            Self::Heat(level) => RGBColor(0xE0, 0x80, level as u8),
        }
    }
}

/// How bad an SQNR is, from 0 to 5. `data.js` has the same steps.
pub fn heat(sqnr_db: f64) -> usize {
    [45.0, 35.0, 25.0, 15.0, 6.0].into_iter().filter(|&step| sqnr_db < step || sqnr_db.is_nan()).count()
}

pub fn chip(sqnr_db: Number) -> Markup {
    html! { span class={ "chip heat" (heat(sqnr_db.0)) } { (decibels(sqnr_db)) } }
}

pub fn in_decibels(sqnr_db: Number) -> String {
    format!("{} dB", decibels(sqnr_db)).replace("exact dB", "exact")
}

pub type Point = (f64, f64);

pub enum Mark {
    Line(Vec<Point>, Ink),
    Dots(Vec<Point>, Ink),
    /// By two corners each.
    Boxes(Vec<[Point; 2]>, Ink),
    /// A line across the chart at some y, or up it at some x, with a label.
    Level(f64, String),
    Upright(f64, String),
    Label(Point, String),
    /// Not drawn: the points that a click can choose, each with its stage and its row there.
    Tensors(Vec<(Point, [usize; 2])>),
}

pub struct Axis {
    pub title: &'static str,
    pub range: Range<f64>,
    pub label: fn(&f64) -> String,
}

impl Axis {
    /// Holds the finite values, with some room.
    pub fn around(title: &'static str, values: impl IntoIterator<Item = f64>) -> Self {
        let finite = values.into_iter().filter(|value| value.abs() < 1e300);
        let (low, high) =
            finite.fold((f64::INFINITY, f64::NEG_INFINITY), |(low, high), value| (low.min(value), high.max(value)));
        let room =
            if high - low > 1e-6 * high.abs().max(1e-30) { 0.06 * (high - low) } else { high.abs().max(2.0) / 2.0 };
        let range = if low <= high { low - room..high + room } else { 0.0..1.0 };
        Self {
            title,
            range,
            label: |value| driftscope_analysis::figure(if value.abs() < 1e-30 { 0.0 } else { *value }),
        }
    }

    pub fn counting(title: &'static str, count: usize) -> Self {
        Self {
            title,
            range: 0.0..count.max(1) as f64,
            label: |value| if value.fract() == 0.0 { format!("{value:.0}") } else { String::new() },
        }
    }

    /// For values that are powers of ten.
    pub fn logarithmic(self) -> Self {
        Self {
            label: |power| {
                if power.fract() == 0.0 { driftscope_analysis::figure(10f64.powf(*power)) } else { String::new() }
            },
            ..self
        }
    }

    fn held(&self, value: f64) -> f64 {
        if value.is_nan() { self.range.start } else { value.clamp(self.range.start, self.range.end) }
    }
}

/// The room beside the plot.
const LEFT: u32 = 72;
const MARGIN: u32 = 8;
const RIGHT: u32 = 22;
pub const WIDE: (u32, u32) = (1120, 210);
pub const NARROW: (u32, u32) = (460, 190);

type Plot<'a> = ChartContext<'a, SVGBackend<'a>, Cartesian2d<RangedCoordf64, RangedCoordf64>>;

fn draw(plot: &mut Plot, mark: &Mark, x: &Axis, y: &Axis) -> Option<()> {
    let held = |&(across, up): &Point| (x.held(across), y.held(up));
    let text = |at: Point, label: &String, ink: Ink| {
        let is_right = at.0 - x.range.start > 0.7 * (x.range.end - x.range.start);
        let shift = if is_right { -6 - 7 * label.chars().count() as i32 } else { 6 };
        EmptyElement::at(held(&at))
            + Text::new(label.clone(), (shift, 4), ("sans-serif", 16).into_font().color(&ink.colour()))
    };
    let rule =
        |ends: [Point; 2]| DashedLineSeries::new(ends.map(|end| held(&end)), 5, 4, Ink::Alarm.colour().stroke_width(2));
    let drawn = match mark {
        Mark::Line(points, ink) => {
            plot.draw_series(LineSeries::new(points.iter().map(held), ink.colour().stroke_width(2)))
        }
        Mark::Dots(points, ink) => plot.draw_series(
            points.iter().map(|at| Circle::new(held(at), if points.len() > 50 { 2 } else { 4 }, ink.colour().filled())),
        ),
        Mark::Boxes(boxes, ink) => plot.draw_series(
            boxes.iter().map(|corners| Rectangle::new(corners.each_ref().map(held), ink.colour().filled())),
        ),
        Mark::Level(at, label) => {
            plot.draw_series(rule([(x.range.start, *at), (x.range.end, *at)])).ok()?;
            let above = at + 0.13 * (y.range.end - y.range.start);
            plot.draw_series([text((x.range.start, above), label, Ink::Alarm)])
        }
        Mark::Upright(at, label) => {
            plot.draw_series(rule([(*at, y.range.start), (*at, y.range.end)])).ok()?;
            plot.draw_series([text((*at, y.range.end), label, Ink::Alarm)])
        }
        Mark::Label(at, label) => plot.draw_series([text(*at, label, Ink::Text)]),
        Mark::Tensors(_) => return Some(()),
    };
    drawn.ok().map(drop)
}

pub fn chart(title: &str, size: (u32, u32), x: &Axis, y: &Axis, marks: &[Mark]) -> Markup {
    let (mut svg, mut picks) = (String::new(), Vec::new());
    let mut render = || {
        let area = SVGBackend::with_string(&mut svg, size).into_drawing_area();
        let mut builder = ChartBuilder::on(&area);
        builder.margin(MARGIN).margin_right(RIGHT).x_label_area_size(34).y_label_area_size(LEFT);
        let mut plot = builder.build_cartesian_2d(x.range.clone(), y.range.clone()).ok()?;
        let mut mesh = plot.configure_mesh();
        mesh.disable_x_mesh().max_light_lines(0).bold_line_style(Ink::Grid.colour()).axis_style(Ink::Muted.colour());
        mesh.x_labels(size.0 as usize / 70).y_labels(6).x_label_formatter(&x.label).y_label_formatter(&y.label);
        mesh.x_desc(x.title).y_desc(y.title).label_style(("sans-serif", 14)).draw().ok()?;
        marks.iter().try_for_each(|mark| draw(&mut plot, mark, x, y))?;
        for mark in marks {
            if let Mark::Tensors(points) = mark {
                let pixel = |(across, up): Point| plot.backend_coord(&(x.held(across), y.held(up)));
                picks.extend(points.iter().map(|&(point, tensor)| (pixel(point), tensor)));
            }
        }
        area.present().ok()
    };
    let is_drawn = render().is_some();
    html! {
        figure.broad[size.0 > NARROW.0] data-tensors=[(!picks.is_empty()).then(|| serde_json::json!(picks).to_string())] {
            figcaption { (title) }
            @if is_drawn {
                .sideways role="img" aria-label=(title) tabindex=[(size.0 > NARROW.0).then_some(0)] {
                    (PreEscaped(svg.replace(" xmlns=\"http://www.w3.org/2000/svg\"", "")))
                }
            }
        }
    }
}

pub struct Bar {
    pub label: String,
    /// Of the width.
    pub share: f64,
    pub class: &'static str,
    pub figure: String,
}

pub fn bars(title: &str, rows: &[Bar]) -> Markup {
    html! { figure { figcaption { (title) } .bars { @for row in rows { span { (row.label) } (bar(row.share, row.class)) b { (row.figure) } } } } }
}

/// A bar that fills `share` of its width.
pub fn bar(share: f64, class: &str) -> Markup {
    let percent = if share > 0.0 { (100.0 * share).clamp(0.8, 100.0) } else { 0.8 };
    html! { svg.bar aria-hidden="true" { rect class=(class) height="100%" width=(format!("{percent:.1}%")) {} } }
}

pub fn legend<'a>(names: impl IntoIterator<Item = &'a str>) -> Markup {
    html! { p.legend { @for (index, name) in names.into_iter().enumerate() { span { i class={ "series" (index % 5) } {} (name) } } } }
}

pub fn heat_legend() -> Markup {
    let names = ["45 dB or more", "35", "25", "15", "6", "less"];
    html! { p.legend { @for (level, name) in names.into_iter().enumerate() { span { i class={ "heat" (level) } {} (name) } } } }
}
