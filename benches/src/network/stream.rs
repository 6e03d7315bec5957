//! Servers on handbell's `serve_async` and `tcp::Stream`.

use std::io;

use futures_lite::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt};
use handbell::tcp::{Stream, TcpServer};

use super::{LOOPBACK, SMALL_BUFFER_SIZE, SMALL_MESSAGE_SIZE, callback::run_server};
use crate::runtime::handbell::Defaults;

/// Reads through `fill_buf`, so a connection needs no buffer of its own.
pub(super) async fn echo(mut stream: Stream) -> io::Result<()> {
    let connection = stream.connection().clone();
    loop {
        let input = stream.fill_buf().await?;
        let len = input.len();
        if len == 0 {
            return Ok(());
        }
        connection.send(input)?;
        stream.consume(len);
        stream.flush().await?;
    }
}

/// The same code as the peers' pipelined servers: one `write_all` per reply, then a flush.
async fn echo_each_request(mut stream: Stream) -> io::Result<()> {
    let mut buffer = vec![0; SMALL_BUFFER_SIZE];
    while let len @ 1.. = stream.read(&mut buffer).await? {
        for request in buffer[..len].chunks(SMALL_MESSAGE_SIZE) {
            stream.write_all(request).await?;
        }
        stream.flush().await?;
    }
    Ok(())
}

pub fn serve_echo() {
    run_server::<Defaults>(|| TcpServer::bind(LOOPBACK)?.serve_async(echo));
}

pub fn serve_pipelined() {
    run_server::<Defaults>(|| TcpServer::bind(LOOPBACK)?.serve_async(echo_each_request));
}
