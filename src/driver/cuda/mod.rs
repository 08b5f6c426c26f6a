//! NVIDIA GPUs, through the driver's C interface: cudarc's safe layer changes the thread's context.
//!
//! An application may build cudarc for any CUDA version, so this uses only types that all of them share.

mod block_cache;
mod context;
mod library;
mod modules;
mod pool;

use std::ffi::{CStr, c_int, c_void};
use std::ops::Range;
use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys;

use self::block_cache::BlockCache;
use self::context::Context;
pub(super) use self::context::list;
use self::library::{call, call_raw, check};
use self::modules::Modules;
use self::pool::CudaPool;
use super::{
    AllocatorOptions, DeviceInfo, Direction, Driver, EventId, Launch, Module, Peer, Span, StreamId,
    THREADS,
};
use crate::error::{Error, Result};

const NOT_READY: c_int = 600;

pub(super) struct Cuda {
    modules: Arc<Modules>,
    ordinal: u32,
    allocator: Allocator,
    info: DeviceInfo,
}

enum Allocator {
    Pool(CudaPool),
    Cache(BlockCache),
}

/// What the driver knows about an address.
struct PointerAttributes {
    /// The address under which this GPU reaches the same byte.
    mapped: u64,
    /// The `CUmemorytype` of the memory.
    kind: u32,
    /// The GPU that the memory belongs to.
    ordinal: u32,
}

impl StreamId {
    fn raw(&self) -> sys::CUstream {
        self.0 as sys::CUstream
    }
}

impl EventId {
    fn raw(&self) -> sys::CUevent {
        self.0 as sys::CUevent
    }
}

impl Cuda {
    pub(super) fn open(ordinal: u32, options: AllocatorOptions) -> Result<Self> {
        use sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED as HAS_POOLS;
        let (context, mut info) = Context::open(ordinal)?;
        info.is_unified = options.is_unified;
        let allocator = if options.is_unified {
            Allocator::Cache(BlockCache::unified(&context, options.budget)?)
        } else if context.attribute(HAS_POOLS)? == 0 {
            Allocator::Cache(BlockCache::plain())
        } else {
            let can_limit = info.cuda_version >= Some((12, 2));
            let budget = options.budget.filter(|&budget| can_limit && budget < info.total_memory);
            Allocator::Pool(CudaPool::new(&context, budget)?)
        };
        Ok(Self { modules: Modules::of(context), ordinal, allocator, info })
    }

    fn context(&self) -> &Context {
        &self.modules.context
    }

    fn with<T>(&self, calls: impl FnOnce() -> Result<T>) -> Result<T> {
        self.context().with(calls)
    }

    /// Returns whether this GPU's kernels can read the byte under this very address.
    fn can_read(&self, address: u64) -> Result<bool> {
        let PointerAttributes { mapped, kind, ordinal } = self.attributes(address)?;
        let is_host = kind == sys::CUmemorytype::CU_MEMORYTYPE_HOST as u32;
        Ok(mapped == address && (is_host || ordinal == self.ordinal))
    }

    fn attributes(&self, address: u64) -> Result<PointerAttributes> {
        use sys::CUpointer_attribute::*;
        let mut wanted = [
            CU_POINTER_ATTRIBUTE_DEVICE_POINTER,
            CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
        ];
        let mut mapped = 0_u64;
        let mut kind = 0_u32;
        let mut ordinal = 0_u32;
        let mut answers: [*mut c_void; 3] =
            [(&raw mut mapped).cast(), (&raw mut kind).cast(), (&raw mut ordinal).cast()];
        // SAFETY: each answer has its attribute's type. Unknown memory answers zeros, and no error.
        self.with(|| unsafe {
            call!(cuPointerGetAttributes(3, wanted.as_mut_ptr(), answers.as_mut_ptr(), address))
        })?;
        Ok(PointerAttributes { mapped, kind, ordinal })
    }
}

impl Drop for Cuda {
    fn drop(&mut self) {
        match &self.allocator {
            // SAFETY: the pool goes with this value.
            Allocator::Pool(pool) => unsafe { pool.destroy(self.context()) },
            Allocator::Cache(cache) => _ = cache.trim(self.context(), 0),
        }
    }
}

impl Driver for Cuda {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn create_stream(&self, is_urgent: bool) -> Result<StreamId> {
        // A blocking stream would wait for the application's default stream, and hold that up.
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // A lower priority is more urgent, and the driver clamps it to what the GPU has.
        let mut stream = ptr::null_mut();
        let priority = if is_urgent { -100 } else { 0 };
        // SAFETY: writes a local.
        self.with(|| unsafe { call!(cuStreamCreateWithPriority(&mut stream, flags, priority)) })?;
        Ok(StreamId(stream as usize))
    }

    unsafe fn destroy_stream(&self, stream: &StreamId) {
        // SAFETY: the stream is live, and the caller is done with it.
        let _ = self.with(|| unsafe { call!(cuStreamDestroy_v2(stream.raw())) });
    }

    unsafe fn borrow_stream(&self, handle: usize) -> Result<StreamId> {
        let stream = StreamId(handle);
        let mut context = ptr::null_mut();
        let mut capture = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        // SAFETY: the stream is live, and each writes a local.
        self.with(|| unsafe { call!(cuStreamIsCapturing(stream.raw(), &mut capture)) })?;
        if capture != sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE {
            return Err(Error::invalid_argument(
                "a graph outlives a loan, and this stream is capturing one",
            ));
        }
        // SAFETY: as above.
        self.with(|| unsafe { call!(cuStreamGetCtx(stream.raw(), &mut context)) })?;
        if context != self.context().handle() {
            return Err(Error::invalid_argument("the stream is not of this GPU's primary context"));
        }
        Ok(stream)
    }

    fn synchronize(&self, stream: &StreamId) -> Result<()> {
        // SAFETY: the stream is live.
        self.with(|| unsafe { call!(cuStreamSynchronize(stream.raw())) })
    }

    fn create_event(&self) -> Result<EventId> {
        let flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        let mut event = ptr::null_mut();
        // SAFETY: writes a local.
        self.with(|| unsafe { call!(cuEventCreate(&mut event, flags)) })?;
        Ok(EventId(event as usize))
    }

    unsafe fn destroy_event(&self, event: &EventId) {
        // SAFETY: the event is live, and the caller is done with it.
        let _ = self.with(|| unsafe { call!(cuEventDestroy_v2(event.raw())) });
    }

    fn record(&self, event: &EventId, stream: &StreamId) -> Result<()> {
        // SAFETY: both are live.
        self.with(|| unsafe { call!(cuEventRecord(event.raw(), stream.raw())) })
    }

    fn record_all(&self, event: &EventId) -> Result<()> {
        // SAFETY: the context and the event are live.
        self.with(|| unsafe {
            if self.can_record_all() {
                call!(cuCtxRecordEvent(self.context().handle(), event.raw()))
            } else {
                call!(cuCtxSynchronize())
            }
        })
    }

    /// `cuCtxRecordEvent` came with CUDA 12.5.
    fn can_record_all(&self) -> bool {
        library::loaded().is_some_and(|functions| functions.cuCtxRecordEvent.is_some())
    }

    unsafe fn borrow_event(&self, handle: usize) -> Result<EventId> {
        match handle {
            0 => Err(Error::invalid_argument("an event's handle is null")),
            _ => Ok(EventId(handle)),
        }
    }

    fn prefetch(&self, address: u64, len: usize, to: Direction, stream: &StreamId) -> Result<()> {
        match &self.allocator {
            Allocator::Pool(_) => Ok(()),
            Allocator::Cache(cache) => cache.prefetch(self.context(), address, len, to, stream),
        }
    }

    fn as_peer(&self) -> Peer {
        Peer::Cuda { ordinal: self.ordinal, context: self.context().handle() as usize }
    }

    /// The peer's pool is not opened to this GPU. A peer copy does not need that, and after
    /// `cuMemPoolSetAccess` some drivers' peer copies succeed and write nothing (NVIDIA's bug 6098762).
    fn can_copy_from(&self, peer: &Peer) -> bool {
        let &Peer::Cuda { ordinal, .. } = peer else { return false };
        let own = self.ordinal as c_int;
        let mut can = 0;
        // SAFETY: writes a local.
        let ask = || unsafe { call!(cuDeviceCanAccessPeer(&mut can, own, ordinal as c_int)) };
        ordinal == self.ordinal || (self.with(ask).is_ok() && can != 0)
    }

    unsafe fn copy_from_peer(
        &self,
        peer: &Peer,
        from: u64,
        to: u64,
        len: usize,
        stream: &StreamId,
    ) -> Result<()> {
        let own = self.context().handle();
        let stream = stream.raw();
        // SAFETY: the caller's promise.
        self.with(|| unsafe {
            match *peer {
                Peer::Cuda { context, .. } if context != own as usize => {
                    call!(cuMemcpyPeerAsync(to, own, from, context as _, len, stream))
                }
                _ => call!(cuMemcpyDtoDAsync_v2(to, from, len, stream)),
            }
        })
    }

    fn is_on_device(&self, address: u64) -> Result<bool> {
        Ok(self.attributes(address)?.kind == sys::CUmemorytype::CU_MEMORYTYPE_DEVICE as u32)
    }

    fn stream_wait(&self, stream: &StreamId, event: &EventId) -> Result<()> {
        // SAFETY: both are live.
        self.with(|| unsafe { call!(cuStreamWaitEvent(stream.raw(), event.raw(), 0)) })
    }

    fn wait_event(&self, event: &EventId) -> Result<()> {
        // SAFETY: the event is live.
        self.with(|| unsafe { call!(cuEventSynchronize(event.raw())) })
    }

    fn has_passed(&self, event: &EventId) -> Result<bool> {
        // SAFETY: the event is live.
        self.with(|| match unsafe { call_raw!(cuEventQuery(event.raw())) } {
            Some(NOT_READY) => Ok(false),
            code => check("cuEventQuery", code).map(|()| true),
        })
    }

    fn allocate(&self, len: usize, stream: &StreamId) -> Result<u64> {
        match &self.allocator {
            Allocator::Pool(pool) => pool.allocate(self.context(), len, stream),
            Allocator::Cache(cache) => cache.allocate(self.context(), len, stream),
        }
    }

    unsafe fn free(&self, address: u64, len: usize, stream: &StreamId) -> Result<()> {
        match &self.allocator {
            Allocator::Pool(_) => {
                // SAFETY: the caller's promise.
                self.with(|| unsafe { call!(cuMemFreeAsync(address, stream.raw())) })
            }
            Allocator::Cache(cache) => {
                self.synchronize(stream).map(|()| cache.give_back(address, len))
            }
        }
    }

    fn trim(&self, keep: usize) -> Result<()> {
        match &self.allocator {
            Allocator::Pool(pool) => pool.trim(self.context(), keep),
            Allocator::Cache(cache) => cache.trim(self.context(), keep),
        }
    }

    fn pool_bytes(&self) -> Result<usize> {
        match &self.allocator {
            Allocator::Pool(pool) => pool.bytes(self.context()),
            Allocator::Cache(cache) => Ok(cache.bytes()),
        }
    }

    fn free_bytes(&self) -> Result<usize> {
        self.context().free_bytes()
    }

    fn admit_foreign(&self, memory: Range<u64>) -> Result<()> {
        if self.can_read(memory.start)? && self.can_read(memory.end - 1)? {
            return Ok(());
        }
        Err(Error::invalid_argument(format!("{memory:#x?} is no memory of {}", self.info.selector)))
    }

    fn dismiss_foreign(&self, _memory: Range<u64>, release: &mut dyn FnMut()) {
        // cudarc frees a slice in whatever context the thread has, and the reaper has none.
        let _ = self.with(|| {
            release();
            Ok(())
        });
    }

    unsafe fn pin(&self, address: usize, len: usize) -> Result<()> {
        // The registration is portable, so that a result is also pinned for the process's other
        // GPUs.
        let flags = sys::CU_MEMHOSTREGISTER_PORTABLE;
        // SAFETY: the caller's promise.
        self.with(|| unsafe { call!(cuMemHostRegister_v2(address as _, len, flags)) })
    }

    unsafe fn unpin(&self, address: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        self.with(|| unsafe { call!(cuMemHostUnregister(address as _)) })
    }

    fn is_pinned(&self, range: Range<usize>) -> bool {
        use sys::CUpointer_attribute::*;
        let mut wanted = [
            CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
            CU_POINTER_ATTRIBUTE_RANGE_SIZE,
        ];
        let mut kind = 0_u32;
        let mut start = 0_usize;
        let mut len = 0_usize;
        let mut answers: [*mut c_void; 3] =
            [(&raw mut kind).cast(), (&raw mut start).cast(), (&raw mut len).cast()];
        // SAFETY: each answer has its attribute's type. Unknown memory answers zeros, and no error.
        let asked = self.with(|| unsafe {
            let wanted = wanted.as_mut_ptr();
            let answers = answers.as_mut_ptr();
            call!(cuPointerGetAttributes(3, wanted, answers, range.start as u64))
        });
        asked.is_ok()
            && kind == sys::CUmemorytype::CU_MEMORYTYPE_HOST as u32
            && start <= range.start
            && range.end - start <= len
    }

    fn is_mapped(&self, address: usize) -> bool {
        self.can_read(address as u64).unwrap_or(false)
    }

    fn load(&self, module: &Module, name: &'static CStr) -> Result<()> {
        self.modules.function(module, name).map(drop)
    }

    unsafe fn copy(&self, direction: Direction, span: Span, stream: &StreamId) -> Result<()> {
        let Span { host, device, len } = span;
        // SAFETY: the caller's promise.
        self.with(|| unsafe {
            match direction {
                Direction::Upload => {
                    call!(cuMemcpyHtoDAsync_v2(device, host as _, len, stream.raw()))
                }
                Direction::Download => {
                    call!(cuMemcpyDtoHAsync_v2(host as _, device, len, stream.raw()))
                }
            }
        })
    }

    unsafe fn launch(&self, launch: &Launch<'_>, stream: &StreamId) -> Result<()> {
        let function = self.modules.function(launch.module, launch.name)?;
        let &Launch { blocks, shared_bytes, argument, .. } = launch;
        let threads = THREADS as u32;
        let mut arguments = [argument.cast_mut()];
        // SAFETY: the caller's promise, and the driver only reads the argument.
        self.with(|| unsafe {
            call!(cuLaunchKernel(
                function,
                blocks,
                1,
                1,
                threads,
                1,
                1,
                shared_bytes,
                stream.raw(),
                arguments.as_mut_ptr(),
                ptr::null_mut()
            ))
        })
    }

    unsafe fn fill(&self, address: u64, len: usize, byte: u8, stream: &StreamId) -> Result<()> {
        // SAFETY: the caller's promise.
        self.with(|| unsafe { call!(cuMemsetD8Async(address, byte, len, stream.raw())) })
    }

    #[cfg(feature = "testing")]
    fn pause(&self, duration: std::time::Duration, stream: &StreamId) -> Result<()> {
        extern "C" fn sleep(micros: *mut c_void) {
            std::thread::sleep(std::time::Duration::from_micros(micros.addr() as u64));
        }
        let micros = ptr::without_provenance_mut(duration.as_micros() as usize);
        // SAFETY: the function makes no CUDA call, and its argument is a plain number.
        self.with(|| unsafe { call!(cuLaunchHostFunc(stream.raw(), Some(sleep), micros)) })
    }
}
