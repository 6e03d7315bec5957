//! The server's other work: batches of tasks and timers, and traffic between threads.

use std::cell::Cell;
use std::io;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use handbell::EventLoopThread;
use handbell::task::spawn_blocking;
use handbell::time::{sleep, sleep_until};
use handbell::{EventLoop, Remote};

use crate::MS;
use crate::audit::inject_panic;

pub static STOPPING: AtomicBool = AtomicBool::new(false);

/// Has `size` tasks and as many timers alive at once, repeatedly.
pub async fn run_batches(size: u32) -> io::Result<()> {
    let mut batch_count = 0;
    while batch_count == 0 || !STOPPING.load(Relaxed) {
        run_batch(size).await;
        batch_count += 1;
    }
    println!("{batch_count} batches of {size} tasks and {size} timers");
    Ok(())
}

async fn run_batch(size: u32) {
    let (start, fired) = (Instant::now(), Rc::new(Cell::new(0)));
    let deadline =
        |n: u32| start + 500 * MS + Duration::from_micros(u64::from(n) * 7919 % 2_000_000);
    let (is_cancelled, panics) = (|n| n % 4 == 0, |n| n % 10_000 == 1);
    let start_both = |n| {
        let (deadline_at, fired) = (deadline(n), Rc::clone(&fired));
        let check = move || {
            assert!(Instant::now() >= deadline_at && !is_cancelled(n), "{n} should not have run");
            if panics(n) { inject_panic() } else { n }
        };
        let task = handbell::spawn(async move {
            sleep_until(deadline_at).await;
            check()
        });
        let fire = move |_: &EventLoop| {
            fired.update(|fired| fired + 1);
            check();
        };
        (task, EventLoop::with_current(|event_loop| event_loop.run_at(deadline_at, fire)))
    };
    let both: Vec<_> = (0..size).map(start_both).collect();
    for (_, (task, timer)) in (0..).zip(&both).filter(|&(n, _)| is_cancelled(n)) {
        task.abort();
        assert!(EventLoop::with_current(|event_loop| event_loop.cancel(*timer)));
    }
    for (n, (task, _)) in (0..).zip(both) {
        match task.await {
            Ok(output) => assert_eq!(output, n),
            Err(error) if error.is_panic() => assert!(panics(n)),
            Err(_) => assert!(is_cancelled(n)),
        }
    }
    sleep_until(start + 2500 * MS).await;
    assert_eq!(fired.get(), size - size.div_ceil(4), "a timer was missed");
}

/// Sends work to a loop that has neither timers nor fds, so that nothing can hide a missed wake-up.
pub async fn run_cross_thread_load() -> io::Result<()> {
    let idle_thread = EventLoopThread::spawn("quiet", |_| Ok(()))?;
    let (other_loop, this_loop) =
        (idle_thread.remote().clone(), EventLoop::with_current(EventLoop::remote));
    let from_thread = spawn_blocking(move || relay(&other_loop, &this_loop));
    let mut round_trips = 0_u64;
    while !STOPPING.load(Relaxed) {
        let reply = idle_thread.remote().spawn(move || async move { round_trips + 1 })?.await?;
        round_trips = spawn_blocking(move || reply).await?;
        sleep(MS).await;
    }
    println!("{round_trips} tasks and {} calls on another thread", from_thread.await??);
    idle_thread.stop()
}

/// Passes numbers through both loops and back, in bursts, and checks their order.
fn relay(first: &Remote, second: &Remote) -> io::Result<u64> {
    let ((sender, replies), mut next) = (mpsc::channel(), 0);
    while !STOPPING.load(Relaxed) {
        let burst = next..next + 1 + next * 7 % 50;
        for n in burst.clone() {
            let (second, sender) = (second.clone(), sender.clone());
            let reply = move |_: &EventLoop| sender.send(n).expect("the relay waits");
            first.queue_in_loop(move |_| second.queue_in_loop(reply).expect("it is running"))?;
        }
        burst.clone().for_each(|n| assert_eq!(replies.recv(), Ok(n)));
        next = burst.end;
        std::thread::sleep(MS / 10);
    }
    Ok(next)
}
