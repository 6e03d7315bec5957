//! A list of everything that is alive on a loop.

use std::time::Instant;

use super::{ChannelInfo, TaskInfo, TimerInfo};
use crate::event_loop::EventLoop;
use crate::task::info;

/// Every live task, timer and channel of a loop. It prints as a table, with similar entries grouped.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Dump {
    /// When it was taken, by the loop's clock.
    pub taken_at: Instant,
    /// The spawned tasks.
    pub tasks: Vec<TaskInfo>,
    /// The timers, including sleeps.
    pub timers: Vec<TimerInfo>,
    /// The channels, including sockets and connections.
    pub channels: Vec<ChannelInfo>,
}

impl EventLoop {
    /// Lists the live tasks, timers and channels, each with the line that created it. From another
    /// thread, call it through [`Remote::spawn`](crate::Remote::spawn).
    ///
    /// ```
    /// let event_loop = handbell::EventLoop::new()?;
    /// event_loop.spawn(std::future::pending::<()>()).named("leaked");
    /// assert_eq!(event_loop.dump().tasks[0].name.as_deref(), Some("leaked"));
    /// println!("{}", event_loop.dump());
    /// # std::io::Result::Ok(())
    /// ```
    pub fn dump(&self) -> Dump {
        Dump {
            taken_at: self.now(),
            tasks: info::list_tasks(),
            timers: self.timers().list().into_iter().map(|(_, info)| info).collect(),
            channels: self.channels().list().into_iter().map(|(_, info)| info).collect(),
        }
    }
}
