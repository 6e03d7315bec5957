//! Load generators. They verify every byte received, and spin instead of sleeping, so that the
//! server is never charged for waking them.

use std::{
    io::{self, Read, Write},
    net::{TcpStream, UdpSocket},
    os::{
        fd::OwnedFd,
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixStream},
    },
    thread,
};

use futures_lite::future::block_on;
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    io::Errno,
    net::{RecvFlags, SendFlags, recv, send},
};

use super::{LOOPBACK, SMALL_MESSAGE_SIZE, SUBSCRIBER_COUNT, Server};
use crate::measure::{Cost, Sample, measure_cost};

/// A connected socket whose reads spin until data arrives.
pub struct SpinSocket(OwnedFd);

impl Read for SpinSocket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            match recv(&self.0, &mut *buffer, RecvFlags::DONTWAIT) {
                Err(Errno::AGAIN) => spin_until_ready(&mut [PollFd::new(&self.0, PollFlags::IN)]),
                result => return Ok(result?.0),
            }
        }
    }
}

impl Write for SpinSocket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(send(&self.0, bytes, SendFlags::empty())?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Unlike `recv`, `poll` does not take the socket lock, which the server's `send` contends for.
fn spin_until_ready(fds: &mut [PollFd]) {
    while poll(fds, Some(&Timespec::default())) == Ok(0) {
        thread::yield_now();
    }
}

pub fn connect_tcp(address: &str) -> SpinSocket {
    let stream = TcpStream::connect(address).unwrap();
    stream.set_nodelay(true).unwrap();
    SpinSocket(stream.into())
}

pub fn connect_unix(name: &str) -> SpinSocket {
    let address = SocketAddr::from_abstract_name(name).unwrap();
    SpinSocket(UnixStream::connect_addr(&address).unwrap().into())
}

pub fn connect_udp(address: &str) -> SpinSocket {
    let socket = UdpSocket::bind(LOOPBACK).unwrap();
    socket.connect(address).unwrap();
    SpinSocket(socket.into())
}

fn generate_payload(size: usize) -> Vec<u8> {
    (0..size).map(|index| (index % 251) as u8).collect()
}

/// A request and its expected response.
pub struct Exchange {
    request: Vec<u8>,
    expected: Vec<u8>,
    received: Vec<u8>,
}

impl Exchange {
    pub fn new(request: Vec<u8>, expected: Vec<u8>) -> Self {
        Self { request, received: vec![0; expected.len()], expected }
    }

    pub fn echo(size: usize) -> Self {
        Self::new(generate_payload(size), generate_payload(size))
    }

    fn send_request(&self, socket: &mut impl Write) {
        socket.write_all(&self.request).unwrap();
    }

    fn verify_response(&mut self, socket: &mut impl Read) {
        socket.read_exact(&mut self.received).unwrap();
        assert!(
            self.received == self.expected,
            "unexpected response: {}",
            self.received.escape_ascii()
        );
    }

    /// Runs `count` round trips on each socket, with one request in flight per socket.
    fn run_round_trips(&mut self, sockets: &mut [impl Read + Write], count: u64) {
        sockets.iter_mut().for_each(|socket| self.send_request(socket));
        for remaining in (0..count).rev() {
            for socket in &mut *sockets {
                self.verify_response(socket);
                if remaining > 0 {
                    self.send_request(socket);
                }
            }
        }
    }

    /// Opens connections in batches that fit any listen backlog, with one round trip on each.
    fn open_connections<S: Read + Write>(
        &mut self,
        server: &Server,
        connect: impl Fn(&str) -> S,
        count: usize,
    ) -> Vec<S> {
        let mut sockets = Vec::new();
        while sockets.len() < count {
            let start = sockets.len();
            sockets.extend((start..count).take(100).map(|_| connect(&server.address)));
            self.run_round_trips(&mut sockets[start..], 1);
        }
        sockets
    }
}

/// Measures the server's cost per operation, then stops it. Callers close their sockets afterwards,
/// so the server never observes a disconnect.
fn measure_server(
    server: Server,
    ops_per_iteration: usize,
    mut run_batch: impl FnMut(u64),
) -> Cost {
    let read_cpu_time = || server.read_cpu_time();
    block_on(measure_cost(read_cpu_time, ops_per_iteration as u64, async |count| run_batch(count)))
}

/// Measures the cost of one round trip of `exchange`.
pub fn measure_round_trip<S: Read + Write>(
    server: Server,
    connect: impl Fn(&str) -> S,
    connection_count: usize,
    mut exchange: Exchange,
) -> Cost {
    let mut sockets = exchange.open_connections(&server, connect, connection_count);
    measure_server(server, connection_count, |count| exchange.run_round_trips(&mut sockets, count))
}

pub fn measure_echo<S: Read + Write>(
    server: Server,
    connect: impl Fn(&str) -> S,
    connection_count: usize,
    size: usize,
) -> Sample {
    Sample::new(
        measure_round_trip(server, connect, connection_count, Exchange::echo(size)).cpu_nanos,
    )
}

/// Measures the round-trip time on one connection in microseconds. The secondary value is the
/// server's CPU time.
pub fn measure_ping_pong(server: Server) -> Sample {
    let cost = measure_round_trip(server, connect_tcp, 1, Exchange::echo(SMALL_MESSAGE_SIZE));
    Sample::with_secondary(cost.wall_nanos / 1e3, cost.cpu_nanos)
}

/// Connects, runs one round trip, and closes, 50 connections at a time.
pub fn measure_churn(server: Server) -> Sample {
    const BATCH_SIZE: usize = 50;
    let mut exchange = Exchange::echo(SMALL_MESSAGE_SIZE);
    let cost = block_on(measure_cost(
        || server.read_cpu_time(),
        BATCH_SIZE as u64,
        async |count| {
            (0..count)
                .for_each(|_| drop(exchange.open_connections(&server, connect_tcp, BATCH_SIZE)));
        },
    ));
    Sample::new(cost.cpu_nanos)
}

/// Measures resident bytes per idle connection, after all connections have concurrently echoed a
/// message of `size` bytes.
pub fn measure_idle_memory(server: Server, connection_count: usize, size: usize) -> Sample {
    let mut exchange = Exchange::echo(size);
    let _warm_up = exchange.open_connections(&server, connect_tcp, 1);
    let initial_bytes = server.read_resident_bytes();
    let mut sockets =
        Exchange::echo(SMALL_MESSAGE_SIZE).open_connections(&server, connect_tcp, connection_count);
    exchange.run_round_trips(&mut sockets, 1);
    let added_bytes = server.read_resident_bytes() - initial_bytes;
    drop(server);
    Sample::new(added_bytes / connection_count as f64)
}

/// Measures one delivery of a message from the last connection to all earlier ones.
pub fn measure_broadcast(server: Server) -> Sample {
    let mut exchange = Exchange::echo(SMALL_MESSAGE_SIZE);
    let mut subscribers: Vec<_> =
        (0..SUBSCRIBER_COUNT).map(|_| connect_tcp(&server.address)).collect();
    let mut publisher = connect_tcp(&server.address);
    let cost = measure_server(server, SUBSCRIBER_COUNT, |count| {
        for _ in 0..count {
            exchange.send_request(&mut publisher);
            subscribers.iter_mut().for_each(|subscriber| exchange.verify_response(subscriber));
        }
    });
    Sample::new(cost.cpu_nanos)
}

/// Measures the cost per KiB of streaming from the server's first connection to its second.
pub fn measure_relay(server: Server) -> Sample {
    const CHUNK_SIZE: usize = 1024 * 1024;
    let [SpinSocket(writer), SpinSocket(reader)] = [(); 2].map(|()| connect_tcp(&server.address));
    let (payload, mut buffer) = (generate_payload(CHUNK_SIZE), vec![0; CHUNK_SIZE]);
    let cost = measure_server(server, CHUNK_SIZE / 1024, |count| {
        let total = count as usize * CHUNK_SIZE;
        let (mut sent, mut received) = (0, 0);
        while received < total {
            let write_flags = if sent < total { PollFlags::OUT } else { PollFlags::empty() };
            let mut fds = [PollFd::new(&writer, write_flags), PollFd::new(&reader, PollFlags::IN)];
            spin_until_ready(&mut fds);
            if !fds[0].revents().is_empty() {
                sent += send(&writer, &payload[sent % CHUNK_SIZE..], SendFlags::DONTWAIT).unwrap();
            }
            if !fds[1].revents().is_empty() {
                let expected = &payload[received % CHUNK_SIZE..];
                let (len, _) =
                    recv(&reader, &mut buffer[..expected.len()], RecvFlags::DONTWAIT).unwrap();
                assert!(
                    len > 0 && buffer[..len] == expected[..len],
                    "bad data at offset {received}"
                );
                received += len;
            }
        }
    });
    Sample::new(cost.cpu_nanos)
}
