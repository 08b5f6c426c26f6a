//! Each kernel gives the very bytes that its Rust twin gives, under nulls and in padding too.

use std::collections::BTreeSet;
use std::fs;
use std::sync::Arc;

use arrow_array::{
    Array, ArrayRef, BooleanArray, Decimal128Array, FixedSizeListArray, Float64Array, Int64Array,
    Scalar, StringArray, UInt8Array, make_array,
};
use arrow_buffer::{Buffer, NullBuffer};
use arrow_data::ArrayData;
use arrow_schema::{DataType, Field, UnionMode};
use libtest_mimic::Trial;
use pinframe::bindings;
use pinframe::testing::{Call, Strict};
use pinframe::{
    DataLoader, DataLoaderOptions, Decoder, Device, DeviceBatch, DeviceColumn, DeviceSelector,
    DeviceTable, LoadOptions, Loader, MatrixOptions, MatrixOrder, Query, Result, TensorSpec,
    TensorType, col, lit, when,
};
use rand::Rng;
use rand::seq::IndexedRandom;

use crate::conversions::{Frame, sliced_text, with_forms};
use crate::devices::{miniature, with_device};
use crate::foreign::Parts;
use crate::gpu::{Gpu, gpu_trial};
use crate::support::arrays::{array, noise};
use crate::support::samples::{all_buffers, batch_of, every_layout, nullable_integers};
use crate::support::schemas::{KEY_TYPES, containers_of, layouts};
use crate::support::seeds::{Random, on_failure, seeded};
use crate::{parquet_files, trial};

type Group = fn(&mut Log);

const GROUPS: [(&str, Group); 15] = [
    ("every_tail", every_tail),
    ("every_layout", reshapes_of_every_layout),
    ("filled_nulls", filled_nulls),
    ("more_than_one_launch_holds", more_than_one_launch_holds),
    ("casts", casts),
    ("shrinking", shrinking),
    ("matrices", matrices),
    ("tensor_types", tensor_types),
    ("tensors_of_lists", tensors_of_lists),
    ("codes", codes),
    ("conversions", conversions),
    ("pages", pages),
    ("faults", faults),
    ("many_rows", many_rows),
    ("expressions", expressions),
];

pub(crate) fn trials() -> Vec<Trial> {
    let compared = GROUPS.map(|(name, group)| {
        gpu_trial(format!("twins::{name}"), move |_: &Gpu| {
            assert_identical(run(DeviceSelector::Auto, group), run(DeviceSelector::Host, group));
        })
    });
    let complete = trial("twins::the_operations_launch_every_kernel".into(), launch_every_kernel);
    compared.into_iter().chain([complete]).collect()
}

/// What one device made of a group of operations.
#[derive(Default)]
struct Record {
    /// The name of each result's shape, buffer or error, with its bytes.
    entries: Vec<(String, Vec<u8>)>,
    kernels: BTreeSet<String>,
    launches: u64,
}

fn run(selector: DeviceSelector, group: fn(&mut Log)) -> Record {
    let mut record = Record::default();
    with_device(miniature().device(selector), |device, strict| {
        group(&mut Log { device, strict, random: seeded(0), entries: &mut record.entries });
        record.kernels = strict.kernels().into_iter().collect();
        record.launches = strict.count(Call::Launch);
    });
    record
}

/// Names every difference, so that one run on a GPU tells all.
fn assert_identical(on_gpu: Record, on_host: Record) {
    let mut differences = Vec::new();
    for ((name, gpu), (host_name, host)) in on_gpu.entries.iter().zip(&on_host.entries) {
        if name != host_name {
            differences.push(format!("{name}, but on the host {host_name}"));
        } else if gpu != host {
            let at = gpu.iter().zip(host).take_while(|(gpu, host)| gpu == host).count() / 8 * 8;
            let [gpu, host] = [gpu, host].map(|bytes| &bytes[at..bytes.len().min(at + 16)]);
            differences.push(format!("{name}: from byte {at} {gpu:02x?}, on the host {host:02x?}"));
        }
    }
    let first = &differences[..differences.len().min(30)];
    assert!(first.is_empty(), "{} differences:\n{}", differences.len(), first.join("\n"));
    assert_eq!((on_gpu.entries.len(), on_gpu.kernels), (on_host.entries.len(), on_host.kernels));
}

fn launch_every_kernel() {
    let mut entries = BTreeSet::new();
    for file in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/kernels")).unwrap() {
        let path = file.unwrap().path();
        // The codecs' own tests hold their kernels to their twins.
        let is_elsewhere = path.ends_with("packing.ptx");
        if path.extension().is_some_and(|extension| extension == "ptx") && !is_elsewhere {
            let ptx = fs::read_to_string(path).unwrap();
            let names = ptx.split(".entry ").skip(1).map(|rest| rest.split('(').next().unwrap());
            entries.extend(names.map(String::from));
        }
    }
    let records = GROUPS.map(|(_, group)| run(DeviceSelector::Host, group));
    let launches: u64 = records.iter().map(|record| record.launches).sum();
    let launched: BTreeSet<_> = records.into_iter().flat_map(|record| record.kernels).collect();
    assert_eq!(launched, entries);
    assert!(launches < 7_000, "{launches} launches are too many for a run under racecheck");
}

struct Log<'a> {
    device: &'a Device,
    strict: &'a Strict,
    random: Random,
    entries: &'a mut Vec<(String, Vec<u8>)>,
}

impl Log<'_> {
    fn column(&mut self, name: &str, result: Result<DeviceColumn>) {
        let _note = on_failure(name.into());
        let column = result.unwrap();
        self.device.wait_for(&column).unwrap();
        let name = format!("{name}: {} rows of {}", column.len(), column.data_type());
        for (index, buffer) in all_buffers(&column).into_iter().enumerate() {
            let name = format!("{name}, buffer {index} of {} bytes", buffer.len());
            self.entries.push((name, self.strict.read(buffer).unwrap()));
        }
    }

    fn batch(&mut self, name: &str, result: Result<DeviceBatch>) {
        let _note = on_failure(name.into());
        result.unwrap().columns().iter().for_each(|column| self.column(name, Ok(column.clone())));
    }

    fn table(&mut self, name: &str, table: DeviceTable) {
        for batch in table.into_batches() {
            let counts: Vec<_> = batch.columns().iter().map(DeviceColumn::null_count).collect();
            self.batch(&format!("{name} with {counts:?} nulls"), Ok(batch));
        }
    }

    /// For a call that may fail.
    fn outcome(&mut self, name: &str, result: Result<DeviceColumn>) {
        match result {
            Ok(column) => self.column(name, Ok(column)),
            Err(error) => self.entries.push((format!("{name}: {error:?}"), Vec::new())),
        }
    }

    /// Makes a tensor of chunks whose one column is named "c".
    fn tensor(&mut self, chunks: &[DeviceColumn], spec: TensorSpec) {
        let batch =
            |chunk: &DeviceColumn| DeviceBatch::from_columns([("c", chunk.clone())]).unwrap();
        let batches: Vec<_> = chunks.iter().map(batch).collect();
        let table = DeviceTable::try_new(batches[0].schema().clone(), batches).unwrap();
        let tensor = Query::new(self.device, table).tensor(&spec);
        let name = format!("{spec:?} of {}", chunks[0].data_type());
        self.outcome(&name, tensor.map(|tensor| tensor.values().clone()));
    }

    /// Uploads `source`, as a slice that starts within a byte of its bitmaps.
    fn shifted(&mut self, source: &dyn Array) -> DeviceColumn {
        let longer = arrow_select::concat::concat(&[&source.slice(0, 1), source]).unwrap();
        self.device.upload(&longer).unwrap().slice(1, source.len()).unwrap()
    }

    /// Random bits, of which a fifth of the rows are null.
    fn nullable(&mut self, data_type: &DataType, rows: usize) -> DeviceColumn {
        let values = array(&mut self.random, data_type, rows + 3).to_data().into_builder();
        let nulls = self.nulls(rows + 3);
        let source = make_array(values.nulls(Some(nulls)).build().unwrap());
        self.device.upload(&source).unwrap().slice(3, rows).unwrap()
    }

    fn nulls(&mut self, rows: usize) -> NullBuffer {
        (0..rows).map(|_| self.random.random_bool(0.8)).collect()
    }

    fn mask(&mut self, rows: usize, share: f64) -> DeviceColumn {
        let random = &mut self.random;
        let mask = (0..rows).map(|_| random.random_bool(0.98).then(|| random.random_bool(share)));
        let mask = BooleanArray::from_iter(mask);
        self.shifted(&mask)
    }

    fn indices(&mut self, data_type: &DataType, count: usize, rows: usize) -> DeviceColumn {
        let random = &mut self.random;
        let index = |_| random.random_bool(0.9).then(|| random.random_range(0..rows as i64));
        let indices = Int64Array::from_iter((0..count).map(index));
        self.shifted(&arrow_cast::cast(&indices, data_type).unwrap())
    }
}

/// Around a word, a block, a warp's stretch of words, a tile, and a block of stretches.
fn every_tail(log: &mut Log) {
    use DataType::*;
    let device = log.device;
    let edges = [32, 256, 1_024, 2_048, 8_192].map(|edge| [edge - 1, edge, edge + 1]);
    for (turn, rows) in edges.into_iter().flatten().chain([1, 7, 20_011]).enumerate() {
        let types = [Boolean, UInt8, Int16, Float32, Int64, Decimal128(38, 0), FixedSizeBinary(3)];
        let columns = types.map(|data_type| log.nullable(&data_type, rows));
        let [flags, bytes, shorts, _, longs, _, triples] = &columns;
        let batch = DeviceBatch::from_columns(columns.iter().map(|c| ("c", c.clone()))).unwrap();
        let (mask, indices) = (log.mask(rows, 0.5), log.indices(&KEY_TYPES[turn % 8], rows, rows));
        log.batch("filter", device.filter(&batch, &mask));
        log.batch("take", device.take(&batch, &indices));
        let pieces = [batch.clone(), batch.slice(rows / 3, rows / 2).unwrap(), batch];
        log.batch("concat", device.concat(&pieces));
        log.column("to_boolean", device.to_boolean(bytes));
        log.column("to_bytes", device.to_bytes(flags));
        log.column("all_valid", device.all_valid(&[flags, bytes, longs]));
        log.column("with_validity", device.with_validity(longs, &mask));
        log.column("fill_null", device.fill_null(shorts, -7));
        log.column("fill_null", device.fill_null(triples, &b"abc"[..]));
        log.column("cast_lossy", device.cast_lossy(longs, &Float32));
        log.entries.push((format!("{:?} nulls", device.null_count(bytes)), Vec::new()));
    }
}

fn reshapes_of_every_layout(log: &mut Log) {
    let device = log.device;
    let [long, short] = [(1, 6_200), (2, 2_100)]
        .map(|(seed, rows)| device.upload(&every_layout(seed, rows)).unwrap());
    for (rows, share) in [(6_150, 0.9), (2_048, 0.1), (33, 0.5)] {
        let (source, mask) = (long.slice(5, rows).unwrap(), log.mask(rows, share));
        log.batch("filter", device.filter(&source, &mask));
    }
    for count in [4_097, 2_048, 255] {
        let indices = log.indices(&DataType::UInt32, count, 6_200);
        log.batch("take", device.take(&long, &indices));
    }
    let pieces = [long.slice(3, 4_100).unwrap(), short.clone(), long.slice(6_000, 1).unwrap()];
    log.batch("concat", device.concat(&pieces));
    log.batch("contiguous", device.contiguous(&long.slice(1_001, 2_049).unwrap()));
    for column in long.slice(5, 4_100).unwrap().columns() {
        log.column("all_valid", device.all_valid(&[column]));
    }
    let beside_another = device.upload(&[every_layout(3, 2_100), every_layout(4, 2_100)]).unwrap();
    log.batch("contiguous", device.contiguous(&beside_another.batches()[1]));
    let table = DeviceTable::try_new(long.schema().clone(), pieces.into()).unwrap();
    let indices = log.indices(&DataType::Int64, 300, table.num_rows());
    log.batch("take from a table", device.take(&table, &indices));

    // Children that are chosen in groups, or by a list's spread-out indices.
    let groups =
        DataType::FixedSizeList(Arc::new(Field::new_list_field(DataType::Boolean, true)), 3);
    let nested =
        containers_of(&groups).into_iter().map(|found| array(&mut log.random, &found, 2_500));
    let nested = device.upload(&batch_of(nested)).unwrap();
    let indices = log.indices(&DataType::Int16, 2_100, 2_500);
    log.batch("take", device.take(&nested, &indices));
}

fn filled_nulls(log: &mut Log) {
    for data_type in layouts() {
        if !arrow_data::layout(&data_type).can_contain_null_mask {
            continue;
        }
        let value_type = match &data_type {
            DataType::Dictionary(_, values) => values,
            other => other,
        };
        let value = loop {
            let value = array(&mut log.random, value_type, 1);
            if value.logical_null_count() == 0 {
                break value;
            }
        };
        let (source, mask) = (array(&mut log.random, &data_type, 2_100), log.mask(2_100, 0.7));
        // Rows that were null stay so, since a dictionary's may hold any key.
        let source = log.device.upload(&source).unwrap();
        let valid = log.device.all_valid(&[&source, &mask]).unwrap();
        let column = log.device.with_validity(&source, &valid).unwrap();
        log.column("fill_null", log.device.fill_null(&column, Scalar::new(value)));
    }
}

/// More pieces, columns and searches than fit one kernel's arguments.
fn more_than_one_launch_holds(log: &mut Log) {
    let device = log.device;
    let types = [DataType::Boolean, DataType::Int8, DataType::Utf8, DataType::Utf8View];
    let runs = containers_of(&DataType::Int8).pop();
    for data_type in types.into_iter().chain(runs) {
        let source = device.upload(&array(&mut log.random, &data_type, 300)).unwrap();
        let pieces: Vec<_> =
            (0..170).map(|start| source.slice(start, start % 67).unwrap()).collect();
        log.column("concat", device.concat(&pieces));
    }
    let wide = device.upload(&nullable_integers(125, 2_100)).unwrap();
    let mask = log.mask(2_100, 0.99);
    log.batch("filter", device.filter(&wide, &mask));
    let masks: Vec<_> = (0..70).map(|_| log.mask(300, 1.0)).collect();
    log.column("all_valid", device.all_valid(&masks.iter().collect::<Vec<_>>()));
    // Several blocks of a copy, at every distance between the two sides' alignments.
    let bytes = log.nullable(&DataType::UInt8, 70_001);
    let pieces = [0, 1, 2, 4, 8, 13].map(|start| bytes.slice(start, 69_984).unwrap());
    log.column("concat", device.concat(&pieces));
}

fn number_types() -> Vec<DataType> {
    [&KEY_TYPES[..], &[DataType::Float16, DataType::Float32, DataType::Float64]].concat()
}

/// Each power of two with its neighbours, ascending. What the type cannot hold is null or rounded.
fn ladder(data_type: &DataType, sign: i128) -> ArrayRef {
    let steps = (0..=65).flat_map(|bit| [-1, 0, 1].map(|step| sign * ((1 << bit) + step)));
    let ladder = Decimal128Array::from_iter_values(steps);
    let ladder = ladder.with_precision_and_scale(38, 0).unwrap();
    let via = if data_type.is_floating() { &DataType::Float64 } else { data_type };
    arrow_cast::cast(&arrow_cast::cast(&ladder, via).unwrap(), data_type).unwrap()
}

/// Random bits with runs of zeros and ones, which make ties, subnormals, infinities and NaNs.
fn awkward_bits(log: &mut Log, data_type: &DataType, rows: usize) -> ArrayRef {
    let width = data_type.primitive_width().unwrap();
    let mut bytes = noise(&mut log.random, rows * width).to_vec();
    for value in bytes.chunks_exact_mut(width) {
        let mut bits: u64 = log.random.random();
        for _ in 0..log.random.random_range(0..4) {
            let [low, high] = [(); 2].map(|()| log.random.random_range(0..8 * width));
            let run = u64::MAX << low ^ u64::MAX << high;
            bits = *[bits | run, bits & !run].choose(&mut log.random).unwrap();
        }
        value.copy_from_slice(&bits.to_le_bytes()[..width]);
    }
    let data = ArrayData::builder(data_type.clone()).len(rows).nulls(Some(log.nulls(rows)));
    make_array(data.add_buffer(Buffer::from_slice_ref(bytes)).build().unwrap())
}

/// Doubles on and beside the ties of the narrower floats, from below their range to above it.
fn near_ties(data_type: &DataType) -> ArrayRef {
    let mantissas =
        [1.0, 1.5, 1.0 + 0.5_f64.powi(11), 2.0 - 0.5_f64.powi(11), 2.0 - 0.5_f64.powi(24)];
    let ties =
        (-151..=128).flat_map(|power| mantissas.map(|mantissa| mantissa * 2_f64.powi(power)));
    let near = ties.flat_map(|tie| [tie.next_down(), tie, -tie.next_up()]);
    let special = [-0.0, f64::INFINITY, f64::NEG_INFINITY, f64::from_bits(0xFFF0 << 48 | 1)];
    arrow_cast::cast(&Float64Array::from_iter_values(near.chain(special)), data_type).unwrap()
}

/// Returns a ladder up, one down, near ties and awkward bits, and all those as one array.
fn hard_to_cast(log: &mut Log, from: &DataType) -> ([ArrayRef; 4], ArrayRef) {
    let parts =
        [ladder(from, 1), ladder(from, -1), near_ties(from), awkward_bits(log, from, 3_000)];
    let all = arrow_select::concat::concat(&parts.each_ref().map(AsRef::as_ref)).unwrap();
    (parts, all)
}

fn casts(log: &mut Log) {
    for from in number_types() {
        let (parts, all) = hard_to_cast(log, &from);
        let [up, down, ties, _] = parts.map(|part| log.shifted(&part));
        let all = log.shifted(&all);
        for to in number_types() {
            let name = format!("cast from {from}");
            log.column(&name, log.device.cast_lossy(&all, &to));
            for checked in [&up, &down, &ties] {
                log.outcome(&name, log.device.cast(checked, &to));
            }
        }
    }
}

fn shrinking(log: &mut Log) {
    for data_type in number_types() {
        let name = format!("shrink from {data_type}");
        for narrow in
            number_types().iter().filter(|narrow| narrow.is_floating() == data_type.is_floating())
        {
            let values = awkward_bits(log, narrow, 2_100);
            let values = log.device.cast_lossy(&log.shifted(&values), &data_type).unwrap();
            log.column(&name, log.device.shrink(&values));
        }
    }
}

fn matrices(log: &mut Log) {
    let device = log.device;
    let sources = [number_types(), vec![DataType::Boolean]].concat();
    let shapes = [
        (1, 2_049),
        (2, 4_100),
        (3, 1),
        (7, 255),
        (8, 256),
        (10, 5_003),
        (12, 257),
        (31, 513),
        (32, 700),
        (33, 300),
        (70, 260),
    ];
    for ((columns, rows), to) in shapes.into_iter().zip(number_types()) {
        let column = |index| ("c", log.nullable(&sources[(index + rows) % sources.len()], rows));
        let batch = DeviceBatch::from_columns((0..columns).map(column)).unwrap();
        for (to, order) in [
            (to.clone(), MatrixOrder::RowMajor),
            (DataType::Float64, MatrixOrder::RowMajor),
            (to, MatrixOrder::ColumnMajor),
        ] {
            let options = || MatrixOptions::new(to.clone()).order(order);
            let values =
                |options| device.matrix(&batch, &options).map(|matrix| matrix.into_values());
            log.column("matrix", values(options().fill(3).lossy(true)));
            if order == MatrixOrder::RowMajor {
                log.outcome("checked matrix", values(options().fill(3)));
                log.outcome("matrix without a fill", values(options().lossy(true)));
            }
        }
    }
}

/// Each type becomes bfloat16 and is scaled, alone, in a matrix and in lists.
fn tensor_types(log: &mut Log) {
    let column = || TensorSpec::column("c");
    for from in number_types() {
        let (parts, all) = hard_to_cast(log, &from);
        let item = Arc::new(Field::new_list_field(from.clone(), true));
        let triples = all.slice(0, all.len() / 3 * 3);
        let triples = [log.shifted(&FixedSizeListArray::new(item, 3, triples, None))];
        let (up, all) = ([log.shifted(&parts[0])], [log.shifted(&all)]);
        log.tensor(&up, column().dtype(TensorType::BFloat16));
        for to in [TensorType::BFloat16, TensorType::Float16, TensorType::Float64] {
            log.tensor(&all, column().dtype(to).lossy(true));
            log.tensor(
                &all,
                TensorSpec::matrix(["c", "c"]).dtype(to).scale([0.1, 0.0]).shift(-0.3),
            );
            log.tensor(&triples, column().dtype(to).scale([0.1, 0.0, -3e9]).shift([1.0, 2.0, 0.7]));
        }
        for to in [TensorType::Int8, TensorType::UInt64, TensorType::Float32] {
            log.tensor(&triples, column().dtype(to).fill(3).lossy(true));
            log.tensor(&triples, column().dtype(to).fill(3));
        }
    }
}

fn tensors_of_lists(log: &mut Log) {
    use DataType::*;
    let item = |data_type| Arc::new(Field::new_list_field(data_type, true));
    let types = [
        List(item(Int16)),
        LargeList(item(Boolean)),
        ListView(item(Float32)),
        LargeListView(item(FixedSizeList(item(UInt8), 3))),
        FixedSizeList(item(FixedSizeList(item(Int32), 2)), 5),
        List(item(List(item(Int8)))),
    ];
    for data_type in types {
        let lists = log.nullable(&data_type, 2_100);
        let chunks = [lists.slice(0, 257).unwrap(), lists.slice(257, 1_843).unwrap()];
        let specs = [
            TensorSpec::column("c").fill(1),
            TensorSpec::padded("c", None, 1).fill(0),
            TensorSpec::padded("c", Some(2), 1),
            TensorSpec::padded("c", Some(1), -1).shift(0.5),
            TensorSpec::matrix(["c", "c"]).dtype(TensorType::Float64),
            TensorSpec::items("c").fill(1),
            TensorSpec::items("c"),
            TensorSpec::lengths("c"),
            TensorSpec::offsets("c").include_end(true),
        ];
        for spec in specs {
            log.tensor(&chunks, spec);
        }
    }
    // The rows are narrower and wider than a block's step and its tile.
    for width in [1, 255, 256, 257, 2_049] {
        let images = log.nullable(&FixedSizeList(item(UInt8), width), 9);
        let scale: Vec<_> = (0..width).map(|place| 1.0 / f64::from(place + 1)).collect();
        log.tensor(&[images], TensorSpec::column("c").scale(scale));
    }
    let place = |bytes: &[u8]| {
        log.device.upload(&UInt8Array::from(bytes.to_vec())).unwrap().buffers()[0].clone()
    };
    let broken = [List(item(Int8)), LargeListView(item(Int8))].map(|data_type| {
        let mut parts = Parts::of(&array(&mut log.random, &data_type, 600));
        log.random.fill(&mut parts.buffers[0][1_200..]);
        parts.build(log.device, &place).unwrap()
    });
    for lists in broken {
        log.tensor(&[lists], TensorSpec::padded("c", Some(3), 0).fill(0));
    }
}

fn codes(log: &mut Log) {
    use DataType::*;
    let word = |number: usize| format!("{number}{}", "-".repeat(number % 20));
    let known = StringArray::from_iter_values((0..400).map(word));
    let random = &mut log.random;
    let words =
        (0..2_100).map(|_| random.random_bool(0.9).then(|| word(random.random_range(0..500))));
    let words = StringArray::from_iter(words);
    let look_up = || TensorSpec::codes_in("c", &known).unwrap();
    let dictionary = Dictionary(Int16.into(), Utf8.into());
    for data_type in [Utf8, LargeUtf8, Utf8View, dictionary] {
        let source = arrow_cast::cast(&words, &data_type).unwrap();
        let column = log.device.upload(&source).unwrap();
        let chunks = [column.slice(1, 30).unwrap(), column.slice(31, 2_069).unwrap()];
        let specs = [
            look_up().unknown(-1).fill(-2),
            look_up().unknown(-1).dtype(TensorType::Float16),
            look_up().unknown(-1),
            look_up().fill(0),
            TensorSpec::codes("c").fill(-1),
            TensorSpec::codes("c").fill(-1).dtype(TensorType::Int8),
        ];
        for spec in specs {
            log.tensor(&chunks, spec);
        }

        let mut parts = Parts::of(&source);
        log.random.fill(&mut parts.buffers[0][2_000..]);
        let place = |bytes: &[u8]| {
            log.device.upload(&UInt8Array::from(bytes.to_vec())).unwrap().buffers()[0].clone()
        };
        let broken = parts.build(log.device, &place).unwrap();
        log.tensor(&[broken], look_up().unknown(-1).fill(-2));
    }
    let known = Int64Array::from_iter_values(-100..100);
    for data_type in KEY_TYPES {
        let integers = awkward_bits(log, &data_type, 2_049);
        let integers = log.shifted(&integers);
        log.tensor(&[integers], TensorSpec::codes_in("c", &known).unwrap().unknown(-1).fill(-2));
    }
}

/// Around a word, a block and a tile, and with more columns than one launch holds.
fn conversions(log: &mut Log) {
    let device = log.device;
    bindings::can_convert(device, None, 0, 0);
    let shapes =
        [(1, 1), (31, 7), (33, 8), (255, 130), (257, 9), (2_048, 3), (2_049, 17), (6_001, 2)];
    for (rows, columns) in shapes {
        let frame = Frame::new(&mut log.random, rows + 3, columns);
        log.table("of_pandas", frame.converted(device, 3));

        let (source, forms) = with_forms(&mut log.random, rows + 3);
        let source = device.upload(&source).unwrap().slice(3, rows).unwrap();
        let forms = [&forms[..], &forms].concat();
        log.batch("for_pandas", bindings::for_pandas(device, &source, &forms));

        let (_, text) = sliced_text(device, &mut log.random, rows, columns.min(15));
        log.table("with_views", bindings::with_views(device, &text).unwrap());
    }
}

/// The kernels that check what they follow must name the same row, and make the same of it.
fn faults(log: &mut Log) {
    let device = log.device;
    let source = log.nullable(&DataType::Int8, 100);
    for data_type in KEY_TYPES {
        let indices = log.nullable(&data_type, 3_000);
        log.outcome("take", device.take(&source, &indices));
    }
    let place = |bytes: &[u8]| {
        device.upload(&UInt8Array::from(bytes.to_vec())).unwrap().buffers()[0].clone()
    };
    for data_type in layouts() {
        let mut parts = Parts::of(&array(&mut log.random, &data_type, 600));
        let level = match data_type {
            DataType::RunEndEncoded(..) => &mut parts.children[0],
            DataType::Binary | DataType::LargeUtf8 | DataType::Utf8View => &mut parts,
            _ if data_type.is_nested() && !parts.buffers.is_empty() => &mut parts,
            _ => continue,
        };
        let buffer = usize::from(matches!(data_type, DataType::Union(_, UnionMode::Dense)));
        let bytes = &mut level.buffers[buffer];
        let half = bytes.len() / 2;
        log.random.fill(&mut bytes[half..]);
        let column = parts.build(device, &place).unwrap();
        let mask = log.mask(600, 0.3);
        log.outcome("filter", device.filter(&column, &mask));
        log.outcome("concat", device.concat(&[column.clone(), column]));
    }
}

/// Each file is one batch, since the order of several batches' payloads depends on their timing.
fn pages(log: &mut Log) {
    let options = LoadOptions::new().decoder(Decoder::Device).batch_bytes(usize::MAX / 4);
    for _ in 0..12 {
        let (table, file) = parquet_files::random_file(&mut log.random, 5000);
        let rows = table.num_rows() / 7..table.num_rows();
        log.batch(
            "pages",
            log.device.load(Loader::bytes(file).rows(rows).open().unwrap(), &options),
        );
    }
    assert_eq!(log.device.statistics().bytes_decoded_on_host, 0);
}

/// Logarithms, exponentials and powers of floats are left out, since their last bit may differ.
fn expressions(log: &mut Log) {
    use DataType::*;
    let words = Dictionary(Int16.into(), Utf8.into());
    let types = [
        Int8,
        Int64,
        UInt64,
        Float16,
        Float32,
        Float64,
        Decimal128(20, 3),
        Boolean,
        Utf8View,
        LargeUtf8,
        words,
    ];
    let batch = batch_of(types.iter().map(|data_type| array(&mut log.random, data_type, 3000)));
    let parts = [batch.slice(0, 1), batch.slice(1, 700), batch.slice(701, 2299)];
    let query =
        Query::new(log.device, log.device.upload(&parts[..]).unwrap().slice(3, 2990).unwrap());
    let [small, long, unsigned, half, single, double, decimal, flag, views, text, word] =
        std::array::from_fn(|index| col(batch.schema_ref().field(index).name()));
    // The bits of a NaN that arithmetic makes differ between processors.
    let without_nan = |value: pinframe::Expr| when(!value.clone().is_nan()).then(value).into();
    let expressions = [
        long.clone() + small.clone(),
        long.clone() * small.clone(),
        long.clone().floor_div(small.clone()) - long.clone() % 1000,
        small.clone().cast(Int64).pow(3).abs().clip(-5, long.clone()),
        (unsigned.clone() - long.clone()).gt(double.clone())
            | flag.clone() & long.clone().lt(single.clone()),
        without_nan(half.clone() * half + 1),
        without_nan(single.clone() % 3 / single.clone().abs().sqrt()),
        without_nan(unsigned.clone().cast(Float64) - double.clone().fill_null(decimal.clone())),
        decimal.clone() * lit(pinframe::Scalar::Decimal(12_345, 4)) / 7,
        decimal.clone().cast(Float64).cast(Decimal128(38, 1)),
        when(views.clone().lt(text.clone()))
            .then(word.clone())
            .otherwise(views.clone().fill_null("none")),
        views.clone().contains("a")
            | text.clone().starts_with(word.clone())
            | word.clone().is_in(["", "a"]),
    ];
    for expression in &expressions {
        log.outcome(&expression.to_string(), query.evaluate(expression));
    }
    let bounded = || when(double.clone().abs().lt(1e100)).then(double.clone()).otherwise(0.1);
    let reductions = [
        long.clone().sum(),
        single.clone().max(),
        bounded().sum(),
        bounded().std(1),
        flag.clone().sum(),
    ];
    let of_wide =
        [decimal.clone().sum(), unsigned.mean(), views.clone().min(), word.max(), bounded().mean()];
    for reductions in [reductions, of_wide] {
        let answers = query.reduce_where(&small.clone().neq(3), &reductions).unwrap();
        log.entries.push((format!("{answers:?}"), Vec::new()));
    }
    let in_range = long.clone().is_between(-1_i64 << 40, 1_i64 << 60) & small.clone().lt(100);
    let of_narrow = query.reduce_where(&in_range, &[long.clone().max(), (long.clone() % 7).sum()]);
    let of_plain = query.reduce_where(&in_range, &[long.clone().sum(), bounded().sum()]);
    let of_wide = query.reduce_where(&decimal.clone().gt(0), &[decimal.clone().min()]);
    log.entries
        .push((format!("{:?}", [of_narrow, of_plain, of_wide].map(Result::unwrap)), Vec::new()));
    for key in [small, single, decimal, views] {
        log.batch("the top rows", query.top_k(20, &key));
    }
}

/// A take that the device sorts out itself, and a filter that lists its rows in windows.
fn many_rows(log: &mut Log) {
    let rows = 300_000;
    let batch = batch_of([array(&mut log.random, &DataType::Int8, rows)]);
    let table = log.device.upload(&[batch.slice(0, 7), batch.slice(7, rows - 7)][..]).unwrap();
    let indices = Int64Array::from_iter_values((0..20_000).map(|at| at * 7919 % rows as i64));
    log.batch("a take", log.device.take(&table, &log.device.upload(&indices).unwrap()));
    let mask = BooleanArray::from_iter((0..rows).map(|row| row % 13 != 0));
    log.table("a filter", log.device.filter(&table, &log.device.upload(&mask).unwrap()).unwrap());
    for (rows, batch_size) in [(1, 1), (257, 100), (70_001, 30_001)] {
        let options = DataLoaderOptions::new(batch_size).shuffle(true).seed(u64::MAX - 1);
        let mut loader =
            DataLoader::new(log.device, table.slice(0, rows).unwrap(), &options).unwrap();
        for step in loader.next_epoch().unwrap().collect::<Vec<_>>() {
            log.batch("a shuffled step", step.map(|step| step.table().unwrap().clone()));
        }
    }
}
