//! The loop in a process that handles or blocks signals.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::thread;
use std::time::Instant;

use crate::common::run_in_subprocess;
use crate::support::*;

#[test]
fn handled_signals_neither_fail_nor_move_a_sleep() {
    static HANDLED: AtomicU32 = AtomicU32::new(0);
    extern "C" fn count(_: i32) {
        HANDLED.fetch_add(1, SeqCst);
    }
    run_in_subprocess(|| {
        // SAFETY: the handler only touches an atomic.
        let target = unsafe {
            libc::signal(libc::SIGUSR1, count as *const () as usize);
            libc::pthread_self() as usize
        };
        let (event_loop, done) = (create_real_loop(), AtomicBool::new(false));
        thread::scope(|scope| {
            let _stop = run_on_drop(|| done.store(true, SeqCst));
            scope.spawn(|| {
                while !done.load(SeqCst) {
                    // SAFETY: the target thread outlives the scope.
                    unsafe { libc::pthread_kill(target as libc::pthread_t, libc::SIGUSR1) };
                    thread::sleep(ms(1));
                }
            });
            // A wait that restarted its timeout after each signal would never end.
            while HANDLED.load(SeqCst) < 20 {
                let start = Instant::now();
                event_loop.block_on(handbell::time::sleep(ms(50)));
                assert!(start.elapsed() >= ms(50));
            }
        });
    });
}

#[test]
#[cfg(target_os = "linux")]
fn signalfd_triggers_a_callback() {
    use std::os::fd::{FromRawFd, OwnedFd};
    run_in_subprocess(|| {
        // SAFETY: the set is initialised before use, and the new fd has no other owner.
        let fd = unsafe {
            let mut set = std::mem::zeroed();
            libc::sigemptyset(&mut set);
            libc::sigaddset(&mut set, libc::SIGUSR2);
            libc::pthread_sigmask(libc::SIG_BLOCK, &set, std::ptr::null_mut());
            OwnedFd::from_raw_fd(libc::signalfd(-1, &set, libc::SFD_CLOEXEC))
        };
        let event_loop = create_real_loop();
        let signals = Log::new();
        event_loop
            .watch(fd, handbell::Interest::READABLE, move |_, fd| {
                let mut info = [0; 128];
                fd.try_read(&mut info)?;
                signals.push(i32::from_ne_bytes(*info.first_chunk().unwrap()));
                Ok(())
            })
            .unwrap();
        // SAFETY: the signal goes to this thread, which has blocked it.
        event_loop.run_after(ms(1), |_| _ = unsafe { libc::raise(libc::SIGUSR2) });
        event_loop.run_until(|| signals.len() > 0);
        assert_eq!(signals.take_single(), libc::SIGUSR2);
    });
}

#[test]
fn try_write_to_a_closed_socket_raises_no_sigpipe() {
    run_in_subprocess(|| {
        // SAFETY: the default action needs no handler.
        unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
        let _event_loop = create_real_loop();
        let socket = handbell::Channel::new(create_socket_pair().0).unwrap();
        assert_eq!(socket.try_write(b"x").unwrap_err().kind(), std::io::ErrorKind::BrokenPipe);
    });
}
