//! Workloads with a server and a load generator in separate processes, on separate CPUs.
//!
//! Only the server's CPU time and memory are counted, except in the Redis client workload.

pub mod baseline;
pub mod callback;
pub mod http;
pub mod load;
mod process;
pub mod redis;
pub mod stream;
pub mod tasks;
pub mod tls;

use std::{
    fmt::Display,
    net::{TcpListener, UdpSocket},
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixListener},
    },
};

pub use process::Server;

const LOOPBACK: &str = "127.0.0.1:0";
/// The size of a small message, a pipelined request, and a pipelined reply.
pub const SMALL_MESSAGE_SIZE: usize = 64;
pub const LARGE_MESSAGE_SIZE: usize = 16 * 1024;
pub const PIPELINE_DEPTH: usize = 16;
/// Larger than any batch of small messages, so that one short read drains the socket.
pub const SMALL_BUFFER_SIZE: usize = 4096;
pub const SUBSCRIBER_COUNT: usize = 1000;

/// Reports the server's address to the parent process.
fn print_address(address: impl Display) {
    println!("{address}");
}

pub fn bind_tcp() -> TcpListener {
    let listener = TcpListener::bind(LOOPBACK).unwrap();
    rustix::net::listen(&listener, i32::MAX).unwrap();
    // Accepted sockets inherit `TCP_NODELAY`.
    rustix::net::sockopt::set_tcp_nodelay(&listener, true).unwrap();
    print_address(listener.local_addr().unwrap());
    listener
}

fn bind_unix() -> UnixListener {
    let name = format!("handbell-bench-{}", std::process::id());
    let listener =
        UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name).unwrap()).unwrap();
    print_address(name);
    listener
}

fn bind_udp() -> UdpSocket {
    let socket = UdpSocket::bind(LOOPBACK).unwrap();
    print_address(socket.local_addr().unwrap());
    socket
}
