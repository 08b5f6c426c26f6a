//! `doctor`.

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
