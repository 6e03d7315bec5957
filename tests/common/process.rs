//! Isolates a test in a subprocess, and counts the fds and threads of a process.

use std::process::{Command, Output, Stdio};
use std::{env, fs, thread};

const CHILD_VARIABLE: &str = "HANDBELL_TEST_CHILD";

/// Runs `body` in a subprocess under a watchdog, and asserts that it succeeds.
///
/// The subprocess reruns the calling test, so this call must be the whole test.
pub fn run_in_subprocess(body: impl FnOnce()) {
    if let Some(output) = capture_subprocess_output(body) {
        let stdout = String::from_utf8_lossy(&output.stdout);
        assert!(
            output.status.success() && stdout.contains("running 1 test"),
            "the subprocess exited with {}\n{stdout}{}",
            output.status,
            String::from_utf8_lossy(&output.stderr),
        );
    }
}

/// Like [`run_in_subprocess`], but returns the output unchecked, or `None` in the subprocess.
pub fn capture_subprocess_output(body: impl FnOnce()) -> Option<Output> {
    if env::var_os(CHILD_VARIABLE).is_some() {
        let _watchdog = super::start_watchdog();
        body();
        return None;
    }
    // The harness names each test's thread after the test.
    let thread = thread::current();
    let test_name = thread.name().expect("must be called on the test's main thread");
    let output = Command::new(env::current_exe().expect("failed to locate the test binary"))
        .args([test_name, "--exact", "--nocapture", "--include-ignored"])
        .env(CHILD_VARIABLE, "1")
        .stdin(Stdio::null())
        .output();
    Some(output.expect("failed to run the test binary"))
}

/// Counts the open fds of this process. Only meaningful inside [`run_in_subprocess`].
pub fn count_open_fds() -> usize {
    // Exclude the fd of the directory iterator.
    fs::read_dir("/dev/fd").expect("failed to read /dev/fd").count() - 1
}

/// Counts the threads of this process. Only meaningful inside [`run_in_subprocess`], on Linux.
pub fn count_threads() -> usize {
    fs::read_dir("/proc/self/task").expect("failed to read /proc/self/task").count()
}
