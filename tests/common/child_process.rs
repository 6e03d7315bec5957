//! Runs programs, such as the examples, as child processes of a test.

use std::io::{BufRead, BufReader, Lines};
use std::net::SocketAddr;
use std::process::{Child, ChildStdout, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};

use super::{Watchdog, start_watchdog};

/// Runs `command` under a watchdog, asserts that it succeeds, and returns its standard output.
pub fn read_stdout(command: &mut Command) -> String {
    let _watchdog = start_watchdog();
    let output = command.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// A child process with piped stdin and stdout. It is killed on drop.
pub struct ChildProcess {
    pub child: Child,
    pub lines: Lines<BufReader<ChildStdout>>,
    _watchdog: Watchdog,
}

impl ChildProcess {
    pub fn spawn(command: &mut Command) -> Self {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut child = command.spawn().unwrap();
        let lines = BufReader::new(child.stdout.take().unwrap()).lines();
        Self { child, lines, _watchdog: start_watchdog() }
    }

    /// Spawns a program that prints `listening on ADDRESS`, and also returns that address.
    pub fn spawn_server(command: &mut Command) -> (Self, SocketAddr) {
        let mut server = Self::spawn(command);
        let addr = server.read_listen_addr();
        (server, addr)
    }

    pub fn read_line(&mut self) -> String {
        self.lines.next().unwrap().unwrap()
    }

    /// Skips to the next line that starts with `prefix`, and returns the remainder of that line.
    pub fn read_after_prefix(&mut self, prefix: &str) -> String {
        let strip_prefix = |line: String| line.strip_prefix(prefix).map(String::from);
        let suffix = self.lines.by_ref().map(Result::unwrap).find_map(strip_prefix);
        suffix.unwrap_or_else(|| panic!("stdout has no line that starts with {prefix:?}"))
    }

    pub fn read_listen_addr(&mut self) -> SocketAddr {
        self.read_after_prefix("listening on ").parse().unwrap()
    }

    /// Sends `SIGTERM`.
    pub fn terminate(&self) {
        kill_process(Pid::from_child(&self.child), Signal::TERM).unwrap();
    }
}

impl Drop for ChildProcess {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
