//! Single-process workloads. Each is generic over the runtime, verifies its results, and returns
//! one sample.

pub mod chain;
pub mod channel;
pub mod event_loop;
pub mod file;
pub mod latency;
pub mod tasks;
pub mod threads;
pub mod timers;
pub mod udp;

use std::{ops::Range, os::unix::net::UnixStream, time::Duration};

use crate::runtime::{Buffer, Net, Stream};

/// The context of a workload's driver, the future that spawns and awaits its tasks.
#[derive(Clone, Copy)]
pub struct Shape {
    /// Whether the driver is the root future of `block_on` instead of a spawned task.
    pub in_block_on: bool,
    /// Whether another task awaits an idle socket. Without one, a runtime can skip polling for I/O.
    pub has_fd: bool,
}

impl Shape {
    pub const TASK: Self = Self { in_block_on: false, has_fd: false };
    pub const TASK_FD: Self = Self { in_block_on: false, has_fd: true };
    pub const BLOCK_ON: Self = Self { in_block_on: true, has_fd: false };
    pub const BLOCK_ON_FD: Self = Self { in_block_on: true, has_fd: true };

    fn run_driver<R: Net, T: 'static>(self, driver: impl Future<Output = T> + 'static) -> T {
        let (socket, _peer) = UnixStream::pair().unwrap();
        let body = async move {
            if self.has_fd {
                R::spawn_detached(async {
                    _ = R::register_unix(socket).read(&mut Buffer::from([0])).await;
                });
                // Lets the task register the socket.
                R::sleep(Duration::from_micros(100)).await;
            }
            driver.await
        };
        if self.in_block_on { R::block_on(body) } else { R::run_in_task(body) }
    }
}

/// Returns element `index` of a low-discrepancy sequence over `range`.
fn scatter_index(index: u64, range: Range<u64>) -> u64 {
    let fraction = index.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 32;
    range.start + ((fraction * (range.end - range.start)) >> 32)
}

fn scatter_delay(index: u64, micros: Range<u64>) -> Duration {
    Duration::from_micros(scatter_index(index, micros))
}

/// Returns the sum of `0..end`.
fn sum_below(end: u64) -> u64 {
    end * (end - 1) / 2
}
