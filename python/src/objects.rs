//! NumPy's arrays of objects that hold only `None`, which are pandas' form of Arrow's Null type.

use std::ops::Range;
use std::panic::resume_unwind;
use std::{slice, thread};

use pinframe::bindings::in_parallel;
use pyo3::prelude::*;

use crate::device::Device;
use crate::failure::CallResult;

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

/// Puts `None` in each place of some new, contiguous arrays, to which nothing else refers. What the
/// places held is not released. This thread calls `meanwhile` as they are filled, and returns its result.
#[pyfunction]
pub(crate) fn fill_with_none<'py>(
    device: &Device,
    arrays: Vec<Bound<'py, PyAny>>,
    meanwhile: Bound<'py, PyAny>,
) -> CallResult<Bound<'py, PyAny>> {
    let py = meanwhile.py();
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
    if tasks.is_empty() {
        return Ok(meanwhile.call0()?);
    }
    let (none, count) = (none.as_ptr().expose_provenance(), tasks.len());
    let fill = move |task: usize| {
        let (address, places) = &tasks[task];
        // SAFETY: the array has these places, which are this task's alone, and outlives the scope below.
        unsafe {
            slice::from_raw_parts_mut((*address as *mut usize).add(places.start), places.len())
        }
        .fill(none);
    };
    let device: &pinframe::Device = device;
    thread::scope(|scope| {
        let filling =
            thread::Builder::new().spawn_scoped(scope, || in_parallel(device, count, fill));
        let filling = filling.map_err(PyErr::from)?;
        let result = meanwhile.call0();
        py.detach(|| filling.join()).unwrap_or_else(|panic| resume_unwind(panic))?;
        Ok(result?)
    })
}
