//! Columns past what 32 bits can count.

use std::fs;
use std::sync::{Arc, Mutex, PoisonError};

use arrow_array::builder::make_view;
use arrow_array::cast::AsArray;
use arrow_array::{
    Array, ArrayRef, BinaryViewArray, BooleanArray, Int8Array, LargeStringArray, RecordBatch,
    StringArray, StringViewArray,
};
use arrow_buffer::bit_util::set_bit;
use arrow_buffer::{BooleanBuffer, Buffer, NullBuffer, OffsetBuffer};
use arrow_data::ByteView;
use arrow_ipc::writer::FileWriter;
use arrow_schema::DataType;
use libtest_mimic::{Completion, Trial};
use pinframe::{Device, LoadOptions, Loader};

use crate::oracle::assert_same_array;
use crate::rig::{defaults, with_device};

const MIB: usize = 1 << 20;
const GIB: usize = 1 << 30;

const ROWS: usize = (1 << 31) + 64;
const FAR_ROW: usize = (1 << 31) + 3;

const STRINGS: usize = 2_100_000;
const STRING_BYTES: usize = 1_024;

pub(crate) fn trials() -> Vec<Trial> {
    vec![
        trial("ten_rows_far_into_a_column", 3, ten_far_rows),
        trial("two_billion_booleans", 3, all_booleans),
        trial("large_strings", 8, large_strings),
        trial("string_views", 8, string_views),
        trial("files_with_over_2_gib_of_text", 8, files_of_text),
        trial("views_compacted_past_2_gib", 6, sparse_views),
    ]
}

/// `gibibytes` covers the source, the result and, for the host device, the device's copy.
fn trial(name: &str, gibibytes: usize, test: fn(&Device)) -> Trial {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    Trial::ignorable_test(format!("huge::{name}"), move || {
        let _turn = ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner);
        let mut completion = Completion::ignored_with(format!("needs {gibibytes} GiB"));
        with_device(defaults(), |device, _| {
            if spare_memory(device) >= gibibytes * GIB && device.info().total_memory() >= 3 * GIB {
                test(device);
                completion = Completion::Completed;
            }
        });
        Ok(completion)
    })
}

fn spare_memory(device: &Device) -> usize {
    let meminfo = fs::read_to_string("/proc/meminfo").unwrap();
    let available = meminfo.split_whitespace();
    let kibibytes = available.skip_while(|&word| word != "MemAvailable:").nth(1);
    let available = kibibytes.unwrap().parse::<usize>().unwrap() * 1_024;
    available.min(device.settings().memory_limit)
}

fn round_trip(device: &Device, source: &dyn Array) -> ArrayRef {
    device.download(&device.upload(source).unwrap()).unwrap()
}

/// `ROWS` bits, set only at `rows`. Pages that are never written take no memory.
fn bits(rows: &[usize]) -> BooleanBuffer {
    let mut bytes = vec![0_u8; ROWS / 8];
    rows.iter().for_each(|&row| set_bit(&mut bytes, row));
    BooleanBuffer::new(bytes.into(), 0, ROWS)
}

fn ten_far_rows(device: &Device) {
    let nulls = NullBuffer::new(bits(&[0, 1, 4, 8, 9].map(|row| FAR_ROW + row)));
    let booleans = BooleanArray::new(bits(&[FAR_ROW + 1, FAR_ROW + 9]), Some(nulls.clone()));
    let mut values = vec![0_i8; ROWS];
    values[FAR_ROW..][..10].copy_from_slice(&[1, 2, 3, 4, 5, 6, 7, 8, 9, 10]);
    let integers = Int8Array::new(values.into(), Some(nulls));

    for column in [&booleans as &dyn Array, &integers] {
        let source = column.slice(FAR_ROW, 10);
        let sent_before = device.statistics().uploads.bytes();
        let back = round_trip(device, &source);
        assert_same_array(&back, &source);
        assert_eq!(back.null_count(), 5);
        assert_eq!(device.statistics().uploads.bytes() - sent_before, 2 * 64);
    }
}

/// From an odd offset, so that every bit is shifted.
fn all_booleans(device: &Device) {
    let (trues, valid) = ([3, 1 << 30, FAR_ROW, ROWS - 1], [4, FAR_ROW, ROWS - 2]);
    let column = BooleanArray::new(bits(&trues), Some(NullBuffer::new(bits(&valid))));
    let back = round_trip(device, &column.slice(3, ROWS - 3));
    let back = back.as_boolean();
    let set_rows = |bits: &BooleanBuffer| bits.set_indices().map(|row| row + 3).collect::<Vec<_>>();
    assert_eq!(set_rows(back.values()), trues);
    assert_eq!(set_rows(back.nulls().unwrap().inner()), valid);
    assert_eq!(back.null_count(), ROWS - 3 - valid.len());
}

/// `count` strings of `STRING_BYTES`, end to end, each of which starts and ends with its number.
fn numbered_strings(count: usize) -> Buffer {
    let mut text = vec![b'.'; count * STRING_BYTES];
    for (row, string) in text.chunks_exact_mut(STRING_BYTES).enumerate() {
        let number = row.to_string();
        string[..number.len()].copy_from_slice(number.as_bytes());
        string[STRING_BYTES - number.len()..].copy_from_slice(number.as_bytes());
    }
    text.into()
}

fn assert_is_the_last_string(string: &str) {
    assert_eq!(string.len(), STRING_BYTES);
    assert!(string.starts_with("2099999.") && string.ends_with(".2099999"));
}

fn assert_offsets_fit_i32(views: &[u128]) {
    let offsets = views.iter().map(|&view| ByteView::from(view).offset);
    let highest = offsets.max().unwrap();
    assert!(i32::try_from(highest).is_ok(), "a view at offset {highest}");
}

/// Without its first row, so that every offset is rebased.
fn large_strings(device: &Device) {
    let offsets = OffsetBuffer::from_repeated_length(STRING_BYTES, STRINGS);
    let source = LargeStringArray::new(offsets, numbered_strings(STRINGS), None);
    let source = source.slice(1, STRINGS - 1);
    let back = round_trip(device, &source);
    assert_same_array(&back, &source);
    assert_is_the_last_string(back.as_string::<i64>().value(STRINGS - 2));
}

/// Views into one buffer, as a cast from large strings makes them. arrow-rs reads their offsets as
/// unsigned, but the format and other readers do not.
fn string_views(device: &Device) {
    let text = numbered_strings(STRINGS);
    let strings = text.chunks_exact(STRING_BYTES).enumerate();
    let views = strings.map(|(row, string)| make_view(string, 0, (row * STRING_BYTES) as u32));
    let source = StringViewArray::new(views.collect(), vec![text.clone()], None);
    let back = round_trip(device, &source);
    assert_same_array(&back, &source);
    assert_is_the_last_string(back.as_string_view().value(STRINGS - 1));
    assert_offsets_fit_i32(back.as_string_view().views());
}

/// A third of a 6.6 GiB payload, which is cheap to make: its buffers are windows on the same bytes.
fn sparse_views(device: &Device) {
    const VALUES: usize = 2_200;
    let shared = numbered_strings(VALUES + 3 * MIB / STRING_BYTES);
    let payloads: Vec<_> =
        (0..VALUES).map(|value| shared.slice_with_length(value * STRING_BYTES, 3 * MIB)).collect();
    let view = |(buffer, payload): (usize, &Buffer)| {
        make_view(&payload[MIB..][..MIB + 1], buffer as u32, MIB as u32)
    };
    let views = payloads.iter().enumerate().map(view).collect();
    let source = BinaryViewArray::new(views, payloads, None);

    let back = round_trip(device, &source);
    assert_same_array(&back, &source);
    assert_offsets_fit_i32(back.as_binary_view().views());
    let sent = device.statistics().uploads.bytes() as usize;
    assert!((VALUES * MIB..(VALUES + 1) * MIB).contains(&sent), "{sent}");
}

fn files_of_text(device: &Device) {
    const FILES: usize = 33;
    let words = (0..64 * MIB / STRING_BYTES).map(|row| format!("{row:0STRING_BYTES$}"));
    let words: ArrayRef = Arc::new(StringArray::from_iter_values(words));
    let rows = RecordBatch::try_from_iter([("text", words.clone())]).unwrap();
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut writer = FileWriter::try_new(file.as_file(), rows.schema_ref()).unwrap();
    writer.write(&rows).and_then(|()| writer.finish()).unwrap();

    let dataset = Loader::files([file.path(); FILES]).open().unwrap();
    let table = device.load(dataset, &LoadOptions::new()).unwrap();
    let last = table.columns()[0].slice((FILES - 1) * words.len(), words.len()).unwrap();
    let expected = arrow_cast::cast(&words, &DataType::LargeUtf8).unwrap();
    assert_same_array(&device.download(&last).unwrap(), &expected);
}
