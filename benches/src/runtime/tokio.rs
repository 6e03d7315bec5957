//! The adapter for tokio's `LocalRuntime`.

use std::{
    io,
    net::{self, SocketAddr},
    ops::Range,
    os::unix::net as unix,
    pin::Pin,
    time::{Duration, Instant},
};

use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::{TcpListener, TcpStream, UdpSocket, UnixListener, UnixStream},
    runtime::{Handle, LocalRuntime},
    sync::mpsc,
    task::{self, JoinHandle, JoinSet},
    time,
};

use super::{
    Abort, BoxedClosure, Buffer, Datagram, Group, Net, RemoteSender, Reset, Runtime, Stream,
};

pub struct Tokio;

impl Runtime for Tokio {
    const NAME: &str = "tokio";
    type Task<T: 'static> = JoinHandle<T>;

    fn block_on<F: Future>(future: F) -> F::Output {
        LocalRuntime::new().unwrap().block_on(future)
    }

    fn spawn<F: Future + 'static>(future: F) -> JoinHandle<F::Output> {
        task::spawn_local(future)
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
        task::spawn_blocking(job).await.unwrap()
    }

    fn yield_now() -> impl Future {
        task::yield_now()
    }

    fn create_remote_sender() -> impl RemoteSender {
        let (sender, mut receiver) = mpsc::unbounded_channel::<BoxedClosure>();
        Self::spawn_detached(async move {
            while let Some(job) = receiver.recv().await {
                job();
            }
        });
        sender
    }
}

impl Abort for Tokio {
    fn abort(task: JoinHandle<()>) {
        task.abort();
    }
}

impl Reset for Tokio {
    type Sleep = time::Sleep;

    fn create_sleep(delay: Duration) -> time::Sleep {
        time::sleep(delay)
    }

    fn reset(sleep: Pin<&mut time::Sleep>, deadline: Instant) {
        sleep.reset(deadline.into());
    }
}

impl Group for JoinSet<u64> {
    fn spawn_task(&mut self, future: impl Future<Output = u64> + 'static) {
        self.spawn_local(future);
    }

    async fn join_next_task(&mut self) -> Option<u64> {
        self.join_next().await.map(Result::unwrap)
    }
}

impl RemoteSender for mpsc::UnboundedSender<BoxedClosure> {
    fn send_closure(&self, callback: impl FnOnce() + Send + 'static) {
        self.send(Box::new(callback)).unwrap();
    }
}

/// Spawns a task for each closure.
impl RemoteSender for Handle {
    fn send_closure(&self, callback: impl FnOnce() + Send + 'static) {
        self.spawn(async { callback() });
    }
}

impl Net for Tokio {
    type Tcp = TokioIo<TcpStream>;
    type Unix = TokioIo<UnixStream>;

    fn register_unix(stream: unix::UnixStream) -> Self::Unix {
        stream.set_nonblocking(true).unwrap();
        TokioIo(UnixStream::from_std(stream).unwrap())
    }

    fn create_tcp_acceptor(listener: net::TcpListener) -> impl AsyncFnMut() -> Self::Tcp {
        listener.set_nonblocking(true).unwrap();
        let listener = TcpListener::from_std(listener).unwrap();
        async move || TokioIo(listener.accept().await.unwrap().0)
    }

    fn create_unix_acceptor(listener: unix::UnixListener) -> impl AsyncFnMut() -> Self::Unix {
        listener.set_nonblocking(true).unwrap();
        let listener = UnixListener::from_std(listener).unwrap();
        async move || TokioIo(listener.accept().await.unwrap().0)
    }

    fn register_udp(socket: net::UdpSocket) -> impl Datagram {
        socket.set_nonblocking(true).unwrap();
        UdpSocket::from_std(socket).unwrap()
    }
}

/// A stream with tokio's I/O traits.
pub struct TokioIo<T>(pub T);

impl<T: AsyncRead + AsyncWrite + Unpin + 'static> Stream for TokioIo<T> {
    async fn read(&mut self, buffer: &mut Buffer) -> io::Result<usize> {
        self.0.read(buffer).await
    }

    async fn write_all(&mut self, buffer: &mut Buffer, range: Range<usize>) -> io::Result<()> {
        self.0.write_all(&buffer[range]).await
    }

    async fn flush(&mut self) -> io::Result<()> {
        self.0.flush().await
    }
}

impl Datagram for UdpSocket {
    async fn receive_datagram(&self, buffer: &mut Buffer) -> io::Result<(usize, SocketAddr)> {
        self.recv_from(buffer).await
    }

    async fn send_datagram(
        &self,
        buffer: &mut Buffer,
        len: usize,
        target: SocketAddr,
    ) -> io::Result<usize> {
        self.send_to(&buffer[..len], target).await
    }
}
