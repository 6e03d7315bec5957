//! Signal callbacks.

use std::io;
use std::panic::Location;

use super::Signal;
use crate::sys::signal::SignalWatcher;
use crate::util::{SourceLocation, add_context};
use crate::{Channel, ChannelId, EventLoop, Interest};

impl EventLoop {
    /// Calls `f` whenever the process receives `signal`, until the id is passed to
    /// [`unwatch`](Self::unwatch). See the [`signal`](crate::signal) module for the rules.
    ///
    /// ```no_run
    /// use handbell::{EventLoop, signal::Signal};
    ///
    /// let event_loop = EventLoop::new()?;
    /// event_loop.on_signal(Signal::TERM, |event_loop, _| event_loop.quit())?;
    /// event_loop.run()?;
    /// # std::io::Result::Ok(())
    /// ```
    ///
    /// # Errors
    ///
    /// `InvalidInput` for a signal that does not exist or cannot be watched: `SIGKILL`, `SIGSTOP`,
    /// and those that report a fault. The OS error if no fd is available.
    #[track_caller]
    pub fn on_signal(
        &self,
        signal: Signal,
        f: impl FnMut(&Self, Signal) + 'static,
    ) -> io::Result<ChannelId> {
        self.on_signal_at(signal, Location::caller(), f)
    }

    pub(super) fn on_signal_at(
        &self,
        signal: Signal,
        location: SourceLocation,
        mut f: impl FnMut(&Self, Signal) + 'static,
    ) -> io::Result<ChannelId> {
        let watcher = SignalWatcher::new(signal.as_raw())
            .map_err(|error| add_context("watch", signal, error))?;
        Channel::register_nonblocking(watcher, location)?.register_callback(
            self,
            Interest::READABLE,
            location,
            move |event_loop, watcher| {
                if watcher.try_read(&mut [0; 512])? > 0 {
                    f(event_loop, signal);
                }
                Ok(())
            },
        )
    }
}
