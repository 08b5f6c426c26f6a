//! CSR and CSC matrices.

use arrow_array::cast::AsArray;
use arrow_array::types::{Float32Type, Int64Type};
use arrow_array::{Array, BooleanArray, Float32Array, Int64Array};
use arrow_schema::DataType::{self, Int32, Int64, UInt8, UInt16};
use pinframe::SparseFormat::{self, Csc, Csr};
use pinframe::{Device, DeviceColumn, DeviceSparseMatrix, Result};
use rand::Rng;

use crate::support::arrays::window;
use crate::support::rig::standard;
use crate::support::seeds::for_each_seed;
use crate::{assert_refused, with_device};

type Lists = Vec<Vec<(i64, f32)>>;

const WIDTH: usize = 50;

fn upload(device: &Device, values: &[i64], data_type: &DataType) -> DeviceColumn {
    device
        .upload(&arrow_cast::cast(&Int64Array::from(values.to_vec()), data_type).unwrap())
        .unwrap()
}

fn matrix(
    device: &Device,
    format: SparseFormat,
    lists: &Lists,
    types: &[DataType; 2],
) -> DeviceSparseMatrix {
    let ends =
        lists.iter().scan(0, |end, list| Some(std::mem::replace(end, *end + list.len() as i64)));
    let (indices, values): (Vec<_>, Vec<_>) = lists.concat().into_iter().unzip();
    let pointers: Vec<_> = ends.chain([indices.len() as i64]).collect();
    let shape = if format == Csr { (lists.len(), WIDTH) } else { (WIDTH, lists.len()) };
    let (pointers, indices) =
        (upload(device, &pointers, &types[0]), upload(device, &indices, &types[1]));
    let values = device.upload(&Float32Array::from(values)).unwrap();
    device.sparse_from_parts(format, shape, &pointers, &indices, &values).unwrap()
}

/// Reads the three buffers as cuSPARSE would.
fn lists_of(device: &Device, matrix: &DeviceSparseMatrix) -> Lists {
    assert_eq!(matrix.pointers().data_type(), matrix.indices().data_type());
    let integers = |column| {
        let wide = arrow_cast::cast(&device.download(column).unwrap(), &Int64).unwrap();
        wide.as_primitive::<Int64Type>().values().to_vec()
    };
    let (pointers, indices) = (integers(matrix.pointers()), integers(matrix.indices()));
    let values = device.download(matrix.values()).unwrap();
    assert_eq!([pointers[0], pointers[pointers.len() - 1]], [0, values.len() as i64]);
    let entry =
        |at: i64| (indices[at as usize], values.as_primitive::<Float32Type>().value(at as usize));
    pointers.windows(2).map(|ends| (ends[0]..ends[1]).map(entry).collect()).collect()
}

#[test]
fn random_matrices_are_sliced_stacked_and_pass_through_arrow() {
    with_device(standard(), |device, _| {
        for_each_seed(40, |random| {
            let mut list = |_| {
                let len = random.random_range(0..4);
                (0..len).map(|_| (random.random_range(0..WIDTH as i64), random.random())).collect()
            };
            let mut lists: Lists = (0..30).map(&mut list).collect();
            lists.truncate(random.random_range(0..=30));
            let format = if random.random() { Csr } else { Csc };
            let types = [[Int32, Int32], [Int64, Int32], [UInt16, UInt8]];
            let types = &types[random.random_range(0..3)];
            let whole = matrix(device, format, &lists, types);
            assert_eq!(*whole.indices().data_type() == Int64, types[0] == Int64);
            assert_eq!(lists_of(device, &whole), lists);

            let (start, len) = window(random, lists.len());
            let slice = device.slice_sparse(&whole, start, len).unwrap();
            assert_eq!(slice.shape(), if format == Csr { (len, WIDTH) } else { (WIDTH, len) });
            let stack = device.stack_sparse(&[slice, whole.clone()]).unwrap();
            assert_eq!(lists_of(device, &stack), [&lists[start..][..len], &lists].concat());

            let resident = device.upload(&device.download(whole.lists()).unwrap()).unwrap();
            let back = device
                .sparse_from_lists(format, WIDTH, &resident.slice(start, len).unwrap())
                .unwrap();
            assert_eq!(lists_of(device, &back), lists[start..][..len]);
            let back = device.sparse_from_lists(format, WIDTH, &resident).unwrap();
            assert_eq!(back.pointers().buffers()[0].address(), resident.buffers()[0].address());
        });
    });
}

#[test]
fn what_would_make_cusparse_read_astray_is_refused() {
    with_device(standard(), |device, _| {
        let of = |pointers: &[i64], indices: &[i64], values: usize| -> Result<_> {
            let [pointers, indices] = [pointers, indices].map(|it| upload(device, it, &Int32));
            device.sparse_from_parts(
                Csr,
                (2, 3),
                &pointers,
                &indices,
                &upload(device, &vec![0; values], &Int32),
            )
        };
        let good = of(&[0, 1, 2], &[2, 0], 2).unwrap();
        assert_refused(of(&[0, 1, 2], &[3, 0], 2), "not below 3");
        assert_refused(of(&[0, 1, 2], &[-1, 0], 2), "negative");
        for pointers in [[1, 1, 2], [0, 3, 2], [0, 1, 1], [0, -1, 2]] {
            assert_refused(of(&pointers, &[0, 0], 2), "do not rise from 0 to 2");
        }
        assert_refused(of(&[0, 2], &[0, 0], 2), "\"pointers\" has 2 rows");
        assert_refused(of(&[0, 1, 2], &[0, 0], 1), "\"values\" has 1 rows");
        let nulls = device.upload(&Int64Array::from(vec![Some(1), None])).unwrap();
        assert_refused(
            device.sparse_from_parts(Csr, (2, 3), good.pointers(), good.indices(), &nulls),
            "nulls",
        );
        assert_refused(device.sparse_from_lists(Csr, 3, &nulls), "lists of index and value");
        assert_refused(device.slice_sparse(&good, 1, 2), "no 2 rows");
        assert_refused(device.stack_sparse(&[]), "nothing to stack");
        let wider = device.sparse_from_lists(Csr, 4, good.lists()).unwrap();
        assert_refused(
            device.stack_sparse(&[good, wider]),
            "Csr (2, 4) does not stack on Csr (2, 3)",
        );
    });
}

#[test]
fn a_matrix_of_booleans_is_sliced_stacked_and_passes_through_arrow() {
    with_device(standard(), |device, _| {
        let flags = [true, false, true, true, false, false, true, false, true, true];
        let [pointers, indices] = [&[0, 3, 3, 10][..], &[0, 1, 2, 0, 1, 2, 3, 4, 5, 6]]
            .map(|integers| upload(device, integers, &Int32));
        let values =
            device.upload(&BooleanArray::from([&[false; 3][..], &flags].concat())).unwrap();
        let values = values.slice(3, 10).unwrap();
        let whole = device.sparse_from_parts(Csr, (3, 7), &pointers, &indices, &values).unwrap();
        let slice = device.slice_sparse(&whole, 1, 2).unwrap();
        let stack = device.stack_sparse(&[slice, whole]).unwrap();
        let lists = device.upload(&device.download(stack.lists()).unwrap()).unwrap();
        for matrix in [device.sparse_from_lists(Csr, 7, &lists).unwrap(), stack] {
            let values = device.download(matrix.values()).unwrap();
            assert_eq!(*values, BooleanArray::from([&flags[3..], &flags].concat()));
            let pointers = device.download(matrix.pointers()).unwrap();
            assert_eq!(*pointers, arrow_array::Int32Array::from(vec![0, 0, 7, 10, 10, 17]));
        }
        let refused = device.sparse_from_parts(Csr, (3, 7), &pointers, &values, &values);
        assert_refused(refused, "\"indices\" is Boolean");
    });
}
