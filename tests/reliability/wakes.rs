//! Wake-ups from other threads, through the real kernel. No timer runs, so a lost one is a hang.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use handbell::{EventLoop, Interest};

use crate::common::{run_in_subprocess, start_watchdog};

/// A poller wake-up that arrives after another event has ended the wait must not suppress the next.
#[test]
fn no_call_is_missed_while_fds_and_other_senders_also_wake_the_loop() {
    let _watchdog = start_watchdog();
    let event_loop = EventLoop::new().unwrap();
    let (writer, reader) = UnixStream::pair().unwrap();
    event_loop
        .watch(reader, Interest::READABLE, |_, reader| reader.try_read(&mut [0; 64]).map(drop))
        .unwrap();
    let remote = event_loop.remote();
    let call_and_wait = || {
        let (sender, receiver) = mpsc::channel();
        for round in 0..5000 {
            if round % 2 == 0 {
                (&writer).write_all(b"!").unwrap();
            }
            let sender = sender.clone();
            remote.queue_in_loop(move |_| sender.send(()).unwrap()).unwrap();
            receiver.recv().unwrap();
        }
    };
    thread::scope(|scope| {
        scope.spawn(|| {
            thread::scope(|scope| (0..2).for_each(|_| _ = scope.spawn(call_and_wait)));
            remote.quit();
        });
        event_loop.run().unwrap();
    });
}

#[test]
fn fd_that_reuses_the_number_of_one_that_hung_up_is_dispatched_in_the_next_iteration() {
    run_in_subprocess(|| {
        let event_loop = EventLoop::new().unwrap();
        for _ in 0..3 {
            let (reader, _) = std::io::pipe().unwrap();
            event_loop
                .watch(reader, Interest::READABLE, |_, reader| {
                    reader.close();
                    Ok(())
                })
                .unwrap();
            event_loop.turn(Some(Duration::ZERO)).unwrap();
            assert_eq!(event_loop.stats().channels, 0);
        }
    });
}
