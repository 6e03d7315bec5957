//! Sends the lines of stdin, and prints the messages of the room.

use std::io;
use std::time::Duration;

use futures::io::BufReader;
use futures::{AsyncBufReadExt, TryStreamExt};
use handbell::tcp::{Buffer, CloseCause, Connection, Handler, TcpClient};

use crate::frame;

struct Printer;

impl Handler for Printer {
    fn on_connect(&mut self, conn: &Connection) -> io::Result<()> {
        eprintln!("connected to {}", conn.peer_addr());
        Ok(())
    }

    fn on_message(&mut self, _: &Connection, input: &mut Buffer) -> io::Result<()> {
        while let Some(frame) = frame::take(input)? {
            println!("{}", String::from_utf8_lossy(&frame[frame::HEADER_BYTES..]));
        }
        Ok(())
    }

    /// Half-closes, and keeps receiving until the server closes.
    fn on_shutdown(&mut self, conn: &Connection) -> io::Result<()> {
        conn.shutdown();
        Ok(())
    }

    fn on_close(&mut self, _: &Connection, cause: CloseCause) {
        eprintln!("disconnected: {cause}");
    }
}

pub async fn run(addr: &str) -> io::Result<()> {
    let client = TcpClient::builder(addr)
        .reconnect(true)
        .on_failed_attempt(|attempt| eprintln!("{attempt}"))
        .connect(|| Printer);
    // A bad address is reported now, rather than after the first line.
    client.connected().await?;
    let mut lines = BufReader::new(handbell::io::stdin()).lines();
    while let Some(line) = lines.try_next().await? {
        let conn = client.connected().await?;
        let sent = frame::encode(line.as_bytes()).and_then(|frame| conn.send(frame));
        if let Err(error) = sent.and(conn.drained().await) {
            eprintln!("not sent: {error}");
        }
    }
    client.shutdown(Duration::from_secs(5)).await
}
