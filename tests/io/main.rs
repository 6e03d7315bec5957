//! Sockets, loop threads, blocking work, stdio, signals and children.

#![cfg(all(feature = "net", feature = "process"))]

#[path = "../common/mod.rs"]
mod common;

mod blocking;
mod children;
mod connect;
mod datagrams;
mod examples;
mod fairness;
mod forks;
mod listeners;
mod ptys;
mod relay;
mod segments;
mod signals;
mod stdio;
mod streams;
mod thread_pool;
mod threads;

use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::time::Duration;

use handbell::net::{TcpListener, TcpStream};
use rustix::net::{AddressFamily, SocketType};

/// Long enough for the loop to block in the poller. No test depends on anything happening within it.
const SHORT_DELAY: Duration = Duration::from_millis(10);

/// Runs `test` on a loop, under a watchdog.
#[track_caller]
fn run(test: impl Future<Output = io::Result<()>>) {
    let _watchdog = common::start_watchdog();
    handbell::block_on(test).unwrap();
}

/// Checks that `future` has to wait, and then drops it.
async fn assert_waits(future: impl Future) {
    assert!(handbell::time::timeout(SHORT_DELAY, future).await.is_err(), "the future did not wait");
}

/// Polls `condition`, for state changes that have no event. The watchdog bounds the wait.
fn wait_until(mut condition: impl FnMut() -> bool) {
    while !condition() {
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// The CPUs that the calling thread may run on.
#[cfg(target_os = "linux")]
fn get_cpus() -> Vec<usize> {
    let status = std::fs::read_to_string("/proc/thread-self/status").unwrap();
    let list = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:")).unwrap();
    let parse_range = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        first.parse::<usize>().unwrap()..=last.parse().unwrap()
    };
    list.trim().split(',').flat_map(parse_range).collect()
}

async fn connect_tcp_pair() -> io::Result<(TcpStream, TcpStream)> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let client = TcpStream::connect(listener.local_addr()?).await?;
    Ok((client, listener.accept().await?.0))
}

/// Some containers have no IPv6, even on loopback.
fn has_ipv6() -> bool {
    std::net::UdpSocket::bind("[::1]:0").is_ok()
}

/// Returns an address that refuses connections, and the socket that reserves its port.
fn bind_refusing_addr() -> (SocketAddr, OwnedFd) {
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
    rustix::net::bind(&socket, &SocketAddr::from(([127, 0, 0, 1], 0))).unwrap();
    (rustix::net::getsockname(&socket).unwrap().try_into().unwrap(), socket)
}

/// Returns bytes with a prime period, so that a comparison detects a lost or repeated range.
fn make_pattern(len: usize) -> Vec<u8> {
    let mut bytes = Vec::from_iter(0..251).repeat(len / 251 + 1);
    bytes.truncate(len);
    bytes
}

/// Opens files until the fd limit is reached. Call it only in a subprocess.
fn exhaust_fds() -> Vec<std::fs::File> {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    setrlimit(Resource::Nofile, Rlimit { current: Some(64), ..getrlimit(Resource::Nofile) })
        .unwrap();
    std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()).collect()
}

/// A directory that is removed when it is dropped.
struct TempDir(std::path::PathBuf);

impl TempDir {
    fn new(name: &str) -> Self {
        let path = std::env::temp_dir().join(format!("handbell-{}-{name}", std::process::id()));
        std::fs::create_dir_all(&path).unwrap();
        Self(path)
    }
}

impl Drop for TempDir {
    fn drop(&mut self) {
        let _ = std::fs::remove_dir_all(&self.0);
    }
}
