//! Takes each sample in a new process, so that samples share no heap, threads or fds.

use std::process::{Command, Stdio};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::{
    Error,
    measure::{self, Sample, SampleLength},
    options::Options,
    results::{RowResult, Summary},
    row::{Entry, Row},
};

/// Samples the entries of `row` in interleaved rounds.
pub fn measure_row<'a>(row: &'a Row, options: &Options) -> RowResult<'a> {
    let mut result = RowResult { row, summaries: Vec::new(), failure_count: 0 };
    let mut active = Vec::new();
    for entry in &row.entries {
        match (row.prepare)().and_then(|()| (entry.prepare)()) {
            Ok(()) => active.push((entry, Some(Vec::new()))),
            Err(reason) => eprintln!("skipped {} on {}: {reason}", row.id, entry.name),
        }
    }

    let entry_count = active.len();
    for round in 0..options.round_count.min(row.unit.max_round_count) {
        // The order rotates, to cancel any effect of the position within a round.
        for offset in 0..entry_count {
            let (entry, slot) = &mut active[(round + offset) % entry_count];
            let Some(samples) = slot else { continue };
            match spawn_sample(&row.id, entry.name, options.sample_length) {
                Ok(sample) => samples.push(sample),
                Err(error) => {
                    eprintln!("{} failed on {}: {error}", row.id, entry.name);
                    result.failure_count += 1;
                    *slot = None;
                }
            }
        }
    }
    result.summaries = active
        .into_iter()
        .filter_map(|(entry, samples)| Some(Summary::new(entry.name, &samples?)))
        .collect();
    result
}

fn spawn_sample(row_id: &str, name: &str, length: SampleLength) -> Result<Sample, Error> {
    let length_option = match length {
        SampleLength::Time(duration) => format!("--time={}", duration.as_millis()),
        SampleLength::Iterations(count) => format!("--iterations={count}"),
    };
    let output = Command::new(std::env::current_exe()?)
        .args([row_id, "--sample", "--only", name, &length_option])
        .stderr(Stdio::inherit())
        .output()?;
    if !output.status.success() {
        return Err(output.status.to_string().into());
    }
    let mut values = str::from_utf8(&output.stdout)?.split_whitespace().map(str::parse);
    let value = values.next().ok_or("the sample process printed no value")??;
    Ok(Sample { value, secondary: values.next().transpose()? })
}

/// Runs one workload in this process and prints the values of its sample.
pub fn run_sample(entry: &Entry, length: SampleLength) -> Result<(), Error> {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit })?;
    if let SampleLength::Time(duration) = length {
        // `SIGALRM` terminates a sample that hangs, for example after a lost wake-up.
        // SAFETY: `alarm` has no preconditions.
        unsafe { libc::alarm(30 + 4 * duration.as_secs() as u32) };
    }
    // Runtimes catch panics in tasks, which would hide a failed assertion.
    let default_hook = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |info| {
        default_hook(info);
        std::process::exit(101);
    }));

    measure::set_sample_length(length);
    match (entry.run)() {
        Sample { value, secondary: Some(secondary) } => println!("{value} {secondary}"),
        Sample { value, secondary: None } => println!("{value}"),
    }
    Ok(())
}
