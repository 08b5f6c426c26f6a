//! Parquet files. Each column of each row group is decoded on a thread of its own.

mod check;

use std::collections::BTreeMap;
use std::io::{self, BufReader, Read};
use std::ops::Range;
use std::sync::Arc;

use arrow_array::Array;
use arrow_schema::{DataType, SchemaRef};
use bytes::Bytes;
use parking_lot::Mutex;
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReader,
    ParquetRecordBatchReaderBuilder,
};
use parquet::errors::ParquetError;
use parquet::file::metadata::{
    ColumnChunkMetaData, FileMetaData, ParquetMetaData, ParquetMetaDataReader,
};
use parquet::file::reader::{ChunkReader, Length};

use super::format::PARQUET_MAGIC;
use super::input::Input;
use super::{Outcome, Problem, Reader, Units};
use crate::column::MAX_NESTING;
use crate::io::chunk::{Chunk, Unit, next_rows};
use crate::io::dataset::least_bytes;
use crate::system::MIB;
use crate::transfer::cut;

/// Arrays this short stay in the cache, and the allocator reuses their memory.
const MOST_CHUNK_ROWS: usize = 1 << 17;
const CHUNK_BYTES: usize = 32 * MIB;

/// A row group that the window does not hold this often is decoded in several units, one after the
/// other. Whole, it would overshoot the window and leave threads idle while it is handed out.
const LEAST_UNITS_A_WINDOW: usize = 4;
const UNIT_BYTES: usize = 64 * MIB;

pub(super) struct Parquet {
    input: Arc<Input>,
    metadata: ArrowReaderMetadata,
    /// The positions of each column's leaves.
    leaves: Vec<Vec<usize>>,
}

impl Parquet {
    pub(super) fn open(input: &Arc<Input>) -> Outcome<Self> {
        let magic = PARQUET_MAGIC.len();
        if input.len < 2 * magic || input.read(input.len - magic..input.len)? != PARQUET_MAGIC {
            return Err(Problem::CutOff(
                "a Parquet file ends with a footer, and this has none".into(),
            ));
        }
        let footer =
            with_row_count(ParquetMetaDataReader::new().parse_and_finish(&At(input.clone(), 0))?);
        // Building the reader recurses, and Parquet spends up to two levels on one of Arrow's.
        let schema = footer.file_metadata().schema_descr();
        if schema.columns().iter().any(|column| column.path().parts().len() > 2 * MAX_NESTING) {
            return Err(Problem::too_deep());
        }
        let (promised, mut groups) =
            (footer.file_metadata().num_rows(), footer.row_groups().iter());
        let counted = groups
            .try_fold(0_i64, |rows, it| rows.checked_add(it.num_rows()).filter(|&all| all >= rows));
        if counted != Some(promised) {
            return Err(Problem::corrupt(format!(
                "its footer counts {promised} rows, and its row groups do not"
            )));
        }
        let mut leaves = vec![Vec::new(); schema.root_schema().get_fields().len()];
        (0..schema.num_columns())
            .for_each(|leaf| leaves[schema.get_column_root_idx(leaf)].push(leaf));
        let metadata = ArrowReaderMetadata::try_new(Arc::new(footer), ArrowReaderOptions::new())?;
        // A group without leaves has no field.
        leaves.retain(|leaves| !leaves.is_empty());
        Ok(Self { input: input.clone(), metadata, leaves })
    }

    fn leaves_in(&self, group: usize, column: usize) -> impl Iterator<Item = &ColumnChunkMetaData> {
        let group = self.metadata.metadata().row_group(group);
        self.leaves[column].iter().map(|&leaf| group.column(leaf))
    }

    /// About what a column of a row group takes once it is decoded.
    fn decoded_bytes(&self, group: usize, column: usize, rows: usize) -> usize {
        let data_type = self.metadata.schema().field(column).data_type();
        let of_leaf = |leaf: &ColumnChunkMetaData| {
            let text = leaf.unencoded_byte_array_data_bytes().unwrap_or(leaf.uncompressed_size());
            let items = if data_type.is_nested() { leaf.num_values() } else { 0 };
            let width = i64::from(leaf.column_descr().type_length()).max(8);
            text.saturating_add(items.saturating_mul(width)).max(0) as usize
        };
        let varying =
            self.leaves_in(group, column).filter(|_| !data_type.is_primitive()).map(of_leaf);
        varying.fold(least_bytes(data_type, rows), usize::saturating_add)
    }

    fn units_of(
        self: &Arc<Self>,
        columns: &[usize],
        group: usize,
        wanted: Range<usize>,
        window: usize,
    ) -> Units {
        let all = self.metadata.metadata().row_group(group).num_rows() as usize;
        let bytes = columns.iter().map(|&column| self.decoded_bytes(group, column, all));
        let row_bytes = bytes.fold(0, usize::saturating_add).div_ceil(all.max(1)).max(1);
        let chunk_rows = (CHUNK_BYTES / row_bytes).clamp(1, MOST_CHUNK_ROWS);
        let unit_rows = match wanted.len() <= window / LEAST_UNITS_A_WINDOW / row_bytes {
            true => usize::MAX,
            false => (UNIT_BYTES / row_bytes / chunk_rows).max(1) * chunk_rows,
        };
        let decoder = |&column: &usize| {
            let (file, wanted, (reader, done, decoded)) =
                (self.clone(), wanted.clone(), Default::default());
            Arc::new(Mutex::new(Decoder {
                file,
                group,
                column,
                wanted,
                chunk_rows,
                unit_rows,
                reader,
                done,
                decoded,
            }))
        };
        let (decoders, input) =
            (columns.iter().map(decoder).collect::<Vec<_>>(), self.input.clone());
        Box::new(cut(0..wanted.len(), unit_rows).map(move |rows| {
            let part = |decoder: &Arc<Mutex<Decoder>>| {
                let (decoder, start) = (decoder.clone(), rows.start);
                input.part(1, move |_| decoder.lock().unit_at(start))
            };
            Ok(Unit::new(
                decoders.iter().map(part).collect(),
                0..rows.len(),
                rows.len().saturating_mul(row_bytes),
            ))
        }))
    }
}

impl Reader for Parquet {
    fn schema(&self) -> SchemaRef {
        self.metadata.schema().clone()
    }

    fn rows(&self) -> usize {
        self.metadata.metadata().file_metadata().num_rows() as usize
    }

    fn check(&self, column: usize) -> Outcome<()> {
        let groups = 0..self.metadata.metadata().num_row_groups();
        let mut places =
            groups.flat_map(|it| self.leaves_in(it, column)).map(ColumnChunkMetaData::byte_range);
        match places.find(|(start, len)| start + len > self.input.len as u64) {
            Some((start, _)) => {
                Err(Problem::corrupt(format!("the column at byte {start} ends past the file")))
            }
            None => Ok(()),
        }
    }

    fn text_bytes(&self, column: usize) -> usize {
        use DataType::*;
        let is_text = matches!(
            self.metadata.schema().field(column).data_type(),
            Utf8 | Binary | LargeUtf8 | LargeBinary
        );
        let groups = (0..self.metadata.metadata().num_row_groups()).filter(|_| is_text);
        let leaves = groups.flat_map(|group| self.leaves_in(group, column));
        leaves
            .filter_map(|it| it.unencoded_byte_array_data_bytes()?.try_into().ok())
            .fold(0, usize::saturating_add)
    }

    fn units(self: Box<Self>, columns: Vec<usize>, mut rest: Range<usize>, window: usize) -> Units {
        let file = Arc::new(*self);
        Box::new((0..file.metadata.metadata().num_row_groups()).flat_map(move |group| {
            let all = file.metadata.metadata().row_group(group).num_rows() as usize;
            file.units_of(&columns, group, next_rows(&mut rest, all), window)
        }))
    }
}

/// One column of one row group. Its pages can be read only in order, whichever unit's thread comes first.
struct Decoder {
    file: Arc<Parquet>,
    group: usize,
    column: usize,
    wanted: Range<usize>,
    chunk_rows: usize,
    unit_rows: usize,
    reader: Option<ParquetRecordBatchReader>,
    done: usize,
    decoded: BTreeMap<usize, Outcome<Vec<Chunk>>>,
}

impl Decoder {
    fn unit_at(&mut self, start: usize) -> Outcome<Vec<Chunk>> {
        while self.done <= start {
            let rows = self.done..self.wanted.len().min(self.done.saturating_add(self.unit_rows));
            self.done = rows.end;
            let chunks = self.decode(rows.clone());
            self.decoded.insert(rows.start, chunks);
        }
        self.decoded
            .remove(&start)
            .unwrap_or_else(|| Err(Problem::corrupt("a page cannot be read")))
    }

    fn decode(&mut self, rows: Range<usize>) -> Outcome<Vec<Chunk>> {
        if rows.start == 0 {
            self.reader = Some(self.open()?);
        }
        let miscounted = || Problem::corrupt("its footer and its pages count different rows");
        let mut reader = self.reader.take().ok_or_else(miscounted)?;
        let decode = |rows: Range<usize>| {
            let batch =
                reader.next().ok_or_else(miscounted)?.map_err(|error| {
                    match Problem::from(error) {
                        Problem::Corrupt(detail) if detail.contains("overflow") => {
                            Problem::Unsupported(format!(
                                "a few rows have over 2 GiB of text, or it is corrupt: {detail}"
                            ))
                        }
                        other => other,
                    }
                })?;
            let array = batch
                .columns()
                .first()
                .filter(|it| it.len() == rows.len())
                .ok_or_else(miscounted)?;
            check::check(array)?;
            Ok(Chunk::of(rows.len(), [array.clone()]))
        };
        let chunks = cut(rows.clone(), self.chunk_rows).map(decode).collect::<Outcome<_>>()?;
        if rows.end < self.wanted.len() {
            self.reader = Some(reader);
        } else if reader.next().is_some() {
            return Err(miscounted());
        }
        Ok(chunks)
    }

    fn open(&self) -> Outcome<ParquetRecordBatchReader> {
        let Parquet { input, metadata, leaves } = &*self.file;
        let builder = ParquetRecordBatchReaderBuilder::new_with_metadata(
            At(input.clone(), 0),
            metadata.clone(),
        );
        let mask =
            ProjectionMask::leaves(builder.parquet_schema(), leaves[self.column].iter().copied());
        let builder = builder
            .with_projection(mask)
            .with_row_groups(vec![self.group])
            .with_batch_size(self.chunk_rows);
        Ok(match self.wanted.len() as i64 == metadata.metadata().row_group(self.group).num_rows() {
            true => builder.build()?,
            false => {
                builder.with_offset(self.wanted.start).with_limit(self.wanted.len()).build()?
            }
        })
    }
}

/// Early writers left the file's row count at zero, and the reader would stop there.
fn with_row_count(footer: ParquetMetaData) -> ParquetMetaData {
    let file = footer.file_metadata();
    if file.num_rows() != 0 {
        return footer;
    }
    let rows = footer.row_groups().iter().map(|group| group.num_rows());
    let counted = FileMetaData::new(
        file.version(),
        rows.fold(0, i64::saturating_add),
        file.created_by().map(str::to_owned),
        file.key_value_metadata().cloned(),
        file.schema_descr_ptr(),
        file.column_orders().cloned(),
    );
    ParquetMetaData::new(counted, footer.row_groups().to_vec())
}

/// A position in a file. The crate's own reader of files shares one among all threads.
struct At(Arc<Input>, usize);

impl Read for At {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let len = out.len().min(self.0.len.saturating_sub(self.1));
        self.0.read_into(self.1, &mut out[..len])?;
        self.1 += len;
        Ok(len)
    }
}

impl Length for At {
    fn len(&self) -> u64 {
        self.0.len as u64
    }
}

impl ChunkReader for At {
    type T = BufReader<Self>;

    fn get_read(&self, start: u64) -> Result<Self::T, ParquetError> {
        Ok(BufReader::with_capacity(1024, Self(self.0.clone(), start as usize)))
    }

    fn get_bytes(&self, start: u64, len: usize) -> Result<Bytes, ParquetError> {
        let bytes = self.0.read(start as usize..(start as usize).saturating_add(len));
        bytes.map(Bytes::from).map_err(|problem| ParquetError::General(problem.describe().1))
    }
}

impl From<ParquetError> for Problem {
    fn from(error: ParquetError) -> Self {
        match error {
            ParquetError::NYI(detail) => Self::Unsupported(detail),
            other => Self::corrupt(other),
        }
    }
}
