//! Sums up the rounds and prints Markdown tables.

use std::collections::BTreeSet;
use std::fmt;

use serde::Serialize;

use crate::session::Sample;
use crate::system::System;
use crate::workload::Workload;

/// The median and the range of a figure over the rounds.
#[derive(Clone, Copy)]
pub struct Spread {
    pub median: f64,
    pub low: f64,
    pub high: f64,
}

impl Spread {
    pub fn of(values: impl Iterator<Item = f64>) -> Option<Self> {
        let mut values: Vec<f64> = values.collect();
        values.sort_by(f64::total_cmp);
        let (&low, &high) = (values.first()?, values.last()?);
        let median = values[(values.len() - 1) / 2].midpoint(values[values.len() / 2]);
        Some(Self { median, low, high })
    }
}

/// As a ratio.
impl fmt::Display for Spread {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{:.2}x", self.median)?;
        if self.low < self.high {
            write!(out, " ({:.2}-{:.2})", self.low, self.high)?;
        }
        Ok(())
    }
}

#[derive(Serialize)]
pub struct Row {
    pub round: u32,
    pub system: System,
    pub workload: Workload,
    #[serde(flatten)]
    pub sample: Sample,
}

#[derive(Default)]
pub struct Results {
    pub rows: Vec<Row>,
}

impl Results {
    pub fn systems(&self) -> BTreeSet<System> {
        self.rows.iter().map(|row| row.system).collect()
    }

    pub fn workloads(&self) -> BTreeSet<Workload> {
        self.rows.iter().map(|row| row.workload).collect()
    }

    fn select(&self, system: System, workload: Workload) -> impl Iterator<Item = &Row> {
        self.rows
            .iter()
            .filter(move |row| row.system == system && row.workload == workload)
    }

    pub fn median(
        &self,
        system: System,
        workload: Workload,
        of: fn(&Sample) -> f64,
    ) -> Option<f64> {
        Some(Spread::of(self.select(system, workload).map(|row| of(&row.sample)))?.median)
    }

    /// A system's speed over another's in the same round.
    pub fn ratio(&self, system: System, other: System, workload: Workload) -> Option<Spread> {
        let theirs = match other {
            System::Baseline => workload,
            _ => workload.for_peers(),
        };
        Spread::of(self.select(system, workload).filter_map(|row| {
            let other = self
                .select(other, theirs)
                .find(|it| it.round == row.round)?;
            Some(row.sample.keys_per_second / other.sample.keys_per_second)
        }))
    }

    pub fn print(&self) {
        self.print_grid(
            "Thousand keys per second",
            &[System::Baseline, System::Redis],
            |system, workload| {
                let speed = self.median(system, workload, |sample| sample.keys_per_second)?;
                Some(thousands(speed))
            },
        );
        self.print_grid(
            "Milliseconds per batch, p50 / p99",
            &[],
            |system, workload| {
                let p50 = self.median(system, workload, |sample| sample.p50_ms)?;
                let p99 = self.median(system, workload, |sample| sample.p99_ms)?;
                Some(format!("{p50:.2} / {p99:.2}"))
            },
        );
        self.print_grid("Server CPU, µs per key", &[], |system, workload| {
            let cpu = self.median(system, workload, |sample| sample.cpu_us_per_key)?;
            Some(format!("{cpu:.2}"))
        });

        let footprint = |system: System| {
            let own = self.rows.iter().filter(|row| row.system == system);
            let private = own.clone().map(|row| row.sample.private_bytes).max();
            let rss = own.map(|row| row.sample.peak_rss_bytes).max();
            let disk = self.median(system, Workload::Fresh, |sample| {
                sample.disk_bytes as f64 / f64::from(sample.stored_keys)
            });
            let disk = disk.map(|bytes| format!("{bytes:.0} B"));
            vec![
                system.label().to_owned(),
                cell(private.map(mebibytes)),
                cell(rss.map(mebibytes)),
                cell(disk),
            ]
        };
        let head = [
            "System",
            "Most private memory",
            "Peak RSS, any workload",
            "Disk per key, after fresh",
        ];
        print_table(&head, self.systems().into_iter().map(footprint));
    }

    /// A table with a row for each workload and a column for each system, and then one for each ratio.
    fn print_grid(
        &self,
        title: &str,
        ratios_to: &[System],
        figure: impl Fn(System, Workload) -> Option<String>,
    ) {
        let systems = self.systems();
        let others = Vec::from_iter(ratios_to.iter().filter(|other| systems.contains(other)));
        let ratios = Vec::from_iter(
            others
                .iter()
                .map(|it| format!("firstseen / {}", it.label())),
        );
        let mut head = vec![title];
        head.extend(systems.iter().map(|system| system.label()));
        head.extend(ratios.iter().map(String::as_str));
        let row = |workload: Workload| {
            let mut row = vec![workload.name()];
            row.extend(systems.iter().map(|&system| cell(figure(system, workload))));
            let ratio = |&&other| cell(self.ratio(System::Firstseen, other, workload));
            row.extend(others.iter().map(ratio));
            row
        };
        print_table(&head, self.workloads().into_iter().map(row));
    }
}

pub fn print_table(head: &[&str], rows: impl IntoIterator<Item = Vec<String>>) {
    println!("| {} |", head.join(" | "));
    println!("|---|{}", "---:|".repeat(head.len() - 1));
    rows.into_iter()
        .for_each(|row| println!("| {} |", row.join(" | ")));
    println!();
}

/// A table of named figures.
pub fn print_figures<const N: usize>(title: &str, figures: [(&str, String); N]) {
    print_table(
        &[title, "Measured"],
        figures.map(|(name, figure)| vec![name.to_owned(), figure]),
    );
}

pub fn cell(figure: Option<impl ToString>) -> String {
    figure.map_or_else(|| "-".to_owned(), |figure| figure.to_string())
}

pub fn thousands(count: f64) -> String {
    format!("{:.0}", count / 1e3)
}

pub fn mebibytes(bytes: u64) -> String {
    format!("{} MiB", bytes >> 20)
}
