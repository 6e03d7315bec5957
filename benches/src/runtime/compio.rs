//! The adapter for compio, on io_uring.

use std::{
    io,
    net::{self, SocketAddr},
    ops::Range,
    os::unix::net as unix,
    time::Duration,
};

use compio::{
    buf::{IntoInner, IoBuf},
    io::{AsyncRead, AsyncWrite, AsyncWriteExt},
    net::{TcpListener, TcpStream, UdpSocket, UnixListener, UnixStream},
    runtime::{self, JoinHandle},
    time,
};

use super::{Abort, Buffer, Datagram, Net, Runtime, Stream, with_owned_buffer};

pub struct Compio;

impl Runtime for Compio {
    const NAME: &str = "compio";
    type Task<T: 'static> = JoinHandle<T>;

    fn block_on<F: Future>(future: F) -> F::Output {
        runtime::Runtime::new().unwrap().block_on(future)
    }

    fn spawn<F: Future + 'static>(future: F) -> JoinHandle<F::Output> {
        runtime::spawn(future)
    }

    fn unwrap_output<T: 'static>(output: <JoinHandle<T> as Future>::Output) -> T {
        output.unwrap()
    }

    fn sleep(delay: Duration) -> impl Future {
        time::sleep(delay)
    }

    async fn timeout<F: Future>(timeout: Duration, future: F) -> Option<F::Output> {
        time::timeout(timeout, future).await.ok()
    }

    async fn await_ticks(period: Duration, tick_count: u64) {
        let mut interval = time::interval(period);
        for _ in 0..tick_count {
            interval.tick().await;
        }
    }

    async fn spawn_blocking(job: impl FnOnce() -> u64 + Send + 'static) -> u64 {
        runtime::spawn_blocking(job).await.unwrap()
    }

    fn spawn_detached(future: impl Future<Output = ()> + 'static) {
        Self::spawn(future).detach();
    }
}

impl Abort for Compio {
    fn abort(task: JoinHandle<()>) {
        drop(task);
    }
}

impl Net for Compio {
    type Tcp = CompioIo<TcpStream>;
    type Unix = CompioIo<UnixStream>;

    fn register_unix(stream: unix::UnixStream) -> Self::Unix {
        CompioIo(UnixStream::from_std(stream).unwrap())
    }

    fn create_tcp_acceptor(listener: net::TcpListener) -> impl AsyncFnMut() -> Self::Tcp {
        let listener = TcpListener::from_std(listener).unwrap();
        async move || CompioIo(listener.accept().await.unwrap().0)
    }

    fn create_unix_acceptor(listener: unix::UnixListener) -> impl AsyncFnMut() -> Self::Unix {
        let listener = UnixListener::from_std(listener).unwrap();
        async move || CompioIo(listener.accept().await.unwrap().0)
    }

    fn register_udp(socket: net::UdpSocket) -> impl Datagram {
        UdpSocket::from_std(socket).unwrap()
    }
}

/// A stream with compio's I/O traits.
pub struct CompioIo<T>(T);

impl<T: AsyncRead + AsyncWrite + 'static> Stream for CompioIo<T> {
    async fn read(&mut self, buffer: &mut Buffer) -> io::Result<usize> {
        with_owned_buffer(buffer, async |buffer| self.0.read(buffer).await.into()).await
    }

    async fn write_all(&mut self, buffer: &mut Buffer, range: Range<usize>) -> io::Result<()> {
        with_owned_buffer(buffer, async |buffer| {
            self.0.write_all(buffer.slice(range)).await.into_inner().into()
        })
        .await
    }
}

impl Datagram for UdpSocket {
    async fn receive_datagram(&self, buffer: &mut Buffer) -> io::Result<(usize, SocketAddr)> {
        with_owned_buffer(buffer, async |buffer| self.recv_from(buffer).await.into()).await
    }

    async fn send_datagram(
        &self,
        buffer: &mut Buffer,
        len: usize,
        target: SocketAddr,
    ) -> io::Result<usize> {
        with_owned_buffer(buffer, async |buffer| {
            self.send_to(buffer.slice(..len), target).await.into_inner().into()
        })
        .await
    }
}
