//! Runs the examples of the core as programs.

use std::io::{self, Write};
use std::os::fd::AsFd;
use std::process::Stdio;

use crate::common::{build_example, read_stdout};
use crate::support::*;

#[test]
fn bell_runs_a_task_a_timer_and_a_callback_and_exits() {
    let stdout = read_stdout(&mut build_example("bell"));
    assert_eq!(stdout.matches("received ping\n").count(), 3, "{stdout}");
    assert!(stdout.contains("tick"), "{stdout}");
}

#[test]
fn timers_prints_the_expected_output() {
    let stdout = read_stdout(build_example("timers").arg("--virtual"));
    let lines = stdout.lines().map(|line| Vec::from_iter(line.split_whitespace()).join(" "));
    assert_eq!(
        Vec::from_iter(lines).join(", "),
        "0.000 main, 1.000 once1, 1.500 once1.5, 2.000 every2, 2.500 once2.5, 3.000 every3, \
         3.500 once3.5, 4.000 every2, 4.200 cancel once4.5: true, 4.800 cancel once4.5: false, \
         6.000 every3, 6.000 every2, 8.000 every2, 9.000 every3, 9.001 cancel every3: true, \
         10.000 every2, 12.000 every2, 14.000 every2, 16.000 every2, 18.000 every2, \
         20.000 every2, 22.000 every2, 24.000 every2"
    );
}

/// Runs `line_count` on `stdin`. The file status flags are shared, as they are with a shell.
fn assert_counts_3000_lines(stdin: impl AsFd, write_input: impl FnOnce(&[u8]) + Send) {
    let mut command = build_example("line_count");
    command.stdin(stdin.as_fd().try_clone_to_owned().unwrap());
    let stdout = std::thread::scope(|scope| {
        scope.spawn(|| write_input(&create_input()));
        read_stdout(&mut command)
    });
    assert_eq!(stdout, "3000\n");
    assert!(!is_nonblocking(stdin));
}

fn create_input() -> Vec<u8> {
    "a line that is long enough to overflow a pipe\n\n".repeat(1500).into()
}

#[test]
fn line_count_reads_a_file() {
    assert_counts_3000_lines(create_temp_file(&create_input()), |_| {});
}

#[test]
fn line_count_reads_a_pipe() {
    let (reader, mut writer) = io::pipe().unwrap();
    assert_counts_3000_lines(reader, move |text| writer.write_all(text).unwrap());
}

#[test]
fn line_count_reads_a_terminal() {
    use rustix::termios::{LocalModes, OptionalActions, tcgetattr, tcsetattr};
    let (mut master, tty) = open_pty();
    let mut settings = tcgetattr(&tty).unwrap();
    settings.local_modes.remove(LocalModes::ECHO);
    tcsetattr(&tty, OptionalActions::Now, &settings).unwrap();
    assert_counts_3000_lines(&tty, |text| {
        master.write_all(text).unwrap();
        // The program has read most of the input, so the fd is registered. Sample the flag before
        // the program exits, since a killed program could not restore it.
        let nonblocking = is_nonblocking(&tty);
        master.write_all(b"\x04").unwrap();
        assert!(!nonblocking);
    });
}

#[test]
fn line_count_reads_dev_null() {
    assert_eq!(read_stdout(build_example("line_count").stdin(Stdio::null())), "0\n");
}

#[test]
fn find_bugs_reports_the_location_of_both_bugs() {
    let source = include_str!("../../examples/find_bugs.rs");
    let find_location = |code: &str| {
        let line = source.lines().position(|line| line.contains(code)).unwrap() + 1;
        format!("find_bugs.rs:{line}")
    };
    let stdout = read_stdout(&mut build_example("find_bugs"));
    let has_line =
        |substrings: &[&str]| stdout.lines().any(|l| substrings.iter().all(|w| l.contains(w)));
    assert!(has_line(&["stall", &find_location("spawn(load_settings")]), "{stdout}");
    assert!(has_line(&["100", "keep-alive", &find_location("spawn(keep_alive")]), "{stdout}");
}
