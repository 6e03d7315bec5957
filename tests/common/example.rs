//! Builds the package's examples, which `cargo test --test NAME` does not.

use std::collections::BTreeMap;
use std::env;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Mutex, PoisonError};

/// Builds the example `name` of the package under test, and returns a command that runs it.
///
/// Call it before starting a watchdog: the build can outlast the timeout.
pub fn build_example(name: &str) -> Command {
    static PATHS: Mutex<BTreeMap<String, PathBuf>> = Mutex::new(BTreeMap::new());
    let mut paths = PATHS.lock().unwrap_or_else(PoisonError::into_inner);
    Command::new(paths.entry(name.to_owned()).or_insert_with(|| run_cargo_build(name)))
}

/// Removes the variables that cargo sets for a test. In a nested build they would rerun the build
/// scripts that depend on them.
pub fn remove_cargo_variables(command: &mut Command) -> &mut Command {
    for (key, _) in env::vars_os() {
        let name = key.to_string_lossy();
        if name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_") {
            command.env_remove(&key);
        }
    }
    command
}

fn run_cargo_build(name: &str) -> PathBuf {
    let mut cargo = Command::new(env!("CARGO"));
    remove_cargo_variables(&mut cargo).current_dir(env!("CARGO_MANIFEST_DIR"));
    cargo.args(["build", "--message-format=json-render-diagnostics", "--example", name]);
    // Set by `.ci/std-source` for a toolchain that is older than `rust-version`.
    cargo.args(env::var("HANDBELL_TEST_CARGO_FLAGS").unwrap_or_default().split_whitespace());
    // Match the features of the test binary, so that the library is not rebuilt.
    #[allow(unexpected_cfgs, reason = "only the root package has the feature")]
    if cfg!(feature = "hyper") {
        cargo.arg("--all-features");
    }
    if !cfg!(debug_assertions) {
        cargo.arg("--release");
    }
    let output = cargo.output().expect("failed to run cargo");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let messages = String::from_utf8(output.stdout).expect("cargo's output is not UTF-8");
    let (_, suffix) =
        messages.rsplit_once(r#""executable":""#).expect("cargo reported no executable");
    suffix.split_once('"').expect("the executable path is not quoted").0.into()
}
