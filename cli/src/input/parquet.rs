//! Parquet files, in large batches.

use std::sync::Arc;

use bytes::Bytes;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder,
};
use parquet::errors::ParquetError;
use parquet::file::metadata::{FileMetaData, ParquetMetaData, ParquetMetaDataReader};
use pinframe::MAX_NESTING;
use pinframe::arrow_array::{RecordBatch, RecordBatchOptions};

use super::Problem;
use crate::table::{Table, has_dictionary};

pub(super) const MAGIC: &[u8] = b"PAR1";

const BATCH_ROWS: usize = 1 << 20;

pub(super) fn read(file: &Bytes) -> Result<Table, Problem> {
    if !file[MAGIC.len()..].ends_with(MAGIC) {
        return Err(Problem::CutOff("a Parquet file ends with a footer, and this has none".into()));
    }
    let footer = with_row_count(ParquetMetaDataReader::new().parse_and_finish(file)?);
    // Building the reader recurses, and Parquet spends up to two levels on one of Arrow's.
    let columns = footer.file_metadata().schema_descr().columns();
    if columns.iter().any(|column| column.path().parts().len() > 2 * MAX_NESTING) {
        return Err(Problem::TooDeep);
    }
    let promised_rows = footer.file_metadata().num_rows();
    let groups: Vec<usize> = (0..footer.num_row_groups()).collect();
    let metadata = ArrowReaderMetadata::try_new(Arc::new(footer), ArrowReaderOptions::new())?;
    let schema = metadata.schema().clone();

    // A batch that spans row groups has its dictionaries rebuilt, without their order.
    let has_dictionaries = schema.fields().iter().any(|field| has_dictionary(field.data_type()));
    let groups_at_once = if has_dictionaries { 1 } else { usize::MAX };
    let mut batches = Vec::new();
    for groups in groups.chunks(groups_at_once) {
        batches.extend(read_largest_batches(file, &metadata, groups)?);
    }

    let table = Table { schema, batches };
    if usize::try_from(promised_rows) != Ok(table.rows()) {
        return Err(Problem::corrupt(format!(
            "its footer counts {promised_rows} rows, but its pages hold {}",
            table.rows()
        )));
    }
    Ok(table)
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

/// Shrinks the batches until each column's text fits 32-bit offsets. The footer cannot tell ahead,
/// since it gives encoded sizes, and the reader reports an overflow only in words.
fn read_largest_batches(
    file: &Bytes,
    metadata: &ArrowReaderMetadata,
    groups: &[usize],
) -> Result<Vec<RecordBatch>, Problem> {
    let mut rows = usize::try_from(metadata.metadata().file_metadata().num_rows())
        .map_or(1, |rows| rows.clamp(1, BATCH_ROWS));
    loop {
        match read_batches(file, metadata, groups, rows) {
            Err(Problem::Corrupt(detail)) if detail.contains("overflow") && rows > 1 => {
                rows = rows.div_ceil(8);
            }
            outcome => return outcome,
        }
    }
}

fn read_batches(
    file: &Bytes,
    metadata: &ArrowReaderMetadata,
    groups: &[usize],
    batch_rows: usize,
) -> Result<Vec<RecordBatch>, Problem> {
    let reader = ParquetRecordBatchReaderBuilder::new_with_metadata(file.clone(), metadata.clone())
        .with_row_groups(groups.to_vec())
        .with_batch_size(batch_rows)
        .build()?;
    reader
        .map(|batch| {
            // The reader builds its arrays unchecked, and drops the schema's metadata.
            let (_, columns, rows) = batch?.into_parts();
            for column in &columns {
                column.to_data().validate_full()?;
            }
            let options = RecordBatchOptions::new().with_row_count(Some(rows));
            Ok(RecordBatch::try_new_with_options(metadata.schema().clone(), columns, &options)?)
        })
        .collect()
}

impl From<ParquetError> for Problem {
    fn from(error: ParquetError) -> Self {
        match error {
            ParquetError::NYI(detail) => Self::Unsupported(detail),
            other => Self::corrupt(other),
        }
    }
}
