//! Tools for testing code that uses a [`Device`](crate::Device), with or without a GPU.

pub use crate::driver::strict::{Call, Fault, Resources, Strict};
use crate::memory::padded;
use crate::{DeviceBuffer, Result};

impl Strict {
    /// Copies a buffer's bytes and its padding to a new vector, and blocks until they are there.
    /// The driver calls that it takes are neither counted nor failed.
    ///
    /// # Errors
    /// [`WrongDevice`](crate::Error::WrongDevice) for a buffer of a device that this does not wrap.
    pub fn read(&self, buffer: &DeviceBuffer) -> Result<Vec<u8>> {
        // SAFETY: the borrow keeps the buffer and its padding alive, and nothing writes it.
        unsafe { self.read_range(buffer.address(), padded(buffer.len())) }
    }
}
