//! Counts a thread's system calls.
//!
//! A seccomp filter on that thread reports each call to a supervisor thread, which records its
//! number and resumes it.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicI32, Ordering::SeqCst};
use std::sync::{Mutex, Once};
use std::{io, mem, thread};

/// Fixed-size, so that neither thread allocates while the other may be suspended inside `malloc`.
static COUNTS: Mutex<[usize; 512]> = Mutex::new([0; 512]);

fn start_counting() {
    static LISTENER: AtomicI32 = AtomicI32::new(-1);
    thread::spawn(|| {
        while LISTENER.load(SeqCst) < 0 {
            thread::yield_now();
        }
        loop {
            // SAFETY: zeroes are valid for both structs, and each ioctl receives the struct that it expects.
            unsafe {
                let (mut call, mut response): (libc::seccomp_notif, libc::seccomp_notif_resp) =
                    mem::zeroed();
                if libc::ioctl(LISTENER.load(SeqCst), libc::SECCOMP_IOCTL_NOTIF_RECV, &mut call)
                    != 0
                {
                    // A signal interrupted this thread, or the call that it was about to receive.
                    match io::Error::last_os_error().raw_os_error() {
                        Some(libc::EINTR | libc::ENOENT) => continue,
                        _ => return,
                    }
                }
                (response.id, response.flags) =
                    (call.id, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32);
                // The response fails if a signal has interrupted the call, which is then reported
                // again. The lock keeps the resumed thread from reading the count too early.
                let (listener, mut counts) = (LISTENER.load(SeqCst), COUNTS.lock().unwrap());
                if libc::ioctl(listener, libc::SECCOMP_IOCTL_NOTIF_SEND, &mut response) == 0 {
                    counts[call.data.nr as usize] += 1;
                }
            }
        }
    });
    let op = |code: u32, jt, k| libc::sock_filter { code: code as u16, jt, jf: 0, k };
    let allow_call = |call: libc::c_long, jt| op(libc::BPF_JMP | libc::BPF_JEQ, jt, call as u32);
    // Not counted: `clock_gettime`, a system call only without the vDSO, and `futex`, which the
    // lock on `COUNTS` needs.
    let mut filter = [
        op(libc::BPF_LD | libc::BPF_ABS, 0, 0),
        allow_call(libc::SYS_clock_gettime, 2),
        allow_call(libc::SYS_futex, 1),
        op(libc::BPF_RET, 0, libc::SECCOMP_RET_USER_NOTIF),
        op(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    // SAFETY: the program outlives the call, and affects only this thread of the subprocess.
    let listener = unsafe {
        libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
        libc::syscall(
            libc::SYS_seccomp,
            libc::SECCOMP_SET_MODE_FILTER,
            libc::SECCOMP_FILTER_FLAG_NEW_LISTENER,
            &program,
        )
    };
    assert!(listener >= 0, "seccomp: {}", io::Error::last_os_error());
    LISTENER.store(listener as i32, SeqCst);
}

/// Counts the system calls that `f` makes, by name. Call it from one thread of a subprocess.
pub fn count_system_calls(f: impl FnOnce()) -> BTreeMap<String, usize> {
    static STARTED: Once = Once::new();
    STARTED.call_once(start_counting);
    COUNTS.lock().unwrap().fill(0);
    f();
    let counts = *COUNTS.lock().unwrap();
    let mut calls = BTreeMap::new();
    for (number, count) in counts.into_iter().enumerate().filter(|&(_, count)| count > 0) {
        let name = match number as libc::c_long {
            libc::SYS_recvfrom | libc::SYS_recvmsg => "recv",
            libc::SYS_sendto | libc::SYS_sendmsg => "send",
            #[cfg(target_arch = "x86_64")]
            libc::SYS_epoll_wait => "poll",
            libc::SYS_epoll_pwait => "poll",
            libc::SYS_epoll_ctl => "epoll_ctl",
            libc::SYS_fcntl => "fcntl",
            libc::SYS_timerfd_create => "timerfd_create",
            libc::SYS_timerfd_settime => "timerfd_settime",
            other => &format!("call {other}"),
        };
        *calls.entry(name.into()).or_default() += count;
    }
    calls
}
