//! A soak test on loopback, for Linux. It exits with an error at the first wrong byte, missed
//! wake-up or leak. By default it runs for 10 seconds, with 10,000 connections.
//!
//! ```text
//! cargo run --release -p handbell-ecosystem --example soak -- [SECONDS] [CONNECTIONS]
//! ```
//!
//! This process starts a server and a client, which are this program again, and then subjects them
//! to signal storms, SIGSTOP, fd exhaustion, and further clients that it kills.

mod audit;
mod client;
mod load;
mod server;
#[path = "../tls/mod.rs"]
mod tls;

use std::io;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use futures::io::{BufReader, Lines};
use futures::{AsyncBufReadExt, StreamExt};
use handbell::process::{self, Child, ChildStdout};
use handbell::signal::Signal;
use handbell::time::{sleep, timeout};

const MS: Duration = Duration::from_millis(1);
/// No worker has a timeout of its own, so a missed wake-up ends as one of these.
const TIMEOUT: Duration = Duration::from_secs(120);

fn main() -> anyhow::Result<()> {
    let args: Vec<_> = std::env::args().skip(1).collect();
    let args: Vec<_> = args.iter().map(String::as_str).collect();
    let result = match args[..] {
        ["server", connections] => audit::run_worker(parse_count(connections)?, server::run),
        ["client", connections, addrs] => {
            audit::run_worker(parse_count(connections)?, async |count| {
                client::run(count, addrs).await
            })
        }
        [] => handbell::block_on(soak(10, 10_000)),
        [seconds] => handbell::block_on(soak(parse_count(seconds)?, 10_000)),
        [seconds, count] => handbell::block_on(soak(parse_count(seconds)?, parse_count(count)?)),
        _ => Err(make_usage_error()),
    };
    Ok(result?)
}

fn parse_count(text: &str) -> io::Result<u32> {
    text.parse().ok().filter(|&count| count > 0).ok_or_else(make_usage_error)
}

fn make_usage_error() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, "usage: soak [SECONDS] [CONNECTIONS]")
}

async fn soak(seconds: u32, connections: u32) -> io::Result<()> {
    let connections = connections.to_string();
    let (server, addrs) = Worker::start(&["server", &connections]).await?;
    let (client, _) = Worker::start(&["client", &connections, &addrs]).await?;
    println!("{connections} connections are open; soaking for {seconds} s");

    let (start, mut rounds) = (Instant::now(), 0);
    while start.elapsed().as_secs() < seconds.into() {
        for worker in [&server.child, &client.child] {
            if let Some(status) = worker.try_wait()? {
                return Err(io::Error::other(format!("a worker ended early, with {status}")));
            }
            (0..2000).try_for_each(|_| worker.signal(Signal::USR1))?;
            worker.signal(Signal::STOP)?;
            sleep(30 * MS).await;
            worker.signal(Signal::CONT)?;
        }
        server.child.signal(server::EXHAUST_FDS)?;
        let (mut killed_client, _) = Worker::start(&["client", "50", &addrs]).await?;
        sleep(rounds % 10 * 50 * MS).await;
        killed_client.child.kill()?;
        killed_client.child.wait().await?;
        sleep(500 * MS).await;
        rounds += 1;
    }
    client.finish("client").await?;
    server.finish("server").await?;
    println!("passed, with {rounds} rounds of faults");
    Ok(())
}

/// It prints a line when it is ready, and shuts down at the EOF of its stdin.
struct Worker {
    child: Child,
    lines: Lines<BufReader<ChildStdout>>,
}

impl Worker {
    async fn start(args: &[&str]) -> io::Result<(Self, String)> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(args).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = process::spawn(&mut command)?.kill_on_drop(true);
        let mut lines = BufReader::new(child.stdout.take().expect("it is piped")).lines();
        let ready = timeout(TIMEOUT, lines.next()).await?;
        let ready = ready.ok_or_else(|| io::Error::other(format!("the {} failed", args[0])))??;
        Ok((Self { child, lines }, ready))
    }

    async fn finish(mut self, name: &str) -> io::Result<()> {
        let status = timeout(TIMEOUT, self.child.wait()).await;
        self.child.kill()?;
        while let Some(line) = self.lines.next().await {
            println!("{name}: {}", line?);
        }
        match status {
            Ok(status) if status.as_ref().is_ok_and(|status| status.success()) => Ok(()),
            Ok(status) => Err(io::Error::other(format!("the {name} ended with {}", status?))),
            Err(_) => Err(io::Error::other(format!("the {name} hung"))),
        }
    }
}
