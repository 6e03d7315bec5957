//! Connecting to the first reachable address of a host, as in RFC 8305 (Happy Eyeballs).

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpStream};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use super::ConnectOptions;
use super::addr::Target;
use crate::sys::socket;
use crate::task::budget;
use crate::util::{SourceLocation, add_context};
use crate::{Channel, time};

/// The delay before the next address is tried concurrently with a pending attempt.
const ATTEMPT_DELAY: Duration = Duration::from_millis(250);

/// As [`connect_with`], with the default options.
pub(crate) fn connect(
    target: &Target,
    location: SourceLocation,
) -> impl Future<Output = io::Result<Channel<TcpStream>>> {
    connect_with(target, const { &ConnectOptions::new() }, location)
}

/// Resolves `target` and connects. Dropping the future closes every socket that it has opened.
pub(super) async fn connect_with(
    target: &Target,
    options: &ConnectOptions,
    location: SourceLocation,
) -> io::Result<Channel<TcpStream>> {
    match *target {
        Target::One(addr) => connect_addr(addr, options, location)
            .await
            .map_err(|error| add_context("connect to", addr, error)),
        // Boxed, so that tasks which connect to a literal address stay small.
        _ => Box::pin(connect_any(target, options, location)).await,
    }
}

async fn connect_any(
    target: &Target,
    options: &ConnectOptions,
    location: SourceLocation,
) -> io::Result<Channel<TcpStream>> {
    let mut remaining = interleave_families(target.resolve().await?).into_iter();
    let mut attempts = Vec::new();
    let mut failures = Vec::new();
    loop {
        attempts.extend(
            remaining.next().map(|addr| (addr, Box::pin(connect_addr(addr, options, location)))),
        );
        if attempts.is_empty() {
            return Err(target.combine_errors("connect to", failures));
        }
        let delay = if remaining.len() > 0 { ATTEMPT_DELAY } else { Duration::MAX };
        match time::timeout(delay, std::future::poll_fn(|cx| poll_any(&mut attempts, cx))).await {
            Ok((_, Ok(channel))) => return Ok(channel),
            Ok((addr, Err(error))) => failures.push((addr, error)),
            Err(time::Elapsed { .. }) => {}
        }
    }
}

/// Removes and returns the first completed attempt.
fn poll_any<F: Future>(
    attempts: &mut Vec<(SocketAddr, Pin<Box<F>>)>,
    cx: &mut Context<'_>,
) -> Poll<(SocketAddr, F::Output)> {
    for index in 0..attempts.len() {
        if let Poll::Ready(result) = attempts[index].1.as_mut().poll(cx) {
            return Poll::Ready((attempts.remove(index).0, result));
        }
    }
    Poll::Pending
}

/// Interleaves IPv6 and IPv4 addresses, so that an unreachable family costs one `ATTEMPT_DELAY`.
fn interleave_families(addrs: Vec<SocketAddr>) -> Vec<SocketAddr> {
    let (first, second): (Vec<SocketAddr>, _) =
        addrs.iter().partition(|addr| addr.is_ipv6() == addrs[0].is_ipv6());
    (0..addrs.len())
        .flat_map(|index| [first.get(index), second.get(index)])
        .flatten()
        .copied()
        .collect()
}

async fn connect_addr(
    addr: SocketAddr,
    options: &ConnectOptions,
    location: SourceLocation,
) -> io::Result<Channel<TcpStream>> {
    // At the fd limit this fails without waiting, and only other tasks can close an fd.
    budget::consume_budget().await;
    let channel = Channel::register_nonblocking(options.start_connect(addr)?, location)?;
    channel.write_with(check_connected).await?;
    Ok(channel)
}

/// Returns the result of a non-blocking `connect`, or `WouldBlock` while it is in progress.
fn check_connected(socket: &TcpStream) -> io::Result<()> {
    let Ok(peer) = socket.peer_addr() else {
        return Err(socket.take_error()?.unwrap_or(ErrorKind::WouldBlock.into()));
    };
    // If a local port has no listener, the kernel may select it as the ephemeral source port.
    if socket.local_addr()? == peer {
        // A reset avoids TIME_WAIT, which would prevent the server from binding the port.
        socket::set_linger(socket, Some(Duration::ZERO))?;
        return Err(io::Error::new(ErrorKind::ConnectionRefused, "the socket connected to itself"));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use rustix::net::{AddressFamily, SocketType};

    use super::*;

    // A unit test, because `connect` leaves the source port to the kernel.
    #[test]
    fn socket_connected_to_itself_counts_as_refused() {
        let socket = TcpStream::from(
            rustix::net::socket(AddressFamily::INET, SocketType::STREAM, None).unwrap(),
        );
        rustix::net::bind(&socket, &SocketAddr::from(([127, 0, 0, 1], 0))).unwrap();
        rustix::net::connect(&socket, &socket.local_addr().unwrap()).unwrap();
        assert_eq!(check_connected(&socket).unwrap_err().kind(), ErrorKind::ConnectionRefused);
    }

    #[test]
    fn families_alternate_and_keep_their_order() {
        let parse = |list: [&str; 5]| list.map(|addr| addr.parse().unwrap()).to_vec();
        let input = parse(["[::1]:1", "[::1]:2", "[::1]:3", "127.0.0.1:4", "127.0.0.1:5"]);
        let expected = parse(["[::1]:1", "127.0.0.1:4", "[::1]:2", "127.0.0.1:5", "[::1]:3"]);
        assert_eq!(interleave_families(input), expected);
    }
}
