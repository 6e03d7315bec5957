//! Messages sent to the `log` facade, or to stderr when no logger is installed.

use std::os::fd::AsRawFd;
use std::sync::Mutex;
use std::time::Duration;

use handbell::{EventLoop, Interest};
use log::{Level, LevelFilter, Metadata, Record};

use crate::common::{capture_subprocess_output, run_in_subprocess};
use crate::support::*;

static RECORDS: Mutex<Vec<(Level, String)>> = Mutex::new(Vec::new());

/// Records every message. A logger is user code, so this one also calls back into the loop.
struct RecordingLogger;

impl log::Log for RecordingLogger {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &Record<'_>) {
        if record.target().starts_with("handbell") {
            EventLoop::try_with_current(|event_loop| (event_loop.dump(), event_loop.stats()));
            RECORDS.lock().unwrap().push((record.level(), record.args().to_string()));
        }
    }

    fn flush(&self) {}
}

fn install_logger(level: LevelFilter) {
    log::set_logger(&RecordingLogger).unwrap();
    log::set_max_level(level);
}

/// Asserts that all records have `level` and one matches each list of substrings, then clears them.
#[track_caller]
fn assert_logged(level: Level, expected: &[&[&str]]) {
    let records = std::mem::take(&mut *RECORDS.lock().unwrap());
    assert!(records.iter().all(|record| record.0 == level), "{records:#?}");
    for substrings in expected {
        let found = records
            .iter()
            .any(|(_, text)| substrings.iter().all(|substring| text.contains(substring)));
        assert!(found, "{substrings:?} is not in {records:#?}");
    }
}

#[test]
fn polls_channels_interests_and_timers_are_traced() {
    run_in_subprocess(|| {
        install_logger(LevelFilter::Trace);
        let event_loop = create_real_loop();
        let (socket, _far) = create_readable_pair();
        let fd = format!("fd {}", socket.as_raw_fd());
        let id = event_loop.watch(socket, Interest::READABLE, |_, _| Ok(())).unwrap();
        assert_logged(Level::Trace, &[&[&fd, "READABLE"]]);
        event_loop.run_iterations(1);
        assert_logged(Level::Trace, &[&["poll"], &[&fd]]);
        event_loop.set_interest(id, Interest::WRITABLE).unwrap();
        assert_logged(Level::Trace, &[&[&fd, "WRITABLE"]]);
        event_loop.unwatch(id);
        assert_logged(Level::Trace, &[&[&fd]]);
        event_loop.run_after(Duration::ZERO, |_| {});
        event_loop.run_iterations(1);
        assert_logged(Level::Trace, &[&["timer"]]);
        event_loop.block_on(handbell::time::sleep(Duration::ZERO));
        assert_logged(Level::Trace, &[&["timer"]]);
    });
}

/// Causes a stall at `STALL_LINE`, and an unjoined panic on the next line.
fn trigger_reports() {
    let event_loop = EventLoop::builder().stall_threshold(ms(5)).build().unwrap();
    event_loop.queue_in_loop(|_| std::thread::sleep(ms(10)));
    event_loop.spawn(async { std::panic::resume_unwind(Box::new("unjoined")) });
    event_loop.turn(None).unwrap();
}
const STALL_LINE: u32 = line!() - 4;

#[test]
fn stalls_and_unjoined_panics_go_to_the_logger() {
    run_in_subprocess(|| {
        install_logger(LevelFilter::Warn);
        trigger_reports();
        let records = RECORDS.lock().unwrap();
        for line in [STALL_LINE, STALL_LINE + 1] {
            let location = format!("{}:{line}", file!());
            assert!(records.iter().any(|record| record.1.contains(&location)), "{records:#?}");
        }
    });
}

#[test]
fn stalls_and_unjoined_panics_go_to_stderr_without_a_logger() {
    if let Some(output) = capture_subprocess_output(trigger_reports) {
        let stderr = String::from_utf8_lossy(&output.stderr);
        for line in [STALL_LINE, STALL_LINE + 1] {
            assert!(stderr.contains(&format!("{}:{line}", file!())), "{stderr}");
        }
        assert!(output.status.success());
    }
}

#[test]
fn failure_that_was_never_collected_is_reported_when_the_loop_drops() {
    let output = capture_subprocess_output(|| {
        let event_loop = create_real_loop();
        for _ in 0..2 {
            let fail = |_: &_, _: &_| Err(std::io::Error::other("uncollected"));
            event_loop.watch(create_temp_file(b""), Interest::READABLE, fail).unwrap();
        }
        event_loop.run().unwrap_err();
    });
    if let Some(output) = output {
        assert_eq!(String::from_utf8_lossy(&output.stderr).matches("uncollected").count(), 1);
    }
}

#[test]
fn clock_hold_that_blocks_a_virtual_sleep_is_reported_with_its_location() {
    run_in_subprocess(|| {
        install_logger(LevelFilter::Warn);
        let event_loop = create_virtual_loop();
        let (hold, line) = (event_loop.hold_clock(), line!());
        let location = format!("{}:{line}", file!());
        // The hold is released only after the report, so without one the test times out.
        std::thread::spawn(move || {
            while !RECORDS.lock().unwrap().iter().any(|record| record.1.contains(&location)) {
                std::thread::sleep(ms(10));
            }
            drop(hold);
        });
        event_loop.block_on(handbell::time::sleep(ms(1)));
    });
}
