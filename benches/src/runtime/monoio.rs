//! The adapter for monoio with its `sync` feature, on io_uring where the kernel allows it.

use std::{
    io,
    net::{self, SocketAddr},
    ops::Range,
    os::unix::net as unix,
    pin::Pin,
    time::{Duration, Instant},
};

use monoio::{
    FusionDriver, RuntimeBuilder,
    blocking::DefaultThreadPool,
    buf::IoBuf,
    io::{AsyncReadRent, AsyncWriteRent, AsyncWriteRentExt},
    net::{TcpListener, TcpStream, UnixListener, UnixStream, udp::UdpSocket},
    task::JoinHandle,
    time,
};

use super::{Buffer, Datagram, Net, Reset, Runtime, Stream, with_owned_buffer};

/// monoio starts its blocking pool eagerly, so `POOL_SIZE` is zero in rows that do not use it.
pub struct Monoio<const POOL_SIZE: usize = 0>;

impl<const POOL_SIZE: usize> Runtime for Monoio<POOL_SIZE> {
    const NAME: &str = "monoio";
    type Task<T: 'static> = JoinHandle<T>;

    fn block_on<F: Future>(future: F) -> F::Output {
        let mut builder = RuntimeBuilder::<FusionDriver>::new();
        if POOL_SIZE > 0 {
            builder = builder.attach_thread_pool(Box::new(DefaultThreadPool::new(POOL_SIZE)));
        }
        builder.enable_timer().build().unwrap().block_on(future)
    }

    fn spawn<F: Future + 'static>(future: F) -> JoinHandle<F::Output> {
        monoio::spawn(future)
    }

    fn unwrap_output<T: 'static>(output: T) -> T {
        output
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
        monoio::spawn_blocking(job).await.unwrap()
    }
}

impl Reset for Monoio {
    type Sleep = time::Sleep;

    fn create_sleep(delay: Duration) -> time::Sleep {
        time::sleep(delay)
    }

    fn reset(sleep: Pin<&mut time::Sleep>, deadline: Instant) {
        sleep.reset(deadline.into());
    }
}

impl Net for Monoio {
    type Tcp = MonoioIo<TcpStream>;
    type Unix = MonoioIo<UnixStream>;

    fn register_unix(stream: unix::UnixStream) -> Self::Unix {
        stream.set_nonblocking(monoio::utils::is_legacy()).unwrap();
        MonoioIo(UnixStream::from_std(stream).unwrap())
    }

    fn create_tcp_acceptor(listener: net::TcpListener) -> impl AsyncFnMut() -> Self::Tcp {
        listener.set_nonblocking(monoio::utils::is_legacy()).unwrap();
        let listener = TcpListener::from_std(listener).unwrap();
        async move || MonoioIo(listener.accept().await.unwrap().0)
    }

    fn create_unix_acceptor(listener: unix::UnixListener) -> impl AsyncFnMut() -> Self::Unix {
        listener.set_nonblocking(monoio::utils::is_legacy()).unwrap();
        let listener = UnixListener::from_std(listener).unwrap();
        async move || MonoioIo(listener.accept().await.unwrap().0)
    }

    fn register_udp(socket: net::UdpSocket) -> impl Datagram {
        socket.set_nonblocking(monoio::utils::is_legacy()).unwrap();
        UdpSocket::from_std(socket).unwrap()
    }
}

/// A stream with monoio's I/O traits.
pub struct MonoioIo<T>(T);

impl<T: AsyncReadRent + AsyncWriteRent + 'static> Stream for MonoioIo<T> {
    async fn read(&mut self, buffer: &mut Buffer) -> io::Result<usize> {
        with_owned_buffer(buffer, async |buffer| self.0.read(buffer).await).await
    }

    async fn write_all(&mut self, buffer: &mut Buffer, range: Range<usize>) -> io::Result<()> {
        with_owned_buffer(buffer, async |buffer| {
            let (result, slice) = self.0.write_all(buffer.slice(range)).await;
            (result.map(drop), slice.into_inner())
        })
        .await
    }
}

impl Datagram for UdpSocket {
    async fn receive_datagram(&self, buffer: &mut Buffer) -> io::Result<(usize, SocketAddr)> {
        with_owned_buffer(buffer, async |buffer| self.recv_from(buffer).await).await
    }

    async fn send_datagram(
        &self,
        buffer: &mut Buffer,
        len: usize,
        target: SocketAddr,
    ) -> io::Result<usize> {
        with_owned_buffer(buffer, async |buffer| {
            let (result, slice) = self.send_to(buffer.slice(..len), target).await;
            (result, slice.into_inner())
        })
        .await
    }
}
