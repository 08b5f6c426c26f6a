//! Slice, concat, contiguous, take and filter give the right rows, for every layout.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{
    Array, BinaryArray, BooleanArray, Int32Array, RecordBatch, UInt32Array, new_null_array,
};
use arrow_buffer::OffsetBuffer;
use arrow_schema::{DataType, Field, Schema, SchemaRef};
use arrow_select::{concat::concat, filter::filter, take::take};
use pinframe::{Device, DeviceBatch, DeviceBuilder, DeviceColumn, DeviceTable, Error, Result};
use rand::Rng;

use crate::support::arrays::{self, noise, row_count, window};
use crate::support::inputs::*;
use crate::support::numbers::{numbers, range_of};
use crate::support::on_standard_device;
use crate::support::oracle::{Keys, assert_same_array, compare_rows};
use crate::support::rig::{miniature, standard, with_device};
use crate::support::rows::Rows;
use crate::support::samples::{batch_of, every_layout, schema_of};
use crate::support::schemas::{self, KEY_TYPES, layouts, leaf_types};
use crate::support::seeds::{Random, for_each_seed, on_failure, seeded};

const MOST_ROWS: usize = 100;

/// Data on the device, and what it must hold.
struct Subject {
    table: DeviceTable,
    rows: Rows,
    schema: SchemaRef,
}

/// Calls an operation on a table, or on its only batch, or on that batch's only column.
macro_rules! in_any_form {
    ($random:expr, $table:expr, $schema:expr, |$input:ident| $operation:expr) => {
        match ($table.batches(), $random.random_range(0..4)) {
            ([batch], 2..) if batch.num_columns() == 1 => {
                let $input = &batch.columns()[0];
                DeviceBatch::try_new($schema.clone(), vec![$operation?])?.into()
            }
            ([$input], 1..) => $operation?.into(),
            _ => {
                let $input = &$table;
                $operation?.into()
            }
        }
    };
}

impl Subject {
    /// Applies a random operation.
    fn step(self, device: &Device, random: &mut Random) -> Result<Self> {
        let Self { table, rows, mut schema } = self;
        let (table, rows): (DeviceTable, _) = match random.random_range(0..7) {
            0 | 1 => {
                let (offset, len) = window(random, rows.len());
                let sliced = in_any_form!(random, table, schema, |input| input.slice(offset, len));
                (sliced, rows.slice(offset, len))
            }
            2 => {
                let mask = mask(random, rows.len());
                let resident = amid_junk(device, random, &mask);
                let kept: DeviceTable =
                    in_any_form!(random, table, schema, |input| device.filter(input, &resident));
                assert_eq!(kept.batches().len(), table.batches().len());
                (kept, rows.filter(&mask))
            }
            3 | 4 => {
                let (count, with_nulls) = (row_count(random, MOST_ROWS), random.random());
                let null_share = if with_nulls { 0.2 } else { 0.0 };
                let (picks, indices) = indices(random, rows.len(), count, null_share);
                let indices = amid_junk(device, random, &indices);
                if indices.validity().is_some() {
                    schema = nullable(&schema);
                }
                let taken =
                    in_any_form!(random, table, schema, |input| device.take(input, &indices));
                (taken, rows.take(picks))
            }
            5 => (in_any_form!(random, table, schema, |input| device.contiguous(input)), rows),
            _ => {
                let windows = [(); 2].map(|()| window(random, rows.len()));
                let mut parts = vec![];
                for (offset, len) in windows {
                    parts.extend(table.slice(offset, len)?.into_batches());
                }
                let joined = match parts.is_empty() || random.random_bool(0.3) {
                    true => DeviceTable::try_new(schema.clone(), parts)?,
                    false => device.concat(&parts)?.into(),
                };
                (
                    joined,
                    rows.take(windows.into_iter().flat_map(|(at, len)| at..at + len).map(Some)),
                )
            }
        };
        Ok(Self { table, rows, schema })
    }

    fn check(&self, device: &Device) {
        assert_eq!((self.table.schema(), self.table.num_rows()), (&self.schema, self.rows.len()));
        let back = device.download(&self.table).unwrap();
        self.rows.assert_in(&back);
        for (resident, back) in self.table.batches().iter().zip(&back) {
            for (column, back) in resident.columns().iter().zip(back.columns()) {
                assert!(column.is_trusted());
                assert!(column.null_count().is_none_or(|nulls| nulls == back.logical_null_count()));
            }
        }
    }
}

fn nullable(schema: &Schema) -> SchemaRef {
    let fields = schema.fields().iter().map(|field| Field::clone(field).with_nullable(true));
    Arc::new(Schema::new_with_metadata(fields.collect::<Vec<_>>(), schema.metadata().clone()))
}

fn random_chains(builder: DeviceBuilder, schema: fn(&mut Random) -> SchemaRef, cases: u64) {
    let (mut refused, mut tried) = (0, 0);
    with_device(builder, |device, _| {
        for_each_seed(cases, |random| {
            tried += 1;
            let schema = schema(random);
            let _note = on_failure(format!("with {:?}", schema.fields()));
            let parent = arrays::batch(random, &schema, MOST_ROWS);
            let count = random.random_range(1..=3);
            let source = |_| {
                let (offset, len) = window(random, MOST_ROWS);
                match random.random_bool(0.7) {
                    true => parent.slice(offset, len),
                    false => arrays::batch(random, &schema, len),
                }
            };
            let sources: Vec<_> = (0..count).map(source).collect();
            let table = device.upload(&sources).unwrap();
            let mut subject = Subject { table, rows: Rows::of(&sources), schema };
            for _ in 0..4 {
                subject = match subject.step(device, random) {
                    Ok(next) => next,
                    Err(Error::CannotMerge { .. }) if device.upload_merged(&sources).is_err() => {
                        return refused += 1;
                    }
                    Err(error) => panic!("{error:?}"),
                };
                // Unchecked steps leave work queued behind work.
                if random.random() {
                    subject.check(device);
                }
            }
            subject.check(device);
        });
    });
    assert!(refused <= 3 + tried / 8, "{refused} of {tried} were refused");
}

fn one_column(random: &mut Random) -> SchemaRef {
    Arc::new(Schema::new(vec![schemas::field(random, 48 * MOST_ROWS)]))
}

#[test]
fn chains_of_operations_on_random_columns() {
    random_chains(standard(), one_column, 600);
}

#[test]
fn chains_of_operations_on_random_columns_in_bulk() {
    random_chains(miniature(), one_column, 300);
}

#[test]
fn chains_of_operations_on_random_tables() {
    random_chains(standard(), |random| schemas::schema(random, 48 * MOST_ROWS), 200);
}

#[test]
fn every_type_agrees_with_arrow_select() {
    // arrow-select loses the length of these, or panics. The other tests have them.
    let zero_width = |data_type: &DataType| {
        let name = format!("{data_type:?}");
        name.contains("FixedSizeBinary(0)") || matches!(data_type, DataType::FixedSizeList(_, 0))
    };
    on_standard_device(|device| {
        let random = &mut seeded(0);
        for data_type in [leaf_types(), layouts_two_deep()].concat() {
            if zero_width(&data_type) {
                continue;
            }
            let _note = on_failure(format!("with {data_type}"));
            let (source, column) = sliced_column(device, random, &data_type, 90);
            let (mask, (_, indices)) = (mask(random, 90), indices(random, 90, 70, 0.0));
            let kept = device.filter(&column, &amid_junk(device, random, &mask));
            let taken = device.take(&column, &amid_junk(device, random, &indices));
            let joined = device.concat(&[column.slice(3, 50).unwrap(), column]);
            for (actual, expected) in [
                (kept, filter(&source, &mask)),
                (taken, take(&source, &indices, None)),
                (joined, concat(&[&source.slice(3, 50), &source])),
            ] {
                let actual = device.download(&actual.unwrap()).unwrap().to_data();
                actual.validate_full().unwrap();
                // Its concat renames the values of runs.
                let expected =
                    expected.unwrap().to_data().into_builder().data_type(data_type.clone());
                compare_rows(Keys::LookedUp, &actual, &expected.build().unwrap()).unwrap();
            }
        }
    });
}

/// Runs every operation on a table.
fn check_operations(device: &Device, random: &mut Random, table: &DeviceTable, rows: &Rows) {
    let download = |batch: Result<DeviceBatch>| device.download(&batch.unwrap()).unwrap();
    rows.assert_in_batch(&download(device.contiguous(table)));

    let mask: BooleanArray = (0..rows.len()).map(|_| random.random::<bool>()).collect();
    let kept = device.filter(table, &amid_junk(device, random, &mask)).unwrap();
    rows.filter(&mask).assert_in(&device.download(&kept).unwrap());

    let (picks, indices) = indices(random, rows.len(), rows.len() / 2 + 3, 0.1);
    let taken = device.take(table, &amid_junk(device, random, &indices));
    rows.take(picks).assert_in_batch(&download(taken));

    let (offset, len) = (rows.len() / 3, rows.len() / 5);
    rows.slice(offset, len)
        .assert_in(&device.download(&table.slice(offset, len).unwrap()).unwrap());
}

fn check_batches(device: &Device, random: &mut Random, sources: &[RecordBatch]) {
    check_operations(device, random, &device.upload(sources).unwrap(), &Rows::of(sources));
}

#[test]
fn every_layout_in_every_container() {
    on_standard_device(|device| {
        let random = &mut seeded(1);
        for data_type in layouts_two_deep() {
            let _note = on_failure(format!("with {data_type}"));
            let whole = batch_of([arrays::array(random, &data_type, 140)]);
            let sources = split(&whole, &[70, 0, 1, 69]);
            let table = device.upload(&sources).unwrap().slice(3, 130).unwrap();
            check_operations(device, random, &table, &Rows::of(&sources).slice(3, 130));
        }
    });
}

#[test]
fn every_layout_without_rows_or_batches() {
    on_standard_device(|device| {
        let random = &mut seeded(2);
        let source = arrays::batch(random, &schema_of(layouts_two_deep()), 9);
        let empty = [RecordBatch::new_empty(source.schema())];
        let cut = device.upload(&source).unwrap().slice(9, 0).unwrap();
        let no_batches = DeviceTable::try_new(source.schema(), vec![]).unwrap();
        for table in [device.upload(&empty).unwrap(), cut.into(), no_batches] {
            check_operations(device, random, &table, &Rows::of(&empty));
            let no_indices = device.upload(&new_null_array(&DataType::UInt8, 0)).unwrap();
            let taken = device.download(&device.take(&table, &no_indices).unwrap()).unwrap();
            assert_eq!((taken.schema(), taken.num_rows()), (source.schema(), 0));
        }
    });
}

#[test]
fn batches_without_columns_keep_count_of_their_rows() {
    let sources = split(&every_layout(0, 100).project(&[]).unwrap(), &[30, 0, 70]);
    on_standard_device(|device| check_batches(device, &mut seeded(3), &sources));
}

#[test]
fn every_layout_over_many_tiles() {
    on_standard_device(|device| {
        let random = &mut seeded(4);
        for data_type in layouts() {
            let _note = on_failure(format!("with {data_type}"));
            let whole = batch_of([arrays::array(random, &data_type, 25_000)]);
            check_batches(device, random, &split(&whole, &[16_385, 8_615]));
        }
    });
}

#[test]
fn hundreds_of_chunks_in_one_call() {
    let lens: Vec<_> = (0..150).map(|chunk| [3, 0, 1, 9][chunk % 4]).collect();
    let sources = split(&every_layout(5, lens.iter().sum()), &lens);
    on_standard_device(|device| check_batches(device, &mut seeded(5), &sources));
}

#[test]
fn hundreds_of_columns_in_one_call() {
    let random = &mut seeded(6);
    let flat = [DataType::Int64, DataType::Boolean, DataType::Utf8].into_iter().cycle().take(450);
    let whole = arrays::batch(random, &schema_of(flat.chain(layouts())), 70);
    on_standard_device(|device| check_batches(device, random, &split(&whole, &[33, 37])));
}

/// More tiles than one tile of their sums holds.
#[test]
fn millions_of_rows() {
    const ROWS: usize = 4_300_003;
    let random = &mut seeded(7);
    let lens = noise(random, ROWS);
    let offsets = OffsetBuffer::<i32>::from_lengths(lens.iter().map(|len| usize::from(len % 3)));
    let bytes = noise(random, offsets[ROWS] as usize);
    let source = BinaryArray::new(offsets, bytes, None);
    let mask = BooleanArray::new(lens.iter().map(|len| len % 64 != 0).collect(), None);
    on_standard_device(|device| {
        let check = |result: Result<DeviceColumn>, rows: &mut dyn Iterator<Item = usize>| {
            let back = device.download(&result.unwrap()).unwrap();
            back.to_data().validate_full().unwrap();
            assert!(back.as_binary::<i32>().iter().eq(rows.map(|row| Some(source.value(row)))));
        };
        let column = device.upload(&source).unwrap();
        let kept = device.filter(&column, &device.upload(&mask).unwrap());
        check(kept, &mut mask.values().set_indices());
        let reversed = UInt32Array::from_iter_values((0..ROWS as u32).rev());
        check(device.take(&column, &device.upload(&reversed).unwrap()), &mut (0..ROWS).rev());
    });
}

#[test]
fn indices_of_every_type_reach_the_last_row_that_they_can_name() {
    let source = Int32Array::from_iter_values(0..70_000);
    on_standard_device(|device| {
        let column = device.upload(&source).unwrap();
        for data_type in KEY_TYPES {
            let last = (*range_of(&data_type).end()).min(69_999) as u64;
            let nulls = [true, false, true, true].into_iter().collect();
            let indices = numbers(&data_type, [last, u64::MAX, 0, last], Some(nulls));
            let taken = device.take(&column, &device.upload(&indices).unwrap()).unwrap();
            let last = Some(last as i32);
            let expected = Int32Array::from(vec![last, None, Some(0), last]);
            assert_same_array(&device.download(&taken).unwrap(), &expected);
        }
    });
}

#[test]
fn a_child_of_a_slice_is_cut_to_its_rows() {
    on_standard_device(|device| {
        for data_type in layouts() {
            let source = arrays::array(&mut seeded(8), &data_type, 40);
            let column = device.upload(&source).unwrap().slice(5, 30).unwrap().slice(2, 9).unwrap();
            assert_eq!((column.offset(), column.len()), (7, 9));
            assert!(column.sliced_child(column.children().len()).is_none());
            let source = source.slice(7, 9);
            let expected = match &data_type {
                DataType::Struct(fields) if !fields.is_empty() => source.as_struct().column(0),
                DataType::Union(_, arrow_schema::UnionMode::Sparse) => source.as_union().child(127),
                DataType::FixedSizeList(..) => source.as_fixed_size_list().values(),
                DataType::Dictionary(..) => source.as_any_dictionary().values(),
                _ => continue,
            };
            assert_same_array(
                &device.download(&column.sliced_child(0).unwrap()).unwrap(),
                expected,
            );
        }
    });
}
