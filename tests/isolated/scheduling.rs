//! The scheduler under load, where a test needs thousands of fds, the heap size or the timerfd.

use std::io::{Read, Write};

use handbell::Channel;
use handbell::task::yield_now;
use handbell::time::timeout;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::common::{get_live_bytes, run_in_subprocess};
use crate::support::*;

#[test]
fn three_thousand_reads_do_not_time_out_when_a_task_writes_and_then_stalls() {
    run_in_subprocess(|| {
        let limit = Rlimit { current: Some(6100), ..getrlimit(Resource::Nofile) };
        setrlimit(Resource::Nofile, limit).expect("the hard RLIMIT_NOFILE is too low");
        let event_loop = create_virtual_loop();
        let spawn_reader = |_| {
            let (socket, peer) = create_socket_pair();
            let socket = Channel::new(socket).unwrap();
            let read = async move { socket.read_with(|mut socket| socket.read(&mut [0])).await };
            (event_loop.spawn(timeout(ms(300), read)), peer)
        };
        let (tasks, peers): (Vec<_>, Vec<_>) = (0..3000).map(spawn_reader).unzip();
        event_loop.run_iterations(10);
        event_loop.spawn(async move {
            // In reverse, so that the first tasks to time out are the last that the poller reports.
            peers.iter().rev().for_each(|mut peer| peer.write_all(b"x").unwrap());
            handbell::EventLoop::with_current(|event_loop| event_loop.advance(ms(500)));
        });
        let results = tasks.into_iter().map(|task| event_loop.block_on(task).unwrap());
        assert_eq!(results.filter(Result::is_err).count(), 0);
    });
}

/// Runs 10 MiB of tasks whose futures are about `SIZE` bytes, and returns the peak heap size.
fn run_wave<const SIZE: usize>(event_loop: &TestLoop) -> isize {
    for _ in 0..(10 << 20) / SIZE {
        event_loop.spawn(async {
            let state = [0u8; SIZE];
            yield_now().await;
            std::hint::black_box(&state);
        });
    }
    let peak_bytes = get_live_bytes();
    event_loop.run_until(|| event_loop.stats().tasks == 0);
    peak_bytes
}

#[test]
fn waves_of_tasks_of_different_sizes_share_their_spare_memory() {
    run_in_subprocess(|| {
        let event_loop = create_virtual_loop();
        let before = get_live_bytes();
        macro_rules! run_waves {
            ($($step:literal)*) => { [$(run_wave::<{ 512 * $step }>(&event_loop) - before),*] };
        }
        let peaks = run_waves!(1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16);
        assert!(peaks.iter().all(|peak| (10_000_000..45_000_000).contains(peak)), "{peaks:?}");
    });
}

/// Coalescing, checked by the expiry time that the loop sets on its timerfd. Unlike a measured
/// latency, that does not depend on when the kernel schedules this thread.
#[cfg(all(target_os = "linux", not(mio_unsupported_force_poll_poll)))]
mod coalescing {
    use std::fs;
    use std::future::pending;
    use std::path::{Path, PathBuf};
    use std::time::{Duration, Instant};

    use handbell::time::{interval, timeout_at};

    use super::*;

    /// Returns the path of the `fdinfo` file of this process's timerfd.
    fn find_timerfd_info() -> PathBuf {
        let mut entries = fs::read_dir("/proc/self/fd").unwrap().map(Result::unwrap);
        let timerfd = entries.find(|entry| {
            fs::read_link(entry.path()).is_ok_and(|target| target.ends_with("anon_inode:[timerfd]"))
        });
        Path::new("/proc/self/fdinfo").join(timerfd.expect("no timerfd is open").file_name())
    }

    /// Returns a lower bound of a timerfd's expiry time, or `None` if it is not armed.
    fn read_timerfd_expiry(info_path: &Path) -> Option<Instant> {
        let (before_read, info) = (Instant::now(), fs::read_to_string(info_path).unwrap());
        let value = info.lines().find_map(|line| line.strip_prefix("it_value: (")).unwrap();
        let (seconds, nanos) = value.trim_end_matches(')').split_once(", ").unwrap();
        let remaining = Duration::new(seconds.parse().unwrap(), nanos.parse().unwrap());
        (!remaining.is_zero()).then(|| before_read + remaining)
    }

    /// Runs an interval of `period` for `tick_count` ticks beside `timeout_count` timeouts that
    /// expire 100 µs apart. Asserts that no wake-up is set more than `max_delay` after a tick.
    fn assert_tick_delay(
        period: Duration,
        tick_count: u32,
        timeout_count: u32,
        max_delay: Duration,
    ) {
        let event_loop = create_real_loop();
        let start = Instant::now();
        for index in 0..timeout_count {
            let deadline = start + Duration::from_micros(100) * index;
            event_loop.spawn(timeout_at(deadline, pending::<()>()));
        }
        event_loop.run_until(|| event_loop.stats().polls >= timeout_count.into());
        let (ticks, next_tick) = (leak_cell(0), leak_cell(None));
        event_loop.spawn(async move {
            let mut ticker = interval(period);
            ticker.set_missed_tick_behavior(handbell::time::MissedTickBehavior::Burst);
            loop {
                next_tick.set(Some(ticker.tick().await + period));
                increment(ticks);
            }
        });
        assert!(is_readable_within(&*event_loop, HOUR));
        let (info_path, mut sample_count) = (find_timerfd_info(), 0);
        while ticks.get() < tick_count || sample_count == 0 {
            // The loop is driven through its fd, so the timerfd stays armed between iterations.
            assert!(is_readable_within(&*event_loop, HOUR));
            event_loop.run_iterations(1);
            let now = Instant::now();
            // `next_tick` is stale if its timer has fired and the task is still queued.
            if let (Some(expiry), Some(deadline)) =
                (read_timerfd_expiry(&info_path), next_tick.get())
                && (now < deadline || event_loop.stats().queued == 0)
            {
                let delay = expiry.saturating_duration_since(deadline.max(now));
                assert!(delay <= max_delay, "a tick of period {period:?} is delayed by {delay:?}");
                sample_count += 1;
            }
        }
    }

    #[test]
    fn interval_at_60_hz_is_delayed_by_at_most_1_percent_beside_150_000_timeouts() {
        let period = Duration::from_secs(1) / 60;
        run_in_subprocess(|| assert_tick_delay(period, 30, 150_000, period / 100));
    }

    #[test]
    fn short_interval_is_delayed_by_at_most_50_microseconds_beside_timeouts() {
        run_in_subprocess(|| assert_tick_delay(ms(2), 100, 10_000, Duration::from_micros(50)));
    }

    #[test]
    fn long_interval_is_delayed_by_at_most_1_millisecond_beside_timeouts() {
        run_in_subprocess(|| assert_tick_delay(ms(300), 3, 10_000, ms(1)));
    }

    #[test]
    fn lone_interval_is_not_delayed() {
        run_in_subprocess(|| assert_tick_delay(ms(20), 10, 0, Duration::ZERO));
    }
}
