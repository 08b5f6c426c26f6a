//! What only the real driver, or its absence, can show.

use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use arrow_array::Int64Array;
use cudarc::driver::{CudaContext, CudaStream, DriverError, sys};
use libtest_mimic::{Completion, Trial};
use pinframe::{Device, DeviceSelector, Error};

/// One test fences all the work of the GPU, which would spoil the capture of another.
static CAPTURING: Mutex<()> = Mutex::new(());

pub(crate) fn trials() -> Vec<Trial> {
    vec![
        Trial::ignorable_test("driver::a_missing_driver_is_named", || {
            if driver_is_installed() {
                return Ok(Completion::ignored_with("the NVIDIA driver is installed"));
            }
            let error = Device::cuda(0).unwrap_err();
            assert!(matches!(error, Error::NoDriver { .. }), "{error:?}");
            assert!(error.to_string().contains("NVIDIA driver"), "{error}");
            Ok(Completion::Completed)
        }),
        Trial::ignorable_test("driver::a_missing_gpu_is_told_how_many_there_are", || {
            if !Device::auto()?.info().is_gpu() {
                return Ok(Completion::ignored_with("needs a GPU"));
            }
            for asked in [4_096, u32::MAX] {
                let error = Device::cuda(asked).unwrap_err();
                let Error::NoSuchDevice { ordinal, count, .. } = error else {
                    panic!("{error:?}");
                };
                assert_eq!(ordinal, asked);
                assert!((1..4_096).contains(&count), "{count} GPUs");
            }
            Ok(Completion::Completed)
        }),
        Trial::ignorable_test("driver::transfers_leave_a_graph_capture_intact", || {
            let device = Device::auto()?;
            let DeviceSelector::Cuda(ordinal) = device.info().selector() else {
                return Ok(Completion::ignored_with("needs a GPU"));
            };
            let (_alone, stream) =
                (CAPTURING.lock(), CudaContext::new(ordinal as usize)?.new_stream()?);
            stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)?;
            let numbers = Int64Array::from_iter_values(0..1 << 20);
            assert_eq!(*device.download(&device.upload(&numbers)?)?, numbers);
            device.trim()?;
            end_capture(&stream)?;
            Ok(Completion::Completed)
        }),
        Trial::ignorable_test("driver::a_capture_survives_an_export_that_was_just_dropped", || {
            let device = Device::auto()?;
            let DeviceSelector::Cuda(ordinal) = device.info().selector() else {
                return Ok(Completion::ignored_with("needs a GPU"));
            };
            let (_alone, stream) =
                (CAPTURING.lock(), CudaContext::new(ordinal as usize)?.new_stream()?);
            drop(device.export_dlpack(&device.upload(&Int64Array::from_iter_values(0..1 << 20))?)?);
            stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)?;
            // The background thread wakes and trims the cache in this time.
            thread::sleep(Duration::from_millis(1200));
            end_capture(&stream)?;
            device.trim()?;
            assert_eq!(device.statistics().device.used, 0);
            Ok(Completion::Completed)
        }),
    ]
}

fn end_capture(stream: &Arc<CudaStream>) -> Result<(), DriverError> {
    let mut graph = std::ptr::null_mut();
    // SAFETY: the stream is live, and the graph is only destroyed.
    unsafe {
        sys::cuStreamEndCapture(stream.cu_stream(), &mut graph).result()?;
        sys::cuGraphDestroy(graph).result()
    }
}

/// Asks the loader, so that the answer does not rest on the code under test.
pub(crate) fn driver_is_installed() -> bool {
    // SAFETY: the name is a C string, and the library is the one that pinframe itself would load.
    let library = unsafe { libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY) };
    !library.is_null()
}
