//! Tasks: futures that the loop runs to completion.
//!
//! A task stays on its loop's thread, so it need not be `Send`; its waker works from any thread.
//! Every await in this crate that can be ready repeatedly consumes a budget, and yields to the loop
//! when that is exhausted, so a busy task cannot starve other work.

mod allocator;
mod batch;
#[cfg(feature = "io")]
mod blocking;
pub(crate) mod budget;
mod error;
pub(crate) mod executor;
mod group;
pub(crate) mod info;
mod join;
mod priority_queue;
mod raw;
mod remote;
mod remote_handle;
mod run_queue;
mod spawn;
mod table;
#[cfg(feature = "io")]
mod thread_pool;

#[cfg(feature = "io")]
pub use blocking::{Unblock, spawn_blocking, unblock};
pub use budget::{Cooperative, consume_budget, cooperative, yield_now};
pub use error::JoinError;
pub use group::TaskGroup;
pub use join::{AbortHandle, JoinHandle};
pub use remote_handle::RemoteHandle;
pub(crate) use remote_handle::result_channel;
#[cfg(any(feature = "net", feature = "process"))]
pub(crate) use spawn::spawn_at;
pub use spawn::{Spawner, block_on, spawn};
#[cfg(feature = "net")]
pub(crate) use thread_pool::spawn_lookup;
#[cfg(feature = "io")]
pub use thread_pool::{Job, ThreadPool};
