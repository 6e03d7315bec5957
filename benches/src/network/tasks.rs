//! Async servers, with one task and one read buffer per connection.

use tokio::io::BufWriter;

use super::{
    SMALL_BUFFER_SIZE, SMALL_MESSAGE_SIZE, SUBSCRIBER_COUNT, bind_tcp, bind_udp, bind_unix,
};
use crate::runtime::{
    Buffer, Datagram, Net, Runtime, Stream,
    handbell::Handbell,
    tokio::{Tokio, TokioIo},
};

fn allocate_buffer(size: usize) -> Buffer {
    vec![0; size].into()
}

async fn echo(mut stream: impl Stream, buffer_size: usize) {
    let mut buffer = allocate_buffer(buffer_size);
    while let len @ 1.. = stream.read(&mut buffer).await.unwrap() {
        stream.write_all(&mut buffer, 0..len).await.unwrap();
    }
}

async fn echo_each_request(mut stream: impl Stream) {
    let mut buffer = allocate_buffer(SMALL_BUFFER_SIZE);
    while let len @ 1.. = stream.read(&mut buffer).await.unwrap() {
        for start in (0..len).step_by(SMALL_MESSAGE_SIZE) {
            stream
                .write_all(&mut buffer, start..len.min(start + SMALL_MESSAGE_SIZE))
                .await
                .unwrap();
        }
        stream.flush().await.unwrap();
    }
}

async fn run_accept_loop<R: Runtime, S, F>(
    mut accept: impl AsyncFnMut() -> S,
    serve: impl Fn(S) -> F,
) where
    F: Future<Output = ()> + 'static,
{
    loop {
        R::spawn_detached(serve(accept().await));
    }
}

pub(super) fn serve_tcp<R: Net, F: Future<Output = ()> + 'static>(
    serve: impl Fn(R::Tcp) -> F + 'static,
) {
    R::run_in_task(async {
        run_accept_loop::<R, _, _>(R::create_tcp_acceptor(bind_tcp()), serve).await
    });
}

pub fn serve_tcp_echo<R: Net>(buffer_size: usize) {
    serve_tcp::<R, _>(move |stream| echo(stream, buffer_size));
}

pub fn serve_unix_echo<R: Net>() {
    let serve = |stream| echo(stream, SMALL_BUFFER_SIZE);
    R::run_in_task(async move {
        run_accept_loop::<R, _, _>(R::create_unix_acceptor(bind_unix()), serve).await
    });
}

pub fn serve_udp_echo<R: Net>() {
    R::run_in_task(async {
        let (socket, mut buffer) =
            (R::register_udp(bind_udp()), allocate_buffer(SMALL_BUFFER_SIZE));
        loop {
            let (len, source) = socket.receive_datagram(&mut buffer).await.unwrap();
            socket.send_datagram(&mut buffer, len, source).await.unwrap();
        }
    });
}

pub fn serve_pipelined<R: Net>() {
    serve_tcp::<R, _>(echo_each_request);
}

pub fn serve_tokio_buffered_pipelined() {
    serve_tcp::<Tokio, _>(|TokioIo(stream)| echo_each_request(TokioIo(BufWriter::new(stream))));
}

/// One task writes to each subscriber sequentially. This is the cheapest design on a
/// readiness-based runtime, although one slow subscriber would delay the others.
pub fn serve_broadcast<R: Net>() {
    R::run_in_task(async {
        let mut accept = R::create_tcp_acceptor(bind_tcp());
        let mut subscribers = Vec::new();
        for _ in 0..SUBSCRIBER_COUNT {
            subscribers.push(accept().await);
        }
        let (mut publisher, mut buffer) = (accept().await, allocate_buffer(SMALL_BUFFER_SIZE));
        while let len @ 1.. = publisher.read(&mut buffer).await.unwrap() {
            for subscriber in &mut subscribers {
                subscriber.write_all(&mut buffer, 0..len).await.unwrap();
            }
        }
    });
}

pub fn serve_tokio_echo_on_two_threads() {
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build();
    runtime.unwrap().block_on(async {
        let mut accept = Tokio::create_tcp_acceptor(bind_tcp());
        loop {
            tokio::spawn(echo(accept().await, SMALL_BUFFER_SIZE));
        }
    });
}

/// Relays between the first two connections.
pub fn serve_handbell_relay() {
    <Handbell>::run_in_task(async {
        let mut accept = <Handbell>::create_tcp_acceptor(bind_tcp());
        let (a, b) = (accept().await, accept().await);
        handbell::net::relay(&a.0, &b.0).await.unwrap();
    });
}

/// Relays between the first two connections, with buffers of `buffer_size` or tokio's default.
pub fn serve_tokio_relay(buffer_size: Option<usize>) {
    Tokio::run_in_task(async move {
        let mut accept = Tokio::create_tcp_acceptor(bind_tcp());
        let (TokioIo(mut a), TokioIo(mut b)) = (accept().await, accept().await);
        match buffer_size {
            Some(size) => {
                tokio::io::copy_bidirectional_with_sizes(&mut a, &mut b, size, size).await
            }
            None => tokio::io::copy_bidirectional(&mut a, &mut b).await,
        }
        .unwrap();
    });
}
