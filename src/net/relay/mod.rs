//! Forwarding between two stream sockets.

mod direction;
mod pool;

use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::pin::Pin;
use std::task::{Poll, ready};
use std::time::Duration;

use direction::{Direction, TransferError};
use pool::Pool;

use super::{StdStream, StreamSocket};
use crate::sys::socket;
use crate::sys::stream::{self, SendQueue};
use crate::time;
use crate::util::Backoff;

/// After one socket fails, the time for which the other's peer may accept no data before its reset.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(30);

/// How often a relay checks for a reset on a socket that it is not reading.
const ERROR_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// Identifies the socket that failed.
enum Failed {
    A(io::Error),
    B(io::Error),
}

/// Forwards data between `a` and `b` in both directions, until both have reached EOF. Returns the
/// byte counts from `a` to `b` and from `b` to `a`. Each socket may be TCP or Unix.
///
/// - A half-close is forwarded as a half-close, and the opposite direction continues.
/// - A reset is forwarded as a reset. Data that preceded it, such as an early reply to an upload, is
///   delivered first, unless the receiver accepts nothing for 30 s. Unix sockets have no reset, so
///   one is shut down instead.
/// - A slow receiver applies back-pressure to its sender, and does not delay the opposite direction.
///
/// On Linux, bulk data moves by `splice` without being copied. A relay holds a buffer or a pipe only
/// while a destination is full.
///
/// ```no_run
/// use handbell::net::{TcpStream, UnixStream, relay};
///
/// async fn forward(client: TcpStream) -> std::io::Result<()> {
///     let upstream = UnixStream::connect("/run/app.sock").await?;
///     let (sent, received) = relay(&client, &upstream).await?;
///     println!("sent {sent} bytes, received {received}");
///     Ok(())
/// }
/// ```
///
/// # Errors
///
/// The first error of either socket, typically `ConnectionReset` or `BrokenPipe`.
///
/// # Cancel safety
///
/// Not cancel-safe: dropping the future discards data that is waiting for a full destination.
/// If any input or a reset is undelivered, closing its TCP destination resets that connection.
#[doc(alias = "copy_bidirectional", alias = "splice")]
pub async fn relay<A: StdStream, B: StdStream>(
    a: &StreamSocket<A>,
    b: &StreamSocket<B>,
) -> io::Result<(u64, u64)> {
    use TransferError::{Destination, Source};

    let pool = Pool::get_or_create()?;
    let (mut a_to_b, mut b_to_a) = (Direction::new(a, b, &pool), Direction::new(b, a, &pool));
    let mut error_check_timer = None;
    let result = poll_fn(|cx| {
        let a_status = a_to_b.poll_transfer(cx, true).map_err(|error| match error {
            Source(error) => Failed::A(error),
            Destination(error) => Failed::B(error),
        })?;
        let b_status = b_to_a.poll_transfer(cx, true).map_err(|error| match error {
            Source(error) => Failed::B(error),
            Destination(error) => Failed::A(error),
        })?;
        if a_status.is_ready() && b_status.is_ready() {
            return Poll::Ready(Ok(()));
        }
        if a_to_b.is_reading() && b_to_a.is_reading() {
            error_check_timer = None;
            return Poll::Pending;
        }
        // A socket at EOF or with unread input stays readable, so waiting on it cannot detect a reset.
        loop {
            let timer = error_check_timer.get_or_insert_with(|| time::sleep(ERROR_CHECK_INTERVAL));
            ready!(Pin::new(timer).poll(cx));
            error_check_timer = None;
            check_error(a).map_err(Failed::A)?;
            check_error(b).map_err(Failed::B)?;
        }
    })
    .await;
    // The error paths are boxed to keep the future small.
    match result {
        Ok(()) => Ok((a_to_b.written_bytes(), b_to_a.written_bytes())),
        Err(Failed::A(error)) => Err(Box::pin(forward_error(error, a_to_b, b_to_a)).await),
        Err(Failed::B(error)) => Err(Box::pin(forward_error(error, b_to_a, a_to_b)).await),
    }
}

fn check_error<T: StdStream>(socket: &StreamSocket<T>) -> io::Result<()> {
    socket.take_error()?.map_or(Ok(()), Err)
}

/// Delivers the remaining input of the socket that failed with `error`, then resets the other one.
async fn forward_error<F: StdStream, T: StdStream>(
    error: io::Error,
    mut from_failed: Direction<'_, F, T>,
    mut to_failed: Direction<'_, T, F>,
) -> io::Error {
    // A failed write or `check_error` consumes the socket's error, after which a read returns 0 even
    // if no FIN arrived. `EPIPE` instead of `ECONNRESET` shows that one did.
    let forward_eof = error.kind() == ErrorKind::BrokenPipe;
    let target = from_failed.destination();
    // If this future is dropped, closing the target must still reset it.
    let _ = socket::set_linger(target, Some(Duration::ZERO));
    // No event reports an acknowledgement, so the send queue is polled on a timer.
    let mut backoff = Backoff::new(Duration::from_millis(1), Duration::from_millis(100));
    let (mut last_progress, mut stalled_for) = (None, Duration::ZERO);
    while stalled_for < DRAIN_TIMEOUT && target.peer_addr().is_ok() {
        // A reset discards the send queue. A Unix socket writes directly to its peer's queue.
        let get_queue_len =
            || stream::get_send_queue_len(target.as_fd(), SendQueue::Unacknowledged);
        let queued_bytes = T::IS_TCP.then(get_queue_len).flatten().unwrap_or(0);
        if from_failed.is_finished() && queued_bytes == 0 {
            break;
        }
        let progress = Some((from_failed.written_bytes(), queued_bytes));
        if progress != last_progress {
            (last_progress, stalled_for) = (progress, Duration::ZERO);
        }
        let transfer = poll_fn(|cx| {
            // The peer may not read until its own writes have completed.
            to_failed.discard_input(cx);
            match from_failed.is_finished() {
                true => Poll::Pending,
                false => from_failed.poll_transfer(cx, forward_eof),
            }
        });
        let delay = backoff.next_delay();
        if time::timeout(delay, transfer).await.is_err() {
            stalled_for += delay;
        }
    }
    if T::IS_TCP {
        stream::reset_tcp(target.as_fd());
    } else {
        // This fails only if the connection has already ended.
        let _ = target.shutdown(Shutdown::Both);
    }
    error
}
