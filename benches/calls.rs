//! Warm uploads, downloads and reshapes of each workload, for comparing one commit with another.
//!
//! `cargo bench -p pinframe-benches -- tall/download` runs one. `PINFRAME_DEVICE` picks the device
//! and `PINFRAME_BENCH_SCALE` shrinks the workloads; by default they are as large as fits.

use std::cell::LazyCell;
use std::env;
use std::time::Duration;

use criterion::{BatchSize, Bencher, Criterion, SamplingMode, criterion_group, criterion_main};
use pinframe::Device;
use pinframe_benches::{Reshaping, Workload, cases, fitting_scale};

const WORKLOADS: [(&str, Workload); 6] = [
    ("tall", Workload::Tall),
    ("random", Workload::Random(1.0)),
    ("lineitem", Workload::Lineitem),
    ("nested", Workload::Nested),
    ("wide", Workload::Wide(1000)),
    ("tiny", Workload::Tiny),
];

fn calls(criterion: &mut Criterion) {
    let device = Device::auto().expect("a device");
    let scale = scale(&device);
    eprintln!("device {}, scale {scale}", device.info());
    transfers(criterion, &device, scale);
    reshapes(criterion, &device, scale);
}

fn transfers(criterion: &mut Criterion, device: &Device, scale: f64) {
    for (name, workload) in WORKLOADS {
        // Made on first use, so that a workload which the filter leaves out costs nothing.
        let data = LazyCell::new(|| {
            let batch = workload.generate(scale).expect("the workload");
            let resident = device.upload(&batch).expect("an upload");
            assert!(device.download(&resident).expect("a download") == batch, "{name} changed");
            eprintln!("{name}: {} bytes", resident.bytes());
            (batch, resident)
        });
        let mut group = criterion.benchmark_group(name);
        group.sampling_mode(SamplingMode::Flat);
        group.bench_function("upload", |bencher| {
            let (batch, _) = &*data;
            time(bencher, || device.upload(batch));
        });
        group.bench_function("download", |bencher| {
            let (_, resident) = &*data;
            time(bencher, || device.download(resident));
        });
        group.finish();
        drop(data);
        device.trim().expect("a trim");
    }
}

fn reshapes(criterion: &mut Criterion, device: &Device, scale: f64) {
    let mut group = criterion.benchmark_group("on-device");
    group.sampling_mode(SamplingMode::Flat);
    for case in cases() {
        let Some((workload, reshape)) = case.reshape() else { continue };
        let reshaping = LazyCell::new(|| {
            let batch = workload.generate(scale).expect("the workload");
            let reshaping = Reshaping::new(reshape, device, batch).expect("the inputs");
            reshaping.verify(&reshaping.call().expect("a call")).expect("the right result");
            reshaping
        });
        group.bench_function(case.name, |bencher| {
            let reshaping = &*reshaping;
            time(bencher, || reshaping.call());
        });
        drop(reshaping);
        device.trim().expect("a trim");
    }
    group.finish();
}

/// Times `call` alone. Each result is dropped before the next call, which then finds a warm pool.
fn time<T>(bencher: &mut Bencher<'_>, call: impl Fn() -> pinframe::Result<T>) {
    bencher.iter_batched(|| (), |()| call().expect("a call"), BatchSize::PerIteration);
}

fn scale(device: &Device) -> f64 {
    let Some(text) = env::var_os("PINFRAME_BENCH_SCALE") else {
        return fitting_scale(device);
    };
    let scale = text.to_str().and_then(|text| text.parse().ok());
    scale.filter(|&scale| scale > 0.0 && scale <= 1.0).unwrap_or_else(|| {
        panic!("PINFRAME_BENCH_SCALE must be above 0 and at most 1, not {text:?}")
    })
}

criterion_group! {
    name = benches;
    // A call on the large workloads takes a fifth of a second or more.
    config = Criterion::default()
        .sample_size(10)
        .warm_up_time(Duration::from_secs(1))
        .measurement_time(Duration::from_secs(3));
    targets = calls
}
criterion_main!(benches);
