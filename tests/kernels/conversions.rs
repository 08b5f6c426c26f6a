//! The conversions for pandas and Polars give what plain Rust makes of the same rows.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::*;
use arrow_array::*;
use arrow_buffer::{Buffer, NullBuffer};
use arrow_cast::cast;
use arrow_data::ArrayData;
use arrow_schema::{DataType, Field, TimeUnit};
use libtest_mimic::Trial;
use pinframe::bindings::{self, MIN_CONVERTED_ROWS, PandasForm, SentColumn};
use pinframe::testing::{Call, Fault};
use pinframe::{Device, DeviceBatch, DeviceTable, Error};
use rand::Rng;
use rand::seq::{IndexedRandom, SliceRandom};

use crate::devices::{miniature, standard, with_device};
use crate::support::arrays::{array, window};
use crate::support::samples::batch_of;
use crate::support::seeds::{Random, for_each_seed};
use crate::trial;

pub(crate) fn trials() -> Vec<Trial> {
    let tests: [(_, fn()); _] = named![
        pandas_missing_values_become_nulls,
        a_misdescribed_frame_is_refused,
        nulls_become_pandas_missing_values,
        offsets_become_views,
        short_strings_need_no_payload,
        a_frame_takes_one_launch,
        the_host_makes_views_without_kernels_or_memory,
    ];
    tests.into_iter().map(|(name, test)| trial(name, test)).collect()
}

const NAT: u64 = 1 << 63;

/// Values that are missing in some type, and their neighbours that are not.
fn edge_values(width: usize) -> Vec<u64> {
    let ones = u64::MAX >> (64 - 8 * width);
    let sign = ones / 2 + 1;
    let infinity =
        if width == 4 { f32::INFINITY.to_bits().into() } else { f64::INFINITY.to_bits() };
    let edges = [0, 1, 2, 3, ones, ones / 2, infinity, infinity + 1];
    edges.into_iter().flat_map(|value| [value & ones, (value ^ sign) & ones]).collect()
}

fn words(random: &mut Random, width: usize, len: usize) -> Vec<u64> {
    let edges = edge_values(width);
    let word = |_| match random.random_bool(0.5) {
        true => *edges.choose(random).unwrap(),
        false => random.random::<u64>() >> (64 - 8 * width),
    };
    (0..len).map(word).collect()
}

fn array_of(data_type: &DataType, words: &[u64], nulls: Option<NullBuffer>) -> ArrayRef {
    let width = data_type.primitive_width().unwrap();
    let bytes = words.iter().flat_map(|word| word.to_le_bytes().into_iter().take(width));
    let data = ArrayData::builder(data_type.clone()).len(words.len()).nulls(nulls);
    let data = data.add_buffer(Buffer::from_iter(bytes)).align_buffers(true);
    make_array(data.build().unwrap())
}

fn unsigned(width: usize) -> DataType {
    use DataType::*;
    [UInt8, UInt16, UInt32, UInt64][width.ilog2() as usize].clone()
}

fn is_missing(data_type: &DataType, word: u64) -> bool {
    match data_type {
        DataType::Float32 => f32::from_bits(word as u32).is_nan(),
        DataType::Float64 => f64::from_bits(word).is_nan(),
        DataType::Timestamp(..) | DataType::Duration(_) => word == NAT,
        DataType::Dictionary(..) => word > 2,
        _ => false,
    }
}

fn pandas_types() -> Vec<DataType> {
    use DataType::*;
    let coded = |keys: DataType| Dictionary(keys.into(), Utf8.into());
    let times = [Timestamp(TimeUnit::Second, Some("UTC".into())), Duration(TimeUnit::Nanosecond)];
    let numbers = [Boolean, Int8, UInt16, Int32, Int64, Float32, Float64];
    numbers.into_iter().chain(times).chain([coded(Int8), coded(Int32)]).collect()
}

fn numpy_width(data_type: &DataType) -> usize {
    match data_type {
        DataType::Dictionary(keys, _) => numpy_width(keys),
        other => other.primitive_width().unwrap_or(1),
    }
}

/// The column that these values and this mask of pandas stand for.
fn meaning(data_type: &DataType, values: &[u64], mask: Option<&[u64]>) -> ArrayRef {
    let nulls = Some(match mask {
        Some(mask) => mask.iter().map(|&byte| byte == 0).collect(),
        None => values.iter().map(|&value| !is_missing(data_type, value)).collect(),
    });
    match data_type {
        DataType::Boolean => {
            Arc::new(BooleanArray::new(values.iter().map(|&byte| byte != 0).collect(), nulls))
        }
        DataType::Dictionary(keys, _) => {
            let keys = array_of(keys, values, nulls).to_data().into_builder();
            let categories = vec![StringArray::from(vec!["a", "b", "c"]).to_data()];
            make_array(keys.data_type(data_type.clone()).child_data(categories).build().unwrap())
        }
        _ => array_of(data_type, values, nulls),
    }
}

/// A random frame, as it is sent and as it is meant.
pub(crate) struct Frame {
    sent: RecordBatch,
    columns: Vec<SentColumn>,
    meant: RecordBatch,
}

impl Frame {
    /// It has each type alone and with a mask, and this many columns of a matrix.
    pub(crate) fn new(random: &mut Random, rows: usize, matrix_columns: usize) -> Self {
        let text = array(random, &DataType::Utf8, rows);
        let (mut sent, mut meant) = (vec![text.clone()], vec![text]);
        let mut columns = vec![SentColumn::Arrow(0)];
        for data_type in pandas_types() {
            let (width, position) = (numpy_width(&data_type), sent.len());
            let (values, mask) = (words(random, width, rows), words(random, 1, rows));
            sent.push(array_of(&unsigned(width), &values, None));
            columns.push(SentColumn::Numpy { position, item: None, mask: None });
            meant.push(meaning(&data_type, &values, None));
            if !matches!(data_type, DataType::Dictionary(..)) {
                sent.push(array_of(&DataType::UInt8, &mask, None));
                columns.push(SentColumn::Numpy { position, item: None, mask: Some(position + 1) });
                meant.push(meaning(&data_type, &values, Some(&mask)));
            }
        }

        let data_type = pandas_types().choose(random).unwrap().clone();
        let (width, row_len) = (numpy_width(&data_type), matrix_columns + 2);
        let matrix = words(random, width, rows * row_len);
        let mut items: Vec<_> = (0..row_len).collect();
        items.shuffle(random);
        for &item in &items[..matrix_columns] {
            let values: Vec<_> = matrix.iter().copied().skip(item).step_by(row_len).collect();
            columns.push(SentColumn::Numpy { position: sent.len(), item: Some(item), mask: None });
            meant.push(meaning(&data_type, &values, None));
        }
        let item = Arc::new(Field::new_list_field(unsigned(width), true));
        let items = array_of(&unsigned(width), &matrix, None);
        sent.push(Arc::new(FixedSizeListArray::new(item, row_len as i32, items, None)));
        Self { sent: batch_of(sent), columns, meant: batch_of(meant) }
    }

    /// Uploads it as two batches, of which the second starts at row `split`, and converts it.
    pub(crate) fn converted(&self, device: &Device, split: usize) -> DeviceTable {
        let whole = device.upload(&self.sent).unwrap();
        let parts = [(0, split), (split, whole.num_rows() - split)];
        let parts = parts.map(|(start, len)| whole.slice(start, len).unwrap());
        let sent = DeviceTable::try_new(whole.schema().clone(), parts.into()).unwrap();
        let like = device.upload(&self.meant.slice(0, 0)).unwrap();
        bindings::of_pandas(device, &sent, &self.columns, &like).unwrap()
    }
}

fn pandas_missing_values_become_nulls() {
    with_device(miniature(), |device, _| {
        for_each_seed(20, |random| {
            let rows = random.random_range(0..3_000);
            let matrix_columns = *[1, 7, 8, 9, 130].choose(random).unwrap();
            let frame = Frame::new(random, rows, matrix_columns);
            let split = random.random_range(0..=rows);
            let table = frame.converted(device, split);
            let meant = [frame.meant.slice(0, split), frame.meant.slice(split, rows - split)];
            assert_eq!(device.download(&table).unwrap(), meant);
            for (batch, meant) in table.batches().iter().zip(meant) {
                for (column, meant) in batch.columns().iter().zip(meant.columns()).skip(1) {
                    assert_eq!(column.null_count(), Some(meant.null_count()));
                    assert_eq!(column.validity().is_some(), meant.null_count() > 0);
                }
            }
        });
    });
}

fn a_misdescribed_frame_is_refused() {
    with_device(miniature(), |device, _| {
        let bytes = array_of(&DataType::UInt8, &[1, 2], None);
        let pairs = FixedSizeListArray::from_iter_primitive::<Int64Type, _, _>(
            [Some([Some(1), Some(2)]); 2],
            2,
        );
        let sent = device.upload(&batch_of([bytes, Arc::new(pairs) as _])).unwrap().into();
        let like = device.upload(&batch_of([new_empty_array(&DataType::Float64)])).unwrap();
        let numpy = |position, item, mask| SentColumn::Numpy { position, item, mask };
        let of = |column| bindings::of_pandas(device, &sent, &[column], &like);
        of(numpy(1, Some(1), Some(0))).unwrap();
        for column in [
            numpy(0, None, None),
            numpy(1, None, None),
            numpy(1, Some(2), None),
            numpy(1, Some(0), Some(1)),
            numpy(2, None, None),
        ] {
            assert!(matches!(of(column), Err(Error::InvalidArgument { .. })), "{column:?}");
        }
        of(SentColumn::Arrow(0)).unwrap_err();
    });
}

/// A random batch, and each form that its columns have.
pub(crate) fn with_forms(
    random: &mut Random,
    rows: usize,
) -> (RecordBatch, Vec<(usize, PandasForm)>) {
    let (mut columns, mut forms) = (Vec::new(), Vec::new());
    for data_type in pandas_types().into_iter().chain([DataType::Utf8]) {
        let values = words(random, numpy_width(&data_type), rows);
        let mask = words(random, 1, rows).iter().map(|byte| byte % 2).collect::<Vec<_>>();
        let masked = || meaning(&data_type, &values, Some(&mask));
        let (column, own) = match &data_type {
            DataType::Utf8 => (array(random, &data_type, rows), vec![PandasForm::LargeText]),
            DataType::Dictionary(..) => {
                let codes = [DataType::Int8, DataType::Int16, DataType::Int64];
                (meaning(&data_type, &values, None), codes.map(PandasForm::Codes).into())
            }
            floats if floats.is_floating() => {
                (masked(), vec![PandasForm::Numpy, PandasForm::Mask, PandasForm::MaskWithNan])
            }
            integers if integers.is_integer() => (masked(), vec![PandasForm::Mask]),
            _ => (masked(), vec![PandasForm::Numpy, PandasForm::Mask]),
        };
        forms.extend(own.into_iter().chain([PandasForm::Arrow]).map(|it| (columns.len(), it)));
        columns.push(column);
    }
    (batch_of(columns), forms)
}

fn in_form(column: &ArrayRef, form: &PandasForm) -> ArrayRef {
    let (data_type, rows) = (column.data_type(), 0..column.len());
    let word = |row: usize| {
        let (data, width) = (column.to_data(), numpy_width(data_type));
        let bytes = &data.buffers()[0][(data.offset() + row) * width..][..width];
        bytes.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte))
    };
    let marked =
        |marker| rows.clone().map(move |at| if column.is_null(at) { marker } else { word(at) });
    let (to, words): (_, Vec<u64>) = match (form, data_type) {
        (PandasForm::Arrow, _) => return column.clone(),
        (PandasForm::LargeText, _) => return cast(column, &DataType::LargeUtf8).unwrap(),
        (PandasForm::Numpy, DataType::Boolean) => {
            (&DataType::UInt8, column.as_boolean().values().iter().map(u64::from).collect())
        }
        (PandasForm::Numpy, DataType::Float32) => (data_type, marked(0x7FC0_0000).collect()),
        (PandasForm::Numpy, DataType::Float64) => (data_type, marked(0x7FF8 << 48).collect()),
        (PandasForm::Numpy, _) => (data_type, marked(NAT).collect()),
        (PandasForm::Codes(codes), _) => (codes, marked(u64::MAX).collect()),
        (PandasForm::Mask, _) => {
            (&DataType::UInt8, rows.map(|row| column.is_null(row).into()).collect())
        }
        (PandasForm::MaskWithNan, _) => {
            let is_set = |row| column.is_null(row) || is_missing(data_type, word(row));
            (&DataType::UInt8, rows.map(|row| is_set(row).into()).collect())
        }
    };
    array_of(to, &words, None)
}

fn nulls_become_pandas_missing_values() {
    with_device(miniature(), |device, _| {
        for_each_seed(20, |random| {
            let rows = random.random_range(0..3_000);
            let (source, forms) = with_forms(random, rows);
            let (start, len) = window(random, rows);
            let slice = device.upload(&source).unwrap().slice(start, len).unwrap();
            let made = bindings::for_pandas(device, &slice, &forms).unwrap();
            let made = device.download(&made).unwrap();
            for (made, (position, form)) in made.columns().iter().zip(&forms) {
                made.to_data().validate_full().unwrap();
                let source = source.column(*position).slice(start, len);
                assert_eq!(made, &in_form(&source, form), "{form:?} of {}", source.data_type());
            }
        });
    });
}

/// Random strings and binaries with offsets beside numbers, and slices of them on the device.
pub(crate) fn sliced_text(
    device: &Device,
    random: &mut Random,
    rows: usize,
    slices: usize,
) -> (Vec<RecordBatch>, DeviceTable) {
    use DataType::*;
    let types = [Utf8, Int32, LargeUtf8, Binary, LargeBinary];
    let source = batch_of(types.map(|data_type| array(random, &data_type, rows)));
    let whole = device.upload(&source).unwrap();
    let windows = (1..slices).map(|_| window(random, rows)).chain([(0, rows)]);
    let (expected, slices) =
        windows.map(|(at, len)| (source.slice(at, len), whole.slice(at, len).unwrap())).unzip();
    (expected, DeviceTable::try_new(whole.schema().clone(), slices).unwrap())
}

fn offsets_become_views() {
    use DataType::*;
    with_device(miniature(), |device, _| {
        for_each_seed(20, |random| {
            let (rows, slices) = (random.random_range(0..700), random.random_range(1..20));
            let (sources, table) = sliced_text(device, random, rows, slices);
            let made = device.download(&bindings::with_views(device, &table).unwrap()).unwrap();
            assert_eq!(made.len(), sources.len());
            for (made, source) in made.iter().zip(sources) {
                let types = [Utf8View, Int32, Utf8View, BinaryView, BinaryView];
                for ((made, source), to) in made.columns().iter().zip(source.columns()).zip(types) {
                    made.to_data().validate_full().unwrap();
                    assert_eq!(made, &cast(source, &to).unwrap());
                }
            }
        });
    });
}

fn short_strings_need_no_payload() {
    with_device(miniature(), |device, _| {
        let long = StringArray::from(vec!["twelve bytes", "thirteen byte"]);
        let (offsets, bytes, _) = long.clone().into_parts();
        let under_null = StringArray::new(offsets, bytes, Some(vec![true, false].into()));
        let short = StringArray::from(vec!["twelve bytes", ""]);
        let source = batch_of([long, under_null, short].map(|it| Arc::new(it) as ArrayRef));
        let made = bindings::with_views(device, &device.upload(&source).unwrap().into()).unwrap();
        let buffers = made.batches()[0].columns().iter().map(|column| column.buffers().len());
        assert_eq!(buffers.collect::<Vec<_>>(), [2, 1, 1]);
    });
}

fn a_frame_takes_one_launch() {
    with_device(standard(), |device, strict| {
        let floats: ArrayRef = Arc::new(Float64Array::from(vec![f64::NAN, 1.0]));
        let sent: DeviceBatch = device.upload(&batch_of(vec![floats; 20])).unwrap();
        let columns =
            (0..20).map(|position| SentColumn::Numpy { position, item: None, mask: None });
        let columns: Vec<_> = columns.collect();
        strict.reset_counts();
        let table = bindings::of_pandas(device, &sent.clone().into(), &columns, &sent).unwrap();
        assert_eq!(strict.count(Call::Launch), 1);
        let forms: Vec<_> = (0..20).map(|position| (position, PandasForm::Numpy)).collect();
        bindings::for_pandas(device, &table.batches()[0], &forms).unwrap();
        assert_eq!(strict.count(Call::Launch), 2);
    });
}

fn the_host_makes_views_without_kernels_or_memory() {
    let rows = MIN_CONVERTED_ROWS;
    let text = batch_of([Arc::new(StringArray::from(vec!["a"; rows])) as ArrayRef]);
    with_device(standard(), |device, strict| {
        let table: DeviceTable = device.upload(&text).unwrap().into();
        // A GPU that others use may be late now and then.
        crate::eventually("it made views", || bindings::for_polars(device, &table).is_some());
        assert!(bindings::for_polars(device, &table.slice(1, rows - 1).unwrap()).is_none());
        strict.fail_every(Call::Launch, Fault::Transient);
        assert!(bindings::for_polars(device, &table).is_none());
        strict.clear_faults();
        assert_eq!(device.download(&table).unwrap(), std::slice::from_ref(&text));
    });
    with_device(standard().device_budget(16 * rows), |device, _| {
        let table: DeviceTable = device.upload(&text).unwrap().into();
        assert!(bindings::for_polars(device, &table).is_none());
        assert!(!bindings::can_convert(device, None, rows, 16 * rows));
    });
}
