//! Tools for testing code that uses a [`Device`](crate::Device), with or without a GPU.

pub use crate::driver::strict::{Call, CopiesHeld, Fault, Resources, Strict};
#[doc(hidden)]
pub use crate::tuning::Eagerness;

use crate::{DeviceBuffer, Result};

impl Strict {
    /// Copies a buffer's bytes and its padding to a new vector, and blocks until they are there.
    /// The copy is neither counted nor failed, though a wait for a kernel that writes the buffer is.
    ///
    /// # Errors
    /// [`WrongDevice`](crate::Error::WrongDevice) for a buffer of a device that this does not wrap.
    pub fn read(&self, buffer: &DeviceBuffer) -> Result<Vec<u8>> {
        buffer.unfinished_write().map_or(Ok(()), |write| write.wait())?;
        let memory = buffer.window(0..buffer.len()).with_padding();
        // SAFETY: the borrow keeps the buffer and its padding alive, and nothing writes it any more.
        unsafe { self.read_range(memory.start, (memory.end - memory.start) as usize) }
    }
}
