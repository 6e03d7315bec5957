//! Benchmarks handbell against other runtimes and a bare mio loop. Requires Linux with glibc.
//!
//! `catalog` defines the rows. Each row runs a `workload`, or a server and load generator from
//! `network`, on the adapters in `runtime`. `runner` takes each sample in a new process, and
//! `report` formats the results.

mod catalog;
mod latch;
mod measure;
mod network;
mod options;
mod report;
mod results;
mod row;
mod runner;
mod runtime;
mod workload;

use std::{process::ExitCode, time::Instant};

use options::Options;

type Error = Box<dyn std::error::Error>;

fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run() -> Result<(), Error> {
    let options = Options::parse()?;
    let rows = options.select_rows(catalog::build_rows())?;
    if options.sample {
        return runner::run_sample(&rows[0].entries[0], options.sample_length);
    }
    if options.list {
        rows.iter().for_each(|row| println!("{:36}{}", row.id, row.title));
        return Ok(());
    }

    // Validated first, so that a wrong path does not discard a completed run.
    let output = options.output_directory.as_deref().map(report::Output::open).transpose()?;
    let start = Instant::now();
    let environment = report::describe_environment(options.round_count);
    println!("{environment}");
    let mut results = Vec::new();
    for row in &rows {
        let result = runner::measure_row(row, &options);
        report::print_row(&result);
        results.push(result);
    }

    let headlines = results::select_headlines(catalog::HEADLINES, &results);
    if !headlines.is_empty() {
        print!("\n{}", report::format_table(&headlines));
    }
    println!("\nFinished in {:.1} s.", start.elapsed().as_secs_f64());
    if let Some(output) = output {
        output.write(&results, &headlines, &environment)?;
    }
    match results.iter().map(|result| result.failure_count).sum() {
        0usize => Ok(()),
        count => Err(format!("{count} samples failed").into()),
    }
}
