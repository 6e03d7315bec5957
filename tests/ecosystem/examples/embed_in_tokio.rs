//! Drives a handbell loop from inside tokio, on one thread.
//!
//! The host waits until the loop's fd is readable, then calls `turn` with a zero timeout. Timers,
//! wake-ups and work queued between iterations all make that fd readable.
//!
//! `cargo run -p handbell-ecosystem --example embed_in_tokio`

#[cfg(not(mio_unsupported_force_poll_poll))]
fn main() -> std::io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(embedded::run())
}

#[cfg(mio_unsupported_force_poll_poll)]
fn main() {
    eprintln!("a loop on mio's poll(2) backend has no fd for a host to poll");
}

#[cfg(not(mio_unsupported_force_poll_poll))]
mod embedded {
    use std::io;
    use std::os::fd::AsFd;
    use std::pin::pin;
    use std::time::Duration;

    use futures::future::select;
    use handbell::EventLoop;
    use tokio::io::Interest;
    use tokio::io::unix::AsyncFd;

    /// Runs an iteration whenever `event_loop` has work. Returns only if a callback fails.
    async fn drive_loop(event_loop: &EventLoop) -> io::Result<()> {
        // SAFETY: a `BorrowedFd` stays open, and stays the same fd, for as long as it lives.
        let fd =
            unsafe { AsyncFd::register_with_interest(event_loop.as_fd(), Interest::READABLE) }?;
        loop {
            // Clear readiness first: an iteration that leaves work pending signals the fd again.
            fd.readable().await?.clear_ready();
            event_loop.turn(Some(Duration::ZERO))?;
        }
    }

    /// A tokio future that spawns handbell tasks and awaits them.
    async fn compute_squares(event_loop: &EventLoop) -> io::Result<()> {
        for n in 1..=3 {
            tokio::time::sleep(Duration::from_millis(50)).await;
            let square = event_loop.spawn(async move {
                handbell::time::sleep(Duration::from_millis(50)).await;
                n * n
            });
            println!("tokio got {n} squared = {}", square.await?);
        }
        Ok(())
    }

    pub async fn run() -> io::Result<()> {
        let event_loop = EventLoop::new()?;
        event_loop.run_every(Duration::from_millis(80), |_, _| println!("handbell timer ticked"));
        select(pin!(drive_loop(&event_loop)), pin!(compute_squares(&event_loop)))
            .await
            .factor_first()
            .0
    }
}
