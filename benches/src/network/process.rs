//! A handle to a server process.

use std::{
    env, fs,
    io::{BufRead, BufReader},
    net::{SocketAddr, TcpListener, TcpStream},
    os::unix::process::CommandExt,
    process::{Child, Command, Stdio},
    thread::sleep,
    time::Duration,
};

use rustix::process::{Signal, set_parent_process_death_signal};

use super::LOOPBACK;
use crate::measure::{Affinity, read_clock};

const IS_SERVER: &str = "HANDBELL_BENCH_SERVER";

pub struct Server {
    child: Child,
    pub address: String,
}

impl Server {
    /// Re-executes the current sample in a child process, where this call runs `serve` instead and
    /// never returns.
    pub fn start(serve: impl FnOnce()) -> Self {
        Self::start_with_affinity(Affinity::EventLoop, serve)
    }

    pub fn start_with_affinity(affinity: Affinity, serve: impl FnOnce()) -> Self {
        if env::var_os(IS_SERVER).is_some() {
            // For `perf report --comm server`.
            rustix::thread::set_name(c"server").unwrap();
            serve();
            unreachable!("the server stopped");
        }
        let mut command = Command::new(env::current_exe().unwrap());
        command.args(env::args_os().skip(1)).env(IS_SERVER, "1").stdout(Stdio::piped());
        let mut child = spawn_with_affinity(affinity, command);
        let address = BufReader::new(child.stdout.take().unwrap()).lines().next();
        Self { child, address: address.expect("the server did not start").unwrap() }
    }

    /// Starts an external server on the address passed to `command`, and waits until it accepts.
    pub fn start_program(command: impl FnOnce(SocketAddr) -> Command) -> Self {
        let address = TcpListener::bind(LOOPBACK).unwrap().local_addr().unwrap();
        let mut command = command(address);
        command.stdout(Stdio::null());
        let mut server = Self {
            child: spawn_with_affinity(Affinity::EventLoop, command),
            address: address.to_string(),
        };
        loop {
            sleep(Duration::from_millis(2));
            assert!(server.child.try_wait().unwrap().is_none(), "the server did not start");
            if TcpStream::connect(address).is_ok() {
                return server;
            }
        }
    }

    /// Returns the user and system time of all threads of the server.
    pub fn read_cpu_time(&self) -> Duration {
        // The kernel updates another process's CPU clock when that process sleeps, or on a tick.
        sleep(Duration::from_micros(500));
        let mut clock = 0;
        // SAFETY: the call writes only to `clock`.
        assert_eq!(unsafe { libc::clock_getcpuclockid(self.child.id() as _, &mut clock) }, 0);
        read_clock(clock)
    }

    /// Returns the resident anonymous memory, which excludes code.
    pub fn read_resident_bytes(&self) -> f64 {
        let rollup = fs::read_to_string(format!("/proc/{}/smaps_rollup", self.child.id())).unwrap();
        let line = rollup.lines().find_map(|line| line.strip_prefix("Anonymous:")).unwrap();
        line.trim_end_matches("kB").trim().parse::<f64>().unwrap() * 1024.0
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }
}

/// Also pins the calling thread to the load generator's CPUs.
fn spawn_with_affinity(affinity: Affinity, mut command: Command) -> Child {
    // A failed sample exits without running destructors, so the kernel must stop the server.
    // SAFETY: the closure makes one system call and allocates nothing.
    unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
    affinity.pin_current_thread();
    let child = command.spawn().unwrap();
    Affinity::LoadGenerator.pin_current_thread();
    child
}

pub fn require_program(program: &str) -> Result<(), String> {
    Command::new(program)
        .arg("--version")
        .output()
        .map(drop)
        .map_err(|_| format!("`{program}` is not installed"))
}
