//! Printing a [`Dump`], with similar entries grouped.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::fmt;
use std::os::fd::RawFd;
use std::time::Duration;

use super::dump::Dump;
use crate::util::SourceLocation;

const MAX_COLUMN_WIDTH: usize = 64;

type Row = [String; 5];
/// Entries share a row if they have the same line, name and state.
type Group<'a> = (SourceLocation, &'a Option<String>, String);

/// What differs between the entries of a group.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Detail {
    None,
    Remaining(Duration),
    Fd(RawFd),
}

impl fmt::Display for Detail {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::None => Ok(()),
            Self::Remaining(remaining) => write!(f, "{remaining:.1?}"),
            Self::Fd(fd) => write!(f, "{fd}"),
        }
    }
}

impl fmt::Display for Dump {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut tasks = self.tasks.iter().map(|task| {
            let state = format!("{:?}", task.state).to_lowercase();
            ((task.location, &task.name, state), Detail::None)
        });
        let mut timers = self.timers.iter().map(|timer| {
            let every = timer.period.map_or(String::new(), |period| format!("every {period:?}, "));
            let remaining =
                timer.deadline.map(|deadline| deadline.saturating_duration_since(self.taken_at));
            let state = every + if remaining.is_some() { "due in " } else { "never due" };
            (
                (timer.location, &timer.name, state),
                remaining.map_or(Detail::None, Detail::Remaining),
            )
        });
        let mut channels = self.channels.iter().map(|channel| {
            let mode = if channel.watched { "watched" } else { "awaited" };
            let state = format!("{mode} for {:?}, fd ", channel.interest);
            ((channel.location, &channel.name, state), Detail::Fd(channel.fd))
        });

        let mut table = vec![["KIND", "COUNT", "NAME", "STATE", "MADE AT"].map(String::from)];
        table.extend(group_rows("task", &mut tasks));
        table.extend(group_rows("timer", &mut timers));
        table.extend(group_rows("channel", &mut channels));

        // A longer cell overflows its column, so that it does not widen every row.
        let width = |i: usize| {
            table.iter().map(|row| row[i].chars().count()).max().unwrap_or(0).min(MAX_COLUMN_WIDTH)
        };
        let [w0, w1, w2, w3] = [0, 1, 2, 3].map(width);
        for [kind, count, name, state, location] in &table {
            writeln!(f, "{kind:w0$}  {count:>w1$}  {name:w2$}  {state:w3$}  {location}")?;
        }
        Ok(())
    }
}

/// One row for each group, the largest first, with the range of its details.
fn group_rows(kind: &str, entries: &mut dyn Iterator<Item = (Group<'_>, Detail)>) -> Vec<Row> {
    let mut groups = HashMap::new();
    for (group, detail) in entries {
        let (count, low, high) = groups.entry(group).or_insert((0_usize, detail, detail));
        (*count, *low, *high) = (*count + 1, detail.min(*low), detail.max(*high));
    }
    let mut groups = Vec::from_iter(&groups);
    groups.sort_unstable_by_key(|&(group, &(count, ..))| (Reverse(count), group));
    let rows = groups.into_iter().map(|((location, name, state), (count, low, high))| {
        let (low, high) = (low.to_string(), high.to_string());
        let state =
            if low == high { format!("{state}{low}") } else { format!("{state}{low} to {high}") };
        let name = name.as_deref().map_or("-".into(), |name| name.escape_debug().to_string());
        [kind.into(), count.to_string(), name, state, location.to_string()]
    });
    rows.collect()
}
