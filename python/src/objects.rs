//! NumPy's arrays of objects that hold only `None`, which are pandas' form of Arrow's Null type.

use std::ops::Range;
use std::slice;

use parking_lot::Mutex;
use pinframe::Transfer;
use pinframe::bindings::in_parallel;
use pyo3::prelude::*;

use crate::device::Device;
use crate::failure::CallResult;
use crate::gil::{wait, without_gil};

/// A task takes this many pointers, which fill one huge page.
const TASK_LEN: usize = 1 << 18;

fn task_range(task: usize, len: usize) -> Range<usize> {
    task * TASK_LEN..len.min((task + 1) * TASK_LEN)
}

/// Returns the address and the length of a contiguous NumPy array of objects.
fn pointers_of(array: &Bound<'_, PyAny>) -> PyResult<(usize, usize)> {
    let interface = array.getattr("__array_interface__")?;
    let is_contiguous = interface.get_item("strides")?.is_none();
    assert!(is_contiguous && interface.get_item("typestr")?.eq("|O")?);
    let (len,): (usize,) = interface.get_item("shape")?.extract()?;
    Ok((interface.get_item("data")?.get_item(0)?.extract()?, len))
}

/// Returns whether each object of a contiguous array is `None`. It compares only their addresses.
#[pyfunction]
pub(crate) fn is_all_none(device: &Device, array: Bound<'_, PyAny>) -> CallResult<bool> {
    let py = array.py();
    let (address, len) = pointers_of(&array)?;
    let none = py.None().as_ptr().addr();
    let check = move |task| {
        // SAFETY: the array has these pointers, and outlives the tasks.
        let all = unsafe { slice::from_raw_parts(address as *const usize, len) };
        all[task_range(task, len)].iter().fold(0, |differs, object| differs | object ^ none) == 0
    };
    Ok(!py.detach(|| in_parallel(device, len.div_ceil(TASK_LEN), check))?.contains(&false))
}

/// Starts to put `None` in each place of some new, contiguous arrays, which nothing may use until the
/// result is waited for. What the places held is not released.
#[pyfunction]
pub(crate) fn fill_with_none(
    py: Python<'_>,
    device: &Device,
    arrays: Vec<Bound<'_, PyAny>>,
) -> CallResult<Filling> {
    let none = py.None();
    let mut tasks = Vec::new();
    for array in &arrays {
        let (address, len) = pointers_of(array)?;
        tasks.extend((0..len.div_ceil(TASK_LEN)).map(|task| (address, task_range(task, len))));
        // Since Python 3.12, `None` is immortal and its references are not counted.
        if py.version_info() < (3, 12) {
            // SAFETY: this thread holds the GIL, and the array will release as many references.
            unsafe { (*none.as_ptr()).ob_refcnt += len as isize };
        }
    }
    let (none, count) = (none.as_ptr().expose_provenance(), tasks.len());
    let fill = move |task: usize| {
        let (address, places) = &tasks[task];
        // SAFETY: the array has these places, which are this task's alone, and the `Filling` keeps it
        // alive until they have run.
        unsafe {
            slice::from_raw_parts_mut((*address as *mut usize).add(places.start), places.len())
        }
        .fill(none);
    };
    let start = || device.spawn(move |device| in_parallel(device, count, fill).map(drop));
    let job = Mutex::new((count > 0).then(start));
    Ok(Filling { job, _arrays: arrays.into_iter().map(Bound::unbind).collect() })
}

/// Arrays that are being filled in the background. Dropping it waits for that.
#[pyclass(frozen, module = "pinframe._native")]
pub(crate) struct Filling {
    job: Mutex<Option<Transfer<()>>>,
    _arrays: Vec<Py<PyAny>>,
}

#[pymethods]
impl Filling {
    fn wait(&self, py: Python<'_>) -> CallResult<()> {
        let job = self.job.lock().take();
        job.map_or(Ok(()), |job| wait(py, || job.wait()))
    }
}

impl Drop for Filling {
    fn drop(&mut self) {
        if let Some(job) = self.job.get_mut().take() {
            let _ = without_gil(|| job.wait());
        }
    }
}
