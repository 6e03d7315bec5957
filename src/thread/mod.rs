//! Event loops on dedicated threads.

mod loop_thread;
mod pool;

pub use loop_thread::{EventLoopThread, ThreadBuilder};
pub use pool::{EventLoopPool, PoolBuilder};
