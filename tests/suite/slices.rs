//! Slices come back right, and send only what their rows reach.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::Int32Type;
use arrow_array::{
    Array, ArrayRef, BooleanArray, DictionaryArray, FixedSizeListArray, Int32Array, Int64Array,
    ListViewArray, RunArray, StringArray, StringViewArray, StructArray, UnionArray,
};
use arrow_buffer::{BooleanBuffer, NullBuffer};
use arrow_schema::{DataType, Field, UnionFields};
use arrow_select::filter::filter;

use crate::support::arrays::{array, noise};
use crate::support::oracle::assert_same_batches;
use crate::support::rig::{miniature, standard, with_device};
use crate::support::samples::{
    all_buffers, batch_of, bytes_sent, every_layout, round_trip, round_trip_batch,
};
use crate::support::schemas::layouts;
use crate::support::seeds::{on_failure, seeded};

fn counting(rows: i64) -> ArrayRef {
    Arc::new(Int64Array::from_iter_values(0..rows))
}

#[test]
fn a_struct_with_nulls_is_not_offset_twice() {
    let fields = vec![Field::new("x", DataType::Int64, true)].into();
    let nulls = NullBuffer::from(vec![true, true, false]);
    let source = StructArray::new(fields, vec![counting(3)], Some(nulls)).slice(1, 2);
    with_device(standard(), |device, strict| {
        let back = round_trip(device, strict, &source);
        assert_eq!(back.to_data().child_data()[0].len(), 2);
    });
}

#[test]
fn a_fixed_size_list_with_nulls_is_not_offset_twice() {
    let pairs = (0..5).map(|row| (row != 3).then_some([Some(2 * row), Some(2 * row + 1)]));
    let source = FixedSizeListArray::from_iter_primitive::<Int32Type, _, _>(pairs, 2).slice(1, 3);
    with_device(standard(), |device, strict| {
        assert!(round_trip(device, strict, &source).is_null(2));
    });
}

#[test]
fn trailing_nulls_survive_an_odd_bit_offset() {
    let source: Int32Array = (0..37).map(|row| (row < 34).then_some(row)).collect();
    with_device(standard(), |device, strict| {
        let back = round_trip(device, strict, &source.slice(19, 18));
        assert_eq!(back.null_count(), 3);
    });
}

#[test]
fn bitmaps_are_right_from_every_start_to_every_kind_of_end() {
    const ROWS: usize = 20_000;
    let bits = |seed| BooleanBuffer::new(noise(&mut seeded(seed), ROWS / 8), 0, ROWS);
    let source = BooleanArray::new(bits(1), Some(NullBuffer::new(bits(2))));
    for builder in [standard(), miniature()] {
        with_device(builder, |device, strict| {
            for start in 0..=65 {
                for rows in [1, 8, 37, 63, 64, 65, 513, 9_001 + start] {
                    let _note = on_failure(format!("{rows} rows from {start}"));
                    round_trip(device, strict, &source.slice(start, rows));
                }
            }
        });
    }
}

#[test]
fn every_window_of_every_layout_comes_back() {
    let source = every_layout(1, 9);
    with_device(standard(), |device, strict| {
        for start in 0..=9 {
            for rows in 0..=9 - start {
                let _note = on_failure(format!("{rows} rows from {start}"));
                round_trip_batch(device, strict, &source.slice(start, rows));
            }
        }
    });
}

/// `round_trip` checks that the device holds nothing spare. This checks that no more was sent.
#[test]
fn a_slice_of_any_layout_sends_only_what_stays_on_the_device() {
    for builder in [standard(), miniature()] {
        with_device(builder, |device, strict| {
            for data_type in layouts() {
                let source = array(&mut seeded(2), &data_type, 3_000).slice(1_501, 10);
                round_trip(device, strict, &source);
                let resident = device.upload(&source).unwrap();
                let buffers = all_buffers(&resident).into_iter();
                let held: usize = buffers.map(|buffer| buffer.len().next_multiple_of(64)).sum();
                assert_eq!(bytes_sent(device, &source), held, "{data_type}");
            }
        });
    }
}

#[test]
fn views_filtered_to_one_percent_leave_the_rest_behind() {
    let all = StringViewArray::from_iter_values((0..50_000).map(|row| format!("{row:0200}")));
    let every_hundredth: BooleanArray = (0..50_000).map(|row| row % 100 == 0).collect();
    let source = filter(&all, &every_hundredth).unwrap();
    assert!(source.get_buffer_memory_size() >= 10_000_000);
    with_device(standard(), |device, strict| {
        round_trip(device, strict, &source);
        let sent = bytes_sent(device, &source);
        assert!((108_000..=110_000).contains(&sent), "{sent} bytes");
    });
}

/// Pieces of the compacted payload then start thousands of rows from its first.
#[test]
fn long_sparse_views_compact_across_stretches_of_nulls_and_inline_strings() {
    let text = |row: usize| match row / 6_000 {
        1 => None,
        3 => Some(row.to_string()),
        _ => Some(format!("{row:0width$}", width = 5 + row % 23)),
    };
    let all: StringViewArray = (0..30_000).map(text).collect();
    let every_fourth: BooleanArray = (0..30_000).map(|row| row % 4 == 0).collect();
    let source = filter(&all, &every_fourth).unwrap();
    for builder in [standard(), miniature()] {
        with_device(builder, |device, strict| {
            round_trip(device, strict, &source);
        });
    }
}

/// So many rows are measured by the workers, and the slice's strings are sent from where they lie.
#[test]
fn long_slices_and_filters_of_views_send_only_their_strings() {
    let text =
        |row: usize| (!row.is_multiple_of(11)).then(|| format!("{row:0width$}", width = row % 61));
    let all: StringViewArray = (0..160_000).map(text).collect();
    let a_quarter: BooleanArray = (0..160_000).map(|row| row * 7 % 16 < 4).collect();
    let filtered = filter(&all, &a_quarter).unwrap();
    with_device(standard(), |device, strict| {
        for source in [&all.slice(70_001, 40_000), filtered.as_string_view()] {
            round_trip(device, strict, source);
            let reached: usize =
                source.iter().flatten().map(str::len).filter(|&len| len > 12).sum();
            let resident = device.upload(source).unwrap();
            let lens: Vec<_> = resident.buffers().iter().map(|buffer| buffer.len()).collect();
            assert_eq!(lens, [16 * 40_000, reached]);
        }
    });
}

#[test]
fn inline_views_send_no_payload() {
    let text = |row| format!("{row:0width$}", width = if row < 500 { 100 } else { 12 });
    let source = StringViewArray::from_iter_values((0..1_000).map(text)).slice(500, 500);
    with_device(standard(), |device, strict| {
        round_trip(device, strict, &source);
        assert_eq!(bytes_sent(device, &source), 500 * 16);
    });
}

#[test]
fn views_of_one_string_do_not_multiply_its_bytes() {
    let one = StringViewArray::from_iter_values(["x".repeat(1_024)]);
    let views = vec![one.views()[0]; 1_000].into();
    let source = StringViewArray::new(views, one.data_buffers().to_vec(), None);
    with_device(standard(), |device, strict| {
        round_trip(device, strict, &source);
        assert_eq!(bytes_sent(device, &source), 1_000 * 16 + 1_024);
    });
}

#[test]
fn list_views_send_the_span_they_reach_whatever_empty_lists_point_at() {
    let item = Arc::new(Field::new_list_field(DataType::Int64, true));
    let offsets = vec![5_010, 0, 5_000, 10_000, 5_005].into();
    let sizes = vec![6, 0, 8, 0, 8].into();
    let source = ListViewArray::new(item, offsets, sizes, counting(10_000), None);
    with_device(standard(), |device, strict| {
        round_trip(device, strict, &source);
        assert_eq!(device.upload(&source).unwrap().children()[0].len(), 16);
    });
}

#[test]
fn a_dense_union_sends_nothing_of_a_variant_that_it_does_not_reach() {
    let field = |name| Field::new(name, DataType::Int64, true);
    let variants = UnionFields::try_new([9, 4], [field("early"), field("late")]).unwrap();
    let ids = (0..2_000).map(|row| if row < 1_000 { 9 } else { 4 });
    let offsets = (0..2_000).map(|row| row % 1_000).collect();
    let children = vec![counting(1_000), counting(1_000)];
    let union = UnionArray::try_new(variants, ids.collect(), Some(offsets), children).unwrap();
    let source = union.slice(1_500, 7);
    with_device(standard(), |device, strict| {
        round_trip(device, strict, &source);
        let resident = device.upload(&source).unwrap();
        let child_rows: Vec<_> = resident.children().iter().map(|c| c.len()).collect();
        assert_eq!(child_rows, [0, 7]);
    });
}

#[test]
fn runs_stay_encoded_and_only_those_reached_are_sent() {
    let ends = Int32Array::from_iter_values((1..=1_000).map(|run| run * 100));
    let runs = RunArray::try_new(&ends, &counting(1_000)).unwrap();
    with_device(standard(), |device, strict| {
        for (start, rows, reached) in [(50_000, 100, 1), (50_099, 2, 2), (50_050, 200, 3)] {
            let source = runs.slice(start, rows);
            round_trip(device, strict, &source);
            assert_eq!(device.upload(&source).unwrap().children()[1].len(), reached);
        }
    });
}

#[test]
fn a_dictionary_that_batches_share_is_sent_once() {
    let words = StringArray::from_iter_values((0..1_000).map(|word| format!("{word:0100}")));
    let keys = Int32Array::from_iter_values((0..1_600).map(|row| row % 1_000));
    let whole = batch_of([Arc::new(DictionaryArray::new(keys, Arc::new(words))) as ArrayRef]);
    let sources: Vec<_> = (0..10).map(|part| whole.slice(part * 160, 160)).collect();
    with_device(standard(), |device, _| {
        let table = device.upload(&sources).unwrap();
        let sent_in_parts = device.statistics().uploads.bytes() as usize;
        assert_eq!(sent_in_parts, bytes_sent(device, whole.column(0)));
        assert_same_batches(&device.download(&table).unwrap(), &sources);
    });
}

#[test]
fn dictionaries_that_only_overlap_in_memory_are_told_apart() {
    let words = StringArray::from(vec!["a", "b", "c", "d"]);
    let with_null = |row| {
        let nulls = (0..4).map(|other| other != row).collect();
        StringArray::new(words.offsets().clone(), words.values().clone(), Some(nulls))
    };
    let dictionaries =
        [words.clone(), words.slice(0, 2), words.slice(1, 2), with_null(0), with_null(1)];
    let sources = dictionaries.map(|values| {
        let column = DictionaryArray::new(Int32Array::from(vec![0, 1]), Arc::new(values));
        batch_of([Arc::new(column) as ArrayRef])
    });
    with_device(standard(), |device, _| {
        let table = device.upload(&sources).unwrap();
        assert_same_batches(&device.download(&table).unwrap(), &sources);
    });
}

#[test]
fn list_views_and_dense_unions_that_reach_far_apart_send_only_their_items() {
    let item = Arc::new(Field::new_list_field(DataType::Int64, true));
    let (offsets, sizes) = (vec![99_998, 0, 5].into(), vec![2, 90_000, 1].into());
    let nulls = Some(NullBuffer::from(vec![true, false, true]));
    let lists = ListViewArray::new(item.clone(), offsets, sizes, counting(100_000), nulls);
    let fields = UnionFields::from_iter([(3, item)]);
    let (type_ids, offsets) = (vec![3, 3].into(), Some(vec![7, 99_999].into()));
    let union = UnionArray::try_new(fields, type_ids, offsets, vec![counting(100_000)]).unwrap();
    for builder in [standard(), miniature()] {
        with_device(builder, |device, strict| {
            for (source, items) in [(&lists as &dyn Array, 3), (&union, 2)] {
                round_trip(device, strict, source);
                assert_eq!(device.upload(source).unwrap().children()[0].len(), items);
            }
        });
    }
}

#[test]
fn batches_of_repeated_views_do_not_multiply_their_shared_payload() {
    let words = StringViewArray::from_iter_values((0..1000).map(|word| format!("{word:0100}")));
    let batches = vec![batch_of([Arc::new(words.slice(0, 100)) as ArrayRef]); 200];
    with_device(standard(), |device, _| {
        let table = device.upload(&batches).unwrap();
        let (sent, views) = (device.statistics().uploads.bytes(), 200 * 100 * 16);
        assert!(sent < views + 2 * 101_000, "{sent} bytes");
        assert_same_batches(&device.download(&table).unwrap(), &batches);
    });
}

#[test]
fn a_payload_of_a_byte_a_row_is_not_searched() {
    let with_payload = |bytes: usize| {
        let texts = ["x".repeat(bytes)].into_iter().chain(vec![String::new(); 1024]);
        batch_of([Arc::new(StringViewArray::from_iter_values(texts).slice(1, 1024)) as _])
    };
    with_device(standard(), |device, _| {
        for (payload, sent) in [(1024, 1024), (1025, 0)] {
            let resident = device.upload(&with_payload(payload)).unwrap();
            assert_eq!(resident.bytes(), 16 * 1024 + sent);
            assert_eq!(device.download(&resident).unwrap(), with_payload(payload));
        }
    });
}
