//! NumPy's arrays of objects that hold only `None`, which are pandas' form of Arrow's Null type.

use std::ops::Range;
use std::slice;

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

/// Puts `None` in each place of a new, contiguous array, to which nothing else refers. What the
/// places held is not released.
#[pyfunction]
pub(crate) fn fill_with_none(device: &Device, array: Bound<'_, PyAny>) -> CallResult<()> {
    let py = array.py();
    let (address, len) = pointers_of(&array)?;
    let none = py.None();
    // Since Python 3.12, `None` is immortal and its references are not counted.
    if py.version_info() < (3, 12) {
        // SAFETY: this thread holds the GIL, and the array will release as many references.
        unsafe { (*none.as_ptr()).ob_refcnt += len as isize };
    }
    let none = none.as_ptr().expose_provenance();
    let fill = move |task| {
        let places = task_range(task, len);
        // SAFETY: the array has these places, which are this task's alone, and outlives the tasks.
        unsafe {
            slice::from_raw_parts_mut((address as *mut usize).add(places.start), places.len())
        }
        .fill(none);
    };
    py.detach(|| in_parallel(device, len.div_ceil(TASK_LEN), fill))?;
    Ok(())
}
