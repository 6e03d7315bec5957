//! The adapter for smol, with a `LocalExecutor`.

use std::{
    io,
    net::{SocketAddr, TcpListener, TcpStream, UdpSocket},
    os::unix::net::{UnixListener, UnixStream},
    pin::Pin,
    sync::Arc,
    time::{Duration, Instant},
};

use smol::{Async, Executor, LocalExecutor, Task, Timer, channel, future, stream::StreamExt};

use super::{Abort, BoxedClosure, Buffer, Datagram, FuturesIo, Net, RemoteSender, Reset, Runtime};

thread_local! {
    // Leaked, because dropping its tasks would access thread-locals that are already destroyed.
    static EXECUTOR: &'static LocalExecutor<'static> = Box::leak(Box::default());
}

pub struct Smol;

impl Runtime for Smol {
    const NAME: &str = "smol";
    type Task<T: 'static> = Task<T>;

    fn block_on<F: Future>(future: F) -> F::Output {
        EXECUTOR.with(|executor| smol::block_on(executor.run(future)))
    }

    fn spawn<F: Future + 'static>(future: F) -> Task<F::Output> {
        EXECUTOR.with(|executor| executor.spawn(future))
    }

    fn unwrap_output<T: 'static>(output: T) -> T {
        output
    }

    fn sleep(delay: Duration) -> impl Future {
        Timer::after(delay)
    }

    async fn timeout<F: Future>(timeout: Duration, future: F) -> Option<F::Output> {
        let expiry = async {
            Timer::after(timeout).await;
            None
        };
        future::or(async { Some(future.await) }, expiry).await
    }

    async fn await_ticks(period: Duration, tick_count: u64) {
        // The first tick is immediate, as in the other runtimes.
        let mut interval = Timer::interval_at(Instant::now(), period);
        for _ in 0..tick_count {
            interval.next().await;
        }
    }

    async fn spawn_blocking(job: impl FnOnce() -> u64 + Send + 'static) -> u64 {
        smol::unblock(job).await
    }

    fn spawn_detached(future: impl Future<Output = ()> + 'static) {
        Self::spawn(future).detach();
    }

    fn create_remote_sender() -> impl RemoteSender {
        let (sender, receiver) = channel::unbounded::<BoxedClosure>();
        Self::spawn_detached(async move {
            while let Ok(job) = receiver.recv().await {
                job();
            }
        });
        sender
    }
}

impl Abort for Smol {
    fn abort(task: Task<()>) {
        drop(task);
    }
}

impl Reset for Smol {
    type Sleep = Timer;

    fn create_sleep(delay: Duration) -> Timer {
        Timer::after(delay)
    }

    fn reset(mut sleep: Pin<&mut Timer>, deadline: Instant) {
        sleep.set_at(deadline);
    }
}

impl RemoteSender for channel::Sender<BoxedClosure> {
    fn send_closure(&self, callback: impl FnOnce() + Send + 'static) {
        self.try_send(Box::new(callback)).unwrap();
    }
}

/// Spawns a task for each closure.
impl RemoteSender for Arc<Executor<'static>> {
    fn send_closure(&self, callback: impl FnOnce() + Send + 'static) {
        self.spawn(async { callback() }).detach();
    }
}

impl Net for Smol {
    type Tcp = FuturesIo<Async<TcpStream>>;
    type Unix = FuturesIo<Async<UnixStream>>;

    fn register_unix(stream: UnixStream) -> Self::Unix {
        FuturesIo(Async::new(stream).unwrap())
    }

    fn create_tcp_acceptor(listener: TcpListener) -> impl AsyncFnMut() -> Self::Tcp {
        let listener = Async::new(listener).unwrap();
        async move || FuturesIo(listener.accept().await.unwrap().0)
    }

    fn create_unix_acceptor(listener: UnixListener) -> impl AsyncFnMut() -> Self::Unix {
        let listener = Async::new(listener).unwrap();
        async move || FuturesIo(listener.accept().await.unwrap().0)
    }

    fn register_udp(socket: UdpSocket) -> impl Datagram {
        Async::new(socket).unwrap()
    }
}

impl Datagram for Async<UdpSocket> {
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
