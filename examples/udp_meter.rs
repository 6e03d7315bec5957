//! Measures UDP round trips to any echo service, such as its own.
//!
//! ```text
//! cargo run --example udp_meter -- serve 127.0.0.1:2007
//! cargo run --example udp_meter -- ping 127.0.0.1:2007 [COUNT]
//! ```

use std::net::ToSocketAddrs;
use std::num::NonZero;
use std::time::{Duration, Instant};
use std::{env, io};

use anyhow::{Context, bail};
use handbell::net::UdpSocket;
use handbell::time::timeout;

/// A probe with no reply within this timeout counts as lost.
const REPLY_TIMEOUT: Duration = Duration::from_secs(1);

fn main() -> anyhow::Result<()> {
    let args: Vec<_> = env::args().skip(1).collect();
    match args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["serve", addr] => handbell::block_on(serve(addr)),
        ["ping", addr] => handbell::block_on(ping(addr, 100)),
        ["ping", addr, count] => {
            let count: NonZero<u32> = count.parse().context("COUNT must be a positive integer")?;
            handbell::block_on(ping(addr, count.get()))
        }
        _ => bail!("usage: udp_meter serve ADDRESS | udp_meter ping ADDRESS [COUNT]"),
    }
}

async fn serve(addr: &str) -> anyhow::Result<()> {
    let socket = UdpSocket::bind(addr)?;
    println!("listening on {}", socket.local_addr()?);
    let mut buf = vec![0; 64 << 10];
    loop {
        let (len, peer) = socket.recv_from(&mut buf).await?;
        if let Err(error) = socket.send_to(&buf[..len], peer).await {
            eprintln!("{peer}: {error}");
        }
    }
}

async fn ping(addr: &str, count: u32) -> anyhow::Result<()> {
    let mut addrs = addr.to_socket_addrs().with_context(|| format!("cannot resolve {addr}"))?;
    let server = addrs.next().with_context(|| format!("{addr} has no address"))?;
    let socket = UdpSocket::bind(if server.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" })?;
    socket.connect(server).await?;

    let mut round_trip_times = Vec::new();
    for sequence in 0..count {
        match timeout(REPLY_TIMEOUT, measure_round_trip(&socket, sequence)).await {
            Ok(result) => {
                round_trip_times.push(result.with_context(|| format!("cannot reach {server}"))?)
            }
            Err(_) => println!("probe {sequence} was lost"),
        }
    }

    println!("{count} sent, {} received", round_trip_times.len());
    round_trip_times.sort();
    let (Some(min), Some(max)) = (round_trip_times.first(), round_trip_times.last()) else {
        bail!("no reply from {server}");
    };
    println!("min {min:?}, median {:?}, max {max:?}", round_trip_times[round_trip_times.len() / 2]);
    Ok(())
}

async fn measure_round_trip(socket: &UdpSocket, sequence: u32) -> io::Result<Duration> {
    let start = Instant::now();
    socket.send(&sequence.to_be_bytes()).await?;
    let mut buf = [0; 8];
    loop {
        let len = socket.recv(&mut buf).await?;
        // Any other datagram is a late or duplicate reply to an earlier probe.
        if buf[..len] == sequence.to_be_bytes() {
            return Ok(start.elapsed());
        }
    }
}
