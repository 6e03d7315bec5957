//! One-shot timers, periodic timers and cancellation, after the timer program of muduo's tutorial.
//!
//! `cargo run --example timers` takes 24 seconds. With `-- --virtual` the clock jumps from one
//! deadline to the next, and the same program finishes immediately.

use std::cell::Cell;
use std::env;
use std::rc::Rc;
use std::time::{Duration, Instant};

use handbell::EventLoop;

/// Prints with a timestamp, and quits the loop at the 20th event.
#[derive(Clone)]
struct Printer {
    start: Instant,
    events: Rc<Cell<u32>>,
}

impl Printer {
    fn print_line(&self, event_loop: &EventLoop, text: &str) {
        println!("{:6.3} {text}", (event_loop.now() - self.start).as_secs_f64());
    }

    fn record_event(&self, event_loop: &EventLoop, name: &str) {
        self.print_line(event_loop, name);
        self.events.update(|events| events + 1);
        if self.events.get() == 20 {
            event_loop.quit();
        }
    }
}

fn main() -> anyhow::Result<()> {
    let virtual_time = match env::args().nth(1).as_deref() {
        None => false,
        Some("--virtual") => true,
        Some(_) => anyhow::bail!("usage: timers [--virtual]"),
    };
    let event_loop = EventLoop::builder().virtual_time(virtual_time).build()?;
    let printer = Printer { start: event_loop.now(), events: Rc::default() };

    let schedule_once = |millis, name| {
        let printer = printer.clone();
        event_loop.run_after(Duration::from_millis(millis), move |event_loop| {
            printer.record_event(event_loop, name)
        })
    };
    let schedule_periodic = |millis, name| {
        let printer = printer.clone();
        event_loop.run_every(Duration::from_millis(millis), move |event_loop, _| {
            printer.record_event(event_loop, name)
        })
    };
    let schedule_cancel = |millis, name, timer| {
        let printer = printer.clone();
        event_loop.run_after(Duration::from_millis(millis), move |event_loop| {
            printer.print_line(event_loop, &format!("cancel {name}: {}", event_loop.cancel(timer)));
        })
    };

    printer.record_event(&event_loop, "main");
    schedule_once(1000, "once1");
    schedule_once(1500, "once1.5");
    schedule_once(2500, "once2.5");
    schedule_once(3500, "once3.5");
    let once4_5 = schedule_once(4500, "once4.5");
    schedule_cancel(4200, "once4.5", once4_5);
    // The id is stale by then, so this `cancel` returns false.
    schedule_cancel(4800, "once4.5", once4_5);
    schedule_periodic(2000, "every2");
    let every3 = schedule_periodic(3000, "every3");
    schedule_cancel(9001, "every3", every3);

    Ok(event_loop.run()?)
}
