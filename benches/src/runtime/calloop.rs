//! The adapter for calloop.

use std::{os::fd::AsFd, time::Duration};

use calloop::{
    EventLoop, Interest, LoopHandle, Mode, PostAction, RegistrationToken,
    channel::{self, Event},
    generic::Generic,
    timer::{TimeoutAction, Timer},
};

use super::{BoxedClosure, CallbackLoop, CallbackQueue, RemoteSender};

pub type Calloop = LoopHandle<'static, ()>;

impl CallbackLoop for Calloop {
    const NAME: &str = "calloop";
    type Timer = RegistrationToken;
    type Watch = RegistrationToken;

    fn run<T>(body: impl AsyncFnOnce(&Self) -> T) -> T {
        let mut event_loop = EventLoop::try_new().unwrap();
        let handle = event_loop.handle();
        event_loop.block_on(body(&handle), &mut (), |()| {}).unwrap().unwrap()
    }

    fn start_timer(&self, delay: Duration, callback: impl FnOnce() + 'static) -> RegistrationToken {
        let mut callback = Some(callback);
        let fire = move |_, _: &mut (), _: &mut ()| {
            callback.take().unwrap()();
            TimeoutAction::Drop
        };
        self.insert_source(Timer::from_duration(delay), fire).unwrap()
    }

    fn start_interval(&self, period: Duration, mut callback: impl FnMut() -> bool + 'static) {
        self.insert_source(Timer::from_duration(period), move |deadline, (), ()| {
            if callback() {
                TimeoutAction::ToInstant(deadline + period)
            } else {
                TimeoutAction::Drop
            }
        })
        .unwrap();
    }

    fn cancel_timer(&self, timer: RegistrationToken) {
        self.remove(timer);
    }

    fn watch_readable<T: AsFd + 'static>(
        &self,
        io: T,
        mut callback: impl FnMut(&T) + 'static,
    ) -> RegistrationToken {
        self.insert_source(Generic::new(io, Interest::READ, Mode::Level), move |_, io, ()| {
            callback(io);
            Ok(PostAction::Continue)
        })
        .unwrap()
    }

    fn remove_watch(&self, watch: RegistrationToken) {
        self.remove(watch);
    }
}

impl CallbackQueue for Calloop {
    fn defer(&self, callback: impl FnOnce() + 'static) {
        self.insert_idle(|()| callback());
    }

    fn create_remote_sender(&self) -> impl RemoteSender {
        let (sender, receiver) = channel::channel::<BoxedClosure>();
        self.insert_source(receiver, |event, (), ()| {
            if let Event::Msg(job) = event {
                job();
            }
        })
        .unwrap();
        sender
    }
}

impl RemoteSender for channel::Sender<BoxedClosure> {
    fn send_closure(&self, callback: impl FnOnce() + Send + 'static) {
        self.send(Box::new(callback)).unwrap();
    }
}
