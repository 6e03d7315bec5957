//! Counts the lines of stdin with an fd callback, as `wc -l` does.
//!
//! The same code serves a terminal (end with Ctrl-D), a pipe and a file:
//!
//! ```text
//! cargo run --example line_count
//! ls | cargo run --example line_count
//! cargo run --example line_count < Cargo.toml
//! ```

use std::io;

use anyhow::Context;
use handbell::{EventLoop, Interest};

fn main() -> anyhow::Result<()> {
    let event_loop = EventLoop::new()?;
    let mut buf = vec![0; 64 * 1024];
    let mut line_count = 0;

    // One read is enough: the callback runs again for as long as input remains.
    event_loop.watch(io::stdin(), Interest::READABLE, move |event_loop, stdin| {
        match stdin.try_read(&mut buf)? {
            0 => {
                println!("{line_count}");
                event_loop.quit();
            }
            n => line_count += buf[..n].iter().filter(|&&byte| byte == b'\n').count(),
        }
        Ok(())
    })?;

    event_loop.run().context("cannot read stdin")
}
