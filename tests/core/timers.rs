//! Callback timers.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

use handbell::{EventLoop, Interest, TimerId};

use crate::common::Rng;
use crate::support::*;

#[test]
fn timer_program_produces_the_expected_output() {
    let event_loop = create_virtual_loop();
    let start = event_loop.now();
    let (lines, cancels) = (Log::new(), Log::new());
    let print = move |event_loop: &EventLoop, label: &str| {
        lines.push(format!("{} {label}", (event_loop.now() - start).as_secs_f64()));
        if lines.len() == 20 {
            event_loop.quit();
        }
    };
    print(&event_loop, "main");
    event_loop.run_after(ms(1000), move |event_loop| print(event_loop, "once1"));
    event_loop.run_after(ms(1500), move |event_loop| print(event_loop, "once1.5"));
    event_loop.run_after(ms(2500), move |event_loop| print(event_loop, "once2.5"));
    event_loop.run_after(ms(3500), move |event_loop| print(event_loop, "once3.5"));
    let cancelled = event_loop.run_after(ms(4500), move |event_loop| print(event_loop, "once4.5"));
    event_loop.run_after(ms(4200), move |event_loop| cancels.push(event_loop.cancel(cancelled)));
    event_loop.run_after(ms(4800), move |event_loop| cancels.push(event_loop.cancel(cancelled)));
    event_loop.run_every(ms(2000), move |event_loop, _| print(event_loop, "every2"));
    let every3 = event_loop.run_every(ms(3000), move |event_loop, _| print(event_loop, "every3"));
    event_loop.run_after(ms(9001), move |event_loop| assert!(event_loop.cancel(every3)));
    event_loop.run().unwrap();
    assert_eq!(
        lines.take().join(", "),
        "0 main, 1 once1, 1.5 once1.5, 2 every2, 2.5 once2.5, 3 every3, 3.5 once3.5, 4 every2, \
         6 every3, 6 every2, 8 every2, 9 every3, 10 every2, 12 every2, 14 every2, 16 every2, \
         18 every2, 20 every2, 22 every2, 24 every2"
    );
    assert_eq!(cancels.take(), [true, false]);
    assert_eq!(event_loop.now() - start, ms(24_000));
}

#[test]
fn of_two_timers_that_cancel_each_other_exactly_one_runs() {
    let event_loop = create_virtual_loop();
    let when = event_loop.now() + ms(5);
    let (log, second) = (Log::new(), leak_cell(None));
    let first = event_loop.run_at(when, move |event_loop| {
        log.push(("first", event_loop.cancel(second.get().unwrap())))
    });
    second.set(Some(
        event_loop.run_at(when, move |event_loop| log.push(("second", event_loop.cancel(first)))),
    ));
    event_loop.run_for(HOUR);
    assert_eq!(log.take(), [("first", true)]);
    event_loop.assert_clean();
}

#[test]
fn periodic_timer_that_cancels_itself_twice_stops_and_its_successor_fires() {
    let event_loop = create_virtual_loop();
    let log = Log::new();
    event_loop.run_every(ms(10), move |event_loop, id| {
        assert!(event_loop.cancel(id));
        event_loop.run_after(ms(25), move |_| log.push("successor"));
        assert!(!event_loop.cancel(id));
        log.push("tick");
    });
    event_loop.run_for(HOUR);
    assert_eq!(log.take(), ["tick", "successor"]);
    event_loop.assert_clean();
}

#[test]
fn thousand_ticks_do_not_drift() {
    let event_loop = create_virtual_loop();
    let start = event_loop.now();
    let ticks = leak_cell(0);
    event_loop.run_every(ms(1), move |event_loop, _| {
        assert_eq!(event_loop.now(), start + ms(1) * increment(ticks));
        event_loop.advance(Duration::from_micros(300));
    });
    event_loop.run_until(|| ticks.get() == 1000);
}

#[test]
fn delayed_periodic_timer_ticks_once_and_resumes_its_schedule() {
    let event_loop = create_virtual_loop();
    let start = event_loop.now();
    let ticks = Log::new();
    event_loop.run_every(ms(10), move |event_loop, _| ticks.push(event_loop.now() - start));
    event_loop.queue_in_loop(|event_loop| event_loop.advance(ms(105)));
    event_loop.run_until(|| ticks.len() == 3);
    assert_eq!(ticks.take(), [ms(105), ms(110), ms(120)]);
}

#[test]
fn periodic_timer_that_overruns_its_period_does_not_burst() {
    let event_loop = create_virtual_loop();
    let start = event_loop.now();
    let ticks = Log::new();
    event_loop.run_every(ms(10), move |event_loop, _| {
        ticks.push(event_loop.now() - start);
        if ticks.len() == 1 {
            event_loop.advance(ms(105));
        }
    });
    event_loop.run_for(ms(135));
    let mut ticks = ticks.take();
    // One late tick may replace all the missed ones.
    if ticks[1] == ms(115) {
        ticks.remove(1);
    }
    assert_eq!(ticks, [ms(10), ms(120), ms(130)]);
}

/// Returns durations that each overflow at least one representation of time.
pub fn get_huge_durations() -> [Duration; 6] {
    [
        Duration::MAX,
        Duration::MAX - Duration::from_nanos(1),
        Duration::from_secs(i64::MAX as u64),
        Duration::from_millis(u64::MAX),
        Duration::from_micros(u64::MAX),
        Duration::from_nanos(u64::MAX),
    ]
}

#[test]
fn huge_delays_never_fire_and_can_be_cancelled() {
    for create_loop in [create_real_loop, create_virtual_loop] {
        let event_loop = create_loop();
        let remote = event_loop.remote();
        let mut ids = Vec::new();
        for huge in get_huge_durations() {
            ids.push(event_loop.run_after(huge, |_| panic!("fired")));
            ids.push(event_loop.run_every(huge, |_, _| panic!("fired")));
            ids.push(remote.run_after(huge, |_| panic!("fired")).unwrap());
            ids.push(remote.run_every(huge, |_, _| panic!("fired")).unwrap());
            if let Some(when) = event_loop.now().checked_add(huge) {
                ids.push(event_loop.run_at(when, |_| panic!("fired")));
                ids.push(remote.run_at(when, |_| panic!("fired")).unwrap());
                ids.push(event_loop.run_after(ms(1), |_| panic!("fired")));
                assert!(event_loop.reschedule(*ids.last().unwrap(), when));
            }
        }
        event_loop.run_for(ms(5));
        event_loop.turn(Some(ms(2))).unwrap();
        assert!(!event_loop.dump().to_string().is_empty());
        assert!(ids.into_iter().all(|id| event_loop.cancel(id)));
        event_loop.assert_clean();
    }
}

#[test]
fn huge_settings_and_turn_timeouts_do_not_overflow() {
    for huge in get_huge_durations() {
        for busy_poll in [Duration::ZERO, huge] {
            let builder = EventLoop::builder().busy_poll(busy_poll).stall_threshold(huge);
            let event_loop = TestLoop::new(builder);
            let fired = leak_cell(false);
            event_loop.run_after(ms(1), move |_| fired.set(true));
            while !fired.get() {
                event_loop.turn(Some(huge)).unwrap();
            }
        }
        let event_loop = create_virtual_loop();
        event_loop.run_after(Duration::MAX, |_| panic!("fired"));
        event_loop.advance(huge);
        event_loop.advance(huge);
        event_loop.run_iterations(2);
    }
}

#[test]
fn zero_delay_and_past_deadline_fire_in_the_next_iteration() {
    for create_loop in [create_real_loop, create_virtual_loop] {
        let event_loop = create_loop();
        let log = Log::new();
        event_loop.run_after(Duration::ZERO, move |_| log.push("zero"));
        event_loop.run_at(event_loop.now() - ms(500), move |_| log.push("past"));
        assert_eq!(log.len(), 0);
        event_loop.turn(None).unwrap();
        let mut fired = log.take();
        fired.sort();
        assert_eq!(fired, ["past", "zero"]);
    }
}

#[test]
fn due_timer_armed_by_a_timer_waits_for_the_next_iteration() {
    fn rearm_timer(event_loop: &EventLoop, when: Instant, count: &'static std::cell::Cell<u32>) {
        increment(count);
        event_loop.run_at(when, move |event_loop| rearm_timer(event_loop, when, count));
    }
    let event_loop = create_virtual_loop();
    let count = leak_cell(0);
    rearm_timer(&event_loop, event_loop.now() - ms(1), count);
    event_loop.run_iterations(5);
    assert_eq!(count.get(), 6);
}

#[test]
fn zero_delay_timer_that_rearms_itself_does_not_starve_a_pipe() {
    fn rearm_timer(event_loop: &EventLoop) {
        event_loop.run_after(Duration::ZERO, rearm_timer);
    }
    for create_loop in [create_real_loop, create_virtual_loop] {
        let event_loop = create_loop();
        rearm_timer(&event_loop);
        let (reader, mut writer) = std::io::pipe().unwrap();
        event_loop
            .watch(reader, Interest::READABLE, |event_loop, _| {
                event_loop.quit();
                Ok(())
            })
            .unwrap();
        event_loop.run_iterations(3);
        std::io::Write::write_all(&mut writer, b"x").unwrap();
        event_loop.run().unwrap();
    }
}

#[test]
fn equal_deadlines_fire_in_the_order_they_were_armed() {
    let event_loop = create_virtual_loop();
    let when = event_loop.now() + HOUR;
    let order = Log::new();
    // Each is armed closer to the deadline, so they start on different levels of the wheel.
    for n in 0..40 {
        event_loop.run_at(when, move |_| order.push(n));
        event_loop.advance((when - event_loop.now()) / 2);
        event_loop.run_iterations(1);
    }
    event_loop.run_for(HOUR);
    assert_eq!(order.take(), Vec::from_iter(0..40));
}

#[test]
fn real_timers_are_never_early_and_keep_their_order() {
    for busy_poll in [Duration::ZERO, Duration::from_micros(200)] {
        let event_loop = TestLoop::new(EventLoop::builder().busy_poll(busy_poll));
        let mut rng = Rng::new(1);
        let (start, fired) = (Instant::now(), Log::new());
        for _ in 0..500 {
            let when = start + Duration::from_nanos(rng.next_u64() % 20_000_000);
            event_loop.run_at(when, move |_| {
                assert!(Instant::now() >= when);
                fired.push(when);
            });
        }
        event_loop.run_until(|| fired.len() == 500);
        assert!(fired.take().is_sorted());
    }
}

#[test]
fn delay_counts_from_the_call_and_not_from_the_start_of_the_iteration() {
    let event_loop = create_real_loop();
    event_loop.queue_in_loop(|event_loop| {
        std::thread::sleep(ms(10));
        let armed = Instant::now();
        event_loop.run_after(ms(5), move |event_loop| {
            assert!(armed.elapsed() >= ms(5));
            event_loop.quit();
        });
    });
    event_loop.run().unwrap();
}

#[test]
fn random_operations_agree_with_a_sorted_model() {
    for seed in 0..20 {
        let event_loop = create_virtual_loop();
        let mut rng = Rng::new(seed);
        let fired = Log::new();
        // Keyed by deadline, then by the step that last armed the timer.
        let mut model: BTreeMap<(Instant, u32), (u32, TimerId)> = BTreeMap::new();
        for step in 0..1500 {
            let scale = rng.next_in(0..47);
            let duration = Duration::from_nanos(rng.next_u64() % (1 << scale));
            let when = event_loop.now() + duration;
            let target = model.keys().nth(rng.next_in(0..model.len() + 1)).copied();
            match (rng.next_in(0..8), target) {
                (0, Some(key)) => assert!(event_loop.cancel(model.remove(&key).unwrap().1)),
                (1, Some(key)) => {
                    let timer = model.remove(&key).unwrap();
                    assert!(event_loop.reschedule(timer.1, when));
                    model.insert((when, step), timer);
                }
                (2, _) => {
                    event_loop.advance(duration);
                    event_loop.run_iterations(1);
                    let later = model.split_off(&(when, u32::MAX));
                    let due: Vec<_> = model.values().map(|timer| timer.0).collect();
                    assert_eq!(fired.take(), due, "seed {seed}, step {step}");
                    model = later;
                }
                _ => {
                    model.insert(
                        (when, step),
                        (step, event_loop.run_at(when, move |_| fired.push(step))),
                    );
                }
            }
            assert_eq!(event_loop.stats().timers, model.len());
        }
    }
}

#[test]
fn reschedule_moves_a_timer_earlier_or_later() {
    let event_loop = create_virtual_loop();
    let start = event_loop.now();
    let log = Log::new();
    let [postponed, advanced] = [10, 500].map(|n| {
        event_loop.run_after(ms(n), move |event_loop| log.push((n, event_loop.now() - start)))
    });
    assert!(event_loop.reschedule(postponed, start + ms(300)));
    assert!(event_loop.reschedule(advanced, start + ms(20)));
    event_loop.run_for(HOUR);
    assert_eq!(log.take(), [(500, ms(20)), (10, ms(300))]);
}

#[test]
fn timer_postponed_in_its_own_batch_waits() {
    let event_loop = create_virtual_loop();
    let start = event_loop.now();
    let (log, second) = (Log::new(), leak_cell(None));
    event_loop.run_after(ms(5), move |event_loop| {
        assert!(event_loop.reschedule(second.get().unwrap(), start + ms(50)))
    });
    second.set(Some(
        event_loop.run_after(ms(5), move |event_loop| log.push(event_loop.now() - start)),
    ));
    event_loop.run_for(HOUR);
    assert_eq!(log.take(), [ms(50)]);
}

#[test]
fn periodic_timer_that_reschedules_itself_continues_from_the_new_deadline() {
    let event_loop = create_virtual_loop();
    let start = event_loop.now();
    let ticks = Log::new();
    event_loop.run_every(ms(10), move |event_loop, id| {
        ticks.push(event_loop.now() - start);
        if ticks.len() == 1 {
            assert!(event_loop.reschedule(id, start + ms(47)));
        }
    });
    event_loop.run_until(|| ticks.len() == 3);
    assert_eq!(ticks.take(), [ms(10), ms(47), ms(57)]);
}

#[test]
fn cancel_drops_the_callback_immediately() {
    let event_loop = create_virtual_loop();
    let token = Rc::new(());
    let held = token.clone();
    assert!(event_loop.cancel(event_loop.run_after(HOUR, move |_| drop(held))));
    assert_eq!(Rc::strong_count(&token), 1);
    event_loop.assert_clean();
}

#[test]
fn stale_and_foreign_timer_ids_do_nothing() {
    let foreign = create_virtual_loop().run_after(HOUR, |_| {});
    let event_loop = create_virtual_loop();
    let fired = event_loop.run_after(ms(1), |_| {});
    assert!(!event_loop.cancel(foreign));
    event_loop.turn(None).unwrap();
    let cancelled = event_loop.run_after(ms(1), |_| {});
    assert!(event_loop.cancel(cancelled));
    let (start, log) = (event_loop.now(), Log::new());
    event_loop.run_after(ms(7), move |event_loop| log.push(event_loop.now() - start));
    for id in [foreign, fired, cancelled] {
        assert!(!event_loop.reschedule(id, start + HOUR) && !event_loop.cancel(id));
        event_loop.name_timer(id, "stale");
    }
    assert_eq!(event_loop.dump().timers[0].name, None);
    event_loop.run_for(HOUR);
    assert_eq!(log.take(), [ms(7)]);
}

#[test]
fn zero_period_panics_at_the_callers_line() {
    let event_loop = create_virtual_loop();
    let (remote, zero) = (event_loop.remote(), Duration::ZERO);
    assert_panics_here("period", || event_loop.run_every(zero, |_, _| {}));
    assert_panics_here("period", || remote.run_every(zero, |_, _| {}));
    assert_panics_here("period", || handbell::time::interval(zero));
    assert_panics_here("period", || handbell::time::interval_at(event_loop.now(), zero));
    event_loop.assert_clean();
}

#[test]
fn another_thread_reschedules_local_and_remote_timers() {
    let event_loop = create_virtual_loop();
    let (start, remote, fired) = (event_loop.now(), event_loop.remote(), Log::new());
    let local = event_loop.run_after(HOUR, move |event_loop| fired.push(event_loop.now() - start));
    let other = std::thread::spawn(move || {
        remote.reschedule(local, start + ms(5))?;
        remote.reschedule(remote.run_after(ms(1), |event_loop| event_loop.quit())?, start + ms(9))
    });
    other.join().unwrap().unwrap();
    event_loop.run().unwrap();
    assert_eq!((fired.take_single(), event_loop.now() - start), (ms(5), ms(9)));
}
