//! Numbers as DLPack tensors.

use std::ffi::c_void;
use std::ptr::{self, NonNull};
use std::slice;
use std::sync::Arc;

use arrow_array::types::Int32Type;
use arrow_array::{
    Array, BooleanArray, DictionaryArray, FixedSizeListArray, Int32Array, RunArray, StringArray,
    UInt8Array,
};
use arrow_schema::{DataType, Field};
use pinframe::{AsTensor, Device, DeviceColumn, DlpackTensor, Error, MatrixOptions, MatrixOrder};

use crate::support::oracle::assert_same_array;
use crate::support::rig::standard;
use crate::support::samples::batch_of;
use crate::support::schemas::leaf_types;
use crate::{assert_refused, eventually, with_device};

#[repr(C)]
struct Fields {
    version: [u32; 2],
    context_and_deleter: [*mut c_void; 2],
    flags: u64,
    data: u64,
    device: [i32; 2],
    ndim: i32,
    code_and_bits: [u8; 2],
    lanes: u16,
    shape: *mut i64,
    strides: *mut i64,
    byte_offset: u64,
}

impl Fields {
    fn lists(&mut self) -> [&mut [i64]; 2] {
        // SAFETY: an export has both lists.
        [self.shape, self.strides]
            .map(|list| unsafe { slice::from_raw_parts_mut(list, self.ndim as usize) })
    }
}

fn export(
    device: &Device,
    source: &impl AsTensor,
    change: impl FnOnce(&mut Fields),
) -> DlpackTensor {
    let raw: NonNull<c_void> = device.export_dlpack(source).unwrap().into_raw();
    // SAFETY: it is a live tensor of that layout, and the test's own.
    unsafe {
        change(raw.cast().as_mut());
        DlpackTensor::from_raw(raw)
    }
}

fn import(device: &Device, tensor: DlpackTensor) -> pinframe::Result<DeviceColumn> {
    // SAFETY: no test makes a tensor that is let in seem longer than it is.
    unsafe { device.import_dlpack(tensor, None) }
}

fn counting(len: i32) -> Int32Array {
    Int32Array::from_iter_values(0..len)
}

#[test]
fn a_slice_of_each_numeric_type_comes_back_on_the_same_memory() {
    with_device(standard(), |device, _| {
        for data_type in leaf_types().into_iter().filter(|it| it.is_integer() || it.is_floating()) {
            let source = arrow_cast::cast(&counting(100), &data_type).unwrap();
            let (resident, width) =
                (device.upload(&source).unwrap(), data_type.primitive_width().unwrap());
            let start = resident.buffers()[0].address() + 3 * width as u64;
            let tensor = export(device, &resident.slice(3, 9).unwrap(), |tensor| {
                let code = if data_type.is_floating() {
                    2
                } else {
                    data_type.is_unsigned_integer().into()
                };
                assert_eq!((tensor.code_and_bits, tensor.lanes), ([code, 8 * width as u8], 1));
                assert_eq!((tensor.version[0], tensor.flags, tensor.data), (1, 1, start));
                assert_eq!(tensor.device[0], if device.info().is_gpu() { 2 } else { 1 });
                assert_eq!(tensor.lists(), [&[9], &[1]]);
                (tensor.data, tensor.byte_offset, tensor.strides) = (start - 8, 8, ptr::null_mut());
            });
            drop(resident);
            let imported = import(device, tensor).unwrap();
            assert_eq!(imported.buffers()[0].address(), start);
            assert_same_array(&device.download(&imported).unwrap(), &source.slice(3, 9));
            let empty = export(device, &imported.slice(4, 0).unwrap(), |it| assert_eq!(it.data, 0));
            assert_eq!(import(device, empty).unwrap().len(), 0);
        }
    });
}

#[test]
fn matrices_keep_their_order_and_fixed_size_lists_are_dimensions() {
    with_device(standard(), |device, _| {
        let batch = device
            .upload(&batch_of([0, 5].map(|at| Arc::new(counting(9).slice(at, 3)) as _)))
            .unwrap();
        for (order, strides) in
            [(MatrixOrder::RowMajor, [2, 1]), (MatrixOrder::ColumnMajor, [1, 3])]
        {
            let matrix =
                device.matrix(&batch, &MatrixOptions::new(DataType::Int32).order(order)).unwrap();
            let tensor = export(device, &matrix, |it| assert_eq!(it.lists(), [&[3, 2], &strides]));
            // SAFETY: it is an export.
            let back = unsafe { device.import_dlpack_matrix(tensor, None) }.unwrap();
            assert_eq!((back.num_rows(), back.num_columns(), back.order()), (3, 2, order));
            assert_same_array(
                &device.download(back.values()).unwrap(),
                &device.download(matrix.values()).unwrap(),
            );
        }
        let lists_of = |items: Arc<dyn Array>, size| {
            let item = Field::new_list_field(items.data_type().clone(), false);
            Arc::new(FixedSizeListArray::new(item.into(), size, items, None))
        };
        let cube = lists_of(lists_of(Arc::new(counting(30)), 3), 2);
        let slice = device.upload(&*cube).unwrap().slice(1, 4).unwrap();
        let tensor = export(device, &slice, |it| assert_eq!(it.lists(), [&[4, 2, 3], &[6, 3, 1]]));
        assert_same_array(
            &device.download(&import(device, tensor).unwrap()).unwrap(),
            &cube.slice(1, 4),
        );
    });
}

#[test]
fn what_no_tensor_can_hold_is_refused_with_its_remedy() {
    with_device(standard(), |device, _| {
        let nullable = device.upload(&Int32Array::from(vec![Some(1), None])).unwrap();
        assert_refused(device.export_dlpack(&nullable), "`fill_null`");
        device.export_dlpack(&nullable.slice(0, 1).unwrap()).unwrap();
        let bits = device.upload(&BooleanArray::from(vec![true, false])).unwrap();
        assert_refused(device.export_dlpack(&bits), "`to_bytes`");
        let as_bool =
            export(device, &device.to_bytes(&bits).unwrap(), |it| it.code_and_bits[0] = 6);
        assert_same_array(
            &device.download(&import(device, as_bool).unwrap()).unwrap(),
            &UInt8Array::from(vec![1, 0]),
        );
        assert_refused(
            device.export_dlpack(&device.upload(&StringArray::from(vec!["a"])).unwrap()),
            "`export_column`",
        );
        let foreign = standard().build().unwrap().upload(&counting(1)).unwrap();
        assert!(matches!(device.export_dlpack(&foreign), Err(Error::WrongDevice { .. })));
    });
}

#[test]
fn a_tensor_that_does_not_fit_is_refused_and_deleted() {
    type Change = fn(&mut Fields);
    let cases: [(Change, &str); 11] = [
        (|it| it.version = [2, 0], "DLPack 2.0"),
        (|it| it.lists()[1][0] = 2, "make it contiguous"),
        (|it| it.lists()[1][0] = -1, "make it contiguous"),
        (|it| it.lists()[0][0] = -1, "cannot lie"),
        (|it| it.lists()[0][0] = i64::MAX, "cannot lie"),
        (|it| it.data = 0, "cannot lie"),
        (|it| it.code_and_bits = [4, 16], "convert it"),
        (|it| it.lanes = 4, "4 lane"),
        (|it| it.ndim = -1, "-1 dimensions"),
        (|it| it.shape = ptr::null_mut(), "no shape"),
        (|it| it.device = [2, 99], "cuda:99"),
    ];
    with_device(standard(), |device, _| {
        let column = device.upload(&counting(8)).unwrap();
        for (change, words) in cases {
            assert_refused(import(device, export(device, &column, change)), words);
        }
        // SAFETY: it is an export.
        assert_refused(
            unsafe { device.import_dlpack_matrix(export(device, &column, |_| {}), None) },
            "no matrix",
        );
        assert_eq!(import(device, export(device, &column, |it| it.ndim = 0)).unwrap().len(), 1);
        drop(column);
        eventually("each was deleted", || device.statistics().device.used == 0);
    });
}

#[test]
fn a_consumer_that_writes_run_ends_cannot_make_a_download_unsound() {
    let device = Device::host().unwrap();
    let runs = RunArray::<Int32Type>::try_new(&Int32Array::from(vec![2, 5]), &counting(2)).unwrap();
    let text = StringArray::from(vec!["a"; 5]);
    let batch = device.upload(&batch_of([Arc::new(runs) as _, Arc::new(text) as _])).unwrap();
    let [runs, neighbour] = batch.columns() else { panic!("two columns") };
    // SAFETY: the host device's memory is ordinary, and nothing else uses it now.
    drop(export(&device, &runs.children()[0], |it| unsafe { *(it.data as *mut i32) = 9 }));
    assert!(!runs.is_trusted() && neighbour.is_trusted());
    assert_refused(device.download(&batch), "column \"c0\" is not valid");
}

#[test]
fn a_stream_keeps_no_dictionary_that_a_consumer_may_have_written() {
    let device = Device::host().unwrap();
    let keys = DictionaryArray::<Int32Type>::new(counting(1), Arc::new(counting(1 << 16)));
    let source = batch_of([Arc::new(keys) as _]);
    let mut uploads = device.upload_stream([&source; 2]).in_flight(1);
    let first = uploads.next().unwrap().unwrap();
    let mut downloads = device.download_stream([&first; 2]).in_flight(1);
    assert_eq!(downloads.next().unwrap().unwrap(), source);
    let values = &first.columns()[0].children()[0];
    // SAFETY: the host device's memory is ordinary, and nothing else uses it now.
    drop(export(&device, values, |it| unsafe { *(it.data as *mut i32) = 9 }));
    assert_ne!(downloads.next().unwrap().unwrap(), source);
    assert_eq!(device.download(&uploads.next().unwrap().unwrap()).unwrap(), source);
}
