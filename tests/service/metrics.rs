//! /metrics says what `Statistics` does. The recorder is global, so each test has its own process.

use std::collections::HashMap;

use metrics_exporter_prometheus::PrometheusBuilder;
use pinframe::testing::{Call, Fault, Strict};
use pinframe::{Device, DeviceBuilder, Statistics};

use crate::support::client::Client;
use crate::support::rig::standard;
use crate::support::server::{Server, patient};
use crate::support::{KIB, MIB, eventually, ipc, rerun};

fn with_recorder(builder: DeviceBuilder, test: impl FnOnce(Client, &Device, &Strict)) {
    let metrics = PrometheusBuilder::new().install_recorder().unwrap();
    let strict = Strict::new();
    let device = builder.strict(&strict).build().unwrap();
    let server = Server::start_with(&device, patient(), metrics, 1);
    test(server.client, &device, &strict);
    server.stop();
}

/// Values by `name label=value ...`, without the prefix and the device, and with sorted labels.
fn scrape(client: Client, device: &Device) -> HashMap<String, f64> {
    let own_label = format!("device={}", device.info().selector());
    let text = client.ask("GET", "/metrics").assert(200).text().replace('"', "");
    let samples = text.lines().filter_map(|line| line.strip_prefix("pinframe_")).map(|line| {
        let (name, rest) = line.split_once('{').unwrap();
        let (labels, value) = rest.split_once("} ").unwrap();
        let (own, mut labels): (Vec<_>, Vec<_>) = labels.split(',').partition(|l| *l == own_label);
        assert_eq!(own.len(), 1, "{line} does not name its device");
        labels.sort_unstable();
        labels.insert(0, name);
        (labels.join(" "), value.parse().unwrap())
    });
    samples.collect()
}

fn expected(statistics: &Statistics) -> Vec<(String, f64)> {
    let mut values = vec![
        ("pin_fallbacks_total".into(), statistics.pin_fallbacks as f64),
        ("waiting_for_memory".into(), statistics.waiting_for_memory as f64),
        ("healthy".into(), f64::from(statistics.is_healthy)),
    ];
    for (direction, traffic) in [("upload", statistics.uploads), ("download", statistics.downloads)]
    {
        let series = [
            ("transfers_total", " outcome=ok", traffic.transfers as f64),
            ("transfers_total", " outcome=failed", traffic.failures as f64),
            ("transfers_total", " outcome=cancelled", traffic.cancellations as f64),
            ("transfer_bytes_total", " path=direct", traffic.direct_bytes as f64),
            ("transfer_bytes_total", " path=staged", traffic.staged_bytes as f64),
            ("transfer_seconds_count", "", traffic.transfers as f64),
            ("transfers_in_flight", "", traffic.in_flight as f64),
            ("queued_bytes", "", traffic.queued_bytes as f64),
        ];
        values.extend(
            series
                .map(|(name, more, value)| (format!("{name} direction={direction}{more}"), value)),
        );
    }
    let Statistics { device, pinned, host, .. } = statistics;
    for (memory, usage) in [("device", device), ("pinned", pinned), ("host", host)] {
        for (state, bytes) in
            [("used", usage.used), ("cached", usage.cached), ("budget", usage.budget)]
        {
            values.push((format!("memory_bytes memory={memory} state={state}"), bytes as f64));
        }
    }
    values
}

/// The two are read at different times, and the reaper may work in between.
#[track_caller]
fn agreed(client: Client, device: &Device) -> HashMap<String, f64> {
    let mut differences = Vec::new();
    for _ in 0..1000 {
        let found = scrape(client, device);
        differences = expected(&device.statistics());
        // A counter appears when it first counts.
        differences.retain(|(series, value)| found.get(series).unwrap_or(&0.0) != value);
        if differences.is_empty() {
            return found;
        }
        differences
            .iter_mut()
            .for_each(|(series, _)| *series += &format!(" is {:?}", found.get(series)));
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
    panic!("the metrics differ from the statistics: {differences:#?}");
}

#[test]
fn traffic_and_memory_match_the_statistics() {
    rerun::alone("metrics::traffic_and_memory_match_the_statistics", || {
        with_recorder(standard().pinned_budget(14 * MIB), |client, device, _| {
            assert_eq!(agreed(client, device)["healthy"], 1.0);
            // The largest does not fit the pinned budget.
            for bytes in [KIB, 2 * MIB, 16 * MIB] {
                client.put(&bytes.to_string(), &ipc::noise(1, bytes)).assert(201);
                client.get(&bytes.to_string()).assert(200);
            }
            let found = agreed(client, device);
            for direction in ["upload", "download"] {
                assert_eq!(
                    found[&format!("transfers_total direction={direction} outcome=ok")],
                    3.0
                );
                assert!(found[&format!("transfer_seconds_sum direction={direction}")] > 0.0);
            }
            let sent = found["transfer_bytes_total direction=upload path=staged"] as usize;
            assert!((18 * MIB..19 * MIB).contains(&sent), "{sent}");
            assert!(found["transfer_bytes_total direction=download path=direct"] > 0.0);
            assert!(found["pin_fallbacks_total"] >= 1.0);
            assert!(found["memory_bytes memory=device state=used"] as usize >= 18 * MIB);
            // Other processes change a GPU's free memory.
            let free = found["free_device_memory_bytes"] as usize;
            assert!((1..=device.info().total_memory() - 18 * MIB).contains(&free), "{free}");
        });
    });
}

#[test]
fn waits_cancellations_and_failures_match_the_statistics() {
    rerun::alone("metrics::waits_cancellations_and_failures_match_the_statistics", || {
        with_recorder(standard().device_budget(4 * MIB), |client, device, strict| {
            let body = ipc::noise(1, 3 * MIB);
            client.put("a", &body).assert(201);
            let waiter = client.send_put("b", &body).unwrap();
            eventually("it waits", || device.statistics().waiting_for_memory == 1);
            assert_eq!(agreed(client, device)["waiting_for_memory"], 1.0);

            drop(waiter);
            eventually("it is cancelled", || device.statistics().uploads.cancellations == 1);
            let found = agreed(client, device);
            assert_eq!(found["transfers_total direction=upload outcome=cancelled"], 1.0);

            strict.fail_every(Call::CopyToHost, Fault::Fatal);
            client.get("a").assert(500);
            let found = agreed(client, device);
            assert_eq!(found["transfers_total direction=download outcome=failed"], 1.0);
            assert_eq!(found["healthy"], 0.0);
        });
    });
}
