//! Creating an event loop, running an idle iteration, and changing fd registrations.

use std::{
    future::poll_fn,
    os::{fd::AsRawFd, unix::net::UnixDatagram},
    rc::Rc,
    task::Context,
    time::Duration,
};

use calloop::{Dispatcher, Mode, PostAction, generic::Generic};
use handbell::{Channel, EventLoop, Interest};
use mio::{Events, Poll, Token, unix::SourceFd};
use tokio::io::unix::AsyncFd;

use crate::{
    measure::{Sample, measure_call, measure_cpu},
    runtime::{CallbackLoop, Runtime, handbell::Handbell, smol::Smol, tokio::Tokio},
};

/// Reference-counted, so that deregistering the socket does not close it.
type Socket = Rc<UnixDatagram>;

fn create_socket() -> Socket {
    let socket = UnixDatagram::unbound().unwrap();
    socket.set_nonblocking(true).unwrap();
    Rc::new(socket)
}

pub fn measure_creation<R: Runtime>() -> Sample {
    measure_call(|| assert!(R::block_on(async { true })))
}

pub fn measure_callback_creation<L: CallbackLoop>() -> Sample {
    measure_call(|| assert!(L::run(async |_| true)))
}

/// Each loop watches an idle socket, so that it cannot skip the poll.
pub fn measure_handbell_iteration() -> Sample {
    let event_loop = EventLoop::new().unwrap();
    event_loop.watch(create_socket(), Interest::READABLE, |_, _| Ok(())).unwrap();
    measure_call(|| event_loop.turn(Some(Duration::ZERO)).unwrap())
}

pub fn measure_calloop_iteration() -> Sample {
    let mut event_loop = calloop::EventLoop::try_new().unwrap();
    event_loop.handle().watch_readable(create_socket(), |_| {});
    measure_call(|| event_loop.dispatch(Duration::ZERO, &mut ()).unwrap())
}

pub fn measure_baseline_iteration() -> Sample {
    let (mut poll, mut events) = (Poll::new().unwrap(), Events::with_capacity(1024));
    let socket = create_socket();
    poll.registry()
        .register(&mut SourceFd(&socket.as_raw_fd()), Token(0), mio::Interest::READABLE)
        .unwrap();
    measure_call(|| poll.poll(&mut events, Some(Duration::ZERO)).unwrap())
}

/// Registers `fd_count` sockets, deregisters them, and runs an iteration for deferred cleanup.
async fn measure_add_remove<T>(
    fd_count: u64,
    mut add: impl FnMut(Socket) -> T,
    mut remove: impl FnMut(T),
    mut run_iteration: impl AsyncFnMut(),
) -> Sample {
    let sockets: Vec<_> = (0..fd_count).map(|_| create_socket()).collect();
    let mut added = Vec::new();
    measure_cpu(fd_count, async |iteration_count| {
        for _ in 0..iteration_count {
            // A task that has exhausted its budget would get `Pending` without a registration.
            for chunk in sockets.chunks(100) {
                added.extend(chunk.iter().cloned().map(&mut add));
                run_iteration().await;
            }
            added.drain(..).for_each(&mut remove);
            run_iteration().await;
        }
        assert!(
            sockets.iter().all(|socket| Rc::strong_count(socket) == 1),
            "the loop retained a socket"
        );
    })
    .await
}

pub fn measure_callback_registration<L: CallbackLoop>(fd_count: u64) -> Sample {
    L::run(async |event_loop| {
        let add = |socket| {
            event_loop.watch_readable(socket, |_| unreachable!("an idle socket was readable"))
        };
        measure_add_remove(
            fd_count,
            add,
            |watch| event_loop.remove_watch(watch),
            futures_lite::future::yield_now,
        )
        .await
    })
}

/// `register` must poll the socket once, because a runtime may register it lazily.
fn measure_registration<R: Runtime, T: 'static>(
    fd_count: u64,
    register: impl Fn(Socket, &mut Context) -> T + 'static,
) -> Sample {
    R::run_in_task(async move {
        let waker = poll_fn(|cx| cx.waker().clone().into()).await;
        let add = |socket| register(socket, &mut Context::from_waker(&waker));
        measure_add_remove(fd_count, add, drop, async || drop(R::yield_now().await)).await
    })
}

pub fn measure_handbell_registration(fd_count: u64) -> Sample {
    measure_registration::<Handbell, _>(fd_count, |socket, cx| {
        let channel = Channel::new(socket).unwrap();
        assert!(channel.poll_readable(cx).is_pending());
        channel
    })
}

pub fn measure_tokio_registration(fd_count: u64) -> Sample {
    measure_registration::<Tokio, _>(fd_count, |socket, cx| {
        // SAFETY: the `AsyncFd` owns a reference to the socket, which keeps the fd open.
        let fd = unsafe { AsyncFd::register(socket) }.unwrap();
        assert!(fd.poll_read_ready(cx).is_pending());
        fd
    })
}

pub fn measure_smol_registration(fd_count: u64) -> Sample {
    measure_registration::<Smol, _>(fd_count, |socket, cx| {
        let fd = smol::Async::new_nonblocking(socket).unwrap();
        assert!(fd.poll_readable(cx).is_pending());
        fd
    })
}

pub fn measure_baseline_registration(fd_count: u64) -> Sample {
    let poll = Poll::new().unwrap();
    let add = |socket: Socket| {
        let fd = socket.as_raw_fd();
        poll.registry().register(&mut SourceFd(&fd), Token(0), mio::Interest::READABLE).unwrap();
        fd
    };
    let remove = |fd| poll.registry().deregister(&mut SourceFd(&fd)).unwrap();
    futures_lite::future::block_on(measure_add_remove(fd_count, add, remove, async || {}))
}

/// Alternates between two interests, as a connection does when its output queue fills and drains.
fn measure_toggle<I: Copy>(mut interests: [I; 2], mut set_interest: impl FnMut(I)) -> Sample {
    measure_call(|| {
        interests.reverse();
        set_interest(interests[0]);
    })
}

pub fn measure_handbell_interest() -> Sample {
    let event_loop = EventLoop::new().unwrap();
    let id = event_loop.watch(create_socket(), Interest::READABLE, |_, _| Ok(())).unwrap();
    let interests = [Interest::READABLE, Interest::READABLE | Interest::WRITABLE];
    measure_toggle(interests, |interest| event_loop.set_interest(id, interest).unwrap())
}

pub fn measure_calloop_interest() -> Sample {
    use calloop::Interest;
    let event_loop = calloop::EventLoop::<()>::try_new().unwrap();
    let handle = event_loop.handle();
    let source = Generic::new(create_socket(), Interest::READ, Mode::Level);
    let dispatcher = Dispatcher::new(source, |_, _, _| Ok(PostAction::Continue));
    let token = handle.register_dispatcher(dispatcher.clone()).unwrap();
    measure_toggle([Interest::READ, Interest::BOTH], |interest| {
        dispatcher.as_source_mut().interest = interest;
        handle.update(&token).unwrap();
    })
}

pub fn measure_baseline_interest() -> Sample {
    use mio::Interest;
    let (poll, socket) = (Poll::new().unwrap(), create_socket());
    let source = &mut SourceFd(&socket.as_raw_fd());
    poll.registry().register(source, Token(0), Interest::READABLE).unwrap();
    let interests = [Interest::READABLE, Interest::READABLE | Interest::WRITABLE];
    measure_toggle(interests, |interest| {
        poll.registry().reregister(source, Token(0), interest).unwrap()
    })
}
