//! The NVTX ranges, as a profiler sees them. It needs `cc`.

use std::collections::HashMap;
use std::process::{self, Command};
use std::{env, fs};

use arrow_array::BooleanArray;
use pinframe::WhenShort;

use crate::support::rig::standard;
use crate::support::samples::integers;
use crate::support::{FOR_EVER, MIB, eventually, rerun};

fn work() {
    let device = standard().device_budget(8 * MIB).build().unwrap();
    let column = integers(1, 3 * MIB);
    let resident = device.upload(&column).unwrap();
    let _second = device.upload_async(&column).wait().unwrap();
    device.download(&resident).unwrap();
    device.download_async(&resident).wait().unwrap();
    let mask = device.upload(&BooleanArray::from(vec![true, false])).unwrap();
    device.filter(&mask, &mask).unwrap();

    let waiter = device.when_short(WhenShort::WaitFor(FOR_EVER)).upload_async(&column);
    eventually("it waits", || device.statistics().waiting_for_memory == 1);
    drop(waiter);
    eventually("it is cancelled", || device.statistics().uploads.cancellations == 1);
}

#[test]
fn each_call_is_a_range_that_ends() {
    if rerun::is_rerun() {
        return work();
    }
    let folder = env::temp_dir().join(format!("pinframe-nvtx-{}", process::id()));
    fs::create_dir_all(&folder).unwrap();
    fs::write(folder.join("tool.c"), include_str!("nvtx_tool.c")).unwrap();
    let arguments = ["-shared", "-fPIC", "-o", "tool.so", "tool.c"];
    let compiled = Command::new("cc").args(arguments).current_dir(&folder).status();
    assert!(compiled.expect("a C compiler called cc").success());
    let mut command = rerun::command("nvtx::each_call_is_a_range_that_ends");
    let output = command.env("NVTX_INJECTION64_PATH", folder.join("tool.so")).output().unwrap();
    fs::remove_dir_all(folder).unwrap();
    let log = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{log}");

    let (mut open, mut ended) = (HashMap::new(), HashMap::<_, usize>::new());
    for line in log.lines() {
        if let Some(range) = line.strip_prefix("nvtx begin ") {
            open.extend(range.split_once(' '));
        } else if let Some(id) = line.strip_prefix("nvtx end ") {
            let name = open.remove(id).unwrap_or_else(|| panic!("{id} is not open in\n{log}"));
            *ended.entry(name).or_default() += 1;
        }
    }
    assert!(open.is_empty(), "{open:?} never end in\n{log}");
    for (name, count) in [("upload", 4), ("download", 2), ("filter", 1), ("wait_for_memory", 1)] {
        assert_eq!(ended.get(&*format!("pinframe {name}")), Some(&count), "{name} in\n{log}");
    }
    assert!(ended.contains_key("pinframe pin"), "{log}");
}
