//! A separate library in C reads pinframe's exports, and hands back its own.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::process::{self, Command};
use std::ptr::NonNull;
use std::sync::{Arc, LazyLock, Mutex};
use std::{env, fs, mem};

use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use arrow_array::{Int64Array, RecordBatch};
use arrow_schema::DataType;
use arrow_schema::ffi::FFI_ArrowSchema;
use pinframe::{
    ArrowDeviceArray, ArrowDeviceArrayStream, Device, DeviceColumn, DeviceSelector, DlpackTensor,
    MatrixOptions, MatrixOrder,
};

use crate::support::MIB;
use crate::support::rig::standard;
use crate::support::samples::{batch_of, integers};
use crate::{assert_refused, eventually, with_device};

struct Peer {
    library: usize,
    /// On a GPU.
    stream: Option<usize>,
}

impl Peer {
    fn build() -> Self {
        let folder = env::temp_dir().join(format!("pinframe-peer-{}", process::id()));
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join("peer.c"), include_str!("peer.c")).unwrap();
        let arguments = "-std=c11 -Wall -Wextra -Werror -shared -fPIC -o peer.so peer.c -ldl";
        let compiled = Command::new("cc").args(arguments.split(' ')).current_dir(&folder).status();
        assert!(compiled.expect("a C compiler called cc").success());
        let path = CString::new(folder.join("peer.so").to_str().unwrap()).unwrap();
        // SAFETY: the library has no constructors.
        let library = unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW) } as usize;
        fs::remove_dir_all(folder).unwrap();
        let mut peer = Self { library, stream: None };
        if let DeviceSelector::Cuda(ordinal) = standard().build().unwrap().info().selector() {
            let ptx = CString::new(include_str!("peer.ptx")).unwrap();
            let open: extern "C" fn(c_int, *const c_char) -> usize =
                peer.function(c"peer_open_gpu");
            peer.stream = Some(open(ordinal as c_int, ptx.as_ptr()));
        }
        peer
    }

    fn function<F>(&self, name: &CStr) -> F {
        // SAFETY: each caller names the signature that peer.c has.
        unsafe {
            mem::transmute_copy(
                &NonNull::new(libc::dlsym(self.library as _, name.as_ptr())).unwrap(),
            )
        }
    }
}

/// One test at a time, each of which must give back all that the peer made.
fn with_peer(test: impl FnOnce(&Device, &Peer)) {
    static PEER: LazyLock<Mutex<Peer>> = LazyLock::new(|| Mutex::new(Peer::build()));
    let peer = PEER.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
    with_device(standard(), |device, _| test(device, &peer));
    let live: extern "C" fn() -> c_int = peer.function(c"peer_live_results");
    eventually("the peer's results are released", || live() == 0);
}

fn pair(seed: u64, bytes: usize) -> RecordBatch {
    batch_of([integers(2 * seed, bytes), integers(2 * seed + 1, bytes)])
}

#[track_caller]
fn assert_is_sum(device: &Device, sum: &DeviceColumn, pair: &RecordBatch) {
    let [left, right] = [0, 1].map(|index| pair.column(index).as_primitive::<Int64Type>().values());
    let expected = left.iter().zip(right.iter()).map(|(left, right)| left.wrapping_add(*right));
    let expected: Arc<dyn arrow_array::Array> = Arc::new(Int64Array::from_iter_values(expected));
    assert!(device.download(sum).unwrap().to_data() == expected.to_data(), "a wrong sum");
}

#[test]
fn it_reads_a_batch_whose_upload_is_in_flight_and_hands_back_its_own() {
    type Add =
        extern "C" fn(&mut ArrowDeviceArray, &FFI_ArrowSchema, &mut ArrowDeviceArray) -> c_int;
    with_peer(|device, peer| {
        let add: Add = peer.function(c"peer_add");
        let mut schema = FFI_ArrowSchema::empty();
        peer.function::<extern "C" fn(&mut FFI_ArrowSchema)>(c"peer_schema")(&mut schema);
        let bytes = if device.info().is_gpu() { 128 * MIB } else { 4 * MIB };
        let pinned = [1, 2]
            .map(|seed| device.download(&device.upload(&pair(seed, bytes)).unwrap()).unwrap());
        // Only a GPU has events to export. There, the upload may have landed on a slow turn.
        let meets_it_in_flight = |turn: usize| {
            let source = pinned[turn % 2].slice(turn + 1, bytes / 8 - 99);
            let (mut ours, our_schema) =
                device.export_batch(&device.enqueue_upload(&source).unwrap()).unwrap();
            let mut theirs = ArrowDeviceArray::empty();
            let was_in_flight = add(&mut ours, &our_schema, &mut theirs) != 0;
            assert!(ours.is_released());
            // It must not get the memory that the peer's kernel has yet to read.
            let _other = device.enqueue_upload(&pinned[1 - turn % 2]).unwrap();
            // SAFETY: the peer keeps the rules.
            let sum = unsafe { device.import_batch(theirs, &schema) }.unwrap();
            assert_is_sum(device, sum.column_by_name("sum").unwrap(), &source);
            was_in_flight
        };
        let turns = if device.info().is_gpu() { 0..20 } else { 0..2 };
        assert_eq!(turns.into_iter().any(meets_it_in_flight), device.info().is_gpu());
    });
}

#[test]
fn it_relays_a_stream_and_its_error() {
    with_peer(|device, peer| {
        let sources = [pair(1, 2 * MIB), pair(2, 0), pair(3, 800)];
        let batches = device.upload(&sources).unwrap().into_batches();
        let failure = batches[1].slice(0, 1);
        let batches = batches.into_iter().map(Ok).chain([failure]);
        let mut stream = device.export_stream(sources[0].schema(), batches);
        peer.function::<extern "C" fn(&mut ArrowDeviceArrayStream)>(c"peer_add_each")(&mut stream);
        // SAFETY: the peer keeps the rules.
        let mut sums = unsafe { device.import_stream(stream) }.unwrap();
        for source in &sources {
            assert_is_sum(device, &sums.next().unwrap().unwrap().columns()[0], source);
        }
        assert_refused(sums.next().unwrap(), "no 1 rows start");
    });
}

#[test]
fn it_reads_a_matrix_on_its_own_stream_and_hands_back_a_tensor() {
    with_peer(|device, peer| {
        let add: extern "C" fn(NonNull<c_void>) -> NonNull<c_void> =
            peer.function(c"peer_add_columns");
        let (source, stream) = (pair(1, 4 * MIB), peer.stream.map(|stream| stream as *mut c_void));
        let options = MatrixOptions::new(DataType::Int64).order(MatrixOrder::ColumnMajor);
        let matrix = device.matrix(&device.upload(&source).unwrap(), &options).unwrap();
        // SAFETY: the peer keeps the rules, and its stream.
        let sum = unsafe {
            let ours = match stream {
                Some(stream) => device.export_dlpack_on(&matrix, stream),
                None => device.export_dlpack(&matrix),
            };
            drop(matrix);
            device.import_dlpack(DlpackTensor::from_raw(add(ours.unwrap().into_raw())), stream)
        };
        assert_is_sum(device, &sum.unwrap(), &source);
    });
}
