//! The calls that wait, as futures.

use std::sync::Arc;

use arrow_schema::DataType;
use tracing::{Dispatch, Span, dispatcher};

use super::{Concat, Device};
use crate::column::{DeviceColumn, Resident};
use crate::completion::{CallOptions, Cancellation, Promise, Transfer};
use crate::compute::{DeviceMatrix, FillValue, MatrixOptions};
use crate::error::Result;
use crate::transfer::{Download, DownloadOptions, Pending, Upload, UploadMerged};

/// Each of these only clones its arguments' handles and enqueues. A background thread then does what
/// the blocking call of the same name does, with the same result and the same errors.
///
/// Those threads start as needed, and end after five idle seconds. So the first call after such a pause
/// starts a thread, which pinning elsewhere in the process can delay. Up to 256 calls work at once, and
/// the rest queue. A call that waits for memory or for a kernel does not count, and a transfer that
/// waits its turn on the link has no thread.
impl Device {
    /// Runs any sequence of blocking calls in the background, as one [`Transfer`].
    ///
    /// Make them on the handle that `calls` is given. Once the transfer is dropped, calls on that
    /// handle and its clones fail with [`Cancelled`](crate::Error::Cancelled). A panic becomes
    /// [`Internal`](crate::Error::Internal).
    ///
    /// ```
    /// # use pinframe::arrow_array::{BooleanArray, Int64Array};
    /// let device = pinframe::Device::auto()?;
    /// let kept = device.spawn(|device| {
    ///     let numbers = device.upload(&Int64Array::from(vec![1, 2, 3]))?;
    ///     let mask = device.upload(&BooleanArray::from(vec![true, false, true]))?;
    ///     device.download(&device.filter(&numbers, &mask)?)
    /// });
    /// assert_eq!(kept.wait()?.len(), 2); // or `kept.await?`
    /// # Ok::<(), pinframe::Error>(())
    /// ```
    pub fn spawn<T: Send + 'static>(
        &self,
        calls: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Transfer<T> {
        self.in_background(|device, promise| {
            let outcome = device.engine.call_options.check().and_then(|()| calls(&device));
            device.conclude(promise, outcome);
        })
    }

    /// [`Device::upload`] as a future.
    pub fn upload_async<S: Upload + ?Sized>(&self, source: &S) -> Transfer<S::Resident> {
        let source = source.owned();
        self.transfer(move |device| device.start_upload(|engine, call| source.submit(engine, call)))
    }

    /// [`Device::upload_merged`] as a future.
    pub fn upload_merged_async<C: UploadMerged>(&self, chunks: &[C]) -> Transfer<C::Merged> {
        let chunks = chunks.to_vec();
        self.transfer(move |device| {
            device.start_upload(|engine, call| C::submit_merged(&chunks, engine, call))
        })
    }

    /// [`Device::download`] as a future.
    pub fn download_async<R: Download>(&self, resident: &R) -> Transfer<R::Host> {
        self.download_with_async(resident, &DownloadOptions::new())
    }

    /// [`Device::download_with`] as a future.
    pub fn download_with_async<R: Download>(
        &self,
        resident: &R,
        options: &DownloadOptions,
    ) -> Transfer<R::Host> {
        let (resident, options) = (resident.clone(), options.clone());
        self.transfer(move |device| {
            device.start_download(&resident, |resident, engine, call| {
                resident.submit(engine, call, &options)
            })
        })
    }

    /// [`Device::concat`] as a future.
    pub fn concat_async<C: Concat>(&self, chunks: &[C]) -> Transfer<C> {
        let chunks = chunks.to_vec();
        self.spawn(move |device| device.concat(&chunks))
    }

    /// [`Device::contiguous`] as a future.
    pub fn contiguous_async<R: Resident>(&self, resident: &R) -> Transfer<R::Contiguous> {
        self.spawn_on(resident, Self::contiguous)
    }

    /// [`Device::take`] as a future.
    pub fn take_async<R: Resident>(
        &self,
        resident: &R,
        indices: &DeviceColumn,
    ) -> Transfer<R::Contiguous> {
        let indices = indices.clone();
        self.spawn_on(resident, move |device, resident| device.take(resident, &indices))
    }

    /// [`Device::filter`] as a future.
    pub fn filter_async<R: Resident>(&self, resident: &R, mask: &DeviceColumn) -> Transfer<R> {
        let mask = mask.clone();
        self.spawn_on(resident, move |device, resident| device.filter(resident, &mask))
    }

    /// [`Device::null_count`] as a future.
    pub fn null_count_async(&self, column: &DeviceColumn) -> Transfer<usize> {
        self.spawn_on(column, Self::null_count)
    }

    /// [`Device::fill_null`] as a future.
    pub fn fill_null_async<R: Resident>(
        &self,
        resident: &R,
        value: impl Into<FillValue>,
    ) -> Transfer<R> {
        let value = value.into();
        self.spawn_on(resident, move |device, resident| device.fill_null(resident, value))
    }

    /// [`Device::cast`] as a future.
    pub fn cast_async<R: Resident>(&self, resident: &R, to: &DataType) -> Transfer<R> {
        let to = to.clone();
        self.spawn_on(resident, move |device, resident| device.cast(resident, &to))
    }

    /// [`Device::shrink`] as a future.
    pub fn shrink_async<R: Resident>(&self, resident: &R) -> Transfer<R> {
        self.spawn_on(resident, Self::shrink)
    }

    /// [`Device::matrix`] as a future.
    pub fn matrix_async(
        &self,
        resident: &impl Resident,
        options: &MatrixOptions,
    ) -> Transfer<DeviceMatrix> {
        let options = options.clone();
        self.spawn_on(resident, move |device, resident| device.matrix(resident, &options))
    }

    /// [`Device::wait_for`] as a future.
    pub fn wait_for_async(&self, resident: &impl Resident) -> Transfer<()> {
        self.spawn_on(resident, |device, resident| device.wait_for(resident))
    }

    fn spawn_on<R: Resident, T: Send + 'static>(
        &self,
        resident: &R,
        call: impl FnOnce(&Self, &R) -> Result<T> + Send + 'static,
    ) -> Transfer<T> {
        let resident = resident.clone();
        self.spawn(move |device| call(device, &resident))
    }

    /// Runs a transfer as a future. It has a thread while it is submitted and while its result is made, and
    /// none while it is on the link.
    pub(super) fn transfer<T: Send + 'static>(
        &self,
        start: impl FnOnce(&Self) -> Result<Pending<T>> + Send + 'static,
    ) -> Transfer<T> {
        self.in_background(|device, promise| {
            let pending = match start(&device) {
                Ok(pending) => pending,
                Err(error) => return device.conclude(promise, Err(error)),
            };
            let (pool, has_landed) = (device.engine.blocking_pool.clone(), pending.has_landed());
            let finish = move |pending| {
                let outcome = device.engine.wait(pending);
                device.conclude(promise, outcome);
            };
            if has_landed {
                return finish(pending);
            }
            // This runs on the sender's thread, so it only hands the work on. If no thread can be started,
            // the pool has a worker run it.
            pending.watcher().when_done(move || pool.end(Box::new(|_| finish(pending))));
        })
    }

    /// Runs `call` on a background thread, within the caller's `tracing` span. Dropping the returned future
    /// cancels the calls on the handle that `call` gets.
    fn in_background<T: Send + 'static>(
        &self,
        call: impl FnOnce(Self, Promise<T>) + Send + 'static,
    ) -> Transfer<T> {
        if let Err(forked) = self.engine.check_process() {
            let (transfer, promise) = Transfer::new(Arc::default());
            promise.fulfil(Err(forked));
            return transfer;
        }
        let cancellation = Cancellation::under(self.engine.call_options.cancellation.as_deref());
        let (transfer, promise) = Transfer::new(cancellation.clone());
        let device = self.with_call_options(CallOptions {
            cancellation: Some(cancellation),
            ..self.engine.call_options.clone()
        });
        let (subscriber, parent) = (dispatcher::get_default(Dispatch::clone), Span::current());
        self.engine.blocking_pool.start(Box::new(move |has_thread| match has_thread {
            Ok(()) if parent.is_none() && subscriber.is::<tracing::subscriber::NoSubscriber>() => {
                call(device, promise)
            }
            Ok(()) => {
                dispatcher::with_default(&subscriber, || parent.in_scope(|| call(device, promise)))
            }
            Err(error) => promise.fulfil(Err(error)),
        }));
        transfer
    }

    /// Delivers the outcome. The handle is dropped first, so that whoever wakes can close the device.
    fn conclude<T>(self, promise: Promise<T>, outcome: Result<T>) {
        drop(self);
        promise.fulfil(outcome);
    }
}
