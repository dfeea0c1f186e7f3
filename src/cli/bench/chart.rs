//! Round trip against size, one line for each case, on logarithmic axes.

use std::path::Path;

use plotters::prelude::*;

use super::{Figure, Row};
use crate::cli::Outcome;
use crate::cli::values::show_size;

const COLOURS: [RGBColor; 6] = [
    RGBColor(0, 114, 178),
    RGBColor(230, 159, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(213, 94, 0),
    RGBColor(86, 180, 233),
];

pub(super) fn draw(path: &Path, rows: &[Row], setting: &str) -> Outcome {
    let point = |row: &Row| match row.figure {
        Figure::RoundTripUs(us) => Some((row.bytes.ilog2(), us.max(0.001))),
        Figure::Collective { .. } | Figure::Gbps(_) => None,
    };
    let times = || rows.iter().filter_map(point).map(|(_, us)| us);
    let (Some(least), Some(most)) = (times().reduce(f64::min), times().reduce(f64::max)) else {
        return Err("--svg draws round trips, and none of these cases has one".into());
    };
    let mut svg = String::new();
    {
        let area = SVGBackend::with_string(&mut svg, (760, 440)).into_drawing_area();
        area.fill(&WHITE)?;
        let mut chart = ChartBuilder::on(&area)
            .caption(format!("Round trip between two processes ({setting})"), ("sans-serif", 20))
            .margin(16)
            .x_label_area_size(44)
            .y_label_area_size(60)
            .build_cartesian_2d(2u32..27, (least / 1.5..most * 1.5).log_scale())?;
        let mut mesh = chart.configure_mesh();
        mesh.x_desc("message size").y_desc("µs").label_style(("sans-serif", 15)).light_line_style(TRANSPARENT);
        mesh.x_labels(13)
            .x_label_formatter(&|power| show_size(1 << power))
            .y_label_formatter(&|us| format!("{us}"))
            .draw()?;
        let cases = rows.chunk_by(|one, other| one.case == other.case).filter(|rows| point(&rows[0]).is_some());
        for (rows, colour) in cases.zip(COLOURS.into_iter().cycle()) {
            let line = LineSeries::new(rows.iter().filter_map(point), colour.filled().stroke_width(2)).point_size(3);
            let swatch = move |(x, y)| PathElement::new([(x, y), (x + 18, y)], colour.stroke_width(3));
            chart.draw_series(line)?.label(rows[0].case.name()).legend(swatch);
        }
        let mut legend = chart.configure_series_labels();
        legend
            .position(SeriesLabelPosition::UpperLeft)
            .label_font(("sans-serif", 15))
            .background_style(WHITE)
            .draw()?;
        area.present()?;
    }
    Ok(std::fs::write(path, svg).map_err(|error| format!("cannot write {path:?}: {error}"))?)
}
