//! A key-value server that speaks the protocol of Redis.
//!
//! It knows `PING`, `ECHO`, `GET`, `SET` with `EX` or `PX`, `DEL` and `INCR`.
//!
//! ```text
//! cargo run --release --example kv -- [ADDRESS | SOCKET_PATH]
//! redis-cli -p 6380 set key value ex 10
//! redis-benchmark -p 6380 -t ping,set,get,incr -P 16 -q
//! ```

mod command;
mod resp;
mod store;

use std::io;
use std::rc::Rc;

use handbell::EventLoop;
use handbell::tcp::{Buf, Buffer, Connection, Handler, TcpServer, UnixServer};
use resp::Reply;
use store::Store;

/// A few bytes of requests can generate gigabytes of replies, so the rest wait until this much has been sent.
const MAX_REPLY_BYTES: usize = 1 << 20;

struct Client(Rc<Store>);

impl Handler for Client {
    fn on_message(&mut self, conn: &Connection, input: &mut Buffer) -> io::Result<()> {
        let (mut rest, mut arguments, mut replies) =
            (&input[..], Vec::new(), Vec::with_capacity(512));
        loop {
            match resp::parse(rest, &mut arguments) {
                Ok(Some(after)) => rest = after,
                Ok(None) => break,
                Err(reason) => {
                    // The start of the next request is unknown.
                    Reply::Error(&format!("Protocol error: {reason}")).write(&mut replies);
                    conn.send(replies)?;
                    conn.close();
                    return Ok(());
                }
            }
            if let [name, args @ ..] = &arguments[..] {
                command::run(&self.0, name, args, &mut replies);
            }
            if replies.len() > MAX_REPLY_BYTES {
                conn.pause_reading();
                break;
            }
        }
        input.advance(input.len() - rest.len());
        conn.send(replies)
    }

    fn on_write_complete(&mut self, conn: &Connection) -> io::Result<()> {
        conn.resume_reading();
        Ok(())
    }
}

fn main() -> anyhow::Result<()> {
    let addr = std::env::args().nth(1).unwrap_or("127.0.0.1:6380".into());
    let (event_loop, store) = (EventLoop::new()?, Rc::new(Store::default()));
    let is_path = addr.contains('/');
    let builder = if is_path { UnixServer::bind(&addr)? } else { TcpServer::bind(&*addr)? };
    let server = builder.serve(move || Client(Rc::clone(&store)))?;
    println!("listening on {}", if is_path { addr } else { server.local_addr().to_string() });
    Ok(event_loop.run()?)
}
