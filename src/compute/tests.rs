//! Kernels that break a job's rules, which the host device must catch.

use std::ffi::CStr;

use arrow_array::Int64Array;

use super::Job;
use super::kernels::{CopyBytes, PackBytes, Piece};
use crate::driver::{Kernel, Memory, Module};
use crate::{Device, DeviceSelector, Error, Result};

/// Runs a job on the host device, and gives it the address of its input, which has 24 bytes.
fn run(work: impl Fn(&mut Job<'_>, u64) -> Result<()>) -> Result<()> {
    let device = Device::builder().device(DeviceSelector::Host).build().unwrap();
    let input = device.upload(&Int64Array::from(vec![1, 2, 3])).unwrap();
    device.compute.run([&input], |job| {
        work(job, input.buffers()[0].address())?;
        job.wait()
    })
}

fn copy(job: &Job<'_>, from: u64, to: u64, len: usize) -> Result<()> {
    // SAFETY: the host device stops a twin before it leaves the job's memory.
    unsafe { job.launch_all(CopyBytes::each(&[Piece::new(from, to, len)])) }
}

#[track_caller]
fn assert_caught(verb: &str, outcome: Result<()>) {
    let Err(Error::DeviceLost { name, .. }) = &outcome else { panic!("{outcome:?}") };
    assert!(name.starts_with(&format!("copy_bytes tried to {verb} ")), "{name}");
}

#[test]
fn a_read_past_an_input_is_caught() {
    let read = |len| {
        run(|job, input| {
            let to = job.allocate(64)?;
            copy(job, input, to.address(), len)
        })
    };
    read(24).unwrap();
    assert_caught("read", read(25));
}

#[test]
fn a_write_past_an_allocation_and_its_padding_is_caught() {
    let write_at = |offset| {
        run(|job, input| {
            let to = job.allocate(50)?;
            copy(job, input, to.address() + offset, 24)
        })
    };
    write_at(40).unwrap();
    assert_caught("write", write_at(41));
}

#[test]
fn a_write_to_an_input_is_caught() {
    assert_caught("write", run(|job, input| copy(job, input, input + 8, 8)));
}

#[test]
fn a_write_to_freed_scratch_is_caught() {
    let outcome = run(|job, input| {
        let scratch = job.scratch(3)?.address();
        job.wait()?;
        copy(job, input, scratch, 24)
    });
    assert_caught("write", outcome);
}

#[test]
fn a_struct_that_differs_from_its_ptx_is_refused() {
    #[derive(Clone, Copy)]
    #[repr(C)]
    struct OneWordShort([u64; 2]);

    impl Kernel for OneWordShort {
        const MODULE: &Module = PackBytes::MODULE;
        const NAME: &CStr = PackBytes::NAME;

        fn blocks(&self) -> u64 {
            1
        }

        fn twin(&self, _: &Memory) {}
    }

    // SAFETY: the host device runs only the twin, which uses no memory.
    let outcome = run(|job, _| unsafe { job.launch(OneWordShort([0; 2])) });
    assert!(matches!(outcome, Err(Error::Internal { .. })), "{outcome:?}");
}
