//! What a kernel is, and the one way to launch it.

use std::collections::HashMap;
use std::ffi::{CStr, c_void};
use std::sync::OnceLock;

use super::{AllowedRanges, Driver, Memory, StreamId};
use crate::error::{Error, Result};

/// The number of threads in every block, as in `kernels/common.cuh`.
pub(crate) const THREADS: usize = 256;

/// The PTX of one family of kernels. A GPU's driver compiles all of it when it first needs one of them.
pub(crate) struct Module {
    pub(super) name: &'static str,
    pub(super) ptx: &'static str,
    argument_sizes: OnceLock<HashMap<&'static str, usize>>,
}

/// Makes the [`Module`] that was built from `kernels/<name>.cu`.
macro_rules! ptx_module {
    ($name:literal) => {
        $crate::driver::Module::new(
            $name,
            include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/kernels/", $name, ".ptx")),
        )
    };
}
pub(crate) use ptx_module;

impl Module {
    pub(crate) const fn new(name: &'static str, ptx: &'static str) -> Self {
        Self { name, ptx, argument_sizes: OnceLock::new() }
    }

    /// Returns the size in bytes that the PTX declares for this kernel's argument.
    pub(super) fn argument_size(&self, kernel: &CStr) -> Option<usize> {
        let sizes = self
            .argument_sizes
            .get_or_init(|| self.ptx.split(".entry ").skip(1).filter_map(parse_entry).collect());
        sizes.get(kernel.to_str().ok()?).copied()
    }
}

/// Reads the name and the argument's size from `name(.param .align 8 .b8 name_param_0[size])`.
fn parse_entry(entry: &str) -> Option<(&str, usize)> {
    let (name, rest) = entry.split_once('(')?;
    let (_, rest) = rest.split_once('[')?;
    let (size, _) = rest.split_once(']')?;
    Some((name, size.parse().ok()?))
}

/// A kernel's argument: a `#[repr(C)]` struct that matches the one in its `.cu` file word for word.
pub(crate) trait Kernel: Copy + Send + 'static {
    const MODULE: &Module;
    /// The name of the kernel's function in its module.
    const NAME: &CStr;

    /// Returns how many blocks of [`THREADS`] threads the kernel needs.
    fn blocks(&self) -> u64;

    /// Returns the size of each block's dynamic shared memory.
    fn shared_bytes(&self) -> u64 {
        0
    }

    /// Does in plain Rust what the whole grid does. The host device runs this in place of the PTX.
    fn twin(&self, memory: &Memory);

    /// Queues the kernel, unless it has no blocks.
    ///
    /// # Safety
    /// The kernel must keep to the allowed ranges, which only the host device checks. Until it is
    /// done, they must stay valid, and no other work may write what it reads or use what it writes.
    unsafe fn launch(
        &self,
        allowed: &AllowedRanges,
        driver: &dyn Driver,
        stream: &StreamId,
    ) -> Result<()> {
        let blocks = i32::try_from(self.blocks()).map_err(|_| Error::TooLarge {
            column: String::new(),
            reason: "it has more rows than one kernel can take".into(),
        })?;
        if blocks == 0 {
            return Ok(());
        }
        let launch = Launch {
            module: Self::MODULE,
            name: Self::NAME,
            blocks: blocks as u32,
            shared_bytes: self.shared_bytes() as u32,
            argument: (&raw const *self).cast(),
            argument_size: size_of::<Self>(),
            allowed,
            make_twin: &|| {
                let kernel = *self;
                Box::new(move |memory| kernel.twin(memory))
            },
        };
        // SAFETY: the caller's promise.
        unsafe { driver.launch(&launch, stream) }
    }
}

type Twin = Box<dyn FnOnce(&Memory) + Send>;

/// A [`Kernel`] with its type erased, as a [`Driver`] receives it.
pub(crate) struct Launch<'a> {
    pub(crate) module: &'static Module,
    pub(crate) name: &'static CStr,
    pub(crate) blocks: u32,
    pub(crate) shared_bytes: u32,
    /// The kernel's one argument, which the driver copies before it returns.
    pub(crate) argument: *const c_void,
    pub(crate) argument_size: usize,
    pub(crate) allowed: &'a AllowedRanges,
    /// Only the host device calls this, so a launch on a GPU allocates nothing.
    pub(crate) make_twin: &'a dyn Fn() -> Twin,
}
