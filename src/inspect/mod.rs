//! Inspecting a running loop: [`Stats`], a [`Dump`] of its contents, and [`Stall`] reports.

mod dump;
mod stats;
mod table;

pub use dump::Dump;
pub use stats::Stats;

pub use crate::event_loop::Stall;
pub use crate::reactor::channels::ChannelInfo;
pub use crate::reactor::timer_queue::TimerInfo;
pub use crate::task::info::{TaskInfo, TaskState};
