//! Columns become tensors by a spec. The Python tests hold their values to NumPy's.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::{Int32Type, Int64Type, UInt16Type};
use arrow_array::{
    ArrayRef, BooleanArray, Date32Array, FixedSizeListArray, Float32Array, Int64Array, ListArray,
    StringArray,
};
use arrow_schema::{DataType, Field, Schema};
use pinframe::{Coefficients, Device, DeviceTensor, Error, Query, TensorSpec, TensorType};

use crate::lingering;
use crate::support::inputs::{shared, split};
use crate::support::on_standard_device;
use crate::support::rig::standard;
use crate::support::samples::batch_of;

fn lists(rows: &[Option<&[i32]>]) -> ArrayRef {
    let rows = rows.iter().map(|row| row.map(|items| items.iter().copied().map(Some)));
    shared(ListArray::from_iter_primitive::<Int32Type, _, _>(rows))
}

/// Uploads a column named "c0" in three batches, of which one is empty.
fn in_batches(device: &Device, column: ArrayRef) -> Query {
    let lens = [1, 0, column.len() - 1];
    Query::new(device, device.upload(&split(&batch_of([column]), &lens)).unwrap())
}

fn integers(device: &Device, tensor: &DeviceTensor) -> Vec<i64> {
    device.download(tensor.values()).unwrap().as_primitive::<Int64Type>().values().to_vec()
}

#[test]
fn a_slice_has_whole_rows_of_the_same_memory() {
    // An export's memory is released in the background.
    lingering::with_device(standard(), |device, _| {
        let table = in_batches(device, lists(&[Some(&[1, 2, 3]), None, Some(&[4])]));
        let spec = TensorSpec::padded("c0", Some(2), -1).dtype(TensorType::Int64);
        let tensor = table.tensor(&spec).unwrap();
        assert_eq!(integers(device, &tensor), [1, 2, -1, -1, 4, -1]);

        let slice = tensor.slice(1, 2).unwrap();
        assert_eq!((slice.shape(), integers(device, &slice)), (&[2, 2][..], vec![-1, -1, 4, -1]));
        assert_eq!(slice.values().buffers()[0].address(), tensor.values().buffers()[0].address());
        assert_eq!(slice.slice(2, 0).unwrap().slice(0, 0).unwrap().shape(), [0, 2]);
        assert_fails!(slice.slice(1, 2), Error::SliceOutOfBounds { rows: 2, .. });

        let imported = device.export_dlpack(&slice).unwrap();
        // SAFETY: it is this device's memory, and ready.
        let back = unsafe { device.import_dlpack(imported, None) }.unwrap();
        let back = device.download(&back).unwrap();
        let items = back.as_fixed_size_list().values().as_primitive::<Int64Type>();
        assert_eq!((back.len(), &items.values()[..]), (2, &[-1, -1, 4, -1][..]));
    });
}

#[test]
fn types_that_arrow_lacks_are_stored_as_unsigned_integers() {
    on_standard_device(|device| {
        let floats = in_batches(device, shared(Float32Array::from(vec![Some(1.0), None])));
        let tensor = floats.tensor(&TensorSpec::column("c0").dtype(TensorType::BFloat16)).unwrap();
        let bits = device.download(tensor.values()).unwrap();
        assert_eq!(bits.as_primitive::<UInt16Type>().values(), &[0x3f80, 0x7fc0]);

        let flags = in_batches(device, shared(BooleanArray::from(vec![true, false])));
        let tensor = flags.tensor(&TensorSpec::column("c0")).unwrap();
        assert_eq!(tensor.tensor_type(), TensorType::Bool);
        assert_eq!(tensor.values().data_type(), &DataType::UInt8);
    });
}

#[test]
fn each_error_about_a_value_names_the_tables_row() {
    on_standard_device(|device| {
        let table = in_batches(device, lists(&[Some(&[1, 2]), None, Some(&[3, 257]), Some(&[5])]));
        let items = |to| table.tensor(&TensorSpec::items("c0").dtype(to));
        assert_fails!(items(TensorType::Int8), Error::LossyCast { row: 2, to: DataType::Int8, .. });
        assert_fails!(items(TensorType::BFloat16), Error::LossyBFloat16 { row: 2, .. });
        assert_fails!(
            table.tensor(&TensorSpec::column("c0")),
            Error::UnequalLists { column, row: 3, expected: 2, found: 1, .. } if column == "c0"
        );
        let head = Query::new(device, table.table().slice(0, 3).unwrap());
        assert_fails!(head.tensor(&TensorSpec::column("c0")), Error::UnexpectedNull { row: 1, .. });

        let words = in_batches(device, shared(StringArray::from(vec!["a", "b", "c"])));
        let spec = TensorSpec::codes_in("c0", &StringArray::from(vec!["b", "a"])).unwrap();
        assert_fails!(words.tensor(&spec), Error::UnknownCategory { row: 2, .. });
        assert_eq!(integers(device, &words.tensor(&spec.unknown(-1)).unwrap()), [1, 0, -1]);
    });
}

#[test]
fn a_table_without_batches_gives_tensors_without_rows() {
    on_standard_device(|device| {
        let schema = batch_of([lists(&[])]).schema();
        let table = Query::new(device, pinframe::DeviceTable::try_new(schema, vec![]).unwrap());
        let shape = |spec| table.tensor(&spec).unwrap().shape().to_vec();
        assert_eq!(shape(TensorSpec::column("c0")), [0, 0]);
        assert_eq!(shape(TensorSpec::padded("c0", Some(4), 0)), [0, 4]);
        assert_eq!(shape(TensorSpec::items("c0")), [0]);
        let offsets = table.tensor(&TensorSpec::offsets("c0").include_end(true)).unwrap();
        assert_eq!(integers(device, &offsets), [0]);
    });
}

#[test]
fn a_spec_is_checked_against_a_schema_alone() {
    let item = Arc::new(Field::new_list_field(DataType::UInt8, true));
    let schema = batch_of([
        shared(Int64Array::from(vec![1])),
        shared(Date32Array::from(vec![1])),
        shared(FixedSizeListArray::new_null(item, 3, 1)),
    ])
    .schema();
    let check = |spec: TensorSpec| spec.check(&schema);
    check(TensorSpec::matrix(["c0", "c1", "c2"]).dtype(TensorType::Float32).scale([2.0; 5]))
        .unwrap();
    assert_fails!(check(TensorSpec::column("c3")), Error::NoSuchColumn { .. });
    for spec in [TensorSpec::column("c1"), TensorSpec::lengths("c0"), TensorSpec::codes("c0")] {
        assert_fails!(check(spec), Error::WrongType { .. });
    }
    let unsuited = [
        TensorSpec::column("c2").fill(-1),
        TensorSpec::column("c2").scale([1.0, 2.0]),
        TensorSpec::column("c2").shift(Coefficients::with_shape(&[0.0; 3], &[3, 1]).unwrap()),
        TensorSpec::column("c0").unknown(0),
        TensorSpec::column("c0").include_end(true),
        TensorSpec::offsets("c2").lossy(true),
        TensorSpec::lengths("c2").fill(0),
        TensorSpec::lengths("c2").scale(2.0),
    ];
    for spec in unsuited {
        assert_fails!(check(spec), Error::InvalidArgument { .. });
    }
    assert_fails!(Coefficients::with_shape(&[0.0; 3], &[2, 2]), Error::InvalidArgument { .. });
    for categories in [vec![Some(1), Some(1)], vec![None]] {
        let spec = TensorSpec::codes_in("c0", &Int64Array::from(categories));
        assert_fails!(spec, Error::InvalidArgument { .. });
    }
}

#[test]
fn a_fixed_shape_tensors_metadata_must_agree_with_its_lists() {
    let check = |metadata: &str, scale: &[usize]| {
        let item = Arc::new(Field::new_list_field(DataType::UInt8, true));
        let field = Field::new("x", DataType::FixedSizeList(item, 6), true).with_metadata([
            ("ARROW:extension:name", "arrow.fixed_shape_tensor"),
            ("ARROW:extension:metadata", metadata),
        ]);
        let scale = Coefficients::with_shape(&[1.0; 6], scale).unwrap();
        TensorSpec::column("x").scale(scale).check(&Schema::new(vec![field]))
    };
    check(r#"{"dim_names": ["shape", "y"], "shape" : [ 2, 3 ], "permutation": [0, 1]}"#, &[2, 3])
        .unwrap();
    assert_fails!(check(r#"{"shape":[2,3]}"#, &[3, 2]), Error::InvalidArgument { .. });
    assert_fails!(check(r#"{"shape":[2,4]}"#, &[6]), Error::InvalidArray { .. });
    assert_fails!(check(r#"{"shape":[2,3],"permutation":[1,0]}"#, &[6]), Error::WrongType { .. });
}
