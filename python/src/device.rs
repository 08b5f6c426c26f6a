//! Opening a device, and reading its statistics.

use std::collections::HashMap;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use pinframe::{
    DeviceBuilder, DeviceInfo, DeviceSelector, MemoryKind, MemoryUsage, Traffic, WhenShort,
    bindings,
};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

use crate::failure::{CallResult, Failure};
use crate::gil::{CustomDrop, wait};

type Counters = HashMap<&'static str, u64>;

/// All Python handles share one handle of the library, so that the last of them closes the device
/// without the GIL.
#[pyclass(frozen, eq, hash, module = "pinframe._native")]
#[derive(Clone)]
pub(crate) struct Device {
    shared: Arc<CustomDrop<pinframe::Device>>,
    /// The library's `Settings` do not have these two.
    is_unified: bool,
    memory_timeout: f64,
}

impl Deref for Device {
    type Target = pinframe::Device;

    fn deref(&self) -> &pinframe::Device {
        &self.shared
    }
}

impl Device {
    /// Returns a handle that never queues for memory. It equals no other, so users must not get it.
    pub(crate) fn without_waiting(&self) -> Self {
        Self { shared: Arc::new(CustomDrop::without_gil(bindings::without_waiting(self))), ..*self }
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.shared, &other.shared)
    }
}

impl std::hash::Hash for Device {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.shared).hash(state);
    }
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Choices {
    device_budget: Option<usize>,
    host_budget: Option<usize>,
    pinned_budget: Option<usize>,
    device_cache: Option<usize>,
    threads: Option<usize>,
    streams: Option<usize>,
    staging_bytes: Option<usize>,
    packing: bool,
    unified: bool,
    idle_time: Option<f64>,
    memory_timeout: f64,
}

#[derive(IntoPyObject)]
struct SettingsInUse {
    device_budget: usize,
    host_budget: usize,
    pinned_budget: usize,
    device_cache: usize,
    threads: usize,
    streams: usize,
    staging_bytes: usize,
    packing: bool,
    unified: bool,
    idle_time: f64,
    memory_timeout: f64,
    memory_limit: usize,
}

#[derive(IntoPyObject)]
pub(crate) struct Info {
    selector: String,
    ordinal: Option<u32>,
    name: String,
    total_memory: usize,
    fallback_reason: Option<String>,
}

impl From<&DeviceInfo> for Info {
    fn from(info: &DeviceInfo) -> Self {
        let selector = info.selector();
        let ordinal =
            if let DeviceSelector::Cuda(ordinal) = selector { Some(ordinal) } else { None };
        let name = info.name().into();
        let total_memory = info.total_memory();
        let fallback_reason = info.fallback_reason().map(ToString::to_string);
        Self { selector: selector.to_string(), ordinal, name, total_memory, fallback_reason }
    }
}

#[pymethods]
impl Device {
    #[new]
    fn open(py: Python<'_>, selector: &str, choices: Choices) -> CallResult<Self> {
        let mut builder =
            pinframe::Device::builder().device(selector.parse()?).packing(choices.packing);
        builder = builder.unified(choices.unified);
        if let Some(idle_time) = choices.idle_time {
            builder = builder.idle_time(duration("idle_time", idle_time)?);
        }
        let settings: [(_, fn(_, _) -> _); 7] = [
            (choices.streams, DeviceBuilder::streams),
            (choices.staging_bytes, DeviceBuilder::staging_bytes),
            (choices.device_budget, DeviceBuilder::device_budget),
            (choices.host_budget, DeviceBuilder::host_budget),
            (choices.pinned_budget, DeviceBuilder::pinned_budget),
            (choices.device_cache, DeviceBuilder::device_cache),
            (choices.threads, DeviceBuilder::threads),
        ];
        for (value, set) in settings {
            if let Some(value) = value {
                builder = set(builder, value);
            }
        }
        let when_short = match duration("memory_timeout", choices.memory_timeout)? {
            Duration::ZERO => WhenShort::Fail,
            patience => WhenShort::WaitFor(patience),
        };
        let device = py.detach(|| builder.build().map(|device| device.when_short(when_short)))?;
        py.detach(|| bindings::load_conversions(&device));
        let shared = Arc::new(CustomDrop::without_gil(device));
        Ok(Self { shared, is_unified: choices.unified, memory_timeout: choices.memory_timeout })
    }

    #[pyo3(name = "settings")]
    fn settings_in_use(&self) -> SettingsInUse {
        let settings = self.settings();
        SettingsInUse {
            device_budget: settings.device_budget,
            host_budget: settings.host_budget,
            pinned_budget: settings.pinned_budget,
            device_cache: settings.device_cache,
            threads: settings.threads,
            streams: settings.streams,
            staging_bytes: settings.staging_bytes,
            packing: settings.packing,
            unified: self.is_unified,
            idle_time: settings.idle_time.as_secs_f64(),
            memory_timeout: self.memory_timeout,
            memory_limit: settings.memory_limit,
        }
    }

    fn describe(&self) -> Info {
        self.info().into()
    }

    /// Returns DLPack's device type and number.
    pub(crate) fn dlpack_device(&self) -> (i32, u32) {
        const CPU: i32 = 1;
        const CUDA: i32 = 2;
        match self.info().selector() {
            DeviceSelector::Cuda(ordinal) => (CUDA, ordinal),
            _ => (CPU, 0),
        }
    }

    /// Returns whether the device should convert this many values, for which it needs these bytes.
    fn can_convert(&self, py: Python<'_>, values: usize, bytes: usize) -> CallResult<bool> {
        wait(py, || CallResult::Ok(bindings::can_convert(self, None, values, bytes)))
    }

    #[pyo3(name = "statistics")]
    fn statistics_by_name<'py>(
        &self,
        py: Python<'py>,
    ) -> PyResult<HashMap<&'static str, Bound<'py, PyAny>>> {
        let now = py.detach(|| self.statistics());
        Ok(HashMap::from([
            ("device", usage(now.device).into_bound_py_any(py)?),
            ("pinned", usage(now.pinned).into_bound_py_any(py)?),
            ("host", usage(now.host).into_bound_py_any(py)?),
            ("uploads", traffic(now.uploads).into_bound_py_any(py)?),
            ("downloads", traffic(now.downloads).into_bound_py_any(py)?),
            ("free_device_memory", now.free_device_memory.into_bound_py_any(py)?),
            ("pin_fallbacks", now.pin_fallbacks.into_bound_py_any(py)?),
            ("bytes_decoded_on_device", now.bytes_decoded_on_device.into_bound_py_any(py)?),
            ("bytes_decoded_on_host", now.bytes_decoded_on_host.into_bound_py_any(py)?),
            ("waiting_for_memory", now.waiting_for_memory.into_bound_py_any(py)?),
            ("is_healthy", now.is_healthy.into_bound_py_any(py)?),
        ]))
    }

    #[pyo3(name = "reserve")]
    fn reserve_pools(&self, py: Python<'_>, device: usize, pinned: usize) -> CallResult<()> {
        py.detach(|| {
            self.reserve(MemoryKind::Device, device)?;
            Ok(self.reserve(MemoryKind::Pinned, pinned)?)
        })
    }

    #[pyo3(name = "trim")]
    fn trim_pools(&self, py: Python<'_>) -> CallResult<()> {
        Ok(py.detach(|| self.trim())?)
    }
}

fn duration(setting: &str, seconds: f64) -> CallResult<Duration> {
    Duration::try_from_secs_f64(seconds)
        .map_err(|_| Failure::Input(format!("{setting} must be finite, and not negative")))
}

fn usage(MemoryUsage { used, cached, peak, budget, .. }: MemoryUsage) -> Counters {
    let all = [("used", used), ("cached", cached), ("peak", peak), ("budget", budget)];
    all.map(|(name, bytes)| (name, bytes as u64)).into()
}

fn traffic(traffic: Traffic) -> Counters {
    Counters::from([
        ("transfers", traffic.transfers),
        ("small_transfers", traffic.small_transfers),
        ("direct_bytes", traffic.direct_bytes),
        ("staged_bytes", traffic.staged_bytes),
        ("packed_bytes", traffic.packed_bytes),
        ("wire_bytes", traffic.wire_bytes),
        ("failures", traffic.failures),
        ("cancellations", traffic.cancellations),
        ("in_flight", traffic.in_flight as u64),
        ("queued_bytes", traffic.queued_bytes as u64),
    ])
}

#[pyfunction]
pub(crate) fn list_devices(py: Python<'_>) -> CallResult<Vec<Info>> {
    Ok(py.detach(pinframe::Device::list)?.iter().map(Info::from).collect())
}

#[pyfunction]
pub(crate) fn memory_limit() -> usize {
    bindings::memory_limit()
}
