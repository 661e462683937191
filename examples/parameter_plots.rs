//! Draws the plots of docs/parameters.md. Lines are the formula, and dots are measured on real
//! filters: `cargo run --release --example parameter_plots [FOLDER]`.

use std::error::Error;
use std::ops::Range;
use std::path::{Path, PathBuf};

use firstseen::internals::filter::{LiveFilter, MemoryBudget};
use firstseen::internals::model::integer::mix;
use firstseen::internals::model::sizing::{FilterKind, FilterSpec};
use firstseen::internals::model::sizing::{Layout, bloom};
use plotters::prelude::*;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const KEYS: u64 = 200_000;
const PROBES: u64 = 4_000_000;
const SEED: u64 = 1;

/// From Okabe and Ito's palette, which colour-blind readers can tell apart.
const COLOURS: [RGBColor; 3] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
];

struct Series {
    name: String,
    formula: Vec<(f64, f64)>,
    measured: Vec<(f64, f64)>,
}

struct Plot {
    title: &'static str,
    x_title: &'static str,
    x: Range<f64>,
    rates: Range<f64>,
    legend: SeriesLabelPosition,
    series: Vec<Series>,
}

fn main() -> Result<()> {
    let folder = PathBuf::from(std::env::args().nth(1).unwrap_or("docs/plots".into()));
    std::fs::create_dir_all(&folder)?;
    by_memory()?.draw(&folder.join("rate-by-memory.svg"))?;
    by_k()?.draw(&folder.join("rate-by-k.svg"))?;
    by_load()?.draw(&folder.join("rate-by-load.svg"))
}

fn by_memory() -> Result<Plot> {
    let series = |name: &str, kind, bits: Vec<u64>| -> Result<Series> {
        let formula = |bytes: u64| {
            let layout = Layout::for_capacity(kind, KEYS, bytes)?;
            Some((8.0 * bytes as f64 / KEYS as f64, layout.rate(KEYS)))
        };
        let measure = |&bits: &u64| {
            let filter = filled(sized(kind, KEYS, bits * KEYS / 8), KEYS)?;
            Ok((bits as f64, measured_rate(&filter)?))
        };
        let bytes = bits[0] * KEYS / 8..=bits[bits.len() - 1] * KEYS / 8;
        Ok(Series {
            name: name.into(),
            formula: bytes.step_by(2500).filter_map(formula).collect(),
            measured: bits.iter().map(measure).collect::<Result<_>>()?,
        })
    };
    Ok(Plot {
        title: "Memory: 4.8 more bits per key cut a Bloom filter's rate tenfold",
        x_title: "bits per key (m / n), with the best k",
        x: 0.0..41.0,
        rates: 3e-5..1.0,
        legend: SeriesLabelPosition::LowerRight,
        series: vec![
            series(
                "bloom",
                FilterKind::Bloom,
                (1..=10).map(|n| 2 * n).collect(),
            )?,
            series(
                "counting",
                FilterKind::Counting,
                (1..=10).map(|n| 4 * n).collect(),
            )?,
            series(
                "cuckoo",
                FilterKind::Cuckoo,
                (4..=9).map(|n| 2 * n).collect(),
            )?,
        ],
    })
}

fn by_k() -> Result<Plot> {
    let series = |bits: u64| -> Result<Series> {
        let m = bits * KEYS;
        let measure = |k: u32| {
            // A spec has no k, so ask for the capacity at which this k is the best.
            let capacity = (m as f64 * std::f64::consts::LN_2 / f64::from(k)) as u64;
            let filter = filled(sized(FilterKind::Bloom, capacity, m / 8), KEYS)?;
            assert_eq!(filter.stats(KEYS).k, Some(k));
            Ok((k.into(), measured_rate(&filter)?))
        };
        Ok(Series {
            name: format!("{bits} bits per key"),
            formula: Vec::from_iter((1..=16).map(|k| (k.into(), bloom::rate(m, k, KEYS)))),
            measured: (1..=16).map(measure).collect::<Result<_>>()?,
        })
    };
    Ok(Plot {
        title: "Hash functions: the best k is near 0.69 m / n",
        x_title: "hash functions (k)",
        x: 0.0..17.0,
        rates: 2e-4..1.0,
        legend: SeriesLabelPosition::LowerLeft,
        series: [4, 10, 16].into_iter().map(series).collect::<Result<_>>()?,
    })
}

fn by_load() -> Result<Plot> {
    let growing = FilterSpec {
        capacity: Some(KEYS),
        ..FilterSpec::default()
    };
    let layout = Layout::for_rate(FilterKind::Bloom, KEYS, 0.01).ok_or("no layout")?;
    let capped = sized(FilterKind::Bloom, KEYS, layout.bytes);
    let series = |name: &str, spec, merges: bool| -> Result<Series> {
        let filter = filled(spec, 0)?;
        let (mut formula, mut measured) = (Vec::new(), Vec::new());
        const STEP: u64 = KEYS / 50;
        for keys in (1..=500).map(|steps| steps * STEP) {
            filter.insert(&hashes(keys - STEP..keys));
            if merges && filter.wants_rebuild(keys) {
                let rebuild = filter.begin_rebuild(keys).ok_or("no memory")?;
                rebuild.feed(&hashes(0..keys));
                filter.finish_rebuild(rebuild);
            }
            let load = keys as f64 / KEYS as f64;
            if keys >= KEYS / 2 {
                formula.push((load, filter.stats(keys).estimated_fpr));
            }
            if keys % (KEYS / 2) == 0 {
                measured.push((load, measured_rate(&filter)?));
            }
        }
        Ok(Series {
            name: name.into(),
            formula,
            measured,
        })
    };
    Ok(Plot {
        title: "Keys: a filter sized for 1%, past its capacity",
        x_title: "keys, as a multiple of the capacity",
        x: 0.0..10.3,
        rates: 1e-5..1.3,
        legend: SeriesLabelPosition::LowerRight,
        series: vec![
            series("at a memory cap", capped, false)?,
            series("layers, before any merge", growing, false)?,
            series("layers merged by rebuilds", growing, true)?,
        ],
    })
}

fn sized(kind: FilterKind, capacity: u64, bytes: u64) -> FilterSpec {
    FilterSpec {
        kind,
        capacity: Some(capacity),
        fpr: None,
        memory: Some(bytes),
    }
}

fn hashes(keys: Range<u64>) -> Vec<u64> {
    keys.map(|key| mix(key, SEED)).collect()
}

fn filled(spec: FilterSpec, keys: u64) -> Result<LiveFilter> {
    let filter = LiveFilter::new(spec, SEED, &MemoryBudget::new(1 << 30))?;
    filter.insert(&hashes(0..keys));
    Ok(filter)
}

fn measured_rate(filter: &LiveFilter) -> Result<f64> {
    let absent = hashes(u64::MAX - PROBES..u64::MAX);
    let answers = filter.contains(&absent).ok_or("the filter is incomplete")?;
    Ok(answers.iter().filter(|&&maybe| maybe).count() as f64 / PROBES as f64)
}

impl Plot {
    fn draw(self, path: &Path) -> Result<()> {
        let font = |size| ("sans-serif", size);
        let area = SVGBackend::new(path, (720, 420)).into_drawing_area();
        area.fill(&WHITE)?;
        let mut chart = ChartBuilder::on(&area)
            .caption(self.title, font(21))
            .margin(14)
            .x_label_area_size(46)
            .y_label_area_size(76)
            .build_cartesian_2d(self.x, self.rates.log_scale())?;
        chart
            .configure_mesh()
            .x_desc(self.x_title)
            .y_desc("false positives: store reads per new key")
            .x_label_formatter(&|x| format!("{x:.0}"))
            .y_label_formatter(&|rate| format!("{}%", (rate * 1e6).round() / 1e4))
            .label_style(font(16))
            .max_light_lines(0)
            .bold_line_style(BLACK.mix(0.12))
            .draw()?;
        for (series, colour) in self.series.into_iter().zip(COLOURS) {
            let dot = move |at| Circle::new(at, 4, colour.filled());
            chart.draw_series(LineSeries::new(series.formula, colour.stroke_width(2)))?;
            chart
                .draw_series(series.measured.into_iter().map(dot))?
                .label(series.name)
                .legend(move |(x, y)| Circle::new((x + 10, y), 4, colour.filled()));
        }
        chart
            .configure_series_labels()
            .position(self.legend)
            .label_font(font(16))
            .background_style(WHITE)
            .border_style(BLACK.mix(0.3))
            .draw()?;
        area.present()?;
        println!("{}", path.display());
        Ok(())
    }
}
