//! One call's work on its stream: its memory, its launches, and what it needs to hear back.

use std::mem;
use std::sync::Arc;

use arrow_buffer::ArrowNativeType;
use arrow_schema::DataType;
use smallvec::SmallVec;

use super::Uses;
use super::kernels::{CopyBytes, Fault, List, Piece, StoreWords};
use crate::column::{DeviceBuffer, DeviceColumn, Node, Window};
use crate::completion::{DrainOnDrop, Fence};
use crate::driver::{Access, AllowedRanges, Direction, Kernel, Span, StreamId};
use crate::error::{Error, Result};
use crate::memory::{ALIGNMENT, DeviceBlock, Grant};
use crate::transfer::Engine;

const CHECKS_A_PAGE: usize = 512;

/// A column's buffers after its validity, and its children.
pub(super) type Contents = (SmallVec<[DeviceBuffer; 2]>, Vec<DeviceColumn>);

/// Makes the error for the first row that failed a check.
type Complaint = Box<dyn FnOnce(usize) -> Error>;

/// It holds its inputs and all that it allocates until it ends. Only scratch goes sooner: at the
/// next wait after its buffer is dropped.
pub(super) struct Job<'a> {
    pub(super) engine: &'a Engine,
    pub(super) stream: &'a StreamId,
    /// The inputs' writes, which the stream waits for.
    awaited: Vec<Arc<Fence>>,
    grant: Grant<'a>,
    uses: Uses,
    /// What the kernels may read and write: the inputs, and what the job has allocated.
    allowed: AllowedRanges,
    scratch: Vec<Arc<DeviceBlock>>,
    /// A word for each complaint, which stays zero unless a kernel reports a row.
    check_pages: Vec<DeviceBuffer>,
    complaints: Vec<Complaint>,
    has_ended: bool,
}

impl<'a> Job<'a> {
    pub(super) fn new(engine: &'a Engine, stream: &'a StreamId, awaited: Vec<Arc<Fence>>) -> Self {
        let (grant, (scratch, check_pages, complaints)) =
            (engine.pools.device.grant(&engine.call_options), Default::default());
        Self {
            engine,
            stream,
            awaited,
            grant,
            uses: Uses::default(),
            allowed: AllowedRanges::new(&**engine.driver()),
            scratch,
            check_pages,
            complaints,
            has_ended: false,
        }
    }

    /// Adds a column to the inputs. Its writes must be done, or the stream must wait for them.
    pub(super) fn hold(&mut self, column: &DeviceColumn) {
        column.for_each_buffer(&mut |buffer| self.hold_buffer(buffer));
    }

    fn hold_buffer(&mut self, buffer: &DeviceBuffer) {
        if let Some(block) = buffer.block() {
            self.uses.hold(block, Access::Read);
            self.allowed.allow(buffer.address(), buffer.len(), Access::Read);
        }
    }

    /// Adds any buffer of this device to them.
    pub(super) fn read(&mut self, buffer: &DeviceBuffer) -> Result<()> {
        buffer.unfinished_write().map_or(Ok(()), |write| write.hold_back(self.stream))?;
        self.hold_buffer(buffer);
        Ok(())
    }

    /// A buffer for kernels to fill. Its padding is zeroed, and they may write zeros over that.
    pub(super) fn allocate(&mut self, len: usize) -> Result<DeviceBuffer> {
        self.allocate_zeroed_from(len - len % ALIGNMENT, len)
    }

    pub(super) fn zeroed(&mut self, len: usize) -> Result<DeviceBuffer> {
        self.allocate_zeroed_from(0, len)
    }

    fn allocate_zeroed_from(&mut self, first_zero: usize, len: usize) -> Result<DeviceBuffer> {
        let Some(block) = self.block(len)? else { return Ok(DeviceBuffer::EMPTY) };
        self.uses.hold(&block, Access::Write);
        self.allowed.allow(block.address(), len.next_multiple_of(ALIGNMENT), Access::Write);
        self.zero_from(&block, first_zero)?;
        Ok(DeviceBuffer::new(&block, 0, len))
    }

    /// 64-bit words that no result will show.
    pub(super) fn scratch(&mut self, words: usize) -> Result<DeviceBuffer> {
        let len = words.saturating_mul(8);
        let Some(block) = self.block(len)? else { return Ok(DeviceBuffer::EMPTY) };
        self.allowed.allow(block.address(), len, Access::Write);
        Ok(DeviceBuffer::new(self.scratch.push_mut(block), 0, len))
    }

    pub(super) fn zeroed_scratch(&mut self, words: usize) -> Result<DeviceBuffer> {
        let buffer = self.scratch(words)?;
        buffer.block().map_or(Ok(()), |block| self.zero_from(block, 0)).map(|()| buffer)
    }

    /// Scratch that holds these words.
    pub(super) fn store(&mut self, words: &[u64]) -> Result<DeviceBuffer> {
        let buffer = self.scratch(words.len())?;
        let store =
            |(first, words): (u64, _)| StoreWords { to: buffer.address() + 8 * first, words };
        // SAFETY: the buffer has a word for each.
        unsafe { self.launch_all(List::each(words).map(store))? };
        Ok(buffer)
    }

    /// # Safety
    /// The job must hold the window's block.
    pub(super) unsafe fn copy(&mut self, from: Window<'_>) -> Result<DeviceBuffer> {
        let to = self.allocate(from.len)?;
        // SAFETY: the caller's promise, and both are equally long.
        unsafe {
            self.launch_all(CopyBytes::each(&[Piece::new(from.address, to.address(), from.len)]))?
        };
        Ok(to)
    }

    fn block(&mut self, len: usize) -> Result<Option<Arc<DeviceBlock>>> {
        if len == 0 {
            return Ok(None);
        }
        let len = len.checked_next_multiple_of(ALIGNMENT).unwrap_or(usize::MAX);
        loop {
            match self.grant.allocate(len, Some(self.stream)) {
                Err(Error::OutOfMemory { .. }) if self.scratch.iter().any(is_unused) => {
                    self.wait()?
                }
                allocated => return allocated.map(|block| Some(Arc::new(block))),
            }
        }
    }

    /// The block must be this job's own.
    fn zero_from(&self, block: &DeviceBlock, first: usize) -> Result<()> {
        let start = block.address() + first as u64;
        match (block.end() - start) as usize {
            0 => Ok(()),
            // SAFETY: the range is the block's, which the job holds and nobody else has.
            len => unsafe { self.engine.driver().fill(start, len, 0, self.stream) },
        }
    }

    /// # Safety
    /// The kernel may read only within memory that the job holds, and write only within what the
    /// job allocated.
    pub(super) unsafe fn launch(&self, kernel: impl Kernel) -> Result<()> {
        // SAFETY: the caller's promise. The stream has waited for the inputs' writers, and the job
        // holds all that it allows until a fence or a wait stands for the kernel.
        unsafe { kernel.launch(&self.allowed, &**self.engine.driver(), self.stream) }
    }

    /// # Safety
    /// As for [`Self::launch`].
    pub(super) unsafe fn launch_all(&self, kernels: impl IntoIterator<Item: Kernel>) -> Result<()> {
        // SAFETY: the caller's promise.
        kernels.into_iter().try_for_each(|kernel| unsafe { self.launch(kernel) })
    }

    /// A place for a kernel to report a row, which then fails the job. The kernel must be launched
    /// before the next [`Self::fetch`].
    pub(super) fn check(
        &mut self,
        complaint: impl FnOnce(usize) -> Error + 'static,
    ) -> Result<Fault> {
        let (page, slot) =
            (self.complaints.len() / CHECKS_A_PAGE, self.complaints.len() % CHECKS_A_PAGE);
        if page == self.check_pages.len() {
            let page = self.zeroed_scratch(CHECKS_A_PAGE)?;
            self.check_pages.push(page);
        }
        self.complaints.push(Box::new(complaint));
        Ok(Fault { word: self.check_pages[page].address() + 8 * slot as u64, first_row: 0 })
    }

    /// A check of where a column's rows point. A trusted one cannot fail it, and gets none.
    pub(super) fn check_bounds(&mut self, trusted: bool, name: &str) -> Result<Fault> {
        if trusted {
            return Ok(Fault::default());
        }
        let name = name.to_owned();
        self.check(move |_| out_of_bounds(&name))
    }

    /// Waits for the work so far, and fails if any check did.
    pub(super) fn settle_checks(&mut self) -> Result<()> {
        if self.complaints.is_empty() { Ok(()) } else { self.fetch(&DeviceBuffer::EMPTY).map(drop) }
    }

    /// The same, and gives the words of a buffer that the job allocated.
    pub(super) fn fetch(&mut self, words: &DeviceBuffer) -> Result<Vec<u64>> {
        // A copy to ordinary memory would do the waiting inside the driver, in other threads' way.
        self.wait()?;
        let mut complaints = mem::take(&mut self.complaints).into_iter();
        for page in &self.check_pages {
            let reports =
                self.download::<u64>(page.window(0..8 * complaints.len().min(CHECKS_A_PAGE)))?;
            if let Some((report, complaint)) =
                reports.into_iter().zip(&mut complaints).find(|&(report, _)| report != 0)
            {
                return Err(complaint(!report as usize));
            }
        }
        self.download(words.window(0..words.len()))
    }

    /// The job must hold the window's block.
    pub(super) fn download<T: ArrowNativeType>(&self, from: Window<'_>) -> Result<Vec<T>> {
        let (driver, mut words) =
            (self.engine.driver(), vec![T::default(); from.len / size_of::<T>()]);
        let span = Span {
            host: words.as_mut_ptr() as usize,
            device: from.address,
            len: size_of_val(&*words),
        };
        if span.len > 0 {
            let drain = DrainOnDrop::new(self.engine.health(), &**driver, self.stream);
            // SAFETY: the window keeps its block, and the stream is drained before `words` can go.
            unsafe { driver.copy(Direction::Download, span, self.stream)? };
            driver.synchronize(self.stream)?;
            drain.disarm();
        }
        Ok(words)
    }

    /// Blocks until the work so far is done.
    pub(super) fn wait(&mut self) -> Result<()> {
        let terms = &self.engine.call_options;
        // Someone's long kernel is waited for in a way that a cancellation can end.
        if terms.cancellation.is_some() {
            self.awaited.drain(..).try_for_each(|write| terms.wait_for(&write))?;
            terms.check()?;
        }
        self.engine.driver().synchronize(self.stream)?;
        let mut freed = 0;
        for block in self.scratch.extract_if(.., |block| is_unused(block)) {
            self.allowed.revoke(block.address());
            freed += block.footprint();
        }
        self.grant.forget(freed);
        Ok(())
    }

    /// A column that starts at row zero of these buffers. Its nulls are not counted.
    ///
    /// # Safety
    /// As for [`DeviceColumn::new`], once the job's work is done.
    pub(super) unsafe fn column(
        &self,
        data_type: &DataType,
        len: usize,
        validity: Option<DeviceBuffer>,
        (buffers, children): Contents,
        trusted: bool,
    ) -> DeviceColumn {
        let data_type = data_type.clone();
        let node =
            Node { data_type, len, offset: 0, null_count: None, validity, buffers, children };
        // SAFETY: the caller's promise.
        unsafe { DeviceColumn::new(node, self.engine.id, trusted) }
    }

    pub(super) fn end(mut self) -> Result<Arc<Fence>> {
        self.leave_fences()
    }

    fn leave_fences(&mut self) -> Result<Arc<Fence>> {
        self.has_ended = true;
        self.scratch.iter().for_each(|block| self.uses.hold(block, Access::Write));
        mem::take(&mut self.uses).end(self.engine, self.stream)
    }
}

impl Drop for Job<'_> {
    fn drop(&mut self) {
        if !self.has_ended {
            let _ = self.leave_fences();
        }
    }
}

fn is_unused(block: &Arc<DeviceBlock>) -> bool {
    Arc::strong_count(block) == 1
}

pub(super) fn out_of_bounds(name: &str) -> Error {
    Error::invalid_array(name, "an offset, a view, a key or a run end points out of bounds")
}
