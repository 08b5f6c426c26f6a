//! Every kernel past 2^32 rows, items or bytes.
//!
//! Each case also runs scaled down, on any device. That tests the case itself, and that the memory
//! which it asks for is enough.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::Int8Type;
use arrow_array::{Array, ArrayRef, BooleanArray, FixedSizeBinaryArray, Int8Array, Int16Array};
use arrow_schema::DataType;
use libtest_mimic::{Completion, Trial};
use pinframe::{Device, DeviceBatch, DeviceColumn, DeviceTable, Error, MatrixOptions, MatrixOrder};

use crate::devices::{standard, with_device};
use crate::gpu::Gpu;
use crate::patterns::{LONG, Pattern, Source, plain};
use crate::support::oracle::{Keys, compare_rows};
use crate::support::seeds::on_failure;
use crate::trial;

const GIB: usize = 1 << 30;
const EDGE: usize = 1 << 32;
const SCALED_EDGE: usize = 1 << 20;

macro_rules! cases {
    ($($case:ident: $gibibytes:literal,)*) => {
        [$((stringify!($case), $gibibytes, $case as fn(&Site))),*]
    };
}

pub(crate) fn trials() -> Vec<Trial> {
    let cases = cases![
        concat_of_bytes_and_bits: 12,
        masks_and_validities: 12,
        casts_and_shrinking: 24,
        matrices: 16,
        the_row_of_an_error: 45,
        a_filter_that_keeps_most: 48,
        a_take_in_reverse: 74,
        a_take_of_many_rows_from_a_table: 42,
        a_take_of_few_rows_from_a_table: 7,
        long_rows: 42,
        long_views: 10,
        dictionaries: 42,
        strings: 73,
        a_filter_of_views: 68,
        many_chunks_of_views: 67,
        dense_unions: 42,
        runs_of_one_row: 40,
        // These keep 16 bytes or more for each row on both sides.
        one_chunk_of_views: 129,
        views_with_a_payload: 131,
        measured_list_views: 114,
        measured_dense_unions: 118,
        measured_runs: 100,
    ];
    let in_both_sizes = |(name, gibibytes, case): (&str, usize, _)| {
        let whole = Trial::ignorable_test(format!("huge::{name}"), move || {
            let free = Gpu::get().map_or(0, |gpu| gpu.context.mem_get_info().unwrap().0);
            if free < (gibibytes + 1) * GIB {
                return Ok(Completion::ignored_with(format!(
                    "needs a GPU with {gibibytes} GiB free"
                )));
            }
            run(EDGE, gibibytes, case);
            Ok(Completion::Completed)
        });
        [trial(format!("scaled_down::{name}"), move || run(SCALED_EDGE, gibibytes, case)), whole]
    };
    cases.into_iter().flat_map(in_both_sizes).collect()
}

fn run(edge: usize, gibibytes: usize, case: fn(&Site)) {
    with_device(standard().device_budget(gibibytes * edge / (EDGE / GIB)), |device, _| {
        case(&Site { device, edge, rows: edge + edge / 1_024 + 3 });
    });
}

struct Site<'a> {
    device: &'a Device,
    /// What stands for 2^32.
    edge: usize,
    /// A little more than that.
    rows: usize,
}

/// The one row that stands out among each 64, in the masks.
fn odd_one() -> Pattern {
    Pattern::noise(0, 63)
}

impl Site<'_> {
    /// Compares the ends of `result`, and the places that are as far into it, from either end, as
    /// the edge and half the edge are into `rows`.
    #[track_caller]
    fn assert_rows(
        &self,
        result: &DeviceColumn,
        len: usize,
        expected: impl Fn(&[usize]) -> ArrayRef,
    ) {
        assert_eq!(result.len(), len);
        let scaled = |rows: usize| (rows as u128 * len as u128 / self.rows as u128) as usize;
        let reach = scaled(2_500) + 8;
        for mark in [0, self.edge / 2, self.edge]
            .map(scaled)
            .into_iter()
            .flat_map(|mark| [mark, len - mark])
        {
            let rows: Vec<_> = (mark.saturating_sub(reach)..len.min(mark + reach)).collect();
            let _note = on_failure(format!("from row {} of {result:?}", rows[0]));
            let sent = self.device.statistics().downloads.bytes();
            let found = self.device.download(&result.slice(rows[0], rows.len()).unwrap()).unwrap();
            compare_rows(Keys::LookedUp, &found.to_data(), &expected(&rows).to_data()).unwrap();
            let sent = self.device.statistics().downloads.bytes() - sent;
            assert!(sent < 128 << 10, "{sent} bytes were sent for a few rows");
        }
    }

    /// Checks that each row of `result` is the row of `source` that `origin` names.
    #[track_caller]
    fn assert_moved(
        &self,
        result: &DeviceColumn,
        len: usize,
        source: &Source,
        origin: impl Fn(usize) -> usize,
    ) {
        self.assert_rows(result, len, |rows| {
            (source.rows)(&rows.iter().map(|&row| origin(row)).collect::<Vec<_>>())
        });
    }

    /// A mask for whole words of rows, in each of which one row differs from the rest.
    fn mask(&self, words: usize, keeps_most: bool) -> DeviceColumn {
        let bits = odd_one().one_bit(if keeps_most { u64::MAX } else { 0 });
        plain(self.device, DataType::Boolean, 64 * words, bits.generate::<u64>(self.device, words))
    }

    fn indices(&self, len: usize, pattern: Pattern) -> DeviceColumn {
        plain(self.device, DataType::Int64, len, pattern.generate::<u64>(self.device, len))
    }

    fn batch<const N: usize>(&self, sources: [&Source; N]) -> DeviceBatch {
        DeviceBatch::from_columns(sources.map(|source| ("c", source.column.clone()))).unwrap()
    }

    /// Puts three rows in front of the rest, so that everything moves by an odd distance.
    fn assert_concat(&self, source: &Source) {
        let (column, len) = (&source.column, source.column.len());
        let joined = self.device.concat(&[column.slice(len - 3, 3).unwrap(), column.clone()]);
        self.assert_moved(&joined.unwrap(), len + 3, source, |row| (row + len - 3) % len);
    }

    /// Reads rows past the edge, and keeps one in 64.
    fn assert_sparse_filter(&self, source: &Source) {
        let words = source.column.len() / 64;
        let kept = self
            .device
            .filter(&source.column.slice(0, 64 * words).unwrap(), &self.mask(words, false));
        self.assert_moved(&kept.unwrap(), words, source, |row| {
            64 * row + odd_one().at(row) as usize
        });
    }

    fn assert_reversal(&self, source: &Source) {
        let len = source.column.len();
        let reversed =
            self.device.take(&source.column, &self.indices(len, Pattern::ramp(len - 1, -1)));
        self.assert_moved(&reversed.unwrap(), len, source, |row| len - 1 - row);
    }
}

/// The row that a mask which keeps most puts at `row`.
fn kept_row(row: usize) -> usize {
    let (word, rank) = (row / 63, row % 63);
    64 * word + rank + usize::from(rank >= odd_one().at(word) as usize)
}

fn split(batch: &DeviceBatch, row: usize) -> DeviceTable {
    let batches = [batch.slice(0, row), batch.slice(row, batch.num_rows() - row)];
    DeviceTable::try_new(batch.schema().clone(), batches.map(Result::unwrap).into()).unwrap()
}

fn cast(array: ArrayRef, to: DataType) -> ArrayRef {
    arrow_cast::cast(&array, &to).unwrap()
}

fn filled(bytes: ArrayRef) -> Int8Array {
    cast(bytes, DataType::Int8)
        .as_primitive::<Int8Type>()
        .iter()
        .map(|byte| byte.unwrap_or(7))
        .collect()
}

fn concat_of_bytes_and_bits(site: &Site) {
    let bytes = Source::bytes(site.device, site.rows);
    site.assert_concat(&bytes);
    site.assert_concat(&Source::flags(site.device, site.rows));
    // Both sides aligned, which copies in the widest unit.
    let copy = site.device.contiguous(&bytes.column.slice(64, site.rows - 64).unwrap()).unwrap();
    site.assert_moved(&copy, site.rows - 64, &bytes, |row| row + 64);
}

fn masks_and_validities(site: &Site) {
    let &Site { device, rows: len, .. } = site;
    let (bytes, flags) = (Source::bytes(device, len), Source::flags(device, len));
    let packed = device.to_boolean(&bytes.column).unwrap();
    site.assert_rows(&packed, len, |rows| cast((bytes.rows)(rows), DataType::Boolean));
    site.assert_rows(&device.to_bytes(&flags.column).unwrap(), len, |rows| {
        cast((flags.rows)(rows), DataType::UInt8)
    });
    site.assert_rows(&device.all_valid(&[&bytes.column, &flags.column]).unwrap(), len, |rows| {
        let (bytes, flags) = ((bytes.rows)(rows), (flags.rows)(rows));
        Arc::new(BooleanArray::from_iter(
            (0..rows.len()).map(|row| bytes.is_valid(row) && flags.is_valid(row)),
        ))
    });
    site.assert_rows(&device.fill_null(&bytes.column, 7).unwrap(), len, |rows| {
        Arc::new(filled((bytes.rows)(rows)))
    });
    drop((bytes, flags, packed));

    // Either count is past the edge.
    let words = len / 63;
    for (keeps_most, nulls) in [(true, words), (false, 63 * words)] {
        let mask = site.mask(words, keeps_most);
        assert_eq!(device.null_count(&device.with_validity(&mask, &mask).unwrap()).unwrap(), nulls);
    }
}

fn casts_and_shrinking(site: &Site) {
    let &Site { device, rows: len, .. } = site;
    let bytes = Source::bytes(device, len);
    let shorts = device.cast(&bytes.column, &DataType::Int16).unwrap();
    site.assert_rows(&shorts, len, |rows| cast((bytes.rows)(rows), DataType::Int16));
    site.assert_moved(&device.shrink(&shorts).unwrap(), len, &bytes, |row| row);

    let last = device.upload(&Int16Array::from(vec![-300])).unwrap();
    let shorts = device.concat(&[shorts, last]).unwrap();
    assert_eq!(*device.shrink(&shorts).unwrap().data_type(), DataType::Int16);
    let error = device.cast(&shorts, &DataType::Int8).unwrap_err();
    assert!(matches!(error, Error::LossyCast { row, .. } if row == len), "{error:?}");
}

fn matrices(site: &Site) {
    let &Site { device, rows: len, .. } = site;
    let sources = [&Source::bytes(device, len), &Source::flags(device, len)];
    for order in [MatrixOrder::RowMajor, MatrixOrder::ColumnMajor] {
        let options = MatrixOptions::new(DataType::Int8).order(order).fill(7);
        let matrix = device.matrix(&site.batch(sources), &options).unwrap();
        site.assert_rows(matrix.values(), 2 * len, |places| {
            let cell = |place: &usize| match order {
                MatrixOrder::RowMajor => (place / 2, place % 2),
                MatrixOrder::ColumnMajor => (place % len, place / len),
            };
            let (rows, columns): (Vec<_>, Vec<_>) = places.iter().map(cell).unzip();
            let values = sources.map(|source| filled((source.rows)(&rows)));
            let cells =
                columns.into_iter().enumerate().map(|(at, column)| values[column].value(at));
            Arc::new(Int8Array::from_iter_values(cells))
        });
    }
}

fn the_row_of_an_error(site: &Site) {
    let &Site { device, rows: len, .. } = site;
    let last = device.upload(&Int8Array::from(vec![None, Some(2)])).unwrap();
    let indices = device
        .concat(&[device.allocate_column(&DataType::Int8, len).unwrap(), last.clone()])
        .unwrap();
    let error = device.matrix(&indices, &MatrixOptions::new(DataType::Int8)).unwrap_err();
    assert!(matches!(error, Error::UnexpectedNull { row, .. } if row == len), "{error:?}");
    let error = device.take(&last, &indices).unwrap_err();
    assert!(
        matches!(error, Error::IndexOutOfBounds { position, .. } if position == len + 1),
        "{error:?}"
    );
}

/// The second batch starts past the edge in the result too, so it is searched for there.
fn a_filter_that_keeps_most(site: &Site) {
    let (device, words) = (site.device, site.rows / 63);
    let sources = [&Source::bytes(device, 64 * words), &Source::flags(device, 64 * words)];
    let table = split(&site.batch(sources), 64 * (words - 2));
    let kept = device.filter(&table, &site.mask(words, true)).unwrap();
    let first_len = 63 * (words - 2);
    for (index, source) in sources.into_iter().enumerate() {
        let [first, second] = [0, 1].map(|batch| &kept.batches()[batch].columns()[index]);
        site.assert_moved(first, first_len, source, kept_row);
        site.assert_moved(second, 126, source, |row| kept_row(first_len + row));
    }
}

fn a_take_in_reverse(site: &Site) {
    site.assert_reversal(&Source::bytes(site.device, site.rows));
}

fn a_take_of_many_rows_from_a_table(site: &Site) {
    let &Site { device, rows: len, .. } = site;
    // Only even rows, so that each index changes when the chosen rows are collected.
    let (bytes, even) = (Source::bytes(device, 256), Pattern::noise(0, 254));
    let indices = plain(device, DataType::UInt8, len, even.generate::<u8>(device, len));
    let taken = device.take(&split(&site.batch([&bytes]), 99), &indices).unwrap();
    site.assert_moved(&taken.columns()[0], len, &bytes, |row| even.at(row) as usize);
}

fn a_take_of_few_rows_from_a_table(site: &Site) {
    let (bytes, len) = (Source::bytes(site.device, site.rows), site.rows / LONG);
    let backwards = Pattern::ramp(site.rows - 1, -(LONG as isize));
    let taken = site.device.take(&split(&site.batch([&bytes]), 99), &site.indices(len, backwards));
    site.assert_moved(&taken.unwrap().columns()[0], len, &bytes, |row| backwards.at(row) as usize);
}

fn long_rows(site: &Site) {
    let (device, len) = (site.device, site.rows / LONG);
    site.assert_reversal(&Source::strings(device, len, LONG));
    site.assert_reversal(&Source::long_lists(device, len));
    let blobs = Source::blobs(device, len);
    site.assert_reversal(&blobs);
    let filler: Vec<u8> = (0..LONG).map(|byte| byte as u8).collect();
    site.assert_rows(&device.fill_null(&blobs.column, &filler[..]).unwrap(), len, |rows| {
        let blobs = (blobs.rows)(rows);
        let filled = blobs.as_fixed_size_binary().iter().map(|blob| blob.unwrap_or(&filler));
        Arc::new(FixedSizeBinaryArray::try_from_iter(filled).unwrap())
    });
}

fn long_views(site: &Site) {
    let len = site.rows / LONG;
    let views = Source::long_views(site.device, len);
    let copy = site.device.contiguous(&views.column.slice(1, len - 1).unwrap()).unwrap();
    let payload = copy.buffers()[1..].iter().map(|buffer| buffer.len());
    assert_eq!(payload.clone().sum::<usize>(), (len - 1) * LONG, "not compacted");
    assert!(payload.max() <= Some(i32::MAX as usize));
    site.assert_moved(&copy, len - 1, &views, |row| row + 1);
}

fn dictionaries(site: &Site) {
    let &Site { device, rows: len, .. } = site;
    let (few, many) = (Source::dictionary(device, 3, 40), Source::dictionary(device, len, 41));
    let joined = device.concat(&[few.column, many.column.clone()]).unwrap();
    site.assert_moved(&joined.slice(3, len).unwrap(), len, &many, |row| row);
}

fn strings(site: &Site) {
    let strings = Source::strings(site.device, site.rows, 1);
    site.assert_sparse_filter(&strings);
    site.assert_concat(&strings);
}

fn a_filter_of_views(site: &Site) {
    site.assert_sparse_filter(&Source::inline_views(site.device, site.rows));
}

fn many_chunks_of_views(site: &Site) {
    let len = site.rows / 64;
    let chunk = Source::inline_views(site.device, len);
    let joined = site.device.concat(&vec![chunk.column.clone(); 64]).unwrap();
    site.assert_moved(&joined, 64 * len, &chunk, |row| row % len);
}

fn dense_unions(site: &Site) {
    let Source { column, rows } = Source::dense_union(site.device, site.rows);
    // SAFETY: each type id names a variant, and each offset is within it.
    let union = Source { column: unsafe { column.assume_valid() }, rows };
    site.assert_sparse_filter(&union);
    site.assert_concat(&union);
}

fn runs_of_one_row(site: &Site) {
    let runs = Source::runs(site.device, site.rows, 1);
    site.assert_moved(&runs.column, site.rows, &runs, |row| row);
    site.assert_sparse_filter(&runs);
}

fn one_chunk_of_views(site: &Site) {
    site.assert_concat(&Source::inline_views(site.device, site.rows));
}

fn views_with_a_payload(site: &Site) {
    let (device, len) = (site.device, site.rows / 64);
    let (inline, long) = (Source::inline_views(device, len), Source::long_views(device, 20));
    let chunks = [vec![inline.column.clone(); 64], vec![long.column.clone()]].concat();
    let joined = device.concat(&chunks).unwrap();
    assert_eq!(joined.buffers().len(), 2, "not compacted");
    site.assert_moved(&joined.slice(0, 64 * len).unwrap(), 64 * len, &inline, |row| row % len);
    site.assert_moved(&joined.slice(64 * len, 20).unwrap(), 20, &long, |row| row);
}

/// Each row of an untrusted chunk is measured before it is joined.
fn measured_list_views(site: &Site) {
    site.assert_concat(&Source::list_views(site.device, site.rows));
}

fn measured_dense_unions(site: &Site) {
    site.assert_concat(&Source::dense_union(site.device, site.rows));
}

fn measured_runs(site: &Site) {
    let words = site.rows / 63;
    let runs = Source::runs(site.device, 64 * words, LONG);
    let kept = site.device.filter(&runs.column, &site.mask(words, true)).unwrap();
    site.assert_moved(&kept, 63 * words, &runs, kept_row);
}
