//! Runs a program, and restarts it whenever it exits. On SIGTERM or Ctrl-C it sends SIGTERM to the
//! program, then SIGKILL after five seconds or a second signal, and exits.
//!
//! ```text
//! cargo run --example supervisor -- sh -c 'date; sleep 2'
//! ```

use std::process::{Command, ExitStatus};
use std::time::{Duration, Instant};
use std::{env, io};

use anyhow::Context;
use futures::{FutureExt, select_biased};
use handbell::process::{self, Child};
use handbell::signal::{Signal, Signals};
use handbell::time::timeout;

const INITIAL_DELAY: Duration = Duration::from_millis(100);
const MAX_DELAY: Duration = Duration::from_secs(10);
const STOP_TIMEOUT: Duration = Duration::from_secs(5);

fn main() -> anyhow::Result<()> {
    let mut args = env::args_os().skip(1);
    let mut command = Command::new(args.next().context("usage: supervisor PROGRAM [ARGUMENT...]")?);
    Ok(handbell::block_on(supervise(command.args(args)))?)
}

async fn supervise(command: &mut Command) -> io::Result<()> {
    let mut signals = Signals::new([Signal::TERM, Signal::INT])?;
    let mut delay = INITIAL_DELAY;
    loop {
        let started = Instant::now();
        let mut child = process::spawn(command)?.kill_on_drop(true);
        println!("started child {}", child.id());
        select_biased! {
            _ = signals.recv().fuse() => {
                println!("child stopped: {}", stop_child(&mut child, &mut signals).await?);
                return Ok(());
            }
            status = child.wait().fuse() => println!("child ended: {}", status?),
        }

        // Exponential backoff, which resets after a run of more than `MAX_DELAY`.
        if started.elapsed() > MAX_DELAY {
            delay = INITIAL_DELAY;
        }
        if timeout(delay, signals.recv()).await.is_ok() {
            return Ok(());
        }
        delay = MAX_DELAY.min(delay * 2);
    }
}

async fn stop_child(child: &mut Child, signals: &mut Signals) -> io::Result<ExitStatus> {
    child.signal(Signal::TERM)?;
    select_biased! {
        status = child.wait().fuse() => return status,
        _ = timeout(STOP_TIMEOUT, signals.recv()).fuse() => child.kill()?,
    }
    child.wait().await
}
