//! Tests that need a process of their own, for a global recorder, a tool or a signal.

use std::env;
use std::process::Command;

const MARK: &str = "PINFRAME_TEST_RERUN";

pub(crate) fn is_rerun() -> bool {
    env::var_os(MARK).is_some()
}

/// This binary again, for one test, in which [`is_rerun`] holds.
pub(crate) fn command(test: &str) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args([test, "--exact", "--nocapture"]).env(MARK, "1");
    command
}

#[track_caller]
pub(crate) fn assert_passes(command: &mut Command) {
    let output = command.output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && text.contains(" 1 passed"), "{text}");
}

/// Runs `body` in a process where only the test of this name runs.
#[track_caller]
pub(crate) fn alone(test: &str, body: impl FnOnce()) {
    if is_rerun() { body() } else { assert_passes(&mut command(test)) }
}
