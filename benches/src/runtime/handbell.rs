//! The adapters for handbell's async and callback interfaces.

use std::{
    io,
    marker::PhantomData,
    net::{self, SocketAddr},
    os::{fd::AsFd, unix::net as unix},
    pin::Pin,
    time::{Duration, Instant},
};

use handbell::{
    ChannelId, EventLoop, Interest, Remote, TimerId,
    net::{TcpListener, TcpStream, UdpSocket, UnixListener, UnixStream},
    task::{self, JoinHandle, TaskGroup},
    time,
};

use super::{
    Abort, Buffer, CallbackLoop, CallbackQueue, Datagram, FuturesIo, Group, Net, RemoteSender,
    Reset, Runtime,
};

/// An event loop configuration, and the names under which it is reported.
pub trait Config: 'static {
    const ASYNC_NAME: &str;
    const CALLBACK_NAME: &str;

    fn build_loop() -> io::Result<EventLoop>;
}

pub struct Defaults;

impl Config for Defaults {
    const ASYNC_NAME: &str = "handbell-async";
    const CALLBACK_NAME: &str = "handbell-callback";

    fn build_loop() -> io::Result<EventLoop> {
        EventLoop::new()
    }
}

/// Spins for up to 200 µs before parking.
pub struct BusyPoll;

impl Config for BusyPoll {
    const ASYNC_NAME: &str = "handbell-async+busy_poll";
    const CALLBACK_NAME: &str = "handbell-callback+busy_poll";

    fn build_loop() -> io::Result<EventLoop> {
        EventLoop::builder().busy_poll(Duration::from_micros(200)).build()
    }
}

/// The 1 ms timer resolution of tokio, monoio and libuv.
pub struct CoarseTimers;

impl Config for CoarseTimers {
    const ASYNC_NAME: &str = "handbell-async+slack";
    const CALLBACK_NAME: &str = "handbell-callback+slack";

    fn build_loop() -> io::Result<EventLoop> {
        EventLoop::builder().timer_slack(Duration::from_millis(1)).build()
    }
}

/// Runs a tokio runtime on the loop's thread.
pub struct WithTokio;

impl Config for WithTokio {
    const ASYNC_NAME: &str = "handbell-async+tokio";
    const CALLBACK_NAME: &str = "handbell-callback+tokio";

    fn build_loop() -> io::Result<EventLoop> {
        EventLoop::builder().tokio(true).build()
    }
}

/// The async interface.
pub struct Handbell<C = Defaults>(PhantomData<C>);

/// The callback interface.
pub struct HandbellLoop<C = Defaults>(pub EventLoop, PhantomData<C>);

impl<C: Config> Runtime for Handbell<C> {
    const NAME: &str = C::ASYNC_NAME;
    type Task<T: 'static> = JoinHandle<T>;

    fn block_on<F: Future>(future: F) -> F::Output {
        C::build_loop().unwrap().block_on(future)
    }

    fn spawn<F: Future + 'static>(future: F) -> JoinHandle<F::Output> {
        handbell::spawn(future)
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
        EventLoop::with_current(EventLoop::remote)
    }
}

impl Abort for Handbell {
    fn abort(task: JoinHandle<()>) {
        task.abort();
    }
}

impl Reset for Handbell {
    type Sleep = time::Sleep;

    fn create_sleep(delay: Duration) -> time::Sleep {
        time::sleep(delay)
    }

    fn reset(sleep: Pin<&mut time::Sleep>, deadline: Instant) {
        sleep.get_mut().reset(deadline);
    }
}

impl Group for TaskGroup<u64> {
    fn spawn_task(&mut self, future: impl Future<Output = u64> + 'static) {
        self.spawn(future);
    }

    async fn join_next_task(&mut self) -> Option<u64> {
        self.join_next().await.map(Result::unwrap)
    }
}

impl<C: Config> CallbackLoop for HandbellLoop<C> {
    const NAME: &str = C::CALLBACK_NAME;
    type Timer = TimerId;
    type Watch = ChannelId;

    fn run<T>(body: impl AsyncFnOnce(&Self) -> T) -> T {
        let event_loop = Self(C::build_loop().unwrap(), PhantomData);
        event_loop.0.block_on(body(&event_loop))
    }

    fn start_timer(&self, delay: Duration, callback: impl FnOnce() + 'static) -> TimerId {
        self.0.run_after(delay, |_| callback())
    }

    fn start_interval(&self, period: Duration, mut callback: impl FnMut() -> bool + 'static) {
        self.0.run_every(period, move |event_loop, timer| {
            if !callback() {
                event_loop.cancel(timer);
            }
        });
    }

    fn cancel_timer(&self, timer: TimerId) {
        assert!(self.0.cancel(timer));
    }

    fn watch_readable<T: AsFd + 'static>(
        &self,
        io: T,
        mut callback: impl FnMut(&T) + 'static,
    ) -> ChannelId {
        self.0
            .watch(io, Interest::READABLE, move |_, channel| {
                callback(channel.get_ref());
                Ok(())
            })
            .unwrap()
    }

    fn remove_watch(&self, watch: ChannelId) {
        assert!(self.0.unwatch(watch));
    }
}

impl<C: Config> CallbackQueue for HandbellLoop<C> {
    fn defer(&self, callback: impl FnOnce() + 'static) {
        self.0.queue_in_loop(|_| callback());
    }

    fn create_remote_sender(&self) -> impl RemoteSender {
        self.0.remote()
    }
}

impl RemoteSender for Remote {
    fn send_closure(&self, callback: impl FnOnce() + Send + 'static) {
        self.queue_in_loop(|_| callback()).unwrap();
    }
}

/// Spawns a task for each closure.
#[derive(Clone)]
pub struct RemoteSpawn(pub Remote);

impl RemoteSender for RemoteSpawn {
    fn send_closure(&self, callback: impl FnOnce() + Send + 'static) {
        self.0.spawn(|| async { callback() }).unwrap();
    }
}

impl<C: Config> Net for Handbell<C> {
    type Tcp = FuturesIo<TcpStream>;
    type Unix = FuturesIo<UnixStream>;

    fn register_unix(stream: unix::UnixStream) -> Self::Unix {
        FuturesIo(UnixStream::from_std(stream).unwrap())
    }

    fn create_tcp_acceptor(listener: net::TcpListener) -> impl AsyncFnMut() -> Self::Tcp {
        let listener = TcpListener::from_std(listener).unwrap();
        async move || FuturesIo(listener.accept().await.unwrap().0)
    }

    fn create_unix_acceptor(listener: unix::UnixListener) -> impl AsyncFnMut() -> Self::Unix {
        let listener = UnixListener::from_std(listener).unwrap();
        async move || FuturesIo(listener.accept().await.unwrap().0)
    }

    fn register_udp(socket: net::UdpSocket) -> impl Datagram {
        UdpSocket::from_std(socket).unwrap()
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
