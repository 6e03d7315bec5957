//! Awaiting signals. All the streams of a loop share one callback, and so two fds, for each signal.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::panic::Location;
use std::pin::Pin;
use std::rc::{Rc, Weak};
use std::task::{Context, Poll, Waker};
use std::{fmt, io};

use super::Signal;
use crate::sys::signal::reinstall_handler;
use crate::util::{SourceLocation, WaitList, WaiterId, add_context};
use crate::{ChannelId, EventLoop};

/// Waits for Ctrl-C, that is, `SIGINT`.
///
/// It listens from this call, not from the first poll, if the thread has a loop by then. Before
/// that, and once the future is done or dropped, Ctrl-C has its previous disposition. To wait
/// repeatedly, keep one future or use [`Signals`].
///
/// ```no_run
/// handbell::block_on(handbell::signal::ctrl_c())?;
/// println!("stopping; press Ctrl-C again to stop at once");
/// # std::io::Result::Ok(())
/// ```
///
/// # Errors
///
/// The OS error if no fd is available.
///
/// # Panics
///
/// If it is polled on a thread that has no loop, and had none at the call.
///
/// # Cancel safety
///
/// Dropping it stops listening, and discards a signal that it has not yet reported.
#[track_caller]
pub fn ctrl_c() -> impl Future<Output = io::Result<()>> {
    let location = Location::caller();
    let listen = move || Signals::listen([Signal::INT], location);
    let eager_listener = EventLoop::try_with_current(|_| listen());
    async move {
        eager_listener.unwrap_or_else(listen)?.recv().await;
        Ok(())
    }
}

/// An infinite [`Stream`](futures_core::Stream) of the signals that the process receives. It listens
/// from its creation until it, or its loop, is dropped.
///
/// ```no_run
/// use handbell::signal::{Signal, Signals};
///
/// async fn until_stopped() -> std::io::Result<()> {
///     let mut signals = Signals::new([Signal::HUP, Signal::TERM])?;
///     while signals.recv().await == Signal::HUP {
///         println!("reloading");
///     }
///     Ok(())
/// }
/// ```
#[must_use = "dropping it stops listening"]
pub struct Signals {
    listeners: Vec<Listener>,
}

impl Signals {
    /// Starts to listen for `signals`.
    ///
    /// # Errors
    ///
    /// As for [`EventLoop::on_signal`].
    ///
    /// # Panics
    ///
    /// If this thread has no loop.
    #[track_caller]
    pub fn new(signals: impl IntoIterator<Item = Signal>) -> io::Result<Self> {
        Self::listen(signals, Location::caller())
    }

    #[track_caller]
    fn listen(
        signals: impl IntoIterator<Item = Signal>,
        location: SourceLocation,
    ) -> io::Result<Self> {
        let (event_loop, mut listeners) = (EventLoop::expect_current(), Vec::<Listener>::new());
        for signal in signals {
            if listeners.iter().all(|listener| listener.source.signal != signal) {
                let source = Source::get_or_create(&event_loop, signal, location)?;
                let seen_count = source.delivery_count.get();
                listeners.push(Listener { source, seen_count, waiter: None });
            }
        }
        Ok(Self { listeners })
    }

    /// Waits for the next signal.
    ///
    /// # Cancel safety
    ///
    /// Cancel-safe: no signal is lost.
    pub async fn recv(&mut self) -> Signal {
        std::future::poll_fn(|cx| self.poll_recv(cx)).await
    }

    /// The poll form of [`recv`](Self::recv).
    pub fn poll_recv(&mut self, cx: &mut Context<'_>) -> Poll<Signal> {
        let Some(index) =
            self.listeners.iter_mut().position(|listener| listener.poll_delivery(cx).is_ready())
        else {
            return Poll::Pending;
        };
        let signal = self.listeners[index].source.signal;
        // Round-robin, so that a frequent signal cannot starve the others.
        self.listeners.rotate_left(index + 1);
        Poll::Ready(signal)
    }
}

impl futures_core::Stream for Signals {
    type Item = Signal;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Signal>> {
        self.poll_recv(cx).map(Some)
    }
}

impl fmt::Debug for Signals {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.listeners.iter().map(|listener| listener.source.signal)).finish()
    }
}

/// One stream's interest in one signal.
struct Listener {
    source: Rc<Source>,
    /// The source's `delivery_count` when this listener last reported the signal.
    seen_count: u64,
    waiter: Option<WaiterId>,
}

impl Listener {
    fn poll_delivery(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.remove_waiter();
        let delivery_count = self.source.delivery_count.get();
        if std::mem::replace(&mut self.seen_count, delivery_count) != delivery_count {
            return Poll::Ready(());
        }
        let waker = cx.waker().clone();
        self.waiter = Some(self.source.waiters.borrow_mut().push_back(waker));
        Poll::Pending
    }

    fn remove_waiter(&mut self) {
        // The waker is dropped after the borrow has ended.
        let _waker = self.waiter.take().and_then(|id| self.source.waiters.borrow_mut().remove(id));
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.remove_waiter();
    }
}

/// The callback for one signal on one loop, which lasts as long as it has listeners.
struct Source {
    signal: Signal,
    callback: Cell<Option<ChannelId>>,
    delivery_count: Cell<u64>,
    waiters: RefCell<WaitList>,
}

#[derive(Default)]
struct Sources(RefCell<HashMap<Signal, Weak<Source>>>);

impl crate::event_loop::Driver for Sources {}

impl Source {
    fn get_or_create(
        event_loop: &EventLoop,
        signal: Signal,
        location: SourceLocation,
    ) -> io::Result<Rc<Self>> {
        let sources = event_loop.drivers().get::<Sources>();
        if let Some(source) = sources.0.borrow().get(&signal).and_then(Weak::upgrade) {
            reinstall_handler(signal.as_raw())
                .map_err(|error| add_context("watch", signal, error))?;
            return Ok(source);
        }
        let source = Rc::new(Self {
            signal,
            callback: Cell::new(None),
            delivery_count: Cell::new(0),
            waiters: RefCell::default(),
        });
        let weak = Rc::downgrade(&source);
        let callback = event_loop.on_signal_at(signal, location, move |_, _| {
            weak.upgrade().iter().for_each(|source| source.notify_listeners())
        })?;
        source.callback.set(Some(callback));
        sources.0.borrow_mut().insert(signal, Rc::downgrade(&source));
        Ok(source)
    }

    fn notify_listeners(&self) {
        self.delivery_count.update(|count| count + 1);
        let wakers = self.waiters.borrow_mut().take_all();
        wakers.for_each(Waker::wake);
    }
}

impl Drop for Source {
    fn drop(&mut self) {
        if let Some(callback) = self.callback.get() {
            EventLoop::try_with_current(|event_loop| event_loop.unwatch(callback));
        }
    }
}
