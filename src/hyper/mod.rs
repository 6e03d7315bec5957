// tests/ecosystem runs the snippets, which need the client and server features of hyper.
#![cfg_attr(not(doctest), doc = include_str!("module.md"))]

mod io;

use std::pin::Pin;
use std::time::{Duration, Instant};

use hyper::rt;
pub use io::{Io, Upgradable};

use crate::time::{self, Sleep};

/// Runs hyper's background futures, such as HTTP/2 streams, as tasks on the calling thread's loop.
///
/// # Panics
///
/// If hyper uses it on a thread that has no loop.
#[derive(Clone, Copy, Debug, Default)]
pub struct Executor;

impl<F: Future + 'static> rt::Executor<F> for Executor {
    #[inline]
    fn execute(&self, future: F) {
        crate::spawn(future);
    }
}

/// Provides hyper with the loop's timers and its clock, which may be [virtual](crate::Builder::virtual_time).
///
/// Without a timer, an HTTP/1 server waits for a request's headers indefinitely.
#[derive(Clone, Copy, Debug, Default)]
pub struct Timer;

impl rt::Timer for Timer {
    fn sleep(&self, duration: Duration) -> Pin<Box<dyn rt::Sleep>> {
        Box::pin(time::sleep(duration))
    }

    fn sleep_until(&self, deadline: Instant) -> Pin<Box<dyn rt::Sleep>> {
        Box::pin(time::sleep_until(deadline))
    }

    fn now(&self) -> Instant {
        time::now()
    }

    fn reset(&self, sleep: &mut Pin<Box<dyn rt::Sleep>>, deadline: Instant) {
        match sleep.as_mut().downcast_mut_pin::<Sleep>() {
            Some(mut sleep) => sleep.reset(deadline),
            None => *sleep = self.sleep_until(deadline),
        }
    }
}

impl rt::Sleep for Sleep {}
