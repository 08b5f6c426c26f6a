//! What a few rows tell of a dataset: how large its rows are, and whether it is the one of a checkpoint. Ranks on
//! different machines and later releases must agree on both, so they depend on the values alone.

use std::collections::HashMap;
use std::ops::Range;

use arrow_array::cast::AsArray;
use arrow_array::{Array, OffsetSizeTrait, RecordBatch};
use arrow_buffer::OffsetBuffer;
use arrow_schema::DataType;

use super::dataset::least_bytes;

/// The 64-bit FNV-1a hash. The standard library's may change between releases.
pub(crate) struct Digest(pub(crate) u64);

impl Digest {
    pub(crate) fn new() -> Self {
        Self(0xcbf2_9ce4_8422_2325)
    }

    fn feed(&mut self, bytes: &[u8]) {
        for &byte in bytes {
            self.0 = (self.0 ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
        }
    }

    pub(crate) fn add_numbers(&mut self, numbers: impl IntoIterator<Item = usize>) {
        for number in numbers {
            self.feed(&number.to_le_bytes());
        }
    }

    pub(crate) fn add_bytes(&mut self, bytes: &[u8]) {
        self.add_numbers([bytes.len()]);
        self.feed(bytes);
    }

    /// Adds an array's values, but not what lies under its nulls. It leaves out unions, runs and list views.
    pub(crate) fn add_values(&mut self, array: &dyn Array) {
        for rows in valid_runs(array) {
            self.add_numbers([rows.start, rows.end]);
            let run = array.slice(rows.start, rows.len());
            if let Some(width) = run.data_type().primitive_width() {
                let data = run.to_data();
                self.feed(&data.buffers()[0][data.offset() * width..][..data.len() * width]);
            } else if let Some(bits) = run.as_boolean_opt() {
                self.add_numbers(bits.values().set_indices());
            } else if let Some(dictionary) = run.as_any_dictionary_opt() {
                self.add_values(dictionary.keys());
            }
            for_each_text(&run, &mut |text| self.add_bytes(text));
            for_each_child(&run, &mut |child| self.add_values(child));
        }
    }
}

/// Returns up to `count` evenly spaced positions below `len`, with the first and the last among them.
pub(crate) fn spread(len: usize, count: usize) -> impl Iterator<Item = usize> {
    let count = count.min(len) as u128;
    (0..count).map(move |rank| (rank * (len as u128 - 1) / (count - 1).max(1)) as usize)
}

/// Returns the bytes that one row takes in the buffers that are indexed by row. Eight rows are measured, since one may
/// take only a bit.
pub(crate) fn least_row_bytes(data_type: &DataType) -> usize {
    (least_bytes(data_type, 8) - least_bytes(data_type, 0)).div_ceil(8)
}

/// The bytes that sampled rows have beyond [`least_row_bytes`].
#[derive(Default)]
pub(super) struct SizeSample {
    rows: usize,
    bytes: usize,
    /// By a column's position, the digest of each sampled dictionary, and its bytes for each row that it serves.
    dictionaries: HashMap<usize, Vec<(u64, usize)>>,
}

impl SizeSample {
    pub(super) fn add_rows(&mut self, batch: &RecordBatch) {
        self.rows += batch.num_rows();
        self.bytes += batch.columns().iter().map(|column| varying_bytes(column)).sum::<usize>();
    }

    /// Adds a batch's dictionaries, which serve this many rows.
    pub(super) fn add_dictionaries(&mut self, batch: &RecordBatch, rows: usize) {
        for (position, column) in batch.columns().iter().enumerate() {
            let Some(values) = column.as_any_dictionary_opt().map(|it| it.values()) else {
                continue;
            };
            let mut digest = Digest::new();
            digest.add_values(values);
            let bytes = values.len() * least_row_bytes(values.data_type()) + varying_bytes(values);
            self.dictionaries.entry(position).or_default().push((digest.0, bytes / rows));
        }
    }

    pub(super) fn text_and_items(&self) -> usize {
        self.bytes.div_ceil(self.rows.max(1))
    }

    /// Returns a row's share of the dictionaries. One that all rows share does not grow with them, and is left out.
    pub(super) fn dictionaries(&self) -> usize {
        let differing =
            self.dictionaries.values().filter(|all| all.iter().any(|it| it.0 != all[0].0));
        differing.map(|all| all.iter().map(|(_, bytes)| bytes).sum::<usize>() / all.len()).sum()
    }
}

/// Returns whether rows of this type can have text, items or categories beyond [`least_row_bytes`].
pub(super) fn varies_in_size(data_type: &DataType) -> bool {
    match data_type {
        DataType::FixedSizeList(item, _) => varies_in_size(item.data_type()),
        DataType::Struct(fields) => fields.iter().any(|field| varies_in_size(field.data_type())),
        DataType::List(_)
        | DataType::LargeList(_)
        | DataType::Map(..)
        | DataType::Dictionary(..) => true,
        DataType::Binary | DataType::LargeBinary | DataType::BinaryView => true,
        other => other.is_string(),
    }
}

/// Returns the bytes of an array's text and items.
fn varying_bytes(array: &dyn Array) -> usize {
    let has_items = !matches!(array.data_type(), DataType::FixedSizeList(..) | DataType::Struct(_));
    let mut bytes = 0;
    for rows in valid_runs(array) {
        let run = array.slice(rows.start, rows.len());
        for_each_text(&run, &mut |text| bytes += text.len());
        for_each_child(&run, &mut |child| {
            let items = if has_items { child.len() } else { 0 };
            bytes += items * least_row_bytes(child.data_type()) + varying_bytes(child);
        });
    }
    bytes
}

fn valid_runs(array: &dyn Array) -> Vec<Range<usize>> {
    match array.nulls() {
        Some(nulls) => nulls.valid_slices().map(|(start, end)| start..end).collect(),
        None => Vec::from_iter(Some(0..array.len())),
    }
}

fn for_each_text(array: &dyn Array, visit: &mut dyn FnMut(&[u8])) {
    let mut text = |text: &str| visit(text.as_bytes());
    match array.data_type() {
        DataType::Utf8 => array.as_string::<i32>().iter().flatten().for_each(&mut text),
        DataType::LargeUtf8 => array.as_string::<i64>().iter().flatten().for_each(&mut text),
        DataType::Utf8View => array.as_string_view().iter().flatten().for_each(&mut text),
        DataType::Binary => array.as_binary::<i32>().iter().flatten().for_each(visit),
        DataType::LargeBinary => array.as_binary::<i64>().iter().flatten().for_each(visit),
        DataType::BinaryView => array.as_binary_view().iter().flatten().for_each(visit),
        _ => {}
    }
}

/// Visits the items or the fields that an array's rows reach.
fn for_each_child(array: &dyn Array, visit: &mut dyn FnMut(&dyn Array)) {
    fn reached<O: OffsetSizeTrait>(
        offsets: &OffsetBuffer<O>,
        items: &dyn Array,
        visit: &mut dyn FnMut(&dyn Array),
    ) {
        let (start, end) = (offsets[0].as_usize(), offsets[offsets.len() - 1].as_usize());
        visit(&items.slice(start, end - start));
    }
    if let Some(lists) = array.as_list_opt::<i32>() {
        reached(lists.offsets(), lists.values(), visit);
    } else if let Some(lists) = array.as_list_opt::<i64>() {
        reached(lists.offsets(), lists.values(), visit);
    } else if let Some(maps) = array.as_map_opt() {
        reached(maps.offsets(), maps.entries(), visit);
    } else if let Some(lists) = array.as_fixed_size_list_opt() {
        visit(lists.values());
    } else if let Some(structs) = array.as_struct_opt() {
        structs.columns().iter().for_each(|field| visit(field));
    }
}
