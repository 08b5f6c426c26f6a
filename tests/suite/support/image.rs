//! Judges what lies on the device, from its raw bytes and with no help from `download`.

use std::collections::HashMap;
use std::slice;

use arrow_array::{Array, RecordBatch};
use arrow_buffer::Buffer;
use arrow_data::{ArrayData, ByteView};
use arrow_schema::{DataType, UnionMode};
use pinframe::testing::Strict;
use pinframe::{DeviceBatch, DeviceBuffer, DeviceColumn};

use super::oracle::{assert_same_data, index, index_width};

/// The view payload on the device, by address, and how much of it the rows reach.
#[derive(Default)]
struct Payload {
    buffers: HashMap<u64, usize>,
    reached: usize,
}

impl Payload {
    #[track_caller]
    fn assert_at_most(&self, times_reached: usize) {
        let sent: usize = self.buffers.values().sum();
        assert!(sent <= times_reached * self.reached, "{} of {sent} bytes", self.reached);
    }
}

/// Batches that share a payload take compacted copies until it is cheaper to send it whole.
#[track_caller]
pub(crate) fn assert_holds_batches(
    strict: &Strict,
    resident: &[DeviceBatch],
    sources: &[RecordBatch],
) {
    assert_eq!(resident.len(), sources.len());
    let mut payload = Payload::default();
    for (resident, source) in resident.iter().zip(sources) {
        assert_eq!(resident.schema(), source.schema_ref());
        assert_eq!(resident.num_rows(), source.num_rows());
        assert_eq!(resident.num_columns(), source.num_columns());
        for (column, source) in resident.columns().iter().zip(source.columns()) {
            assert_same_data(&image(strict, column, &mut payload), &source.to_data());
        }
    }
    payload.assert_at_most(if sources.len() == 1 { 2 } else { 3 });
}

#[track_caller]
pub(crate) fn assert_holds_batch(strict: &Strict, resident: &DeviceBatch, source: &RecordBatch) {
    assert_holds_batches(strict, slice::from_ref(resident), slice::from_ref(source));
}

/// Checks that `column` is plain, aligned and padded Arrow with the rows of `source` and no more.
#[track_caller]
pub(crate) fn assert_holds(strict: &Strict, column: &DeviceColumn, source: &dyn Array) {
    let mut payload = Payload::default();
    assert_same_data(&image(strict, column, &mut payload), &source.to_data());
    payload.assert_at_most(2);
}

fn image(strict: &Strict, column: &DeviceColumn, payload: &mut Payload) -> ArrayData {
    let data_type = column.data_type();
    assert_eq!(column.offset(), 0, "offset of {data_type}");
    let buffers = column.buffers().iter().map(|buffer| read(strict, buffer));
    let children = column.children().iter().map(|child| image(strict, child, payload));
    let data = ArrayData::builder(data_type.clone())
        .len(column.len())
        .null_bit_buffer(column.validity().map(|buffer| read(strict, buffer)))
        .buffers(buffers.collect())
        .child_data(children.collect())
        .build()
        .expect("valid Arrow on the device");
    if let Some(validity) = column.validity() {
        assert_eq!(validity.len(), column.len().div_ceil(8), "{data_type}");
        assert_ne!(data.null_count(), 0, "a needless bitmap for {data_type}");
    }
    let has_null_values = column.children().iter().any(|child| child.null_count() != Some(0));
    let is_encoded = matches!(
        data_type,
        DataType::Dictionary(..) | DataType::RunEndEncoded(..) | DataType::Union(..)
    );
    if !(is_encoded && has_null_values) {
        let nulls = if data_type.is_null() { data.len() } else { data.null_count() };
        assert_eq!(column.null_count(), Some(nulls), "{data_type}");
    }
    if matches!(data_type, DataType::BinaryView | DataType::Utf8View) {
        let lens = data.buffer::<u128>(0).iter().map(|&view| ByteView::from(view).length as usize);
        payload.reached += lens.filter(|&len| len > 12).sum::<usize>();
        payload
            .buffers
            .extend(column.buffers()[1..].iter().map(|buffer| (buffer.address(), buffer.len())));
    }
    assert_trimmed(&data);
    data
}

fn read(strict: &Strict, buffer: &DeviceBuffer) -> Buffer {
    assert_eq!(buffer.address() % 64, 0, "{buffer:?} is misaligned");
    let bytes = strict.read(buffer).unwrap();
    assert_eq!(bytes.len(), buffer.len().next_multiple_of(64));
    let (content, padding) = bytes.split_at(buffer.len());
    assert!(padding.iter().all(|&byte| byte == 0), "padding {padding:?}");
    Buffer::from_slice_ref(content)
}

/// Checks one level for bytes and child rows that no row reaches.
fn assert_trimmed(data: &ArrayData) {
    use DataType::*;
    let (data_type, rows) = (data.data_type(), data.len());
    let width = index_width(data_type);
    let children = data.child_data();
    let buffer_lens: Vec<_> = data.buffers().iter().map(Buffer::len).collect();
    let expect_buffers = |lens: &[usize]| assert_eq!(buffer_lens, lens, "buffers of {data_type}");
    let expect_child_rows = |rows: usize| {
        for child in children {
            assert_eq!(child.len(), rows, "child rows of {data_type}");
        }
    };
    let reach_of_offsets = || {
        assert_eq!(index(data, 0, 0), 0, "first offset of {data_type}");
        index(data, 0, rows)
    };
    match data_type {
        Null => expect_buffers(&[]),
        Boolean => expect_buffers(&[rows.div_ceil(8)]),
        FixedSizeBinary(size) => expect_buffers(&[rows * *size as usize]),
        Dictionary(key, _) => expect_buffers(&[rows * index_width(key)]),
        Binary | LargeBinary | Utf8 | LargeUtf8 => {
            expect_buffers(&[(rows + 1) * width, reach_of_offsets()]);
        }
        BinaryView | Utf8View => assert_eq!(buffer_lens[0], rows * 16),
        List(_) | LargeList(_) | Map(..) => {
            expect_buffers(&[(rows + 1) * width]);
            expect_child_rows(reach_of_offsets());
        }
        ListView(_) | LargeListView(_) => {
            expect_buffers(&[rows * width; 2]);
            let spans = (0..rows).map(|row| (index(data, 0, row), index(data, 1, row)));
            assert_spanned(&children[0], spans.filter(|&(_, size)| size > 0));
        }
        FixedSizeList(_, size) => expect_child_rows(rows * *size as usize),
        Struct(_) => expect_child_rows(rows),
        Union(_, UnionMode::Sparse) => {
            expect_buffers(&[rows]);
            expect_child_rows(rows);
        }
        Union(variants, UnionMode::Dense) => {
            expect_buffers(&[rows, rows * width]);
            for ((id, _), child) in variants.iter().zip(children) {
                let rows = (0..rows).filter(|&row| data.buffers()[0][row] as i8 == id);
                assert_spanned(child, rows.map(|row| (index(data, 1, row), 1)));
            }
        }
        RunEndEncoded(..) => {
            let ends = (0..children[0].len()).map(|run| index(&children[0], 0, run));
            let before_the_last = ends.filter(|&end| end < rows).count();
            expect_child_rows(before_the_last + usize::from(rows > 0));
        }
        _ => expect_buffers(&[rows * width]),
    }
}

/// Checks that some span starts at the first row of `child` and some span ends at its last.
fn assert_spanned(child: &ArrayData, spans: impl Iterator<Item = (usize, usize)> + Clone) {
    let start = spans.clone().map(|(start, _)| start).min().unwrap_or(0);
    let end = spans.map(|(start, size)| start + size).max().unwrap_or(0);
    assert_eq!(start..end, 0..child.len(), "rows of {}", child.data_type());
}
