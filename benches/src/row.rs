//! The definition of a benchmark row.

use crate::measure::Sample;

/// The name of the baseline implementation: mio, or plain system calls, with no abstraction over it.
pub const BASELINE: &str = "baseline";

/// Checks or builds a prerequisite. An error skips the measurement and gives the reason.
pub type Prepare = fn() -> Result<(), String>;

/// One workload in one shape, with the implementations that run it.
pub struct Row {
    pub id: String,
    pub title: String,
    pub unit: Unit,
    pub entries: Vec<Entry>,
    pub prepare: Prepare,
}

/// One implementation of a row.
pub struct Entry {
    pub name: &'static str,
    pub run: Box<dyn Fn() -> Sample>,
    pub prepare: Prepare,
}

/// What a row measures. Lower values are better in every unit.
#[derive(Clone, Copy)]
pub struct Unit {
    pub label: &'static str,
    /// The unit of [`Sample::secondary`].
    pub secondary_label: &'static str,
    pub max_round_count: usize,
}

/// A line of the summary table: the row with the lowest lead among those that match `prefix`.
pub struct Headline {
    pub title: &'static str,
    pub prefix: &'static str,
}

impl Unit {
    pub const CPU_NANOS: Self = Self::new("CPU ns");
    pub const MICROS: Self = Self::new("µs");
    /// Memory use does not depend on timing, so three samples suffice.
    pub const BYTES: Self = Self { max_round_count: 3, ..Self::new("bytes") };

    const fn new(label: &'static str) -> Self {
        Self { label, secondary_label: "", max_round_count: usize::MAX }
    }

    pub const fn with_secondary(self, secondary_label: &'static str) -> Self {
        Self { secondary_label, ..self }
    }
}

impl Row {
    pub fn new(id: impl Into<String>, title: impl Into<String>) -> Self {
        Self {
            id: id.into(),
            title: title.into(),
            unit: Unit::CPU_NANOS,
            entries: Vec::new(),
            prepare: || Ok(()),
        }
    }

    pub fn unit(self, unit: Unit) -> Self {
        Self { unit, ..self }
    }

    pub fn prepare(self, prepare: Prepare) -> Self {
        Self { prepare, ..self }
    }

    pub fn entry(self, name: &'static str, run: impl Fn() -> Sample + 'static) -> Self {
        self.entries([Entry { name, run: Box::new(run), prepare: || Ok(()) }])
    }

    pub fn entries(mut self, entries: impl IntoIterator<Item = Entry>) -> Self {
        self.entries.extend(entries);
        self
    }
}

impl Headline {
    pub fn includes(&self, row: &Row) -> bool {
        matches_prefix(&row.id, self.prefix, '/')
    }
}

/// Returns whether `name` equals `prefix`, or continues with `separator` after it.
pub fn matches_prefix(name: &str, prefix: &str, separator: char) -> bool {
    name.strip_prefix(prefix).is_some_and(|rest| rest.is_empty() || rest.starts_with(separator))
}
