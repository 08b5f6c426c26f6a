//! Asking for a GPU that is not there.

use libtest_mimic::{Completion, Trial};
use pinframe::{Device, Error};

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
    ]
}

/// Asks the loader, so that the answer does not rest on the code under test.
fn driver_is_installed() -> bool {
    // SAFETY: the name is a C string, and the library is the one that pinframe itself would load.
    let library = unsafe { libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY) };
    !library.is_null()
}
