//! Command-line parsing and row selection.

use std::{path::PathBuf, time::Duration};

use lexopt::prelude::*;

use crate::{
    Error,
    catalog::HEADLINES,
    measure::SampleLength,
    row::{Row, matches_prefix},
};

const USAGE: &str = "\
Usage: cargo run --release --manifest-path benches/Cargo.toml -- [OPTIONS] [FILTER...]

A filter is a row (yield/400), a prefix that ends before a slash (yield), or `headline`.

  --list           list the selected rows without running them
  --only NAMES     run only these implementations, such as handbell,tokio or handbell-callback
  --rounds N       samples per implementation [default: 11]
  --time MS        duration of a sample, for repeatable workloads [default: 25]
  --iterations N   run a repeatable workload exactly N times, without warm-up, instead of --time
  --output DIR     write benchmark.csv and benchmark.svg, and update the table in performance.md
  --sample         take one sample of one implementation in this process, for profiling";

pub struct Options {
    filters: Vec<String>,
    implementations: Vec<String>,
    pub round_count: usize,
    pub sample_length: SampleLength,
    pub output_directory: Option<PathBuf>,
    pub list: bool,
    pub sample: bool,
}

impl Options {
    pub fn parse() -> Result<Self, Error> {
        let mut options = Self {
            filters: Vec::new(),
            implementations: Vec::new(),
            round_count: 11,
            sample_length: SampleLength::Time(Duration::from_millis(25)),
            output_directory: None,
            list: false,
            sample: false,
        };
        let mut parser = lexopt::Parser::from_env();
        while let Some(arg) = parser.next()? {
            match arg {
                Value(filter) => options.filters.push(filter.string()?),
                Long("only") => {
                    let names = parser.value()?.string()?;
                    options.implementations.extend(names.split(',').map(String::from));
                }
                Long("rounds") => {
                    options.round_count = parse_positive(&mut parser, "--rounds")? as usize;
                }
                Long("time") => {
                    let millis = parse_positive(&mut parser, "--time")?;
                    options.sample_length = SampleLength::Time(Duration::from_millis(millis));
                }
                Long("iterations") => {
                    let count = parse_positive(&mut parser, "--iterations")?;
                    options.sample_length = SampleLength::Iterations(count);
                }
                Long("output") => options.output_directory = Some(parser.value()?.into()),
                Long("list") => options.list = true,
                Long("sample") => options.sample = true,
                Short('h') | Long("help") => {
                    println!("{USAGE}");
                    std::process::exit(0);
                }
                _ => return Err(format!("{}\n\n{USAGE}", arg.unexpected()).into()),
            }
        }
        Ok(options)
    }

    /// Retains the selected rows and implementations. The result and its rows are never empty.
    pub fn select_rows(&self, mut rows: Vec<Row>) -> Result<Vec<Row>, Error> {
        for filter in &self.filters {
            if !rows.iter().any(|row| matches_filter(row, filter)) {
                return Err(format!("no row matches `{filter}`; see --list").into());
            }
        }
        for name in &self.implementations {
            let mut entries = rows.iter().flat_map(|row| &row.entries);
            if !entries.any(|entry| matches_prefix(entry.name, name, '-')) {
                return Err(format!("no implementation matches `{name}`").into());
            }
        }

        rows.retain_mut(|row| {
            row.entries.retain(|entry| {
                is_selected(&self.implementations, |name| matches_prefix(entry.name, name, '-'))
            });
            !row.entries.is_empty()
                && is_selected(&self.filters, |filter| matches_filter(row, filter))
        });

        match rows.iter().map(|row| row.entries.len()).sum() {
            0usize => Err("the selected rows have none of the implementations in --only".into()),
            count @ 2.. if self.sample => {
                Err(format!("--sample requires one row and one implementation, got {count} pairs")
                    .into())
            }
            _ => Ok(rows),
        }
    }
}

fn parse_positive(parser: &mut lexopt::Parser, option: &str) -> Result<u64, Error> {
    let value = parser.value()?.string()?;
    match value.parse() {
        Ok(number @ 1..) => Ok(number),
        _ => Err(format!("{option} must be a positive integer, got `{value}`").into()),
    }
}

/// An empty `patterns` selects everything.
fn is_selected(patterns: &[String], matches: impl Fn(&str) -> bool) -> bool {
    patterns.is_empty() || patterns.iter().any(|pattern| matches(pattern))
}

fn matches_filter(row: &Row, filter: &str) -> bool {
    match filter {
        "headline" => HEADLINES.iter().any(|headline| headline.includes(row)),
        _ => matches_prefix(&row.id, filter, '/'),
    }
}
