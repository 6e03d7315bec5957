//! WebSockets with async-tungstenite.

use async_tungstenite::tungstenite::Message;
use async_tungstenite::{WebSocketStream, accept_async, client_async};
use futures::future::try_join;
use futures::{AsyncRead, AsyncWrite, StreamExt};

use crate::rustls::create_tls_pair;
use crate::support::{MIB, Result, create_tcp_pair, generate_pattern, run_test};

pub async fn echo(mut socket: WebSocketStream<impl AsyncRead + AsyncWrite + Unpin>) -> Result {
    while let Some(message) = socket.next().await.transpose()? {
        if message.is_text() || message.is_binary() {
            socket.send(message).await?;
        }
    }
    Ok(())
}

async fn accept_and_echo(stream: impl AsyncRead + AsyncWrite + Unpin) -> Result {
    echo(accept_async(stream).await?).await
}

/// Acts as the client of an echo server, from the opening handshake to the closing handshake.
pub async fn check_echo(stream: impl AsyncRead + AsyncWrite + Unpin) -> Result {
    let (mut socket, _) = client_async("ws://localhost/", stream).await?;
    for message in [Message::text("ping"), Message::binary(generate_pattern(1, 4 * MIB))] {
        socket.send(message.clone()).await?;
        assert!(socket.next().await.transpose()? == Some(message));
    }
    socket.send(Message::Ping("probe".into())).await?;
    assert_eq!(socket.next().await.transpose()?, Some(Message::Pong("probe".into())));
    socket.close(None).await?;
    assert_eq!(socket.next().await.transpose()?, Some(Message::Close(None)));
    Ok(())
}

#[test]
fn messages_pings_and_close_work_over_tcp() -> Result {
    run_test(async |_| {
        let (client_io, server_io) = create_tcp_pair().await?;
        try_join(check_echo(client_io), accept_and_echo(server_io)).await.map(drop)
    })
}

#[test]
fn messages_pings_and_close_work_over_tls() -> Result {
    run_test(async |_| {
        let (client_io, server_io) = create_tls_pair().await?;
        try_join(check_echo(client_io), accept_and_echo(server_io)).await.map(drop)
    })
}

#[test]
fn one_task_sends_while_another_receives() -> Result {
    run_test(async |_| {
        let (client_io, server_io) = create_tcp_pair().await?;
        handbell::spawn(accept_and_echo(server_io));
        let (mut sender, mut receiver) =
            client_async("ws://localhost/", client_io).await?.0.split();
        let message = |n| Message::binary(generate_pattern(n, 64 << 10));
        let sending = handbell::spawn(async move {
            for n in 0..200 {
                sender.send(message(n)).await?;
            }
            Result::Ok(())
        });
        for n in 0..200 {
            assert!(receiver.next().await.transpose()? == Some(message(n)), "message {n} differs");
        }
        sending.await?
    })
}
