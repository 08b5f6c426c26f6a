//! Archives of NumPy arrays, and HDF5 files.

use std::fs;
use std::io::Write;

use flate2::Compression;
use flate2::write::DeflateEncoder;
use rawzip::{CompressionMethod, ZipArchiveWriter};
use rust_hdf5::format::messages::datatype::CompoundMember;
use rust_hdf5::{DatatypeMessage, H5File, LibverBound};

use crate::files::{file, npy};

/// An `.npy` of the numbers from 0 on, as Int32.
pub(super) fn counting(rows: usize) -> Vec<u8> {
    npy("'<i4'", false, &format!("({rows},)"), &numbers(rows))
}

pub(super) fn numbers(count: usize) -> Vec<u8> {
    (0..count as i32).flat_map(i32::to_le_bytes).collect()
}

pub(super) fn npz(arrays: &[(&str, Vec<u8>)], is_compressed: bool) -> Vec<u8> {
    let method = if is_compressed { CompressionMethod::DEFLATE } else { CompressionMethod::STORE };
    let mut archive = ZipArchiveWriter::new(Vec::new());
    for (name, bytes) in arrays {
        let file = archive.new_file(format!("{name}.npy")).compression_method(method);
        let (mut entry, config) = file.start().unwrap();
        let encoder: Box<dyn Write> = match is_compressed {
            true => Box::new(DeflateEncoder::new(&mut entry, Compression::fast())),
            false => Box::new(&mut entry),
        };
        let mut writer = config.wrap(encoder);
        writer.write_all(bytes).unwrap();
        let (encoder, descriptor) = writer.finish().unwrap();
        drop(encoder);
        entry.finish(descriptor).unwrap();
    }
    archive.finish().unwrap()
}

pub(super) fn hdf5_of(version: LibverBound, fill: impl FnOnce(&H5File)) -> Vec<u8> {
    let path = file(b"");
    let h5 = H5File::options().libver(version).create(&path).unwrap();
    fill(&h5);
    h5.close().unwrap();
    fs::read(&path).unwrap()
}

/// Records of three Int32, in chunks of these many rows if they are given.
pub(super) fn add_records(h5: &H5File, name: &str, rows: usize, chunk: Option<u64>) {
    let member =
        |name: &str, offset, datatype| CompoundMember { name: name.into(), offset, datatype };
    let pair = DatatypeMessage::array(vec![2], DatatypeMessage::i32_type());
    let members = vec![member("a", 0, DatatypeMessage::i32_type()), member("b", 4, pair)];
    let record = DatatypeMessage::compound(12, members);
    let dataset = h5.new_dataset::<u8>().datatype(record).shape([rows as u64]);
    let dataset = chunk.into_iter().fold(dataset, |it, rows| it.chunk(&[rows]).deflate(1));
    dataset.create(name).unwrap().write_raw_bytes(&numbers(3 * rows)).unwrap();
}
