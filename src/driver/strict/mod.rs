//! A wrapper that makes any driver as strict as the hardware, and more awkward.

mod rules;
mod wrapper;

use std::collections::{BTreeSet, HashMap};
use std::ffi::CStr;
use std::fmt;
use std::sync::{Arc, Weak};
use std::thread::{self, ThreadId};
use std::time::Duration;

use parking_lot::Mutex;

use self::rules::{Rules, Verdict};
use self::wrapper::Wrapper;
use super::{Direction, Driver, SharedDriver, Span, Stream, out_of_memory};
use crate::error::{Error, Result};

/// A kind of driver call that [`Strict`] counts and can fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Call {
    /// Making a stream.
    CreateStream,
    /// Making an event.
    CreateEvent,
    /// Recording an event on a stream.
    Record,
    /// Making a stream wait for an event.
    StreamWait,
    /// Blocking until an event has passed.
    WaitEvent,
    /// Blocking until a stream is empty.
    Synchronize,
    /// Allocating device memory.
    Allocate,
    /// Freeing device memory.
    Free,
    /// Giving cached device memory back.
    Trim,
    /// Pinning host memory.
    Pin,
    /// Unpinning host memory.
    Unpin,
    /// Queueing a copy to the device.
    CopyToDevice,
    /// Queueing a copy to the host.
    CopyToHost,
    /// Queueing a kernel.
    Launch,
    /// Queueing zeros over device memory.
    Fill,
    /// Asking whether an event has passed.
    QueryEvent,
    /// Loading a kernel as a device opens.
    Load,
    /// Asking whether it can copy straight from another device.
    ReachPeer,
    /// Queueing a copy from another device.
    CopyFromPeer,
    /// Queueing a move of unified memory.
    Prefetch,
}

/// How an injected failure looks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Fault {
    /// An [`Error::Driver`], after which the device works.
    Transient,
    /// The driver's out-of-memory code. From an allocation it becomes [`Error::OutOfMemory`].
    OutOfMemory,
    /// An [`Error::DeviceLost`], from this call and from every later one.
    Fatal,
}

/// What a device holds from its driver. All zero once the device and its data are gone.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Resources {
    /// Device allocations.
    pub allocations: usize,
    /// Pinned regions of host memory.
    pub pinned_regions: usize,
    /// Streams.
    pub streams: usize,
    /// Events.
    pub events: usize,
}

/// Watches and disturbs the driver of one [`Device`](crate::Device), a GPU or the host.
///
/// It refuses what CUDA refuses, notices uses of memory that no event orders, poisons fresh and
/// freed device memory, counts calls, and fails the ones you choose. Clones share their state.
/// Only [`Strict::read`] calls the device.
///
/// ```
/// use pinframe::arrow_array::Int64Array;
/// use pinframe::testing::{Call, Fault, Strict};
/// use pinframe::{Device, Error};
///
/// let strict = Strict::new();
/// let device = Device::builder().strict(&strict).build()?;
/// let numbers = Int64Array::from(vec![1, 2, 3]);
///
/// strict.fail_every(Call::Allocate, Fault::OutOfMemory);
/// assert!(matches!(device.upload(&numbers), Err(Error::OutOfMemory { .. })));
///
/// strict.clear_faults();
/// assert_eq!(device.upload(&numbers)?.len(), 3);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Default)]
pub struct Strict(Arc<Mutex<StrictState>>);

#[derive(Default)]
struct StrictState {
    wrapped: Option<Weak<dyn Driver>>,
    rules: Rules,
    streams: usize,
    kernels: BTreeSet<&'static CStr>,
    violations: Vec<String>,
    counts: HashMap<Call, u64>,
    waits: HashMap<ThreadId, u64>,
    own_calls: HashMap<ThreadId, u64>,
    holds: usize,
    on_copy: Option<Box<dyn Fn(Call, usize) + Send + Sync>>,
    countdown: Option<(u64, Fault)>,
    always: HashMap<Call, Fault>,
    injected: u64,
    lost: bool,
    delay_seed: Option<u64>,
}

impl Strict {
    /// A wrapper that adds no delays.
    pub fn new() -> Self {
        Self::default()
    }

    /// A wrapper that also holds streams back before some copies and kernels, as drawn from `seed`.
    pub fn with_delays(seed: u64) -> Self {
        Self(Arc::new(Mutex::new(StrictState { delay_seed: Some(seed), ..StrictState::default() })))
    }

    /// The calls of one kind since the last reset, failed ones included. How many a job takes may
    /// change between releases.
    pub fn count(&self, call: Call) -> u64 {
        self.0.lock().counts.get(&call).copied().unwrap_or(0)
    }

    /// The calls of all kinds since the last reset.
    pub fn total(&self) -> u64 {
        self.0.lock().counts.values().sum()
    }

    /// How often the current thread has blocked for the device's work since the last reset.
    #[doc(hidden)]
    pub fn waits(&self) -> u64 {
        self.0.lock().waits.get(&thread::current().id()).copied().unwrap_or(0)
    }

    /// The calls of all kinds that the current thread has made since the last reset.
    #[doc(hidden)]
    pub fn own_calls(&self) -> u64 {
        self.0.lock().own_calls.get(&thread::current().id()).copied().unwrap_or(0)
    }

    /// Until the guard is dropped or the device lost, no queued work is seen to end, as if the link
    /// had stalled. So a test can be sure that a transfer is in flight.
    pub fn hold_copies(&self) -> CopiesHeld {
        self.0.lock().holds += 1;
        CopiesHeld(self.clone())
    }

    /// Tells `observer` each copy's kind and length, in the order in which they are queued. It must
    /// call neither this wrapper nor its device.
    #[doc(hidden)]
    pub fn on_copy(&self, observer: impl Fn(Call, usize) + Send + Sync + 'static) {
        self.0.lock().on_copy = Some(Box::new(observer));
    }

    /// The names of pinframe's kernels that were launched so far, in alphabetical order.
    #[doc(hidden)]
    pub fn kernels(&self) -> Vec<String> {
        self.0.lock().kernels.iter().map(|name| name.to_string_lossy().into_owned()).collect()
    }

    /// Sets the counts of calls and waits to zero.
    pub fn reset_counts(&self) {
        let mut state = self.0.lock();
        state.counts.clear();
        state.waits.clear();
        state.own_calls.clear();
    }

    /// Fails one call of any kind, after letting `n` pass.
    pub fn fail_nth(&self, n: u64, fault: Fault) {
        self.0.lock().countdown = Some((n, fault));
    }

    /// Fails every call of one kind.
    pub fn fail_every(&self, call: Call, fault: Fault) {
        self.0.lock().always.insert(call, fault);
    }

    /// Stops injecting failures. A device that was lost stays lost.
    pub fn clear_faults(&self) {
        let mut state = self.0.lock();
        state.countdown = None;
        state.always.clear();
    }

    /// How many failures were injected so far.
    pub fn faults_injected(&self) -> u64 {
        self.0.lock().injected
    }

    /// Each broken rule so far, in words.
    pub fn violations(&self) -> Vec<String> {
        self.0.lock().violations.clone()
    }

    /// What the device holds from its driver now.
    pub fn live(&self) -> Resources {
        let StrictState { rules, streams, .. } = &*self.0.lock();
        Resources {
            allocations: rules.allocations(),
            pinned_regions: rules.pinned_regions(),
            streams: *streams,
            events: rules.events.len(),
        }
    }

    pub(crate) fn wrap(&self, driver: SharedDriver) -> SharedDriver {
        self.0.lock().wrapped = Some(Arc::downgrade(&driver));
        Arc::new(Wrapper { driver, state: self.0.clone() })
    }

    /// # Safety
    /// If the range is an allocation of the wrapped driver, it must stay alive and unwritten.
    pub(crate) unsafe fn read_range(&self, device: u64, len: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; len];
        let span = Span { host: bytes.as_mut_ptr() as usize, device, len };
        if len == 0 {
            return Ok(bytes);
        }
        let driver = {
            let mut state = self.0.lock();
            let ours = state.rules.is_allocated(span);
            state.wrapped.as_ref().and_then(Weak::upgrade).filter(|_| ours)
        };
        let driver = driver.ok_or(Error::WrongDevice)?;
        let stream = Stream::new(&driver)?;
        // SAFETY: the caller keeps the source, and `bytes` outlives the wait below.
        unsafe { driver.copy(Direction::Download, span, &stream)? };
        driver.synchronize(&stream)?;
        Ok(bytes)
    }
}

/// The guard of [`Strict::hold_copies`].
#[derive(Debug)]
#[must_use = "copies are held only while this lives"]
pub struct CopiesHeld(Strict);

impl Drop for CopiesHeld {
    fn drop(&mut self) {
        self.0.0.lock().holds -= 1;
    }
}

impl fmt::Debug for Strict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Strict").field("live", &self.live()).finish_non_exhaustive()
    }
}

impl StrictState {
    /// Counts a call, and decides whether it fails.
    fn admit(&mut self, call: Call) -> Result<()> {
        const CALL: &str = "a driver call (injected failure)";
        *self.counts.entry(call).or_default() += 1;
        *self.own_calls.entry(thread::current().id()).or_default() += 1;
        let due = self.countdown.take_if(|(left, _)| *left == 0).map(|(_, fault)| fault);
        if let Some((left, _)) = &mut self.countdown {
            *left -= 1;
        }
        let fault = due.or(self.always.get(&call).copied());
        self.injected += u64::from(fault.is_some());
        self.lost |= fault == Some(Fault::Fatal);
        if self.lost {
            let name = "CUDA_ERROR_ILLEGAL_ADDRESS".into();
            return Err(Error::DeviceLost { call: CALL, code: 700, name });
        }
        match fault {
            None => Ok(()),
            Some(Fault::OutOfMemory) => Err(out_of_memory(CALL)),
            Some(_) => {
                Err(Error::Driver { call: CALL, code: 999, name: "CUDA_ERROR_UNKNOWN".into() })
            }
        }
    }

    fn enforce(&mut self, verdict: Verdict) -> Result<()> {
        verdict.map_err(|violation| {
            self.violations.push(violation.into());
            Error::Driver { call: violation, code: 1, name: "CUDA_ERROR_INVALID_VALUE".into() }
        })
    }

    fn is_held(&self) -> bool {
        self.holds > 0 && !self.lost
    }

    fn note_wait(&mut self) {
        *self.waits.entry(thread::current().id()).or_default() += 1;
    }

    /// Draws a delay of up to half a millisecond for one copy in four.
    fn next_delay(&mut self) -> Option<Duration> {
        let seed = self.delay_seed.as_mut()?;
        // This is Knuth's MMIX generator, whose high bits are the good ones.
        *seed =
            seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        let micros = *seed >> 53;
        (micros < 512).then(|| Duration::from_micros(micros))
    }
}
