//! Formats results for the terminal, and as CSV, Markdown and SVG.

mod chart;

use std::{
    fs,
    ops::Range,
    path::{Path, PathBuf},
};

use crate::{
    Error,
    results::{Comparison, HeadlineResult, RowResult, Summary},
    runtime::libuv,
};

const PAGE_NAME: &str = "performance.md";
const START_MARKER: &str = "<!-- results:start -->\n";
const END_MARKER: &str = "<!-- results:end -->";

/// A directory that receives the generated files.
pub struct Output {
    directory: PathBuf,
}

impl Output {
    pub fn open(directory: &Path) -> Result<Self, Error> {
        if !directory.is_dir() {
            return Err(format!("--output must be a directory, got {directory:?}").into());
        }
        let output = Self { directory: directory.into() };
        output.read_page()?;
        Ok(output)
    }

    /// Writes the CSV and the chart, and replaces the table in the page if the page exists.
    pub fn write(
        &self,
        results: &[RowResult],
        headlines: &[HeadlineResult],
        environment: &str,
    ) -> Result<(), Error> {
        self.write_file("benchmark.csv", &format_csv(results))?;
        self.write_file("benchmark.svg", &chart::draw_chart(headlines, environment)?)?;
        if let Some((mut page, table)) = self.read_page()? {
            page.replace_range(table, &format!("{environment}\n\n{}", format_table(headlines)));
            self.write_file(PAGE_NAME, &page)?;
        }
        Ok(())
    }

    /// Returns the page and the byte range between its markers.
    fn read_page(&self) -> Result<Option<(String, Range<usize>)>, Error> {
        let path = self.directory.join(PAGE_NAME);
        if !path.exists() {
            return Ok(None);
        }
        let page = fs::read_to_string(&path).map_err(|error| format!("{path:?}: {error}"))?;
        match (page.find(START_MARKER), page.find(END_MARKER)) {
            (Some(start), Some(end)) if start < end => {
                Ok(Some((page, start + START_MARKER.len()..end)))
            }
            _ => Err(format!("{path:?} must contain {START_MARKER:?}, then {END_MARKER:?}").into()),
        }
    }

    fn write_file(&self, name: &str, contents: &str) -> Result<(), Error> {
        let path = self.directory.join(name);
        fs::write(&path, contents).map_err(|error| format!("cannot write {path:?}: {error}").into())
    }
}

pub fn describe_environment(round_count: usize) -> String {
    let cpuinfo = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let find_field =
        |key| cpuinfo.lines().find_map(|line| Some(line.strip_prefix(key)?.split_once(": ")?.1));
    let model = find_field("model name").unwrap_or(std::env::consts::ARCH);
    let family =
        find_field("cpu family").map_or(String::new(), |family| format!(" (family {family})"));
    let cpu_count = std::thread::available_parallelism().map_or(1, usize::from);
    let uname = rustix::system::uname();
    let release = uname.release().to_string_lossy();
    let kernel = release.split('-').next().unwrap_or_default();
    let libuv = libuv::get_version().map_or(String::new(), |version| format!(", libuv {version}"));
    format!(
        "Medians of {round_count} samples on {cpu_count} cores of {model}{family}, \
         Linux {kernel}{libuv}."
    )
}

/// Prints a line per implementation, with its cost relative to the first.
pub fn print_row(result: &RowResult) {
    let row = result.row;
    println!("\n{}: {} [{}]", row.id, row.title, row.unit.label);
    for summary in &result.summaries {
        let relative = summary.compute_ratio(&result.summaries[0]);
        let mut line =
            format!("  {:28}{:>16}{relative:>9.2}×", summary.name, format_summary(summary));
        if let Some(comparison) = result.compare_with_best_peer(summary) {
            line += &format!("  lead {:.2} over {}", comparison.lead(), comparison.peer.name);
        }
        if summary.is_handbell()
            && let Some(ratio) = result.compute_baseline_ratio(summary)
        {
            line += &format!("  {ratio:.2}× baseline");
        }
        if let Some(secondary) = summary.secondary {
            line += &format!("  ({} {})", format_value(secondary), row.unit.secondary_label);
        }
        println!("{line}");
    }
}

pub fn format_table(headlines: &[HeadlineResult]) -> String {
    let mut table = String::from(
        "| Workload | Row | Unit | handbell | Best peer | Lowest lead | Highest |\n\
         |---|---|---|--:|--:|--:|--:|\n",
    );
    for HeadlineResult { title, lowest, highest_lead } in headlines {
        let Comparison { result: RowResult { row, .. }, handbell, peer } = lowest;
        table += &format!(
            "| {title} | `{}` | {} | {} | {} {} | **{:.2}** | {highest_lead:.2} |\n",
            row.id,
            row.unit.label,
            format_summary(handbell),
            peer.name,
            format_summary(peer),
            lowest.lead(),
        );
    }
    table
}

fn format_csv(results: &[RowResult]) -> String {
    let format_optional =
        |value: Option<f64>| value.map_or(String::new(), |value| format!("{value:.2}"));
    let mut csv = String::from(
        "row,workload,implementation,unit,samples,median,spread_percent,min,max,\
         lead,best_peer,baseline_ratio,secondary,secondary_unit\n",
    );
    for result @ RowResult { row, summaries, .. } in results {
        for summary @ Summary { name, values, median, min, max, .. } in summaries {
            let sample_count = values.len();
            let comparison = result.compare_with_best_peer(summary);
            csv += &format!(
                "{},\"{}\",{name},{},{sample_count},{median:.2},{:.1},{min:.2},{max:.2},\
                 {},{},{},{},{}\n",
                row.id,
                row.title.replace('"', "\"\""),
                row.unit.label,
                summary.spread * 100.0,
                format_optional(comparison.map(|comparison| comparison.lead())),
                comparison.map_or("", |comparison| comparison.peer.name),
                format_optional(result.compute_baseline_ratio(summary)),
                format_optional(summary.secondary),
                row.unit.secondary_label,
            );
        }
    }
    csv
}

fn format_summary(summary: &Summary) -> String {
    format!("{} ±{:.0}%", format_value(summary.median), summary.spread * 100.0)
}

/// Formats `value` with at least three significant digits.
fn format_value(value: f64) -> String {
    match value {
        ..10.0 => format!("{value:.2}"),
        ..100.0 => format!("{value:.1}"),
        _ => format_count(value.round() as u64),
    }
}

/// Formats 1234567 as `1,234,567`.
pub fn format_count(count: u64) -> String {
    match count {
        ..1000 => count.to_string(),
        _ => format!("{},{:03}", format_count(count / 1000), count % 1000),
    }
}
