//! Draws results as SVG charts.

use std::path::Path;

use anyhow::{Context, Result};
use plotters::prelude::*;

const COLOURS: [RGBColor; 3] =
    [RGBColor(0, 114, 178), RGBColor(213, 94, 0), RGBColor(130, 130, 130)];

/// One system's rate at each partition count.
pub(crate) struct Series {
    pub(crate) name: &'static str,
    pub(crate) points: Vec<(u64, u64)>,
}

/// Draws proposals a second against the number of partitions.
pub(crate) fn draw(path: &Path, series: &[Series]) -> Result<()> {
    let points = || series.iter().flat_map(|series| &series.points);
    let counts = || points().map(|(partitions, _)| *partitions as f64);
    let span = counts().fold(f64::MAX, f64::min) / 1.5..counts().fold(1.0, f64::max) * 1.5;
    let top = points().map(|(_, rate)| *rate).max().unwrap_or(1) as f64 * 1.25;

    let mut svg = String::new();
    let area = SVGBackend::with_string(&mut svg, (760, 420)).into_drawing_area();
    area.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&area)
        .caption("Durable proposals a second, three nodes", ("sans-serif", 20))
        .margin(16)
        .x_label_area_size(44)
        .y_label_area_size(72)
        .build_cartesian_2d(span.log_scale(), 0.0..top)?;
    chart
        .configure_mesh()
        .max_light_lines(0)
        .label_style(("sans-serif", 15))
        .x_desc("partitions")
        .x_label_formatter(&|count| format!("{count:.0}"))
        .y_label_formatter(&|rate| format!("{rate:.0}"))
        .draw()?;
    for (series, &colour) in series.iter().zip(COLOURS.iter().cycle()) {
        let line = series.points.iter().map(|&(partitions, rate)| (partitions as f64, rate as f64));
        let style = colour.filled().stroke_width(2);
        chart
            .draw_series(LineSeries::new(line, style).point_size(3))?
            .label(series.name)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
    }
    chart
        .configure_series_labels()
        .position(SeriesLabelPosition::MiddleRight)
        .label_font(("sans-serif", 15))
        .background_style(WHITE)
        .draw()?;
    area.present()?;
    drop((chart, area));
    std::fs::write(path, svg).with_context(|| format!("cannot write {}", path.display()))
}

/// One measure of a growing volume, against its millions of keys.
pub(crate) struct Panel {
    pub(crate) title: &'static str,
    pub(crate) points: Vec<(f64, f64)>,
}

/// Draws the panels in two columns.
pub(crate) fn draw_growth(path: &Path, panels: &[Panel]) -> Result<()> {
    let (rows, mut svg) = (panels.len().div_ceil(2), String::new());
    let area = SVGBackend::with_string(&mut svg, (760, 220 * rows as u32)).into_drawing_area();
    area.fill(&WHITE)?;
    for (Panel { title, points }, cell) in panels.iter().zip(area.split_evenly((rows, 2))) {
        let (right, top) = points.iter().fold((1e-3, 1.0), |(x, y), it| (it.0.max(x), it.1.max(y)));
        let mut chart = ChartBuilder::on(&cell)
            .caption(title, ("sans-serif", 17))
            .margin(12)
            .x_label_area_size(40)
            .y_label_area_size(52)
            .build_cartesian_2d(0.0..right, 0.0..top * 1.1)?;
        chart
            .configure_mesh()
            .max_light_lines(0)
            .x_labels(6)
            .y_labels(5)
            .label_style(("sans-serif", 14))
            .x_desc("millions of keys")
            .x_label_formatter(&|keys| format!("{}", *keys as f32))
            .y_label_formatter(&|value| format!("{value:.0}"))
            .draw()?;
        chart.draw_series(LineSeries::new(points.iter().copied(), COLOURS[0].stroke_width(2)))?;
    }
    area.present()?;
    drop(area);
    std::fs::write(path, svg).with_context(|| format!("cannot write {}", path.display()))
}
