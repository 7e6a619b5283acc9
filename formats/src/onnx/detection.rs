//! What detectors end in.

use driftscope_graph::op::RoiAlign;
use driftscope_graph::{DType, Op};

use super::One;

pub fn one(op: &str) -> Option<One> {
    Some(match op {
        "NonMaxSuppression" => |b, c| {
            let limits = [(2, 0.0), (3, 0.0), (4, f64::NEG_INFINITY)]
                .map(|(at, default)| c.optional(at).unwrap_or_else(|| b.scalar(DType::F32, default)));
            Ok(b.add(
                Op::Suppress { centred: c.flag("center_point_box", false) },
                &[&[c.input(0)?, c.input(1)?], &limits[..]].concat(),
            ))
        },
        "RoiAlign" => |b, c| {
            let default = if c.context.opset >= 16 { "half_pixel" } else { "output_half_pixel" };
            let own = RoiAlign {
                size: [c.count("output_height", 1)?, c.count("output_width", 1)?],
                points: c.int("sampling_ratio", 0).max(0) as usize,
                scale: c.float("spatial_scale", 1.0),
                is_aligned: c.text("coordinate_transformation_mode", default) == "half_pixel",
                takes_max: c.text("mode", "avg") == "max",
            };
            Ok(b.add(Op::RoiAlign(own), &[c.input(0)?, c.input(1)?, c.input(2)?]))
        },
        _ => return None,
    })
}
