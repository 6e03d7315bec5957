//! The auto traits of the public types. A violation fails at compile time.

use std::error::Error;
use std::fmt::Debug;
use std::hash::Hash;
use std::os::unix::net::UnixStream;
use std::rc::Rc;

use handbell::inspect::{Dump, Stall, Stats};
use handbell::task::{JoinError, JoinHandle, RemoteHandle, Spawner, TaskGroup};
use handbell::time::{Elapsed, Interval, Sleep};
use handbell::{Builder, Channel, ChannelId, EventLoop, Interest, Ready, Remote, Stopped, TimerId};

/// Compiles only if each type has the bounds.
macro_rules! assert_impl {
    ([$($bounds:tt)*] for $($ty:ty),+) => {{
        fn check<T: $($bounds)*>() {}
        $(check::<$ty>();)+
    }};
}

/// Compiles only if no type has the trait: with it, two impls apply and `_` cannot be inferred.
macro_rules! assert_not_impl {
    ($bound:ident for $($ty:ty),+) => {{
        trait Probe<Which> {
            fn probe() {}
        }
        impl<T> Probe<()> for T {}
        impl<T: $bound> Probe<u8> for T {}
        $(<$ty as Probe<_>>::probe();)+
    }};
}

#[test]
fn handles_ids_and_reports_are_send() {
    assert_impl!([Send + Sync + Clone + Debug] for Remote, Stats, Dump, Stall);
    assert_impl!([Send + Sync + Copy + Eq + Hash + Debug] for TimerId, ChannelId, Interest);
    assert_impl!([Send + Sync + Copy + Debug] for Ready);
    assert_impl!([Send + Sync + Unpin + Debug] for Sleep, Interval, RemoteHandle<u8>);
    assert_impl!([Send + Debug] for Builder);
}

#[test]
fn errors_can_be_wrapped_in_an_io_error() {
    assert_impl!([Error + Send + Sync + 'static] for JoinError, Stopped, Elapsed);
}

#[test]
fn loop_local_types_are_not_send() {
    type Local = Rc<()>;
    assert_not_impl!(Send for EventLoop, Channel<UnixStream>, JoinHandle<Local>, TaskGroup<Local>);
    assert_not_impl!(Sync for EventLoop, Channel<UnixStream>, JoinHandle<Local>, TaskGroup<Local>);
    assert_not_impl!(Send for Spawner, JoinHandle<u8>, RemoteHandle<Local>);
    assert_not_impl!(Clone for EventLoop);
    assert_impl!([Unpin + Debug] for EventLoop, JoinHandle<Local>, TaskGroup<Local>, Spawner);
}
