//! Columns that break Arrow's rules. Each call gives an error or a valid array, and never a crash.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::{Int8Type, Int32Type};
use arrow_array::{
    Array, ArrayRef, BooleanArray, DictionaryArray, FixedSizeListArray, Int32Array, Int64Array,
    LargeListViewArray, LargeStringArray, ListArray, ListViewArray, MapArray, RunArray, Scalar,
    StringArray, StringViewArray, StructArray, UnionArray, downcast_run_array,
};
use arrow_buffer::OffsetBuffer;
use arrow_data::ArrayData;
use arrow_schema::{DataType, Field, Schema, UnionFields};
use libtest_mimic::Trial;
use pinframe::{Device, DeviceBatch, DeviceColumn, Error, Query, Result, TensorSpec, col, when};
use rand::Rng;
use rand::seq::IndexedRandom;

use crate::devices::{miniature, standard, with_device};
use crate::foreign::Parts;
use crate::lender::{Lender, Writable};
use crate::support::arrays::{self, window};
use crate::support::oracle::{Keys, assert_same_array, compare_rows, index_width};
use crate::support::samples::to_ordinary_memory;
use crate::support::schemas::{self, layouts};
use crate::support::seeds::{Random, for_each_seed, on_failure, seeded};
use crate::trial;

pub(crate) fn trials() -> Vec<Trial> {
    let tests: [(_, fn()); _] = named![
        random_damage,
        a_write_through_a_loan_ends_the_trust,
        nulls_in_a_written_bitmap_are_counted,
        only_what_bytes_can_spoil_is_untrusted,
        vouching_covers_one_handle_until_it_is_written,
    ];
    let named_cases = cases().into_iter().map(|(name, sound, broken)| {
        trial(format!("untrusted::{name}"), move || refused_everywhere(&sound, &broken))
    });
    named_cases.chain(tests.map(|(name, test)| trial(name, test))).collect()
}

const ROWS: usize = 4;
const WORDS: [&str; ROWS] = ["a", "été, and more than twelve bytes", "né", "another that is long"];

/// Writes the `item`th integer of `width` bytes.
fn put(buffer: &mut [u8], width: usize, item: usize, value: i64) {
    buffer[item * width..][..width].copy_from_slice(&value.to_le_bytes()[..width]);
}

/// For each name, a sound array of `ROWS` rows and the same with one rule broken.
fn cases() -> Vec<(&'static str, ArrayRef, Parts)> {
    let field = |name, data_type| Arc::new(Field::new(name, data_type, false));
    let item = || field("item", DataType::Int32);
    let ints = |len| Arc::new(Int32Array::from_iter_values(0..len)) as ArrayRef;
    let pairs = || OffsetBuffer::from_lengths([2; ROWS]);
    let text: ArrayRef = Arc::new(StringArray::from(WORDS.to_vec()));
    let large: ArrayRef = Arc::new(LargeStringArray::from(WORDS.to_vec()));
    let views: ArrayRef = Arc::new(StringViewArray::from(WORDS.to_vec()));
    let list: ArrayRef = Arc::new(ListArray::new(item(), pairs(), ints(8), None));
    let (starts, sizes) = (vec![6, 0, 2, 2], vec![2; ROWS]);
    let spans = ListViewArray::new(item(), starts.into(), sizes.into(), ints(8), None);
    let (starts, sizes) = (vec![6, 0, 2, 2], vec![2; ROWS]);
    let large_spans = LargeListViewArray::new(item(), starts.into(), sizes.into(), ints(8), None);
    let (spans, large_spans): (ArrayRef, ArrayRef) = (Arc::new(spans), Arc::new(large_spans));
    let fixed: ArrayRef = Arc::new(FixedSizeListArray::new(item(), 2, ints(8), None));
    let record: ArrayRef = Arc::new(StructArray::from(vec![(item(), ints(4))]));
    let entries = [(field("key", DataType::Int32), ints(8)), (item(), ints(8))];
    let entries = StructArray::from(entries.to_vec());
    let entry = field("entries", entries.data_type().clone());
    let map: ArrayRef = Arc::new(MapArray::new(entry, pairs(), entries, None, false));
    let keyed: ArrayRef = Arc::new(DictionaryArray::<Int8Type>::from_iter(WORDS));
    let runs: ArrayRef = Arc::new(RunArray::<Int32Type>::from_iter(["a", "b", "b", "c"]));
    let union = |offsets: Option<Vec<i32>>| -> ArrayRef {
        let variants =
            [Field::new("n", DataType::Int32, true), Field::new("s", DataType::Utf8, true)];
        let variants = UnionFields::try_new([2, 7], variants).unwrap();
        let (ids, children) = (vec![2, 7, 7, 2].into(), vec![ints(4), text.clone()]);
        Arc::new(UnionArray::try_new(variants, ids, offsets.map(Into::into), children).unwrap())
    };
    let (sparse, dense) = (union(None), union(Some(vec![0, 0, 3, 1])));

    let case = |name, sound: &ArrayRef, damage: &dyn Fn(&mut Parts)| {
        let mut parts = Parts::of(sound);
        damage(&mut parts);
        (name, sound.clone(), parts)
    };
    let set = |buffer: usize, width, item, value| {
        move |parts: &mut Parts| put(&mut parts.buffers[buffer], width, item, value)
    };
    let in_child = |child: usize, damage: Box<dyn Fn(&mut Parts)>| {
        move |parts: &mut Parts| damage(&mut parts.children[child])
    };
    let one_null = |parts: &mut Parts| parts.validity = Some(vec![!2]);
    let text_bytes = WORDS.concat().len() as i64;
    vec![
        case("an_offset_past_the_bytes", &text, &set(0, 4, ROWS, text_bytes + 1)),
        case("a_negative_offset", &text, &set(0, 4, 0, -1)),
        case("offsets_that_go_back", &text, &set(0, 4, 2, 0)),
        case("an_offset_far_out_in_the_middle", &large, &set(0, 8, 2, i64::MAX)),
        case("an_offset_within_a_character", &text, &set(0, 4, 1, 2)),
        case("text_that_is_not_utf8", &large, &set(1, 1, 9, 0xFF)),
        case("a_list_past_its_items", &list, &set(0, 4, ROWS, 9)),
        case("list_offsets_that_go_back", &list, &set(0, 4, 2, 1)),
        case("a_map_past_its_entries", &map, &set(0, 4, ROWS, i32::MAX.into())),
        case("a_list_view_past_its_items", &spans, &set(1, 4, 0, 3)),
        case("a_list_view_before_its_items", &spans, &set(0, 4, 1, -1)),
        case("a_list_view_of_negative_size", &spans, &set(1, 4, 2, -1)),
        case("a_list_view_whose_end_overflows", &large_spans, &set(1, 8, 0, i64::MAX)),
        case("a_key_past_the_dictionary", &keyed, &set(0, 1, 1, ROWS as i64)),
        case("a_negative_key", &keyed, &set(0, 1, 1, -1)),
        case("a_dictionary_that_is_not_utf8", &keyed, &in_child(0, Box::new(set(1, 1, 0, 0xFF)))),
        case("a_view_of_no_buffer", &views, &set(0, 4, 6, 1)),
        case("a_view_past_its_buffer", &views, &set(0, 4, 15, 40)),
        case("a_view_whose_end_overflows", &views, &set(0, 4, 7, -1)),
        case("a_view_of_negative_length", &views, &set(0, 4, 4, -1)),
        case("a_view_with_a_wrong_prefix", &views, &set(0, 1, 52, b'x'.into())),
        case("an_inline_view_with_bytes_after_it", &views, &set(0, 1, 15, 1)),
        case("an_inline_view_that_is_not_utf8", &views, &set(0, 1, 4, 0xFF)),
        case("a_payload_that_is_not_utf8", &views, &set(1, 1, 9, 0xFF)),
        case("an_unknown_sparse_type_id", &sparse, &set(0, 1, 1, 3)),
        case("an_unknown_dense_type_id", &dense, &set(0, 1, 1, 0)),
        case("a_negative_type_id", &dense, &set(0, 1, 0, 2 - 128)),
        case("a_union_offset_past_its_child", &dense, &set(1, 4, 2, 4)),
        case("a_negative_union_offset", &dense, &set(1, 4, 3, -1)),
        case("runs_that_end_before_the_rows", &runs, &|parts| {
            parts.children.iter_mut().for_each(|child| child.len = 2);
        }),
        case("no_runs_for_the_rows", &runs, &|parts| {
            parts.children.iter_mut().for_each(|child| child.len = 0);
        }),
        case("run_ends_that_go_back", &runs, &in_child(0, Box::new(set(0, 4, 0, 4)))),
        case("a_negative_run_end", &runs, &in_child(0, Box::new(set(0, 4, 1, -3)))),
        case("a_null_run_end", &runs, &in_child(0, Box::new(one_null))),
        case("a_null_under_a_struct", &record, &in_child(0, Box::new(one_null))),
        case("a_null_under_a_list", &list, &in_child(0, Box::new(one_null))),
        case("a_null_under_a_list_view", &spans, &in_child(0, Box::new(one_null))),
        case("a_null_under_a_fixed_size_list", &fixed, &in_child(0, Box::new(one_null))),
        case("a_null_map_entry", &map, &in_child(0, Box::new(one_null))),
        case("a_null_map_key", &map, &in_child(0, Box::new(in_child(0, Box::new(one_null))))),
    ]
}

fn refused_everywhere(sound: &ArrayRef, broken: &Parts) {
    for builder in [standard(), miniature()] {
        with_device(builder, |device, _| {
            let good = Parts::of(sound).adopt(device).unwrap();
            assert_same_array(&device.download(&good).unwrap(), sound);
            let bad = match broken.adopt(device) {
                // What the host can tell, the builder may refuse at once.
                Err(Error::InvalidArray { .. }) => return,
                other => other.unwrap(),
            };
            assert_downloads_refuse(device, &good, &bad);
            for (name, result) in [
                ("concat", device.concat(&[good.clone(), bad.clone(), good.clone()])),
                (
                    "take",
                    device.take(&bad, &device.upload(&Int64Array::from(vec![3, 2, 1, 0])).unwrap()),
                ),
                (
                    "filter",
                    device.filter(
                        &bad,
                        &device.upload(&BooleanArray::from(vec![true; ROWS])).unwrap(),
                    ),
                ),
            ] {
                match result.and_then(|column| device.download(&column)) {
                    Err(Error::InvalidArray { .. }) => {}
                    other => panic!("{name} gave {other:?}"),
                }
            }
            assert_tensors_stay_in_bounds(device, &bad);
            for seed in 0..8 {
                try_everything(device, &mut seeded(seed), &bad, sound);
            }
        });
    }
}

/// A tensor is valid whatever its numbers, so only some broken rules show. The host device is lost if
/// a kernel follows a bad offset, view or key.
fn assert_tensors_stay_in_bounds(device: &Device, bad: &DeviceColumn) {
    let table = Query::new(device, DeviceBatch::from_columns([("c", bad.clone())]).unwrap());
    let specs = [
        TensorSpec::column("c"),
        TensorSpec::padded("c", None, 0),
        TensorSpec::padded("c", Some(3), 0),
        TensorSpec::items("c"),
        TensorSpec::codes("c"),
        TensorSpec::codes_in("c", &StringArray::from(WORDS.to_vec())).unwrap().unknown(9),
    ];
    for spec in specs {
        let outcome = table.tensor(&spec.fill(0)).and_then(|it| device.download(it.values()));
        let is_answered = matches!(
            outcome,
            Ok(_)
                | Err(Error::InvalidArray { .. }
                    | Error::WrongType { .. }
                    | Error::UnequalLists { .. })
        );
        assert!(is_answered, "{outcome:?}");
    }
}

fn assert_downloads_refuse(device: &Device, good: &DeviceColumn, bad: &DeviceColumn) {
    let batch = |last: &DeviceColumn| {
        DeviceBatch::from_columns([("first", good.clone()), ("last", last.clone())]).unwrap()
    };
    let assert_names = |name: &str, error: Option<Error>| {
        let is_named = matches!(&error, Some(Error::InvalidArray { column, .. }) if column == name);
        assert!(is_named, "{error:?}");
    };
    assert_names("", device.download(bad).err());
    assert_names("last", device.download(&batch(bad)).err());
    assert_names("last", device.download_with(&batch(bad), &to_ordinary_memory()).err());
    let mut stream = device.download_stream([good, good, bad, good].map(batch));
    for _ in 0..2 {
        let before = stream.next().unwrap().expect("the batches before the bad one");
        assert_same_array(before.column(1), &device.download(good).unwrap());
    }
    assert_names("last", stream.next().unwrap().err());
    assert!(stream.next().is_none());
}

/// Arrow's validation leaves out unions and the reach of runs, so every row is also followed.
fn assert_fully_valid(data: &ArrayData) {
    data.validate_full().unwrap();
    compare_rows(Keys::LookedUp, data, data).unwrap();
    data.child_data().iter().for_each(assert_fully_valid);
}

/// Puts `column`, a damaged `sound`, through every operation. Counts the results that are refused.
fn try_everything(
    device: &Device,
    random: &mut Random,
    column: &DeviceColumn,
    sound: &ArrayRef,
) -> usize {
    let rows = column.len();
    let (start, len) = window(random, rows);
    let slice = column.slice(start, len).unwrap();
    let index =
        |_| (rows > 0 && random.random_bool(0.9)).then(|| random.random_range(0..rows as i64));
    let indices = device.upload(&Int64Array::from_iter((0..rows + 3).map(index))).unwrap();
    let share = *[0.1, 0.5, 0.95].choose(random).unwrap();
    let mask = BooleanArray::from_iter((0..rows).map(|_| random.random_bool(share)));
    let mask = device.upload(&mask).unwrap();
    let good = device.upload(sound).unwrap();

    let mut refusals = 0;
    let mut judge = |name: &str, result: Result<DeviceColumn>| {
        let _note = on_failure(format!("in {name}"));
        match result.and_then(|result| device.download(&result)) {
            Ok(array) => assert_fully_valid(&array.to_data()),
            Err(Error::InvalidArray { .. }) => refusals += 1,
            // Two dictionaries may not fit one key type, whatever their state.
            Err(Error::CannotMerge { .. }) if name == "concat" => {}
            Err(error) => panic!("{error:?}"),
        }
    };
    judge("download", Ok(column.clone()));
    judge("slice", Ok(slice.clone()));
    judge("contiguous", device.contiguous(&slice));
    judge("contiguous", device.contiguous(column));
    judge("all_valid", device.all_valid(&[column]));
    judge("take", device.take(column, &indices));
    judge("filter", device.filter(column, &mask));
    let query = Query::new(device, DeviceBatch::from_columns([("x", column.clone())]).unwrap());
    match query.evaluate(&when(col("x").lt_eq(col("x"))).then(col("x")).into()) {
        Err(Error::WrongType { .. }) => {}
        result => judge("expression", result),
    }
    judge("concat", device.concat(&[good, slice.clone(), column.clone()]));
    let joined = device.concat(&[column.clone(), slice]);
    judge("concat", joined.and_then(|joined| device.take(&joined, &indices)));
    (0..).map_while(|child| column.sliced_child(child)).for_each(|child| judge("child", Ok(child)));
    if arrow_data::layout(column.data_type()).can_contain_null_mask {
        judge("with_validity", device.with_validity(column, &mask));
        let all = device.upload(&BooleanArray::from(vec![true; rows])).unwrap();
        judge("with_validity", device.with_validity(column, &all));
    }
    let nulls = sound.logical_nulls();
    if let Some(row) = (0..rows).find(|&row| nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row)))
    {
        match device.fill_null(column, Scalar::new(decoded(sound.slice(row, 1)))) {
            // The dictionary may be full.
            Err(Error::CannotMerge { .. }) => {}
            result => judge("fill_null", result),
        }
    }
    refusals
}

/// The value of a lone row, from under any dictionaries and runs.
fn decoded(row: ArrayRef) -> ArrayRef {
    let row = &*row;
    if let Some(keyed) = row.as_any_dictionary_opt() {
        return decoded(keyed.values().slice(keyed.normalized_keys()[0], 1));
    }
    downcast_run_array! {
        row => decoded(row.values().slice(row.get_physical_index(0), 1)),
        _ => row.slice(0, 1),
    }
}

/// Changes a few bytes or integers at some level. False where there is nothing to change.
fn damage(random: &mut Random, parts: &mut Parts) -> bool {
    if !parts.children.is_empty() && random.random() {
        let child = random.random_range(0..parts.children.len());
        return damage(random, &mut parts.children[child]);
    }
    if random.random_bool(0.1) && arrow_data::layout(&parts.data_type).can_contain_null_mask {
        let bytes = (parts.offset + parts.len).div_ceil(8);
        parts.validity = Some(arrays::noise(random, bytes).to_vec());
        return true;
    }
    let Some(buffer) = (0..parts.buffers.len()).collect::<Vec<_>>().choose(random).copied() else {
        return false;
    };
    let width = *[1, index_width(&parts.data_type).min(8)].choose(random).unwrap();
    let buffer = &mut parts.buffers[buffer];
    let items = buffer.len() / width;
    if items > 0 && random.random_bool(0.1) {
        random.fill(&mut buffer[..]);
    } else if items > 0 {
        let extremes =
            [0, -1, i32::MAX.into(), i32::MIN.into(), i64::MAX, i64::MIN, random.random()];
        let value = match random.random() {
            true => *extremes.choose(random).unwrap(),
            false => random.random_range(0..300),
        };
        put(buffer, width, random.random_range(0..items), value);
    }
    items > 0
}

fn random_damage() {
    let (mut cases, mut refused) = (0, 0);
    with_device(miniature(), |device, _| {
        // Each call costs a GPU far more, under a sanitizer above all.
        for_each_seed(if device.info().is_gpu() { 150 } else { 1_000 }, |random| {
            let field = schemas::field(random, 400);
            let _note = on_failure(field.data_type().to_string());
            let rows = random.random_range(1..100);
            let sound = arrays::column(random, &field, rows);
            let mut parts = Parts::of(&sound);
            (0..20).filter(|_| damage(random, &mut parts)).take(3).count();
            cases += 1;
            refused += match parts.adopt(device) {
                Err(Error::InvalidArray { .. }) => 1,
                column => try_everything(device, random, &column.unwrap(), &sound).min(1),
            };
        });
    });
    assert!(cases < 100 || refused > cases / 4, "only {refused} of {cases} were refused");
}

fn a_write_through_a_loan_ends_the_trust() {
    let lender = &Lender::any();
    with_device(standard(), |device, _| {
        let upload = |array: &dyn Array| device.upload(array).unwrap();
        let good = [
            upload(&StringArray::from(WORDS.to_vec())),
            upload(&StringViewArray::from(WORDS.to_vec())),
            upload(&DictionaryArray::<Int8Type>::from_iter(WORDS)),
        ];
        let [mut text, mut views, mut keyed] = good.clone();
        lend!(device, lender, |loan| {
            loan.values_mut::<u8>(&mut text).unwrap().edit(lender, |bytes| bytes[0] = 0xFF);
            loan.values_mut::<u128>(&mut views).unwrap().edit(lender, |views| views[1] |= 1 << 120);
            loan.values_mut::<i8>(&mut keyed).unwrap().edit(lender, |keys| keys[3] = 4);
        });
        for (good, bad) in good.iter().zip([text, views, keyed]) {
            assert!(good.is_trusted() && !bad.is_trusted());
            assert_downloads_refuse(device, good, &bad);
        }
    });
}

fn nulls_in_a_written_bitmap_are_counted() {
    with_device(standard(), |device, _| {
        let mut parts = Parts::of(&Int32Array::from(vec![1, 2, 3]));
        // The bits past the rows are set too.
        parts.validity = Some(vec![0b1111_1010]);
        let column = parts.adopt(device).unwrap();
        assert_eq!((column.null_count(), device.null_count(&column).unwrap()), (None, 2));
        let expected = Int32Array::from(vec![None, Some(2), None]);
        assert_same_array(&device.download(&column).unwrap(), &expected);

        let schema = Schema::new(vec![Field::new("n", DataType::Int32, false)]);
        let batch = DeviceBatch::try_new(Arc::new(schema), vec![column]);
        let refusal = batch.and_then(|batch| device.download(&batch));
        assert!(matches!(refusal, Err(Error::InvalidArray { .. })), "{refusal:?}");
    });
}

fn only_what_bytes_can_spoil_is_untrusted() {
    use DataType::*;
    with_device(standard(), |device, _| {
        let indices = device.upload(&Int64Array::from(vec![4, 1])).unwrap();
        for data_type in layouts().into_iter().filter(|found| *found != Struct(Default::default()))
        {
            let source = arrays::array(&mut seeded(0), &data_type, 9);
            let adopted = Parts::of(&source).adopt(device).unwrap();
            let is_plain = data_type.is_primitive()
                || matches!(data_type, Null | Boolean | FixedSizeBinary(_));
            // SAFETY: the generator makes valid arrays.
            let vouched = unsafe { adopted.clone().assume_valid() };
            assert_same_array(&device.download(&vouched).unwrap(), &source);
            for (column, is_trusted) in [(adopted, is_plain), (vouched, true)] {
                let results = [
                    column.slice(1, 2).unwrap(),
                    device.take(&column, &indices).unwrap(),
                    device.concat(&[device.upload(&source).unwrap(), column.clone()]).unwrap(),
                    column,
                ];
                assert_eq!(
                    results.each_ref().map(DeviceColumn::is_trusted),
                    [is_trusted; 4],
                    "{data_type}"
                );
            }
        }
    });
}

fn vouching_covers_one_handle_until_it_is_written() {
    let lender = &Lender::any();
    with_device(standard(), |device, _| {
        let source = StringArray::from(WORDS.to_vec());
        let adopted = Parts::of(&source).adopt(device).unwrap();
        // SAFETY: these are the bytes of a valid array.
        let mut vouched = unsafe { adopted.clone().assume_valid() };
        assert!(vouched.is_trusted() && !adopted.is_trusted());
        lend!(device, lender, |loan| {
            loan.values_mut::<u8>(&mut vouched).unwrap().edit(lender, |bytes| bytes[0] = 0xFF)
        });
        assert_downloads_refuse(device, &adopted, &vouched);
    });
}
