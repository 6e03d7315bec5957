//! The traits that workloads are generic over, and an adapter for each runtime.
//!
//! Dispatch is static, and an adapter allocates only where a direct user of the runtime would.

pub mod calloop;
pub mod compio;
pub mod handbell;
pub mod libuv;
pub mod monoio;
pub mod smol;
pub mod tokio;

use std::{
    io,
    mem::take,
    net::{SocketAddr, TcpListener, UdpSocket},
    ops::Range,
    os::{
        fd::AsFd,
        unix::net::{UnixListener, UnixStream},
    },
    pin::Pin,
    time::{Duration, Instant},
};

use futures_lite::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, StreamExt};

/// A single-threaded async runtime.
pub trait Runtime: 'static {
    const NAME: &str;
    type Task<T: 'static>: Future;

    /// Creates a runtime, runs `future` on it, and drops the runtime.
    fn block_on<F: Future>(future: F) -> F::Output;
    fn spawn<F: Future + 'static>(future: F) -> Self::Task<F::Output>;
    /// Not an `async fn` that awaits the task, which would add a future around each join.
    fn unwrap_output<T: 'static>(output: <Self::Task<T> as Future>::Output) -> T;
    fn sleep(delay: Duration) -> impl Future;
    async fn timeout<F: Future>(timeout: Duration, future: F) -> Option<F::Output>;
    /// Awaits `tick_count` ticks of one interval.
    async fn await_ticks(period: Duration, tick_count: u64);
    async fn spawn_blocking(job: impl FnOnce() -> u64 + Send + 'static) -> u64;

    fn spawn_detached(future: impl Future<Output = ()> + 'static) {
        drop(Self::spawn(future));
    }

    fn yield_now() -> impl Future {
        futures_lite::future::yield_now()
    }

    /// Returns a sender of closures to the current thread. The default uses a channel and a task.
    fn create_remote_sender() -> impl RemoteSender {
        let (sender, mut receiver) = futures_channel::mpsc::unbounded::<BoxedClosure>();
        Self::spawn_detached(async move {
            while let Some(job) = receiver.next().await {
                job();
            }
        });
        sender
    }

    /// Like `block_on`, but spawns `body`. Several runtimes poll the root future on a slower path.
    fn run_in_task<F: Future + 'static>(body: F) -> F::Output {
        Self::block_on(async { Self::unwrap_output(Self::spawn(body).await) })
    }
}

/// A runtime whose tasks can be aborted.
pub trait Abort: Runtime {
    fn abort(task: Self::Task<()>);
}

/// A runtime whose sleeps can be reset to a new deadline.
pub trait Reset: Runtime {
    type Sleep: Future;

    fn create_sleep(delay: Duration) -> Self::Sleep;
    fn reset(sleep: Pin<&mut Self::Sleep>, deadline: Instant);
}

/// A set of tasks that yields results in completion order.
pub trait Group: Default {
    fn spawn_task(&mut self, future: impl Future<Output = u64> + 'static);
    async fn join_next_task(&mut self) -> Option<u64>;
}

/// An event loop with a callback interface.
pub trait CallbackLoop: 'static {
    const NAME: &str;
    /// The maximum time by which a timer can fire before its delay has elapsed.
    const EARLY_TOLERANCE: Duration = Duration::ZERO;
    type Timer;
    type Watch;

    /// Creates a loop and runs it until `body` completes. `body` only registers callbacks and waits.
    fn run<T>(body: impl AsyncFnOnce(&Self) -> T) -> T;
    fn start_timer(&self, delay: Duration, callback: impl FnOnce() + 'static) -> Self::Timer;
    /// Calls `callback` once per `period` until it returns `false`.
    fn start_interval(&self, period: Duration, callback: impl FnMut() -> bool + 'static);
    fn cancel_timer(&self, timer: Self::Timer);
    fn watch_readable<T: AsFd + 'static>(
        &self,
        io: T,
        callback: impl FnMut(&T) + 'static,
    ) -> Self::Watch;
    fn remove_watch(&self, watch: Self::Watch);
}

/// A callback loop with a queue of closures.
pub trait CallbackQueue: CallbackLoop {
    /// Queues `callback` from the loop's own thread.
    fn defer(&self, callback: impl FnOnce() + 'static);
    fn create_remote_sender(&self) -> impl RemoteSender;
}

/// A handle through which other threads run closures on a loop.
pub trait RemoteSender: Clone + Send + 'static {
    fn send_closure(&self, callback: impl FnOnce() + Send + 'static);
}

type BoxedClosure = Box<dyn FnOnce() + Send>;

impl RemoteSender for futures_channel::mpsc::UnboundedSender<BoxedClosure> {
    fn send_closure(&self, callback: impl FnOnce() + Send + 'static) {
        self.unbounded_send(Box::new(callback)).unwrap();
    }
}

/// A runtime's sockets, converted from blocking std sockets.
pub trait Net: Runtime {
    type Tcp: Stream;
    type Unix: Stream;

    fn register_unix(stream: UnixStream) -> Self::Unix;
    fn create_tcp_acceptor(listener: TcpListener) -> impl AsyncFnMut() -> Self::Tcp;
    fn create_unix_acceptor(listener: UnixListener) -> impl AsyncFnMut() -> Self::Unix;
    fn register_udp(socket: UdpSocket) -> impl Datagram;
}

/// Boxed, because io_uring runtimes own the buffer during an operation.
pub type Buffer = Box<[u8]>;

pub trait Stream: 'static {
    async fn read(&mut self, buffer: &mut Buffer) -> io::Result<usize>;
    async fn write_all(&mut self, buffer: &mut Buffer, range: Range<usize>) -> io::Result<()>;

    async fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub trait Datagram {
    async fn receive_datagram(&self, buffer: &mut Buffer) -> io::Result<(usize, SocketAddr)>;
    async fn send_datagram(
        &self,
        buffer: &mut Buffer,
        len: usize,
        target: SocketAddr,
    ) -> io::Result<usize>;
}

/// Moves `buffer` into `operation`, and restores it afterwards.
async fn with_owned_buffer<T>(
    buffer: &mut Buffer,
    operation: impl AsyncFnOnce(Buffer) -> (T, Buffer),
) -> T {
    let result;
    (result, *buffer) = operation(take(buffer)).await;
    result
}

/// A stream with the traits of futures-io.
pub struct FuturesIo<T>(pub T);

impl<T: AsyncRead + AsyncWrite + Unpin + 'static> Stream for FuturesIo<T> {
    async fn read(&mut self, buffer: &mut Buffer) -> io::Result<usize> {
        self.0.read(buffer).await
    }

    async fn write_all(&mut self, buffer: &mut Buffer, range: Range<usize>) -> io::Result<()> {
        self.0.write_all(&buffer[range]).await
    }
}
