//! The GPU as a user's own cudarc code sees it, with the kernels of `user.cu`.

use std::sync::{Arc, OnceLock};

use cudarc::driver::{
    CudaContext, CudaFunction, CudaModule, CudaStream, DeviceRepr, LaunchConfig, PushKernelArg,
};
use cudarc::nvrtc::Ptx;
use libtest_mimic::{Completion, Trial};
use pinframe::DeviceSelector;

use crate::devices::miniature;

pub(crate) struct Gpu {
    pub(crate) context: Arc<CudaContext>,
    module: Arc<CudaModule>,
}

/// A test that is ignored on the host device.
pub(crate) fn gpu_trial(name: String, test: impl FnOnce(&'static Gpu) + Send + 'static) -> Trial {
    Trial::ignorable_test(name, || {
        Ok(match Gpu::get().map(test) {
            Some(()) => Completion::Completed,
            None => Completion::ignored_with("needs a GPU"),
        })
    })
}

impl Gpu {
    /// The GPU that the tests run on, unless they run on the host device.
    pub(crate) fn get() -> Option<&'static Self> {
        static GPU: OnceLock<Option<Gpu>> = OnceLock::new();
        let open = || {
            let device = miniature().build().unwrap();
            let DeviceSelector::Cuda(ordinal) = device.info().selector() else { return None };
            let context = CudaContext::new(ordinal as usize).unwrap();
            let module = context.load_module(Ptx::from_src(include_str!("user.ptx"))).unwrap();
            Some(Self { context, module })
        };
        GPU.get_or_init(open).as_ref()
    }

    pub(crate) fn new_stream(&self) -> Arc<CudaStream> {
        self.context.new_stream().unwrap()
    }

    pub(crate) fn kernel(&self, name: &str) -> CudaFunction {
        // cudarc does not bind the context for this call, and a test may be on a new thread.
        self.context.bind_to_thread().unwrap();
        self.module.load_function(name).unwrap()
    }

    /// Queues `target[row] = source[row] + addend`.
    ///
    /// # Safety
    /// Both must pass a pointer to `rows` 64-bit integers that last until `stream` is done.
    pub(crate) unsafe fn add(
        &self,
        stream: &CudaStream,
        target: &impl DeviceRepr,
        source: &impl DeviceRepr,
        addend: i64,
        rows: usize,
    ) {
        let kernel = self.kernel("add");
        let mut launch = stream.launch_builder(&kernel);
        launch.arg(target).arg(source).arg(&addend).arg(&rows);
        // SAFETY: the arguments are the kernel's, and the caller vouches for the memory.
        unsafe { launch.launch(grid(rows)) }.unwrap();
    }
}

/// For the kernels that stride over their items.
pub(crate) fn grid(items: usize) -> LaunchConfig {
    let blocks = items.div_ceil(256).clamp(1, 1 << 16) as u32;
    LaunchConfig { grid_dim: (blocks, 1, 1), block_dim: (256, 1, 1), shared_mem_bytes: 0 }
}
