//! Spawning from another thread.

use std::cell::RefCell;
use std::mem;
use std::panic::{AssertUnwindSafe, Location, catch_unwind};
use std::pin::Pin;
use std::task::{Context, Poll};

use futures_task::{FutureObj, Spawn, SpawnError};
use pin_project_lite::pin_project;

use super::JoinError;
use super::error::poll_to_completion;
use super::remote_handle::{RemoteHandle, ResultSender, result_channel};
use super::spawn::spawn_at;
use crate::event_loop::{Remote, Stopped};
use crate::util::SourceLocation;

impl Remote {
    /// Calls `create_future` on the loop's thread, and runs the future that it returns as a task
    /// there. Only the closure and the output need to be `Send`. The closure runs in order with the
    /// sender's other calls.
    ///
    /// ```
    /// let event_loop = handbell::EventLoop::new()?;
    /// let remote = event_loop.remote();
    /// let thread = std::thread::spawn(move || remote.spawn(|| async { *std::rc::Rc::new(7) }));
    /// let handle = thread.join().expect("the thread does not panic")?;
    /// assert_eq!(event_loop.block_on(handle)?, 7);
    /// # std::io::Result::Ok(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Stopped`] if the loop has stopped.
    #[track_caller]
    pub fn spawn<F>(
        &self,
        create_future: impl FnOnce() -> F + Send + 'static,
    ) -> Result<RemoteHandle<F::Output>, Stopped>
    where
        F: Future + 'static,
        F::Output: Send,
    {
        let location = Location::caller();
        let (mut sender, handle) = result_channel();
        self.queue_in_loop(move |_| {
            if sender.is_aborted() {
                return;
            }
            match catch_unwind(AssertUnwindSafe(create_future)) {
                Ok(future) if sender.is_detached() => drop(spawn_at(future, location)),
                Ok(future) => drop(spawn_at(
                    RemoteTask { future: Some(future), sender, location, is_registered: false },
                    location,
                )),
                Err(payload) => sender.send(Err(JoinError::from_panic(location, payload))),
            }
        })?;
        Ok(handle)
    }
}

impl Spawn for Remote {
    #[track_caller]
    fn spawn_obj(&self, future: FutureObj<'static, ()>) -> Result<(), SpawnError> {
        let location = Location::caller();
        self.queue_in_loop(move |_| drop(spawn_at(future, location)))
            .map_err(|Stopped| SpawnError::shutdown())
    }

    fn status(&self) -> Result<(), SpawnError> {
        if self.is_stopped() { Err(SpawnError::shutdown()) } else { Ok(()) }
    }
}

pin_project! {
    /// Runs a future until it completes or its handle aborts it, and sends the result.
    struct RemoteTask<F: Future> {
        #[pin]
        future: Option<F>,
        // Declared after the future, so that the handle completes once that has been dropped.
        sender: ResultSender<F::Output>,
        location: SourceLocation,
        is_registered: bool,
    }
}

impl<F: Future> Future for RemoteTask<F> {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let this = self.project();
        let future = RefCell::new(this.future);
        loop {
            let poll = || {
                future
                    .borrow_mut()
                    .as_mut()
                    .as_pin_mut()
                    .map_or(Poll::Pending, |future| future.poll(cx))
            };
            let poll = (!this.sender.is_aborted()).then_some(poll);
            if let Poll::Ready(result) =
                poll_to_completion(this.location, poll, || future.borrow_mut().set(None))
            {
                this.sender.send(result);
                return Poll::Ready(());
            }
            // Only a task that has to wait needs its waker stored.
            if !mem::replace(this.is_registered, true) {
                this.sender.register_task(cx.waker());
            }
            if !this.sender.is_aborted() {
                return Poll::Pending;
            }
        }
    }
}
