//! Draws each system's speed as a multiple of Redis's.

use std::path::Path;

use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use crate::Result;
use crate::report::{Results, Spread};
use crate::system::System;

const WIDTH: u32 = 820;
/// Pixels for each bar, and for the gap between workloads.
const BAR: u32 = 15;
const FONT: &str = "sans-serif";
const INK: RGBColor = RGBColor(40, 40, 40);

/// Draws nothing unless Redis and another system ran.
pub fn draw(results: &Results, path: &Path) -> Result<()> {
    let workloads = Vec::from_iter(results.workloads());
    let mut systems = results.systems();
    if !systems.remove(&System::Redis) || systems.is_empty() {
        return Ok(());
    }
    // The y axis counts bars downwards from zero.
    let pitch = systems.len() + 1;
    let bars_of = |place: usize, system: System| -> Vec<(f64, Spread)> {
        let bar = |(row, &workload)| {
            Some((
                -((row * pitch + place + 1) as f64),
                results.ratio(system, System::Redis, workload)?,
            ))
        };
        workloads.iter().enumerate().filter_map(bar).collect()
    };
    let all = systems.iter().flat_map(|&system| bars_of(0, system));
    let right = all.fold(1.0, |most, (_, ratio)| ratio.high.max(most)) * 1.1;
    let slots = workloads.len() * pitch;
    let bottom = -(slots as f64);

    let root = SVGBackend::new(path, (WIDTH, slots as u32 * BAR + 120)).into_drawing_area();
    root.fill(&WHITE)?;
    let text = |size, side| {
        (FONT, size)
            .into_font()
            .color(&INK)
            .pos(Pos::new(side, VPos::Center))
    };
    let title = "Keys per second, as a multiple of a Redis set with appendfsync always";
    root.draw_text(title, &text(20, HPos::Left), (110, 20))?;
    let mut chart = ChartBuilder::on(&root)
        .margin_top(65)
        .margin_left(110)
        .margin_right(20)
        .x_label_area_size(55)
        .build_cartesian_2d(0.0..right, bottom..0.0)?;
    chart
        .configure_mesh()
        .disable_y_mesh()
        .max_light_lines(0)
        .bold_line_style(BLACK.mix(0.08))
        .label_style((FONT, 15))
        .x_label_formatter(&|ratio| format!("{ratio:.1}x"))
        .x_desc("Median and range of the rounds. A bar that ends left of the dark line is slower than Redis.")
        .draw()?;
    chart.draw_series([PathElement::new([(1.0, bottom), (1.0, 0.0)], INK)])?;

    for (row, workload) in workloads.iter().enumerate() {
        let (x, y) = chart.backend_coord(&(0.0, -(row as f64 + 0.5) * pitch as f64));
        root.draw_text(&workload.name(), &text(17, HPos::Right), (x - 10, y))?;
    }
    for (place, &system) in systems.iter().enumerate() {
        let paint = colour(system).filled();
        let x = 110 + 180 * place as i32;
        root.draw(&Rectangle::new([(x, 42), (x + 12, 54)], paint))?;
        root.draw_text(system.label(), &text(16, HPos::Left), (x + 18, 48))?;
        for (y, ratio) in bars_of(place, system) {
            let area = chart.plotting_area();
            area.draw(&Rectangle::new(
                [(0.0, y + 0.45), (ratio.median, y - 0.45)],
                paint,
            ))?;
            area.draw(&PathElement::new([(ratio.low, y), (ratio.high, y)], INK))?;
            let (x, y) = chart.backend_coord(&(ratio.high, y));
            // Lines would strike through the label.
            root.draw(&Rectangle::new(
                [(x + 3, y - 7), (x + 42, y + 7)],
                WHITE.filled(),
            ))?;
            root.draw_text(
                &format!("{:.2}x", ratio.median),
                &text(14, HPos::Left),
                (x + 5, y),
            )?;
        }
    }
    root.present()?;
    eprintln!("saved {}", path.display());
    Ok(())
}

fn colour(system: System) -> RGBColor {
    match system {
        System::Firstseen => RGBColor(50, 130, 200),
        System::RedisMemory => RGBColor(235, 170, 70),
        System::Valkey => RGBColor(110, 185, 150),
        System::Baseline | System::Redis | System::Kvrocks => RGBColor(165, 165, 165),
    }
}
