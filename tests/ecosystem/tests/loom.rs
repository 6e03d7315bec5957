//! Runs `.ci/loom`, so that `cargo test --workspace` includes the loom models.

use std::process::Command;

use crate::common::remove_cargo_variables;

#[test]
fn loom_models_pass() {
    let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../../.ci/loom"));
    // No watchdog: the script builds the library, and loom detects deadlocks itself.
    let output = remove_cargo_variables(&mut command).output().unwrap();
    let stdout = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success(), "{stdout}{}", String::from_utf8_lossy(&output.stderr));
    assert!(stdout.contains("loom_tests::"), "no loom model ran:\n{stdout}");
}
