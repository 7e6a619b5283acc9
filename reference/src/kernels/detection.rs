//! What detectors end in: non-maximum suppression, and features pooled from regions.

use driftscope_graph::op::RoiAlign;
use driftscope_graph::{Tensor, element_count};

use crate::error::Result;

/// Least and greatest coordinate along each axis.
fn extents(own: &[f32], centred: bool) -> [[f32; 2]; 2] {
    [0, 1].map(|axis| match centred {
        true => [own[axis] - own[axis + 2] / 2.0, own[axis] + own[axis + 2] / 2.0],
        false => [own[axis].min(own[axis + 2]), own[axis].max(own[axis + 2])],
    })
}

fn iou(first: [[f32; 2]; 2], second: [[f32; 2]; 2]) -> f32 {
    let area = |own: [[f32; 2]; 2]| own.iter().map(|[low, high]| (high - low).max(0.0)).product::<f32>();
    let shared = area([0, 1].map(|axis| [first[axis][0].max(second[axis][0]), first[axis][1].min(second[axis][1])]));
    if shared > 0.0 { shared / (area(first) + area(second) - shared) } else { 0.0 }
}

pub fn suppress(centred: bool, boxes: &Tensor, scores: &Tensor, limits: [&Tensor; 3]) -> Result<Tensor> {
    let (&[batch, count, 4], &[_, classes, _]) = (boxes.shape(), scores.shape()) else {
        refuse!("it needs boxes [batch, count, 4] and scores [batch, classes, count]")
    };
    require!(scores.shape() == [batch, classes, count], "its scores are not for its boxes");
    let [Some(most), Some(same_from), Some(least_score)] = limits.map(|own| own.values::<f32>().first().copied())
    else {
        refuse!("its limits must be numbers")
    };
    let (boxes, scores, mut rows) = (boxes.values::<f32>(), scores.values::<f32>(), Vec::new());
    for (at, scores) in scores.chunks(count.max(1)).enumerate() {
        let (sample, class, mut kept) = (at / classes, at % classes, Vec::new());
        let mut order = Vec::from_iter((0..count).filter(|&index| scores[index] > least_score));
        order.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
        for index in order {
            let own = extents(&boxes[(sample * count + index) * 4..], centred);
            if (kept.len() as f32) < most && kept.iter().all(|&better| iou(better, own) <= same_from) {
                kept.push(own);
                rows.extend([sample, class, index].map(|own| own as i64));
            }
        }
    }
    Ok(Tensor::new([rows.len() / 3, 3], rows))
}

/// The two pixels around a position with their weights, or none far outside.
fn neighbours(position: f32, size: usize) -> [(usize, f32); 2] {
    if !(-1.0..=size as f32).contains(&position) {
        return [(0, 0.0); 2];
    }
    let position = position.clamp(0.0, size as f32 - 1.0);
    let below = position as usize;
    [(below, 1.0 - position.fract()), ((below + 1).min(size - 1), position.fract())]
}

pub fn roi_align(own: RoiAlign, x: &Tensor, regions: &Tensor, samples: &Tensor) -> Result<Tensor> {
    const MOST_POINTS: f32 = 4096.0;
    let (&[batch, channels, height @ (1..), width @ (1..)], &[count, 4]) = (x.shape(), regions.shape()) else {
        refuse!("it needs an image of four axes and regions [count, 4]")
    };
    let (values, regions, samples) = (x.values::<f32>(), regions.values::<f32>(), samples.values::<i64>());
    let fits = samples.len() == count && samples.iter().all(|sample| (0..batch as i64).contains(sample));
    require!(fits, "each region needs the index of one of its {batch} images");
    let shape = [count, channels, own.size[0], own.size[1]];
    let mut out = Vec::with_capacity(element_count(&shape)?);
    for (region, &sample) in regions.chunks(4).zip(&*samples) {
        // For each bin of an axis, its points' neighbours.
        let bins = |start: f32, end: f32, bins: usize, size: usize| {
            let [start, end] =
                [start, end].map(|edge| edge * own.scale as f32 - if own.is_aligned { 0.5 } else { 0.0 });
            let length = if own.is_aligned { end - start } else { (end - start).max(1.0) } / bins as f32;
            let points = if own.points > 0 { own.points as f32 } else { length.ceil() }.min(MOST_POINTS);
            let point = move |bin: usize, at: usize| start + bin as f32 * length + (at as f32 + 0.5) * length / points;
            Vec::from_iter(
                (0..bins).map(|bin| Vec::from_iter((0..points as usize).map(|at| neighbours(point(bin, at), size)))),
            )
        };
        let (rows, columns) =
            (bins(region[1], region[3], own.size[0], height), bins(region[0], region[2], own.size[1], width));
        for plane in values[sample as usize * channels * height * width..].chunks(height * width).take(channels) {
            for (row, column) in rows.iter().flat_map(|row| columns.iter().map(move |column| (row, column))) {
                let pairs = row.iter().flatten().flat_map(|y| column.iter().flatten().map(move |x| (y, x)));
                let terms = pairs.map(|((y, down), (x, across))| down * across * plane[y * width + x]);
                out.push(match own.takes_max {
                    true => terms.reduce(f32::max).unwrap_or(0.0),
                    false => terms.sum::<f32>() / (row.len() * column.len()).max(1) as f32,
                });
            }
        }
    }
    Ok(Tensor::new(shape, out).cast(x.dtype()))
}
