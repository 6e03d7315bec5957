//! An echo server in the callback style, on THREADS threads. Ctrl-C shuts it down.
//!
//! ```text
//! cargo run --example echo -- [ADDRESS] [THREADS]
//! nc 127.0.0.1 2007
//! ```

use std::time::Duration;
use std::{env, io};

use anyhow::Context;
use handbell::signal;
use handbell::tcp::{Buffer, Connection, Handler, TcpServer};

struct Echo;

impl Handler for Echo {
    fn on_message(&mut self, conn: &Connection, input: &mut Buffer) -> io::Result<()> {
        conn.send(input.split())
    }
}

fn main() -> anyhow::Result<()> {
    let mut args = env::args().skip(1);
    let addr = args.next().unwrap_or("127.0.0.1:2007".into());
    let threads = args
        .next()
        .map(|text| text.parse())
        .transpose()
        .context("THREADS must be a whole number")?;

    handbell::block_on(async {
        let builder = TcpServer::bind(addr)?;
        let server = match threads {
            Some(count) => builder.threads(count).serve(|| Echo)?,
            None => builder.serve(|| Echo)?,
        };
        let interrupted = signal::ctrl_c();
        println!("listening on {}", server.local_addr());
        interrupted.await?;
        Ok(server.shutdown(Duration::from_secs(5)).await?)
    })
}
