//! One call's work on its stream: its memory, its launches, and the results that it reads back.

use std::mem;
use std::sync::Arc;

use arrow_array::ArrayRef;
use arrow_buffer::ArrowNativeType;
use arrow_schema::DataType;
use smallvec::SmallVec;

use super::Uses;
use super::kernels::{CopyBytes, FaultWord, List, Piece, StoreWords};
use crate::call::Call;
use crate::column::{DeviceBuffer, DeviceColumn, Node, Window};
use crate::completion::{DrainOnDrop, Fence};
use crate::driver::{Access, AllowedRanges, Direction, Kernel, Span, StreamId};
use crate::error::{Error, Result};
use crate::memory::{ALIGNMENT, DeviceBlock};
use crate::transfer::{DownloadOptions, Engine, place};
use crate::tuning::CHECKS_PER_PAGE;

/// A column's buffers after its validity, and its children.
pub(super) type Contents = (SmallVec<[DeviceBuffer; 2]>, Vec<DeviceColumn>);

/// Makes the error for the first row that failed a check.
type CheckError = Box<dyn FnOnce(usize) -> Error>;

/// A job holds its inputs and all that it allocates until it ends. Only scratch is freed sooner, at
/// the first wait after its buffer is dropped.
pub(super) struct Job<'a> {
    pub(super) engine: &'a Engine,
    pub(super) stream: &'a StreamId,
    /// The unfinished writes of the inputs, which the stream waits for.
    awaited: Vec<Arc<Fence>>,
    /// Nested transfers use the job's call, and so share its permit and its place in the queues.
    pub(super) call: &'a mut Call,
    uses: Uses,
    /// What the kernels may read and write: the inputs, and what the job has allocated.
    allowed: AllowedRanges,
    scratch: Vec<Arc<DeviceBlock>>,
    /// These hold a word for each check, which stays zero unless a kernel reports a row.
    check_pages: Vec<DeviceBuffer>,
    check_errors: Vec<CheckError>,
    has_ended: bool,
}

impl<'a> Job<'a> {
    pub(super) fn new(
        engine: &'a Engine,
        call: &'a mut Call,
        stream: &'a StreamId,
        awaited: Vec<Arc<Fence>>,
    ) -> Self {
        Self {
            engine,
            stream,
            awaited,
            call,
            uses: Uses::default(),
            allowed: AllowedRanges::new(&**engine.driver()),
            scratch: Vec::new(),
            check_pages: Vec::new(),
            check_errors: Vec::new(),
            has_ended: false,
        }
    }

    /// Adds a column to the inputs. Its writes must be done, or the stream must wait for them.
    pub(super) fn hold(&mut self, column: &DeviceColumn) {
        column.for_each_buffer_by_block(|buffer, is_new_block| match is_new_block {
            true => self.hold_buffer(buffer),
            false => self.allowed.allow(buffer.address(), buffer.len(), Access::Read),
        });
    }

    /// Blocks to download columns, which errors call `name`. It does not wait for the job's own kernels.
    pub(super) fn fetch_columns(
        &mut self,
        columns: Vec<DeviceColumn>,
        name: &str,
    ) -> Result<Vec<ArrayRef>> {
        let (engine, name) = (self.engine, name.to_owned());
        engine.wait(engine.download(self.call, columns, |_| name, &DownloadOptions::new(), None)?)
    }

    fn hold_buffer(&mut self, buffer: &DeviceBuffer) {
        if let Some(block) = buffer.block() {
            self.uses.hold(block, Access::Read);
            self.allowed.allow(buffer.address(), buffer.len(), Access::Read);
        }
    }

    /// Adds any buffer of this device to the inputs, and makes the stream wait for its writes.
    pub(super) fn read(&mut self, buffer: &DeviceBuffer) -> Result<()> {
        if let Some(write) = buffer.unfinished_write() {
            write.make_stream_wait(self.stream)?;
        }
        self.hold_buffer(buffer);
        Ok(())
    }

    /// Allocates a buffer for kernels to fill. Its padding is zeroed, and they may write zeros over
    /// that.
    pub(super) fn allocate(&mut self, len: usize) -> Result<DeviceBuffer> {
        self.allocate_zeroed_from(len - len % ALIGNMENT, len)
    }

    pub(super) fn zeroed(&mut self, len: usize) -> Result<DeviceBuffer> {
        self.allocate_zeroed_from(0, len)
    }

    /// Allocates buffers as [`Self::allocate`] or [`Self::zeroed`] does, but the small ones in shared blocks.
    pub(super) fn allocate_together(
        &mut self,
        lens: &[usize],
        is_zeroed: bool,
    ) -> Result<Vec<DeviceBuffer>> {
        let mut buffers = vec![DeviceBuffer::EMPTY; lens.len()];
        for extent in place(lens.iter().copied(), &self.engine.tuning) {
            let block = match &extent.members[..] {
                [only] if !is_zeroed => self.allocate(lens[only.item])?,
                _ => self.zeroed(extent.len)?,
            };
            for member in extent.members {
                buffers[member.item] =
                    block.slice(member.offset..member.offset + lens[member.item]);
            }
        }
        Ok(buffers)
    }

    /// Lets the kernels write a buffer of which other jobs write other parts at the same time. No fence can stand
    /// for all their writes, so each must wait for its own before the buffer is read.
    pub(super) fn share_for_writing(&mut self, buffer: &DeviceBuffer) -> Result<()> {
        self.read(buffer)?;
        if !buffer.is_empty() {
            self.allowed.allow(
                buffer.address(),
                buffer.len().next_multiple_of(ALIGNMENT),
                Access::Write,
            );
        }
        Ok(())
    }

    fn allocate_zeroed_from(&mut self, first_zero: usize, len: usize) -> Result<DeviceBuffer> {
        let Some(block) = self.block(len)? else { return Ok(DeviceBuffer::EMPTY) };
        self.uses.hold(&block, Access::Write);
        self.allowed.allow(block.address(), len.next_multiple_of(ALIGNMENT), Access::Write);
        self.zero_from(&block, first_zero)?;
        Ok(DeviceBuffer::new(&block, 0, len))
    }

    /// Allocates 64-bit words for intermediate values, which no result will include.
    pub(super) fn scratch(&mut self, words: usize) -> Result<DeviceBuffer> {
        let len = words.saturating_mul(8);
        let Some(block) = self.block(len)? else { return Ok(DeviceBuffer::EMPTY) };
        self.allowed.allow(block.address(), len, Access::Write);
        Ok(DeviceBuffer::new(self.scratch.push_mut(block), 0, len))
    }

    pub(super) fn zeroed_scratch(&mut self, words: usize) -> Result<DeviceBuffer> {
        let buffer = self.scratch(words)?;
        if let Some(block) = buffer.block() {
            self.zero_from(block, 0)?;
        }
        Ok(buffer)
    }

    /// Allocates scratch, and queues the writing of these words to it.
    pub(super) fn store(&mut self, words: &[u64]) -> Result<DeviceBuffer> {
        let buffer = self.scratch(words.len())?;
        // SAFETY: the buffer has a word for each.
        unsafe { self.store_in(&buffer, words)? };
        Ok(buffer)
    }

    /// # Safety
    /// The job must have allocated the buffer, with room for these words.
    pub(super) unsafe fn store_in(&self, buffer: &DeviceBuffer, words: &[u64]) -> Result<()> {
        let store =
            |(first, words): (u64, _)| StoreWords { to: buffer.address() + 8 * first, words };
        // SAFETY: the caller's promise.
        unsafe { self.launch_all(List::each(words).map(store)) }
    }

    /// Queues a copy of a window into a new buffer.
    ///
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

    /// Works like [`Self::copy`], but the driver copies, so that a program that only passes tensors
    /// loads no kernel.
    ///
    /// # Safety
    /// As for [`Self::copy`].
    pub(super) unsafe fn copy_by_driver(&mut self, from: Window<'_>) -> Result<DeviceBuffer> {
        let to = self.allocate(from.len)?;
        if from.len > 0 {
            let driver = self.engine.driver();
            let own = driver.as_peer();
            // SAFETY: the caller's promise, and both are equally long.
            unsafe {
                driver.copy_from_peer(&own, from.address, to.address(), from.len, self.stream)?
            };
        }
        Ok(to)
    }

    fn block(&mut self, len: usize) -> Result<Option<Arc<DeviceBlock>>> {
        if len == 0 {
            return Ok(None);
        }
        let len = len.checked_next_multiple_of(ALIGNMENT).unwrap_or(usize::MAX);
        let pool = &self.engine.pools.device;
        let mut block = pool.allocate(&mut self.call.permit, len, Some(self.stream));
        // Starting the job again would make the same scratch space, so it frees that here.
        if matches!(block, Err(Error::OutOfMemory { .. })) && self.scratch.iter().any(is_unused) {
            self.wait()?;
            block = pool.allocate(&mut self.call.permit, len, Some(self.stream));
        }
        Ok(Some(Arc::new(block?)))
    }

    /// Queues zeros from byte `first` to the end of a block, which must be this job's own.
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
        for kernel in kernels {
            // SAFETY: the caller's promise.
            unsafe { self.launch(kernel)? };
        }
        Ok(())
    }

    /// Returns a word in which a kernel can report a row, which then fails the job. The kernel must
    /// be launched before the next [`Self::fetch`].
    pub(super) fn check(
        &mut self,
        make_error: impl FnOnce(usize) -> Error + 'static,
    ) -> Result<FaultWord> {
        let page = self.check_errors.len() / CHECKS_PER_PAGE;
        let slot = self.check_errors.len() % CHECKS_PER_PAGE;
        if page == self.check_pages.len() {
            let page = self.zeroed_scratch(CHECKS_PER_PAGE)?;
            self.check_pages.push(page);
        }
        self.check_errors.push(Box::new(make_error));
        Ok(FaultWord { word: self.check_pages[page].address() + 8 * slot as u64, first_row: 0 })
    }

    /// Returns a check of where a column's rows point. A trusted column cannot fail it, and gets
    /// none.
    pub(super) fn check_bounds(&mut self, trusted: bool, name: &str) -> Result<FaultWord> {
        if trusted {
            return Ok(FaultWord::default());
        }
        let name = name.to_owned();
        self.check(move |_| out_of_bounds(&name))
    }

    /// Waits for the work so far, and fails if any check did.
    pub(super) fn settle_checks(&mut self) -> Result<()> {
        if self.check_errors.is_empty() {
            Ok(())
        } else {
            self.fetch(&DeviceBuffer::EMPTY).map(drop)
        }
    }

    /// Does what [`Self::settle_checks`] does, and returns the words of a buffer that the job
    /// allocated.
    pub(super) fn fetch(&mut self, words: &DeviceBuffer) -> Result<Vec<u64>> {
        // A copy to ordinary memory would do the waiting inside the driver, in other threads' way.
        self.wait()?;
        let mut check_errors = mem::take(&mut self.check_errors).into_iter();
        for page in &self.check_pages {
            let reports =
                self.download::<u64>(page.window(0..8 * check_errors.len().min(CHECKS_PER_PAGE)))?;
            if let Some((report, make_error)) =
                reports.into_iter().zip(&mut check_errors).find(|&(report, _)| report != 0)
            {
                return Err(make_error(!report as usize));
            }
        }
        self.download(words.window(0..words.len()))
    }

    /// Blocks to copy a few values to the host. The job must hold the window's block.
    pub(super) fn download<T: ArrowNativeType>(&self, from: Window<'_>) -> Result<Vec<T>> {
        let driver = self.engine.driver();
        let mut words = vec![T::default(); from.len / size_of::<T>()];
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

    /// Blocks until the work so far is done, and frees the scratch that is no longer used.
    pub(super) fn wait(&mut self) -> Result<()> {
        let options = &self.engine.call_options;
        // The driver's wait cannot be cancelled, so the application's long kernels are waited for
        // first.
        if options.cancellation.is_some() {
            for write in self.awaited.drain(..) {
                options.wait_for(&write)?;
            }
            options.check()?;
        }
        self.engine.driver().synchronize(self.stream)?;
        let mut freed = 0;
        for block in self.scratch.extract_if(.., |block| is_unused(block)) {
            self.allowed.revoke(block.address());
            freed += block.footprint();
        }
        self.call.permit.note_dropped(freed);
        Ok(())
    }

    /// Blocks until the work so far is done. Unlike the driver's own wait, it leaves the core to others.
    pub(super) fn wait_asleep(&self) -> Result<()> {
        let end = Fence::record(self.engine.driver(), self.stream)?;
        self.engine.call_options.sleep_until(&end)
    }

    /// Makes a column that starts at row zero of these buffers. Its nulls are not counted.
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
        for block in &self.scratch {
            self.uses.hold(block, Access::Write);
        }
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
