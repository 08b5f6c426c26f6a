//! Columns too large to upload: they are made on the device, and the host can compute any row.

use std::sync::Arc;

use arrow_array::builder::make_view;
use arrow_array::{
    ArrayRef, BinaryViewArray, BooleanArray, Decimal128Array, DictionaryArray,
    FixedSizeBinaryArray, Int8Array, Int64Array, LargeBinaryArray, LargeListArray, ListViewArray,
    RunArray, UnionArray,
};
use arrow_buffer::{ArrowNativeType, OffsetBuffer};
use arrow_schema::{DataType, Field};
use cudarc::driver::{DeviceRepr, PushKernelArg};
use pinframe::{Device, DeviceBuffer, DeviceColumn};

use crate::gpu::{Gpu, grid};

/// The bytes or items in a long row.
pub(crate) const LONG: usize = 1_001;

/// A word for each position. `user.cu` has its twin.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Pattern {
    first: u64,
    step: u64,
    noise_mask: u64,
    salt: u64,
    as_one_bit: u64,
    flipped: u64,
}

// SAFETY: it is plain words.
unsafe impl DeviceRepr for Pattern {}

impl Pattern {
    pub(crate) fn noise(salt: usize, noise_mask: u64) -> Self {
        Self { salt: salt as u64, noise_mask, ..Self::default() }
    }

    pub(crate) fn ramp(first: usize, step: isize) -> Self {
        Self { first: first as u64, step: step as u64, ..Self::default() }
    }

    /// Words that differ from `flipped` in the one bit that this pattern names.
    pub(crate) fn one_bit(self, flipped: u64) -> Self {
        Self { as_one_bit: 1, flipped, ..self }
    }

    pub(crate) fn at(&self, position: usize) -> u64 {
        let position = position as u64;
        let noise = (position + (self.salt << 48) + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        let noise = (noise ^ noise >> 32).wrapping_mul(0xD6E8_FEB8_6659_FD93);
        let ramp = self.first.wrapping_add(position.wrapping_mul(self.step));
        let value = ramp.wrapping_add((noise ^ noise >> 32) & self.noise_mask);
        (if self.as_one_bit == 1 { 1 << (value % 64) } else { value }) ^ self.flipped
    }

    /// Of a bitmap that was generated as bytes.
    fn bit(&self, row: usize) -> bool {
        self.at(row / 8) >> (row % 8) & 1 == 1
    }

    fn bytes(&self, first: usize, len: usize) -> Vec<u8> {
        (first..first + len).map(|position| self.at(position) as u8).collect()
    }

    /// The first `len` words, cut to `u8`, `u32` or `u64`.
    pub(crate) fn generate<T: ArrowNativeType>(self, device: &Device, len: usize) -> DeviceBuffer {
        let mut buffer = device.allocate::<T>(len).unwrap();
        if let Some(gpu) = Gpu::get().filter(|_| device.info().is_gpu()) {
            let (stream, kernel, width) =
                (gpu.new_stream(), gpu.kernel("generate"), size_of::<T>());
            let loan = device.lend(&stream).unwrap();
            let target = loan.buffer_mut::<T>(&mut buffer).unwrap();
            let mut launch = stream.launch_builder(&kernel);
            launch.arg(&target).arg(&width).arg(&len).arg(&self);
            // SAFETY: the arguments are the kernel's, and the target has `len` items of that width.
            unsafe { launch.launch(grid(len)) }.unwrap();
        } else {
            let loan = device.lend_to_host().unwrap();
            for (position, item) in
                loan.buffer_mut::<T>(&mut buffer).unwrap().iter_mut().enumerate()
            {
                *item = T::usize_as(self.at(position) as usize);
            }
        }
        buffer
    }
}

type Rows = Box<dyn Fn(&[usize]) -> ArrayRef>;

/// A column, and a way to make any of its rows without it.
pub(crate) struct Source {
    pub(crate) column: DeviceColumn,
    pub(crate) rows: Rows,
}

fn any_bits(salt: usize) -> Pattern {
    Pattern::noise(salt, u64::MAX)
}

fn item() -> Arc<Field> {
    Arc::new(Field::new_list_field(DataType::Int8, true))
}

fn int8s(pattern: Pattern, positions: impl Iterator<Item = usize>) -> Arc<Int8Array> {
    Arc::new(positions.map(|position| pattern.at(position) as i8).collect())
}

pub(crate) fn plain(
    device: &Device,
    data_type: DataType,
    len: usize,
    values: DeviceBuffer,
) -> DeviceColumn {
    device.column_builder(&data_type, len).buffer(values).build().unwrap()
}

fn int8_column(device: &Device, pattern: Pattern, len: usize) -> DeviceColumn {
    plain(device, DataType::Int8, len, pattern.generate::<u8>(device, len))
}

impl Source {
    fn new(
        device: &Device,
        len: usize,
        validity: Option<Pattern>,
        buffers: impl IntoIterator<Item = DeviceBuffer>,
        children: impl IntoIterator<Item = DeviceColumn>,
        rows: impl Fn(&[usize]) -> ArrayRef + 'static,
    ) -> Self {
        let mut builder = device.column_builder(rows(&[0]).data_type(), len);
        if let Some(validity) = validity {
            builder = builder.validity(validity.generate::<u8>(device, len.div_ceil(8)));
        }
        builder = buffers.into_iter().fold(builder, |builder, buffer| builder.buffer(buffer));
        builder = children.into_iter().fold(builder, |builder, child| builder.child(child));
        Self { column: builder.build().unwrap(), rows: Box::new(rows) }
    }

    /// Int8, half of it null.
    pub(crate) fn bytes(device: &Device, len: usize) -> Self {
        let (values, valid) = (any_bits(1), any_bits(2));
        Self::new(device, len, Some(valid), [values.generate::<u8>(device, len)], [], move |rows| {
            let value = |&row| valid.bit(row).then(|| values.at(row) as i8);
            Arc::new(Int8Array::from_iter(rows.iter().map(value)))
        })
    }

    /// Boolean, half of it null.
    pub(crate) fn flags(device: &Device, len: usize) -> Self {
        let (values, valid) = (any_bits(3), any_bits(4));
        let bits = values.generate::<u8>(device, len.div_ceil(8));
        Self::new(device, len, Some(valid), [bits], [], move |rows| {
            let value = |&row| valid.bit(row).then(|| values.bit(row));
            Arc::new(BooleanArray::from_iter(rows.iter().map(value)))
        })
    }

    /// FixedSizeBinary of long rows, half of it null.
    pub(crate) fn blobs(device: &Device, len: usize) -> Self {
        let (bytes, valid) = (any_bits(5), any_bits(6));
        Self::new(
            device,
            len,
            Some(valid),
            [bytes.generate::<u8>(device, len * LONG)],
            [],
            move |rows| {
                let blobs =
                    rows.iter().map(|&row| valid.bit(row).then(|| bytes.bytes(row * LONG, LONG)));
                Arc::new(
                    FixedSizeBinaryArray::try_from_sparse_iter_with_size(blobs, LONG as i32)
                        .unwrap(),
                )
            },
        )
    }

    pub(crate) fn strings(device: &Device, len: usize, size: usize) -> Self {
        let bytes = any_bits(7);
        let offsets = Pattern::ramp(0, size as isize).generate::<u64>(device, len + 1);
        Self::new(
            device,
            len,
            None,
            [offsets, bytes.generate::<u8>(device, len * size)],
            [],
            move |rows| {
                let strings = rows.iter().map(|&row| bytes.bytes(row * size, size));
                Arc::new(LargeBinaryArray::from_iter_values(strings))
            },
        )
    }

    pub(crate) fn long_lists(device: &Device, len: usize) -> Self {
        let items = any_bits(8);
        let offsets = Pattern::ramp(0, LONG as isize).generate::<u64>(device, len + 1);
        Self::new(
            device,
            len,
            None,
            [offsets],
            [int8_column(device, items, len * LONG)],
            move |rows| {
                let items = int8s(items, rows.iter().flat_map(|row| row * LONG..(row + 1) * LONG));
                let offsets = OffsetBuffer::from_repeated_length(LONG, rows.len());
                Arc::new(LargeListArray::new(item(), offsets, items, None))
            },
        )
    }

    /// Each row starts at its size, so that one buffer serves for both.
    pub(crate) fn list_views(device: &Device, len: usize) -> Self {
        let (sizes, items) = (Pattern::noise(9, 15), any_bits(10));
        let both = sizes.generate::<u32>(device, len);
        Self::new(
            device,
            len,
            None,
            [both.clone(), both],
            [int8_column(device, items, 30)],
            move |rows| {
                let sizes = || rows.iter().map(|&row| sizes.at(row) as i32).collect();
                Arc::new(ListViewArray::new(item(), sizes(), sizes(), int8s(items, 0..30), None))
            },
        )
    }

    /// Views that hold their 12 bytes themselves.
    pub(crate) fn inline_views(device: &Device, len: usize) -> Self {
        let halves = Pattern { first: 12, ..Pattern::noise(11, u64::MAX << 32) };
        Self::new(device, len, None, [halves.generate::<u64>(device, 2 * len)], [], move |rows| {
            let view = |row: &usize| {
                u128::from(halves.at(2 * row + 1)) << 64 | u128::from(halves.at(2 * row))
            };
            Arc::new(BinaryViewArray::new(rows.iter().map(view).collect(), vec![], None))
        })
    }

    /// Views of long rows, which lie in five buffers by turns.
    pub(crate) fn long_views(device: &Device, len: usize) -> Self {
        let bytes = |row: usize, count| any_bits(20 + row % 5).bytes(row / 5 * LONG, count);
        let view = |row: usize| {
            let short = make_view(&bytes(row, 13), row as u32 % 5, (row / 5 * LONG) as u32);
            short as i128 + (LONG - 13) as i128
        };
        let views = Decimal128Array::from_iter_values((0..len).map(view));
        let views = device.upload(&views).unwrap().buffers()[0].clone();
        let payload =
            (20..25).map(|salt| any_bits(salt).generate::<u8>(device, len.div_ceil(5) * LONG));
        Self::new(device, len, None, [views].into_iter().chain(payload), [], move |rows| {
            Arc::new(BinaryViewArray::from_iter_values(rows.iter().map(|&row| bytes(row, LONG))))
        })
    }

    /// Four variants, so that none has more rows than an offset can count.
    pub(crate) fn dense_union(device: &Device, len: usize) -> Self {
        let (ids, offsets) = (Pattern::noise(12, 3), Pattern::noise(13, 255));
        let buffers = [ids.generate::<u8>(device, len), offsets.generate::<u32>(device, len)];
        let children = (30..34).map(|salt| int8_column(device, any_bits(salt), 256));
        Self::new(device, len, None, buffers, children, move |rows| {
            let variants = (0..4).map(|id| (id, item())).collect();
            let ids = rows.iter().map(|&row| ids.at(row) as i8).collect();
            let offsets = rows.iter().map(|&row| offsets.at(row) as i32).collect();
            let children = (30..34).map(|salt| int8s(any_bits(salt), 0..256) as ArrayRef).collect();
            Arc::new(UnionArray::try_new(variants, ids, Some(offsets), children).unwrap())
        })
    }

    pub(crate) fn runs(device: &Device, len: usize, run: usize) -> Self {
        let (values, count) = (any_bits(14), len.div_ceil(run));
        let ends = Pattern::ramp(run, run as isize).generate::<u64>(device, count);
        let children =
            [plain(device, DataType::Int64, count, ends), int8_column(device, values, count)];
        Self::new(device, len, None, [], children, move |rows| {
            let ends = Int64Array::from_iter_values(1..=rows.len() as i64);
            Arc::new(
                RunArray::try_new(&ends, &*int8s(values, rows.iter().map(|row| row / run)))
                    .unwrap(),
            )
        })
    }

    pub(crate) fn dictionary(device: &Device, len: usize, salt: usize) -> Self {
        let (keys, values) = (Pattern::noise(15, 31), any_bits(salt));
        let buffers = [keys.generate::<u8>(device, len)];
        Self::new(device, len, None, buffers, [int8_column(device, values, 32)], move |rows| {
            let keys = Arc::unwrap_or_clone(int8s(keys, rows.iter().copied()));
            Arc::new(DictionaryArray::new(keys, int8s(values, 0..32)))
        })
    }
}
