//! The files that the cases of loading and training read, written as their usual writers would.

use std::error::Error;
use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::sync::Arc;

use arrow_array::{Float32Array, RecordBatch};
use arrow_ipc::writer::FileWriter;
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_writer::{ArrowColumnChunk, compute_leaves};
use parquet::basic::Compression;
use parquet::file::properties::WriterProperties;
use rand::Rng;
use rayon::prelude::*;
use rust_hdf5::H5File;
use rust_hdf5::format::messages::filter::{FilterPipeline, apply_filters};

use crate::Workload;
use crate::workload::{batch_of, concatenated, lineitem_parts, values};

type Written<T = ()> = Result<T, Box<dyn Error + Send + Sync>>;

/// The matrix is 2.5 GB of Float32 in [-1, 1).
const MATRIX_ROWS: f64 = 2_441_216.0;
const MATRIX_COLUMNS: usize = 256;

/// An HDF5 chunk has 1 MiB, and is compressed at h5py's default level.
const CHUNK_ROWS: usize = 1024;
const GZIP_LEVEL: u32 = 4;

/// Feather's writers cut a table into batches of this many rows.
const IPC_BATCH_ROWS: usize = 1 << 16;

const FOLDER_FILES: usize = 1000;

/// A file that a load case reads.
#[derive(Clone, Copy, Debug)]
pub(crate) enum InputFile {
    /// A quarter of the workload `Tall`.
    Ipc,
    Npy,
    Hdf5,
    Hdf5Gzip,
    /// TPC-H lineitem at scale 10, with Snappy, in 64 row groups.
    Parquet,
    /// The same rows in a folder of 1,000 files.
    Folder,
}

impl InputFile {
    pub(crate) fn file_name(self) -> &'static str {
        match self {
            Self::Ipc => "tall.arrow",
            Self::Npy => "matrix.npy",
            Self::Hdf5 => "matrix.h5",
            Self::Hdf5Gzip => "matrix-gzip.h5",
            Self::Parquet => "lineitem.parquet",
            Self::Folder => "lineitem-folder",
        }
    }

    /// Writes the file, and returns what it holds. A matrix is one column of all its values.
    pub(crate) fn write(self, path: &Path, scale: f64) -> Written<RecordBatch> {
        let write_matrix = |write: fn(&Path, &Float32Array) -> Written| {
            let rows = ((MATRIX_ROWS * scale) as usize).max(1).next_multiple_of(CHUNK_ROWS);
            let numbers = values(rows * MATRIX_COLUMNS, 0, |rng| rng.random_range(-1.0..1.0));
            let matrix = Float32Array::new(numbers, None);
            write(path, &matrix)?;
            Ok(batch_of([Arc::new(matrix) as _])?)
        };
        match self {
            Self::Ipc => write_ipc(path, Workload::Tall.generate(scale / 4.0)?),
            Self::Npy => write_matrix(write_npy),
            Self::Hdf5 => write_matrix(write_hdf5),
            Self::Hdf5Gzip => write_matrix(write_hdf5_gzip),
            Self::Parquet => {
                let groups = lineitem_parts(2.0 * scale, 64)?;
                write_parquet(path, &groups)?;
                Ok(concatenated(&groups.concat())?)
            }
            Self::Folder => {
                write_folder(path, concatenated(&lineitem_parts(2.0 * scale, 64)?.concat())?)
            }
        }
    }
}

fn write_ipc(path: &Path, table: RecordBatch) -> Written<RecordBatch> {
    let mut writer = FileWriter::try_new_buffered(File::create(path)?, table.schema_ref())?;
    for start in (0..table.num_rows()).step_by(IPC_BATCH_ROWS) {
        writer.write(&table.slice(start, IPC_BATCH_ROWS.min(table.num_rows() - start)))?;
    }
    writer.finish()?;
    writer.flush()?;
    Ok(table)
}

fn shape_of(matrix: &Float32Array) -> [u64; 2] {
    [matrix.len() / MATRIX_COLUMNS, MATRIX_COLUMNS].map(|len| len as u64)
}

fn write_npy(path: &Path, matrix: &Float32Array) -> Written {
    let [rows, columns] = shape_of(matrix);
    let header =
        format!("{{'descr': '<f4', 'fortran_order': False, 'shape': ({rows}, {columns})}}");
    let mut file = File::create(path)?;
    // The format's version is 1.0, and the header's length puts the values at byte 128.
    file.write_all(b"\x93NUMPY\x01\x00\x76\x00")?;
    writeln!(file, "{header:117}")?;
    Ok(file.write_all(matrix.values().inner())?)
}

fn write_hdf5(path: &Path, matrix: &Float32Array) -> Written {
    let file = H5File::create(path)?;
    file.new_dataset::<f32>().shape(shape_of(matrix)).create("x")?.write_raw(matrix.values())?;
    Ok(file.close()?)
}

fn write_hdf5_gzip(path: &Path, matrix: &Float32Array) -> Written {
    let file = H5File::create(path)?;
    let chunk = [CHUNK_ROWS, MATRIX_COLUMNS];
    let dataset = file.new_dataset::<f32>().shape(shape_of(matrix));
    let dataset = dataset.chunk(&chunk.map(|len| len as u64)).deflate(GZIP_LEVEL).create("x")?;
    let chunks = matrix.values().inner().par_chunks(chunk[0] * chunk[1] * size_of::<f32>());
    let deflate = |chunk| apply_filters(&FilterPipeline::deflate(GZIP_LEVEL), chunk);
    for (index, chunk) in (0..).zip(chunks.map(deflate).collect::<Result<Vec<_>, _>>()?) {
        dataset.write_chunk_raw(index, &chunk, 0)?;
    }
    drop(dataset);
    Ok(file.close()?)
}

fn write_folder(path: &Path, table: RecordBatch) -> Written<RecordBatch> {
    fs::create_dir_all(path)?;
    let start_of = |file: usize| file * table.num_rows() / FOLDER_FILES;
    (0..FOLDER_FILES).into_par_iter().try_for_each(|file| {
        let rows = table.slice(start_of(file), start_of(file + 1) - start_of(file));
        write_parquet(&path.join(format!("{file:04}.parquet")), &[vec![rows]])
    })?;
    Ok(table)
}

/// Fills a folder with equal files of one row group, which is encoded only once.
pub(crate) fn write_copies(folder: &Path, group: RecordBatch, files: usize) -> Written {
    let path_of = |file: usize| folder.join(format!("{file:04}.parquet"));
    fs::create_dir_all(folder)?;
    // An earlier run may have kept more files here.
    for stale in (files..).map(path_of).take_while(|path| path.exists()) {
        fs::remove_file(stale)?;
    }
    write_parquet(&path_of(0), &[vec![group]])?;
    let contents = fs::read(path_of(0))?;
    (1..files).into_par_iter().try_for_each(|file| {
        let mut copy = File::create(path_of(file))?;
        copy.write_all(&contents)?;
        Ok(copy.sync_all()?)
    })
}

/// Writes a row group for each list of batches.
fn write_parquet(path: &Path, groups: &[Vec<RecordBatch>]) -> Written {
    let schema = groups.iter().flatten().next().ok_or("there are no rows to write")?.schema();
    let snappy = WriterProperties::builder().set_compression(Compression::SNAPPY).build();
    let writer = ArrowWriter::try_new(File::create(path)?, schema.clone(), Some(snappy))?;
    let (mut file, factory) = writer.into_serialized_writer()?;
    let encode = |(index, batches): (usize, &Vec<RecordBatch>)| -> Written<Vec<ArrowColumnChunk>> {
        let mut writers = factory.create_column_writers(index)?;
        for batch in batches {
            let columns = schema.fields().iter().zip(batch.columns());
            for (writer, (field, column)) in writers.iter_mut().zip(columns) {
                for leaf in compute_leaves(field, column)? {
                    writer.write(&leaf)?;
                }
            }
        }
        Ok(writers.into_iter().map(|writer| writer.close()).collect::<Result<_, _>>()?)
    };
    for columns in groups.par_iter().enumerate().map(encode).collect::<Written<Vec<_>>>()? {
        let mut group = file.next_row_group()?;
        for column in columns {
            column.append_to_row_group(&mut group)?;
        }
        group.close()?;
    }
    // Otherwise the system would write a folder's files to disk during the runs.
    Ok(file.into_inner()?.sync_all()?)
}
