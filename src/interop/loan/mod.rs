//! Lending device memory to a user's own kernels.

mod element;
mod stream;
mod view;

use std::cell::RefCell;
use std::fmt;
use std::marker::PhantomData;

use arrow_buffer::ArrowNativeType;
pub(crate) use stream::{LoanStream, is_primary_of};
pub use view::{Borrower, Lent, LentMut, OnHost, OnStream};

use self::element::{check_offsets, check_values};
use crate::column::{ColumnMut, DeviceBuffer, DeviceColumn, Layout, Window};
use crate::compute::{Compute, Uses, Values, values_of};
use crate::driver::Access;
use crate::error::{Error, Result};

/// Columns and buffers on loan to one CUDA stream, or to this thread on the host device.
///
/// Each method makes the stream wait for the data, and gives a view to launch a kernel with. Queue
/// those kernels on that stream before the loan ends. From then on pinframe orders its own work
/// after them, and keeps the memory until they are done, whatever you drop. The host waits for
/// none of this, except that on the host device this thread is the one that waits for the data.
/// A loan that is forgotten leaks its memory, and orders nothing.
///
/// ```
/// use pinframe::Device;
/// use pinframe::arrow_array::{Array, Float64Array, Int64Array};
/// use pinframe::arrow_schema::DataType;
///
/// let device = Device::host()?;
/// let minutes = device.upload(&Int64Array::from(vec![30, 90]))?;
/// let mut hours = device.allocate_column(&DataType::Float64, 2)?;
///
/// let loan = device.lend_to_host()?;
/// for (hours, &minutes) in loan.values_mut::<f64>(&mut hours)?.iter_mut().zip(loan.values::<i64>(&minutes)?) {
///     *hours = minutes as f64 / 60.0;
/// }
/// loan.end()?;
/// assert_eq!(*device.download(&hours)?, Float64Array::from(vec![0.5, 1.5]));
/// # Ok::<(), pinframe::Error>(())
/// ```
///
/// What is lent for writing stays borrowed until the loan ends:
///
/// ```compile_fail,E0502
/// # let device = pinframe::Device::host()?;
/// # let mut column = device.allocate_column(&pinframe::arrow_schema::DataType::Int8, 2)?;
/// let loan = device.lend_to_host()?;
/// loan.values_mut::<i8>(&mut column)?;
/// device.download(&column)?;
/// # Ok::<(), pinframe::Error>(())
/// ```
///
/// # cudarc's copies and libraries
/// [`Lent`] implements cudarc's `DevicePtr`, and [`LentMut`] also its `DevicePtrMut`. So
/// `memcpy_dtoh`, `memcpy_htod`, `memcpy_dtod`, `memset_zeros` and libraries such as cuBLAS take a
/// view wherever they take a `CudaSlice`.
///
/// ```no_run
/// use pinframe::Device;
/// use pinframe::arrow_array::Float32Array;
/// use pinframe::cudarc::driver::CudaContext;
///
/// let device = Device::cuda(0)?;
/// let stream = CudaContext::new(0)?.new_stream()?;
/// let mut column = device.upload(&Float32Array::from(vec![1.0, 2.0]))?;
///
/// let loan = device.lend(&stream)?;
/// let mut values = loan.values_mut::<f32>(&mut column)?;
/// assert_eq!(stream.clone_dtoh(&values)?, [1.0, 2.0]);
/// stream.memcpy_htod(&[3.0, 4.0], &mut values)?;
/// loan.end()?;
/// assert_eq!(*device.download(&column)?, Float32Array::from(vec![3.0, 4.0]));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// Make those calls on the loan's stream, where they add no wait. On any other stream they give the
/// same result, but each call blocks until both streams are done. Later uses of the loan's columns
/// then also wait for all the work that the context had queued when the loan ended. The end itself
/// blocks for that work if the context is not the GPU's primary one, or the driver is older than
/// CUDA 12.5. A kernel's launch is different: it must be on the loan's stream.
///
/// - cudarc 0.19's `memcpy_dtoh` fills its whole destination, so a longer one reads past the view, as
///   it does past a `CudaSlice`. Give it exactly the view's length, or use `clone_dtoh`.
/// - cudarc takes a host slice for pageable memory, and does not wait for its copy. If the slice is
///   pinned, as a [`PinnedBuffer`](crate::PinnedBuffer) or a download may be, synchronize the stream
///   before you use or drop it.
/// - A view's `DeviceSlice::stream` is the context's default stream, and not the loan's. After
///   [`Device::lend_raw`](crate::Device::lend_raw) it opens the context through cudarc, and panics
///   if that fails.
/// - A graph would outlive the loan, so such a call makes the capture of a graph fail.
/// - cudarc does not tell the source of a `memcpy_dtod` to another context which stream reads it.
///   Synchronize that stream before the loan ends, or the copy may get other values.
///
/// # Errors
/// Each method can give [`Error::WrongType`], [`Error::WrongDevice`] or a driver's failure, and
/// those that may copy [`Error::OutOfMemory`].
#[must_use = "a loan ends when it is dropped"]
pub struct Loan<'a, On: Borrower> {
    compute: &'a Compute,
    /// The borrowing stream, or `None` if the borrower is this thread.
    stream: Option<LoanStream>,
    uses: RefCell<Uses>,
    /// This makes the loan invariant in `'a`, so that no mutable borrow can be shorter than the
    /// loan. It also makes it not `Send`, since a stream's handle may name the stream of whichever
    /// thread uses it.
    _marker: PhantomData<*mut (&'a (), On)>,
}

impl<'a, On: Borrower> Loan<'a, On> {
    /// # Safety
    /// Without a stream, the host must be able to use the device's own memory. There must be one
    /// if and only if `On` is [`OnStream`].
    pub(crate) unsafe fn new(compute: &'a Compute, stream: Option<LoanStream>) -> Self {
        Self { compute, stream, uses: RefCell::default(), _marker: PhantomData }
    }

    /// Lends the values of a column's rows, including whatever lies under its nulls. `T` must be
    /// the type that they are stored as:
    ///
    /// | Column | Values |
    /// | --- | --- |
    /// | Numbers, decimals and temporals | One a row, of arrow-rs's native type |
    /// | Boolean | `u8`: a bit a row, from bit 0 of the first byte |
    /// | Utf8 and Binary, large or not | `u8`: all the bytes that [`Loan::offsets`] point into |
    /// | FixedSizeBinary | `u8`: the rows' bytes |
    /// | Views | `u128`: the views. [`Loan::buffer`] lends their payload. |
    /// | Dictionary | The keys |
    /// | Union | `i8`: the type ids |
    /// | FixedSizeList | The values of all the rows' items |
    ///
    /// Other columns have [children](DeviceColumn::sliced_child) to lend. Nothing is copied, except the
    /// bits of a slice that does not start on a byte.
    pub fn values<T: ArrowNativeType>(&self, column: &DeviceColumn) -> Result<On::View<'_, T>> {
        self.compute.engine.check_owns(column)?;
        let Values { column, buffer } = values_of(column)?;
        check_values::<T>(&column)?;
        match column.layout() {
            Layout::Bits => self.buffer(&self.compute.whole_bytes(&column, &column.buffers()[0])?),
            _ => self.read(column.window(buffer)),
        }
    }

    /// Lends the offsets of a column's rows, as `i32` or `i64`, with no copy. There is one for each
    /// row in list views and dense unions, and one more in strings, lists and maps. They need not
    /// start at zero.
    pub fn offsets<T: ArrowNativeType>(&self, column: &DeviceColumn) -> Result<On::View<'_, T>> {
        self.compute.engine.check_owns(column)?;
        self.read(column.window(check_offsets::<T>(column)?))
    }

    /// Lends a bit for each row, from bit 0 of the first byte, which is set unless the row is
    /// [null](crate::Device::null_count). Where the column has no bitmap and no row can be null,
    /// the view is empty, and a kernel gets a null pointer.
    ///
    /// The bitmap is copied for a slice that does not start on a byte. For the Null type, and for a
    /// dictionary, runs or a union with null values, it is made as by
    /// [`Device::all_valid`](crate::Device::all_valid).
    pub fn validity(&self, column: &DeviceColumn) -> Result<On::View<'_, u8>> {
        self.compute.engine.check_owns(column)?;
        if column.may_have_unmarked_nulls() {
            return self.buffer(&self.compute.all_valid(&[column])?.buffers()[0]);
        }
        match column.validity() {
            Some(bits) => self.buffer(&self.compute.whole_bytes(column, bits)?),
            None => self.buffer(&DeviceBuffer::EMPTY),
        }
    }

    /// Lends a whole buffer, as values of any type that it is aligned for, with no copy.
    pub fn buffer<T: ArrowNativeType>(&self, buffer: &DeviceBuffer) -> Result<On::View<'_, T>> {
        self.compute.engine.check_owns_buffer(buffer)?;
        self.read(buffer.window(0..buffer.len()))
    }

    /// Lends the same values as [`Loan::values`] for writing, from `&mut column` or
    /// [`DeviceBatch::column_by_name_mut`](crate::DeviceBatch::column_by_name_mut).
    /// [`ColumnMut::into_children`] reaches nested ones.
    ///
    /// The values change in place if nothing else holds their allocation. Otherwise the column
    /// first gets a copy of them, as with `Arc::make_mut`, and no other holder sees the change.
    /// Adopted memory is always copied, and so are small buffers that were uploaded together.
    ///
    /// Polars will no longer be told that the column is sorted, and one with keys, views or text is
    /// no longer [trusted](DeviceColumn::is_trusted).
    pub fn values_mut<T: ArrowNativeType>(
        &self,
        column: impl Into<ColumnMut<'a>>,
    ) -> Result<On::ViewMut<'_, T>> {
        let ColumnMut(column) = column.into();
        self.compute.engine.check_owns(column)?;
        check_values::<T>(&values_of(column)?.column)?;
        self.compute.make_writable(column)?;
        let Values { column, buffer } = values_of(column)?;
        // SAFETY: only the borrowed column holds this block.
        unsafe { self.write(column.window(buffer)) }
    }

    /// Lends a whole buffer for writing, as an output or as scratch space. Like
    /// [`Loan::values_mut`], it first copies a buffer that is shared.
    pub fn buffer_mut<T: ArrowNativeType>(
        &self,
        buffer: &'a mut DeviceBuffer,
    ) -> Result<On::ViewMut<'_, T>> {
        self.compute.engine.check_owns_buffer(buffer)?;
        if !buffer.is_exclusive() {
            *buffer = self.compute.copy(buffer)?;
        }
        // SAFETY: only the borrowed buffer holds this block.
        unsafe { self.write(buffer.window(0..buffer.len())) }
    }

    /// Ends the loan, as dropping it does, and reports a driver's failure. It records an event, and
    /// blocks only if that fails. If the stream has begun to capture a graph, the memory is leaked.
    ///
    /// It waits for more if cudarc used a view on [another stream](Loan#cudarcs-copies-and-libraries).
    pub fn end(mut self) -> Result<()> {
        self.record_fences()
    }

    fn read<T>(&self, window: Window<'_>) -> Result<On::View<'_, T>> {
        let len = self.hold::<T>(window, Access::Read)?;
        // SAFETY: the loan holds the block, so nothing will write it, and earlier writes come first.
        Ok(unsafe { On::view(self, window.address, len) })
    }

    /// # Safety
    /// Only a handle that stays borrowed for `'a` may hold the block.
    unsafe fn write<T>(&self, window: Window<'_>) -> Result<On::ViewMut<'_, T>> {
        let len = self.hold::<T>(window, Access::Write)?;
        // SAFETY: the caller's promise, and all earlier uses come first.
        Ok(unsafe { On::view_mut(self, window.address, len) })
    }

    /// Orders the borrower after the block's earlier work, and returns the number of values.
    fn hold<T>(&self, window: Window<'_>, access: Access) -> Result<usize> {
        self.compute.engine.health().check()?;
        let Some(block) = window.block else { return Ok(0) };
        if self.stream.is_none()
            && block.is_foreign()
            && self.compute.engine.driver().info().is_gpu()
        {
            return Err(Error::invalid_argument("the host cannot read a GPU's adopted memory"));
        }
        if !window.address.is_multiple_of(align_of::<T>() as u64) {
            let reason =
                format!("{:#x} is not aligned for {}", window.address, std::any::type_name::<T>());
            return Err(Error::invalid_argument(reason));
        }
        let earlier = match access {
            Access::Read => block.unfinished_write().into_iter().collect(),
            Access::Write => block.uses(),
        };
        for fence in &earlier {
            match &self.stream {
                Some(stream) => fence.make_stream_wait(stream.id())?,
                None => self.compute.engine.wait_for(fence)?,
            }
        }
        self.uses.borrow_mut().hold(block, access);
        Ok(window.len / size_of::<T>())
    }

    fn record_fences(&mut self) -> Result<()> {
        let Some(stream) = self.stream.take() else { return Ok(()) };
        let engine = &self.compute.engine;
        engine.check_process()?;
        stream.end(engine, self.uses.take())
    }
}

impl<On: Borrower> Drop for Loan<'_, On> {
    fn drop(&mut self) {
        let _ = self.record_fences();
    }
}

impl<On: Borrower> fmt::Debug for Loan<'_, On> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Loan").field("stream", &self.stream).finish_non_exhaustive()
    }
}
