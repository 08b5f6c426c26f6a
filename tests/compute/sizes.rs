//! The bytes that columns show, the memory that they keep alive, and letting go of the difference.

use arrow_array::*;
use arrow_schema::{DataType, Field};
use pinframe::{Device, DeviceBatch, DeviceColumn, DeviceTable, Resident};

use crate::support::inputs::{layouts_two_deep, shared, split};
use crate::support::oracle::{assert_same_array, assert_same_batch};
use crate::support::rows::Rows;
use crate::support::samples::{
    all_buffers, batch_of, every_layout, integers, nullable_integers, schema_of,
};
use crate::support::seeds::{on_failure, seeded};
use crate::support::{KIB, MIB, arrays, on_standard_device};

/// The device memory in use once the work that made `kept` has given its share back.
fn used(device: &Device, kept: &impl Resident) -> usize {
    device.wait_for(kept).unwrap();
    device.trim().unwrap();
    device.statistics().device.used
}

fn addresses(columns: &[DeviceColumn]) -> Vec<u64> {
    columns.iter().flat_map(all_buffers).map(|buffer| buffer.address()).collect()
}

fn long_texts(rows: usize) -> impl Iterator<Item = String> {
    (0..rows).map(|row| format!("{row:0100}"))
}

#[test]
fn bytes_that_chunks_or_columns_share_count_once() {
    on_standard_device(|device| {
        let texts = batch_of([shared(StringArray::from_iter_values(long_texts(1_000)))]);
        let texts = device.upload(&texts).unwrap();
        let rows = (0..1_000).map(|row| texts.slice(row, 1).unwrap());
        let chunks = DeviceTable::try_new(texts.schema().clone(), rows.collect()).unwrap();
        assert_eq!(chunks.bytes(), 4 * 1_001 + 100_000);

        let words = DictionaryArray::new(Int8Array::from(vec![0; 30]), integers(0, 800));
        let words = device.upload(&split(&batch_of([shared(words)]), &[10; 3])).unwrap();
        assert_eq!(words.bytes(), 30 + 800);

        let numbers = device.upload(&integers(0, 800)).unwrap();
        let pair = |first: usize, second: usize| {
            let [first, second] = [first, second].map(|start| numbers.slice(start, 40).unwrap());
            DeviceBatch::from_columns([("a", first), ("b", second)]).unwrap()
        };
        assert_eq!([pair(5, 5), pair(15, 5), pair(0, 60)].map(|it| it.bytes()), [320, 400, 640]);

        let twice = DataType::Struct(pair(0, 0).schema().fields().clone());
        let twice = device.column_builder(&twice, 100).child(numbers.clone()).child(numbers);
        assert_eq!(twice.build().unwrap().bytes(), 800);
    });
}

#[test]
fn retained_bytes_are_the_memory_that_stays_in_use() {
    on_standard_device(|device| {
        let small = nullable_integers(3, 2 * MIB / 8).slice(0, 1_000);
        let large = nullable_integers(3, 2 * MIB / 8);
        let table = device.upload(&[small, large]).unwrap();
        assert_eq!(table.retained_bytes(), used(device, &table));
        let batch = table.batches()[1].select(&["c0", "c2"]).unwrap();
        drop(table);
        assert_eq!(batch.retained_bytes(), used(device, &batch));
        let column = batch.columns()[0].slice(5, 1).unwrap();
        drop(batch);
        assert_eq!(column.retained_bytes(), used(device, &column));
        assert!(column.retained_bytes() > 2 * MIB);
    });
}

#[test]
fn a_few_of_many_small_batches_or_columns_let_go_of_the_others() {
    on_standard_device(|device| {
        let wide = nullable_integers(100, 2_000);
        let column = device.contiguous(&device.upload(&wide).unwrap().columns()[7]).unwrap();
        assert!(used(device, &column) < 18 * KIB, "{} bytes", used(device, &column));
        assert_eq!(column.null_count(), Some(wide.column(7).null_count()));
        assert_same_array(&device.download(&column).unwrap(), wide.column(7));
        drop(column);

        // The batches share a dictionary, which lies among their other buffers.
        let keys = Int8Array::from_iter_values((0..500_000).map(|row| (row % 100) as i8));
        let words = shared(DictionaryArray::new(keys, integers(1, 800)));
        let sources = split(&batch_of([integers(0, 4_000_000), words]), &[1_000; 500]);
        for count in [1, 25] {
            let all = device.upload(&sources).unwrap();
            let kept = device.contiguous(&all.slice(0, 1_000 * count).unwrap()).unwrap();
            drop(all);
            assert!(used(device, &kept) < 9_000 * count + 3 * KIB, "{} bytes", used(device, &kept));
            Rows::of(&sources[..count]).assert_in_batch(&device.download(&kept).unwrap());
        }
    });
}

#[test]
fn every_layout_lets_go_of_its_neighbours_and_is_copied_once() {
    on_standard_device(|device| {
        for data_type in layouts_two_deep() {
            let _note = on_failure(format!("with {data_type}"));
            let source = arrays::batch(&mut seeded(0), &schema_of([data_type]), 100);
            let both = batch_of([source.column(0).clone(), neighbour(100)]);
            let own = device.contiguous(&device.upload(&both).unwrap().columns()[0]).unwrap();
            let rounding = 512 * all_buffers(&own).len();
            // The device's own count can still include the last round's column, which a job has read.
            let retained = own.retained_bytes();
            assert!(retained <= own.bytes() + rounding, "{retained} for {own:?}");
            assert!(own.is_trusted());
            assert_same_array(&device.download(&own).unwrap(), source.column(0));
            assert_eq!(addresses(&[device.contiguous(&own).unwrap()]), addresses(&[own]));
        }
    });
}

/// A column that is large for its rows, and still shares an allocation.
fn neighbour(rows: usize) -> ArrayRef {
    shared(FixedSizeBinaryArray::try_from_iter((0..rows).map(|_| [7; 8_000])).unwrap())
}

#[test]
fn what_has_its_allocations_to_itself_is_shared() {
    on_standard_device(|device| {
        for source in [nullable_integers(100, 2_000), every_layout(0, 2_000)] {
            let batch = device.upload(&source).unwrap();
            let whole = device.contiguous(&batch).unwrap();
            assert_eq!(addresses(whole.columns()), addresses(batch.columns()));
            assert_same_batch(&device.download(&whole).unwrap(), &source);

            let one = &batch.columns()[2..3];
            assert_eq!(addresses(&[device.concat(one).unwrap()]), addresses(one));
        }
    });
}

#[test]
fn text_and_items_that_the_rows_barely_reach_are_let_go() {
    const ROWS: usize = 20_000;
    let item = || Field::new_list_field(DataType::Int64, false).into();
    let offsets = || arrow_buffer::OffsetBuffer::from_lengths([12; ROWS]);
    let items = || integers(0, 8 * 12 * ROWS);
    let lists = ListArray::new(item(), offsets(), items(), None);
    let sources = [
        shared(StringArray::from_iter_values(long_texts(ROWS))),
        shared(StringViewArray::from_iter_values(long_texts(ROWS))),
        shared(ListViewArray::from(lists.clone())),
        shared(lists),
        integers(0, 8 * ROWS),
    ];
    on_standard_device(|device| {
        for source in sources {
            let _note = on_failure(format!("with {}", source.data_type()));
            // Unlike a slice, a column that is built from parts does not know what it leaves out.
            let whole = device.upload(&source).unwrap();
            let mut few = device.column_builder(source.data_type(), 10);
            for buffer in whole.buffers() {
                few = few.buffer(buffer.clone());
            }
            for child in whole.children() {
                few = few.child(child.clone());
            }
            let own = device.contiguous(&few.build().unwrap()).unwrap();
            drop(whole);
            assert!(used(device, &own) <= 2 * KIB, "{} bytes", used(device, &own));
            assert_same_array(&device.download(&own).unwrap(), &source.slice(0, 10));
        }
    });
}
