#![doc = include_str!("module.md")]

mod activity;
mod blocking_threads;
mod callback_context;
mod nested;
mod runtime;
mod scheduler;

use std::panic::Location;

use tokio::runtime::Handle;

use crate::event_loop::RuntimeFactory;
use crate::{Builder, EventLoop};
use runtime::TokioRuntime;

/// Runs this thread's loop, with [tokio](self) enabled, until `future` completes. If there is no
/// loop, one is created for the call, and is dropped with all its tasks at the end.
///
/// # Panics
///
/// If the thread has a loop without tokio, if a loop cannot be created, and as
/// [`EventLoop::block_on`] does.
#[track_caller]
pub fn block_on<F: Future>(future: F) -> F::Output {
    let event_loop = match EventLoop::current() {
        Some(event_loop) => event_loop,
        None => {
            EventLoop::builder().tokio(true).build().expect("block_on cannot create an event loop")
        }
    };
    assert!(
        event_loop.tokio_handle().is_some(),
        "handbell::tokio::block_on was called on a thread whose loop was built without tokio(true)"
    );
    event_loop.block_on(future)
}

impl Builder {
    /// Runs a tokio runtime on the loop's thread, so that crates which need one work in tasks and
    /// callbacks. The [`tokio`](crate::tokio) module lists the guarantees and limits.
    ///
    /// The default is `false`, except that a loop thread, pool or threaded server inherits the
    /// setting from the loop of the thread that starts it, unless it uses virtual time.
    ///
    /// `build` rejects `true` together with [`virtual_time`](Self::virtual_time) (`InvalidInput`),
    /// and on the poll(2) backend (`Unsupported`).
    #[track_caller]
    pub fn tokio(self, enabled: bool) -> Self {
        let factory = RuntimeFactory {
            create: TokioRuntime::create,
            setting: "tokio(true)",
            location: Location::caller(),
        };
        self.set_external_runtime(enabled.then_some(factory))
    }
}

impl EventLoop {
    /// The handle of the loop's tokio runtime, if it was built with [`tokio(true)`](Builder::tokio).
    ///
    /// Tasks and callbacks do not need it. Other code uses it to spawn tokio tasks, from any thread,
    /// or to create tokio's resources before the loop runs. The runtime makes progress only while
    /// the loop runs, so on the loop's thread use [`block_on`](Self::block_on), not the handle's.
    ///
    /// ```
    /// # if cfg!(mio_unsupported_force_poll_poll) { return Ok(()) }
    /// let event_loop = handbell::EventLoop::builder().tokio(true).build()?;
    /// let listener = {
    ///     let _context = event_loop.tokio_handle().expect("tokio is enabled").enter();
    ///     let socket = tokio::net::TcpSocket::new_v4()?;
    ///     socket.bind(([127, 0, 0, 1], 0).into())?;
    ///     socket.listen(128)?
    /// };
    /// event_loop.spawn(async move { listener.accept().await });
    /// # std::io::Result::Ok(())
    /// ```
    pub fn tokio_handle(&self) -> Option<&Handle> {
        TokioRuntime::find(self).map(TokioRuntime::handle)
    }
}
