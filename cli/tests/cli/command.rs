//! Starts the command and checks how it ends.

use std::env;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

pub(crate) fn pinframe() -> Command {
    Command::new(env::var_os("PINFRAME_BIN").unwrap_or(env!("CARGO_BIN_EXE_pinframe").into()))
}

pub(crate) fn roundtrip(file: impl AsRef<OsStr>) -> Command {
    let mut command = pinframe();
    command.arg("roundtrip").arg(file);
    command
}

pub(crate) fn repository() -> PathBuf {
    let beside_manifest = || Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    env::var_os("PINFRAME_ROOT").map_or_else(beside_manifest, PathBuf::from)
}

/// Returns whether a report is a GPU's, which it must be if the tests were given one.
#[track_caller]
pub(crate) fn ran_on_gpu(report: &Value) -> bool {
    let device = report["device"].as_str().unwrap();
    if let Ok(asked) = env::var("PINFRAME_DEVICE") {
        assert!(asked == "auto" || device.starts_with(&asked), "ran on {device}");
    }
    assert!(device.parse::<pinframe::DeviceSelector>().is_ok(), "--device refuses {device}");
    assert!(report["device_name"].as_str().is_some_and(|name| !name.is_empty()));
    assert_eq!(report["gpu"], device.starts_with("cuda"));
    report["gpu"] == true
}

#[track_caller]
pub(crate) fn assert_close(found: &Value, expected: f64) {
    let ratio = number(found) / expected;
    assert!((ratio - 1.0).abs() < 1e-9, "{found} is not {expected}");
}

#[track_caller]
pub(crate) fn number(value: &Value) -> f64 {
    value.as_f64().expect("the field should be a number")
}

pub(crate) trait Outcome {
    /// Returns the standard output and standard error of a run that must exit with `code`.
    fn exits_with(&mut self, code: i32) -> (String, String);

    /// Hides every GPU and leaves the choice of device to the command.
    fn without_gpus(&mut self) -> &mut Self;

    /// Runs with `--json`, and returns one object for each line.
    fn json_lines(&mut self) -> Vec<Value>;

    #[track_caller]
    fn text(&mut self) -> String {
        self.exits_with(0).0
    }

    #[track_caller]
    fn json(&mut self) -> Value {
        let [object] = self.json_lines().try_into().expect("one line");
        object
    }

    /// Asserts that the run exits with 1, and prints only one line that names `file` and `cause`.
    #[track_caller]
    fn fails_on(&mut self, file: &Path, cause: &str) {
        let (stdout, stderr) = self.exits_with(1);
        assert_eq!((stdout.as_str(), stderr.lines().count()), ("", 1), "{stderr}");
        let reason = stderr.strip_prefix(&format!("pinframe: {}: ", file.display()));
        assert!(reason.is_some_and(|reason| reason.contains(cause)), "{stderr}");
    }
}

impl Outcome for Command {
    #[track_caller]
    fn exits_with(&mut self, code: i32) -> (String, String) {
        let output = self.output().expect("the command should start");
        let stderr = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(code), "{self:?}: {stderr}");
        assert!(!stderr.contains("panicked"), "{stderr}");
        (String::from_utf8(output.stdout).unwrap(), stderr)
    }

    fn without_gpus(&mut self) -> &mut Self {
        self.env_remove("PINFRAME_DEVICE").env("CUDA_VISIBLE_DEVICES", "-1")
    }

    #[track_caller]
    fn json_lines(&mut self) -> Vec<Value> {
        let text = self.arg("--json").text();
        text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}
