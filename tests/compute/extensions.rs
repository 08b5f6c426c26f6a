//! An extension type is never taken for its storage.

use std::sync::Arc;

use arrow_array::types::Int32Type;
use arrow_array::*;
use arrow_schema::{DataType, Field, Schema};
use pinframe::{Error, FillValue, MatrixOptions, Result, SparseFormat};

use crate::support::inputs::shared;
use crate::support::on_standard_device;
use crate::support::oracle::assert_same_batch;

const PERIOD: &str = "pandas.period";

fn field_of(extension: &str, storage: &DataType) -> Arc<Field> {
    Field::new("x", storage.clone(), true)
        .with_metadata([("ARROW:extension:name", extension)])
        .into()
}

fn tagged(extension: &str, storage: ArrayRef) -> RecordBatch {
    let schema = Schema::new([field_of(extension, storage.data_type())]);
    RecordBatch::try_new(schema.into(), vec![storage]).unwrap()
}

#[track_caller]
fn assert_names<T>(result: Result<T>, words: &[&str]) {
    let error = result.map(drop).unwrap_err();
    assert!(matches!(error, Error::WrongType { .. } | Error::InvalidArgument { .. }), "{error}");
    for word in words {
        assert!(error.to_string().contains(&format!("{word:?}")), "{error}");
    }
}

#[test]
fn a_plain_value_fills_no_extension_type() {
    let cases: [(DataType, FillValue); 6] = [
        (DataType::Int64, 0.into()),
        (DataType::Float32, 0.5.into()),
        (DataType::Boolean, true.into()),
        (DataType::Utf8, "a".into()),
        (DataType::FixedSizeBinary(16), [0; 16].as_slice().into()),
        (DataType::Null, 0.into()),
    ];
    on_standard_device(|device| {
        for (storage, value) in cases {
            let batch = device.upload(&tagged(PERIOD, new_null_array(&storage, 3))).unwrap();
            assert_names(device.fill_null(&batch, value), &["x", PERIOD]);
        }
        let ends = Field::new("run_ends", DataType::Int32, false).into();
        let runs = DataType::RunEndEncoded(ends, field_of(PERIOD, &DataType::Int64));
        let runs = device.upload(&new_null_array(&runs, 3)).unwrap();
        assert_names(device.fill_null(&runs, 0), &[PERIOD]);
    });
}

#[test]
fn a_scalar_of_the_storage_fills_one_and_a_table_passes_over_one_without_nulls() {
    let periods = |second| tagged(PERIOD, shared(Int64Array::from(vec![Some(600), second])));
    on_standard_device(|device| {
        let batch = device.upload(&periods(None)).unwrap();
        let filled = device.fill_null(&batch, Int64Array::new_scalar(601)).unwrap();
        assert_same_batch(&device.download(&filled).unwrap(), &periods(Some(601)));

        let both = filled.with_column("y", device.upload(&Int8Array::new_null(2)).unwrap());
        let both = device.fill_null(&both.unwrap(), 0).unwrap();
        assert_eq!(both.columns()[1].null_count(), Some(0));
        assert_eq!(both.schema().field(0).extension_type_name(), Some(PERIOD));
    });
}

#[test]
fn an_integer_fills_128_bit_integers() {
    let wide = |name, second: Option<i128>| {
        let values = [Some(1), second].into_iter().map(|value| value.map(i128::to_le_bytes));
        let values = FixedSizeBinaryArray::try_from_sparse_iter_with_size(values, 16).unwrap();
        tagged(name, shared(values))
    };
    let (signed, unsigned) = ("pinframe.int128", "pinframe.uint128");
    on_standard_device(|device| {
        let fill =
            |name, value: FillValue| device.fill_null(&device.upload(&wide(name, None))?, value);
        for (name, value, expected) in [
            (signed, (-2).into(), -2),
            (signed, 3.0.into(), 3),
            (unsigned, u64::MAX.into(), u64::MAX.into()),
        ] {
            let filled = device.download(&fill(name, value).unwrap()).unwrap();
            assert_same_batch(&filled, &wide(name, Some(expected)));
        }
        for (name, value) in
            [(unsigned, (-1).into()), (signed, 0.5.into()), (signed, "sixteen letters!".into())]
        {
            assert_names(fill(name, value), &["x", name]);
        }
    });
}

#[test]
fn its_storage_is_no_number_to_convert() {
    on_standard_device(|device| {
        let batch = device.upload(&tagged(PERIOD, shared(Int64Array::from(vec![600])))).unwrap();
        for to in [DataType::Int64, DataType::Float32] {
            assert_names(device.cast(&batch, &to), &["x", PERIOD]);
            assert_names(device.cast_lossy(&batch, &to), &["x", PERIOD]);
            assert_names(device.matrix(&batch, &MatrixOptions::new(to)), &["x", PERIOD]);
        }
    });
}

#[test]
fn nested_storage_is_no_tensor_and_no_sparse_matrix() {
    let period = field_of(PERIOD, &DataType::Int32);
    let zero = || shared(PrimitiveArray::<Int32Type>::from(vec![0]));
    let index = Arc::new(Field::new("index", DataType::Int32, false));
    let entries = shared(StructArray::from(vec![(index, zero()), (period.clone(), zero())]));
    let entry = Field::new_list_field(entries.data_type().clone(), false).into();
    let lists = ListArray::new(entry, arrow_buffer::OffsetBuffer::from_lengths([1]), entries, None);
    on_standard_device(|device| {
        let lists = device.upload(&lists).unwrap();
        assert_names(device.sparse_from_lists(SparseFormat::Csr, 1, &lists), &["x", PERIOD]);
        let periods = device.upload(&FixedSizeListArray::new(period, 1, zero(), None)).unwrap();
        assert_names(device.export_dlpack(&periods), &[PERIOD]);
    });
}
