//! A chat room with length-prefixed messages, and a client that reconnects. Start the server,
//! then a client in each of several terminals, and type lines. Ctrl-D leaves the room.
//!
//! ```text
//! cargo run --example chat -- server [ADDRESS]
//! cargo run --example chat -- client [ADDRESS]
//! ```

mod client;
mod frame;
mod server;

fn main() -> anyhow::Result<()> {
    let mut args = std::env::args().skip(1);
    let (role, addr) = (args.next(), args.next().unwrap_or("127.0.0.1:2008".into()));
    match role.as_deref() {
        Some("server") => Ok(server::run(&addr)?),
        Some("client") => Ok(handbell::block_on(client::run(&addr))?),
        _ => anyhow::bail!("usage: chat server|client [ADDRESS]"),
    }
}
