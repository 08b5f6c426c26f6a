//! The tests of `doctor`.

use crate::command::{Outcome, number, pinframe, ran_on_gpu};

#[test]
fn it_reports_the_settings_and_measures_the_ceilings() {
    let report = pinframe().args(["doctor", "--threads", "3"]).json();
    assert_eq!(report["threads"], 3);
    let sizes = ["pinned_budget", "host_budget", "memory_limit", "host_memory"];
    assert!(sizes.map(|key| number(&report[key])).is_sorted(), "{report}");
    assert!(number(&report["upload_ceiling_gb_per_s"]) > 0.0);
    assert!(number(&report["download_ceiling_gb_per_s"]) > 0.0);

    let on_gpu = ran_on_gpu(&report);
    for key in ["driver_version", "cuda_version", "pci_bus_id", "link"] {
        assert_eq!(report[key].is_null(), !on_gpu, "{key} in {report}");
    }
}

#[test]
fn without_a_gpu_it_says_why_and_what_to_do() {
    let text = pinframe().arg("doctor").without_gpus().text();
    let (findings, advice) = text.split_once("What to change:").expect("advice");
    for words in ["no GPU could be used", "no GPU's", "huge pages", "memlock", "cgroup", "budgets"]
    {
        assert!(findings.contains(words), "{words:?} is not in {text}");
    }
    assert!(advice.contains("GPU"), "{advice}");
}

#[test]
#[cfg(target_os = "linux")]
fn a_broken_driver_is_a_finding_here_and_a_failure_elsewhere() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("libcuda.so.1"), "cut short").unwrap();
    let run = |arguments: &[&str]| {
        let mut command = pinframe();
        command.args(arguments).env_remove("PINFRAME_DEVICE").env("LD_LIBRARY_PATH", folder.path());
        command
    };
    let report = run(&["doctor"]).json();
    assert!(report["driver_error"].as_str().unwrap().contains("libcuda.so.1"), "{report}");
    assert!(report["fallback_reason"].is_null(), "{report}");
    assert!(report["advice"][0].as_str().unwrap().contains("installed but"), "{report}");
    for arguments in [&["doctor", "--device", "cuda:0"], &["bench", "export", "--scale=0.001"]] {
        assert!(run(arguments).exits_with(1).1.contains("no usable NVIDIA driver"));
    }
}
