//! Registers libcurl's fds and its timer with this thread's loop.

use std::{collections::HashMap, io};

use curl::multi::{Events, Multi, Socket};
use handbell::{Channel, EventLoop, Interest};

/// A ready fd, or `None` for libcurl's timeout.
pub type Event = Option<(Socket, Events)>;

/// Makes the loop call `on_event` for each fd event and timeout of `multi`.
pub fn attach(
    multi: &mut Multi,
    on_event: impl Fn(Event) + Clone + Send + 'static,
) -> io::Result<()> {
    let (mut channels, on_socket_event, mut timer) = (HashMap::new(), on_event.clone(), None);
    multi.socket_function(move |fd, request, _| {
        let read = if request.input() { Interest::READABLE } else { Interest::NONE };
        let interest = if request.output() { read | Interest::WRITABLE } else { read };
        let on_event = on_socket_event.clone();
        let callback = move |_: &_, channel: &Channel<_>| {
            let (ready, mut events) = (channel.ready(), Events::new());
            events.input(ready.is_readable()).output(ready.is_writable()).error(ready.is_error());
            on_event(Some((fd, events)));
            Ok(())
        };
        EventLoop::try_with_current(|event_loop| {
            channels.remove(&fd).map(|old| event_loop.unwatch(old));
            if request.remove() {
                return;
            }
            // SAFETY: libcurl requests the removal of an fd before it closes it.
            match unsafe { event_loop.watch_raw(fd, interest, callback) } {
                Ok(id) => _ = channels.insert(fd, id),
                // A panic must not unwind through libcurl's frames, so defer it.
                Err(error) => event_loop.queue_in_loop(move |_| panic!("fd {fd}: {error}")),
            }
        });
    })?;
    multi.timer_function(move |delay| {
        let on_event = on_event.clone();
        EventLoop::try_with_current(|event_loop| {
            timer.map(|old| event_loop.cancel(old));
            timer = delay.map(|delay| event_loop.run_after(delay, move |_| on_event(None)));
        });
        true
    })?;
    Ok(())
}
