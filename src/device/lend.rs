//! Loans to users' kernels.

use std::ffi::c_void;
use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaStream};

use super::{Device, observe};
use crate::column::Resident;
use crate::error::{Error, Result};
use crate::interop::{Loan, LoanStream, OnHost, OnStream, is_primary_of};

impl Device {
    /// Starts a loan to a cudarc stream of this GPU's primary context, which is what
    /// `CudaContext::new` gives. It neither allocates nor waits. The loan's views are launch
    /// arguments, and [cudarc's copies and libraries](Loan#cudarcs-copies-and-libraries) take them.
    ///
    /// # Errors
    /// [`Error::InvalidArgument`] on the host device, for a stream of another context, and for one
    /// that is capturing a graph.
    pub fn lend<'a>(&'a self, stream: &'a CudaStream) -> Result<Loan<'a, OnStream>> {
        if !is_primary_of(stream.context(), self.engine.driver()) {
            let device = self.info().selector();
            return Err(Error::invalid_argument(format!(
                "the stream is not of the primary context of {device}"
            )));
        }
        // SAFETY: the borrow keeps the stream.
        unsafe { self.lend_to(stream.cu_stream() as usize, Some(stream.context().clone())) }
    }

    /// Works like [`Device::lend`] for a stream of any library. Null is the primary context's
    /// default stream.
    ///
    /// # Safety
    /// `stream` must be a live `CUstream` or `cudaStream_t` until the loan ends.
    pub unsafe fn lend_raw(&self, stream: *mut c_void) -> Result<Loan<'_, OnStream>> {
        // SAFETY: the caller's promise.
        unsafe { self.lend_to(stream as usize, None) }
    }

    /// # Safety
    /// The stream must be live until the loan ends.
    unsafe fn lend_to(
        &self,
        stream: usize,
        context: Option<Arc<CudaContext>>,
    ) -> Result<Loan<'_, OnStream>> {
        self.engine.health().check()?;
        // SAFETY: the caller's promise.
        unsafe {
            let stream = LoanStream::new(self.engine.driver(), stream, context)?;
            Ok(Loan::new(&self.compute, Some(stream)))
        }
    }

    /// Starts a loan to this thread on the host device, whose views are slices: a kernel's CPU twin
    /// can be tested without a GPU. It also lends a GPU's [unified](crate::DeviceBuilder::unified)
    /// memory, though not what that device has adopted. It neither allocates nor waits.
    ///
    /// # Errors
    /// [`Error::InvalidArgument`] on any other GPU.
    pub fn lend_to_host(&self) -> Result<Loan<'_, OnHost>> {
        self.engine.health().check()?;
        if self.info().is_gpu() && !self.info().is_unified() {
            let gpu = self.info().selector();
            let reason = format!("the host cannot read the memory of {gpu}; use `lend`");
            return Err(Error::invalid_argument(reason));
        }
        // SAFETY: the host can read that device's own memory.
        Ok(unsafe { Loan::new(&self.compute, None) })
    }

    /// Blocks until the kernels that write these columns are done, pinframe's and those of ended
    /// loans. Only timing and raw addresses need this: every other use is ordered by itself.
    ///
    /// # Errors
    /// [`Error::WrongDevice`], and [`Error::DeviceLost`] after a kernel's fault.
    pub fn wait_for(&self, resident: &impl Resident) -> Result<()> {
        observe!(self, "wait_for");
        self.engine.wait_for_writes(resident.all_columns())
    }
}
