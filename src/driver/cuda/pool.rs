//! A stream-ordered memory pool of the driver's, which is pinframe's alone.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ptr;

use cudarc::driver::sys;

use super::context::Context;
use super::library::call;
use crate::driver::StreamId;
use crate::error::Result;

/// The size by which the driver grows a pool.
const STEP: usize = 32 << 20;

/// The handle of a pool. Its owner must call [`CudaPool::destroy`].
pub(super) struct CudaPool(usize);

impl CudaPool {
    /// Only a driver for CUDA 12.2 or later takes a budget.
    pub(super) fn new(context: &Context, budget: Option<usize>) -> Result<Self> {
        // The limit has one step to spare, since small allocations do not share theirs with large ones.
        let limit = budget.map_or(0, |budget| budget.next_multiple_of(STEP) + STEP);
        let pool = Self(context.with(|| create(context.device(), limit))? as usize);
        // By default the pool would empty itself at every wait. `trim` decides that instead.
        let threshold = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
        let mut never = u64::MAX;
        // SAFETY: the pool is live, and this attribute is a `u64`.
        let set = context.with(|| unsafe {
            call!(cuMemPoolSetAttribute(pool.raw(), threshold, (&raw mut never).cast()))
        });
        if set.is_err() {
            // SAFETY: the pool is not handed out.
            unsafe { pool.destroy(context) };
        }
        set.map(|()| pool)
    }

    pub(super) fn allocate(&self, context: &Context, len: usize, stream: &StreamId) -> Result<u64> {
        let mut address = 0;
        // SAFETY: the pool and the stream are live, and it writes a local.
        context.with(|| unsafe {
            call!(cuMemAllocFromPoolAsync(&mut address, len, self.raw(), stream.raw()))
        })?;
        Ok(address)
    }

    pub(super) fn trim(&self, context: &Context, keep: usize) -> Result<()> {
        // SAFETY: the pool is live, and only unused memory goes.
        context.with(|| unsafe { call!(cuMemPoolTrimTo(self.raw(), keep)) })
    }

    pub(super) fn bytes(&self, context: &Context) -> Result<usize> {
        let reserved = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT;
        let mut bytes = 0_u64;
        // SAFETY: the pool is live, and this attribute is a `u64`.
        context.with(|| unsafe {
            call!(cuMemPoolGetAttribute(self.raw(), reserved, (&raw mut bytes).cast()))
        })?;
        Ok(bytes as usize)
    }

    /// # Safety
    /// The pool must not be used again.
    pub(super) unsafe fn destroy(&self, context: &Context) {
        // SAFETY: the pool is live, and the driver keeps it until its last free has run.
        let _ = context.with(|| unsafe { call!(cuMemPoolDestroy(self.raw())) });
    }

    fn raw(&self) -> sys::CUmemoryPool {
        self.0 as sys::CUmemoryPool
    }
}

/// Creates a pool. A limit of zero stands for no limit.
fn create(device: sys::CUdevice, limit: usize) -> Result<sys::CUmemoryPool> {
    let mut properties = MaybeUninit::<sys::CUmemPoolProps>::zeroed();
    let mut pool = ptr::null_mut();
    // SAFETY: zero is the default of every other property. A location is a type and an `int`
    // in every version, though newer bindings wrap the `int` in a union. The limit follows the
    // security attributes, where older bindings have reserved bytes.
    unsafe {
        let fields = properties.as_mut_ptr();
        let on_device = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as c_int;
        (&raw mut (*fields).allocType)
            .write(sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED);
        (&raw mut (*fields).location).cast::<[c_int; 2]>().write([on_device, device]);
        (&raw mut (*fields).win32SecurityAttributes).add(1).cast::<usize>().write(limit);
        call!(cuMemPoolCreate(&mut pool, fields))?;
    }
    Ok(pool)
}
