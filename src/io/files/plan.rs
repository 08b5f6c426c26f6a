//! What a load of files is to read, as plain data. It keeps a file open only if no path can open it
//! again.

use std::collections::HashMap;
use std::iter;
use std::ops::Range;
use std::sync::Arc;

use arrow_schema::SchemaRef;

use super::input::{FileLocator, InputFile};
use super::mapping::ColumnMapping;
use super::opening::{KeptFile, OpenedFile, OrderedJobs};
use super::pandas::NamedRange;
use super::partitions::Partition;
use super::reader::RowRanges;
use super::schema::ColumnKey;
use crate::error::Result;
use crate::io::dataset::DatasetUnits;
use crate::io::loader::ScanOptions;
use crate::io::sample::{Digest, spread};
use crate::order_constants::{IDENTIFYING_BLOCK_BYTES, IDENTIFYING_BLOCKS, IDENTIFYING_FILES};

/// The files and rows that a load reads. A clone copies only the splits, and reads the same files
/// again.
#[derive(Clone)]
pub(in crate::io) struct ReadPlan {
    shared: Arc<PlanInputs>,
    /// The splits are read in this order. Any of them may be left out, moved or repeated.
    pub(in crate::io) splits: Vec<Split>,
    /// The files that are read through these descriptors, whatever has become of their paths.
    inputs: HashMap<usize, Arc<InputFile>>,
}

struct PlanInputs {
    scan: Arc<ScanOptions>,
    schema: SchemaRef,
    /// The key by which each of the schema's columns is found in a file.
    keys: Vec<ColumnKey>,
    files: Arc<[PlannedFile]>,
}

#[derive(Clone)]
pub(super) struct PlannedFile {
    pub(super) locator: FileLocator,
    pub(super) partitions: Vec<Partition>,
    pub(super) range: Option<NamedRange>,
    pub(super) chunk_rows: (usize, usize),
}

/// The chosen rows of one row group. Each batch of an IPC file is one, and so is a whole file of arrays.
#[derive(Clone, Debug, PartialEq)]
pub(in crate::io) struct Split {
    /// The file's position in the plan.
    pub(in crate::io) file: usize,
    pub(in crate::io) row_group: usize,
    /// The rows count from the start of the file.
    pub(in crate::io) rows: Range<usize>,
}

impl ReadPlan {
    pub(super) fn new(
        scan: Arc<ScanOptions>,
        schema: SchemaRef,
        keys: Vec<ColumnKey>,
        files: Vec<PlannedFile>,
        splits: Vec<Split>,
    ) -> Self {
        Self {
            shared: Arc::new(PlanInputs { scan, schema, keys, files: files.into() }),
            splits,
            inputs: HashMap::new(),
        }
    }

    pub(super) fn files(&self) -> &[PlannedFile] {
        &self.shared.files
    }

    /// Returns the rows of a file's longest chunks, and how many of the first lie before row zero.
    pub(in crate::io) fn chunk_rows(&self, file: usize) -> (usize, usize) {
        self.shared.files[file].chunk_rows
    }

    /// Returns a copy that keeps the descriptors of those of these files that are open.
    pub(in crate::io) fn keeping_open(&self, files: &HashMap<usize, KeptFile>) -> Self {
        let input = |(&index, file): (_, &KeptFile)| match file {
            KeptFile::Open(file) => Some((index, file.input.clone())),
            KeptFile::Closed(_) => None,
        };
        Self { inputs: files.iter().filter_map(input).collect(), ..self.clone() }
    }

    /// Returns a plan of these splits and of the columns at these positions, which have this schema.
    pub(in crate::io) fn of_part(
        &self,
        splits: Vec<Split>,
        positions: &[usize],
        schema: SchemaRef,
    ) -> Self {
        let PlanInputs { scan, keys, files, .. } = &*self.shared;
        let keys = positions.iter().map(|&position| keys[position].clone()).collect();
        let shared = PlanInputs { scan: scan.clone(), schema, keys, files: files.clone() };
        Self { shared: Arc::new(shared), splits, inputs: self.inputs.clone() }
    }

    /// Feeds a digest what tells these rows from those of other files, wherever the files lie. It reads a few
    /// blocks of a few files.
    pub(in crate::io) fn identify(&self, digest: &mut Digest) -> Result<()> {
        let PlanInputs { scan, files, .. } = &*self.shared;
        digest.add_bytes(scan.dataset.as_deref().unwrap_or_default().as_bytes());
        for rows in scan.block.iter().flatten() {
            digest.add_numbers([rows.start, rows.end]);
        }
        for Split { file, rows, .. } in &self.splits {
            digest.add_numbers([*file, rows.start, rows.end]);
        }
        for file in files.iter() {
            digest.add_numbers([file.locator.len()]);
            for partition in &file.partitions {
                digest.add_bytes(partition.value.as_deref().unwrap_or_default().as_bytes());
            }
        }
        for file in spread(files.len(), IDENTIFYING_FILES) {
            let input = files[file].locator.open()?;
            for block in spread(input.len.div_ceil(IDENTIFYING_BLOCK_BYTES), IDENTIFYING_BLOCKS) {
                let start = block * IDENTIFYING_BLOCK_BYTES;
                let bytes = start..input.len.min(start + IDENTIFYING_BLOCK_BYTES);
                digest.add_bytes(&input.guard(|| input.read(bytes))?);
            }
        }
        Ok(())
    }

    /// Leaves out the first rows.
    pub(in crate::io) fn skip(&mut self, mut rows: usize) {
        self.splits.retain_mut(|split| {
            let skipped = rows.min(split.rows.len());
            split.rows.start += skipped;
            rows -= skipped;
            !split.rows.is_empty()
        });
    }

    /// Returns the units that read the splits. `kept` holds the files whose headers are parsed
    /// already, by their index. `window` is how many bytes are decoded ahead. The columns for which `is_encoded`
    /// holds are left as pages.
    pub(in crate::io) fn units(
        &self,
        mut kept: HashMap<usize, KeptFile>,
        window: usize,
        is_encoded: Vec<bool>,
    ) -> DatasetUnits {
        // Splits that ascend within a file are read with one opening of it.
        let ascends =
            |one: &Split, next: &Split| one.file == next.file && one.rows.end <= next.rows.start;
        let run = |splits: &[Split]| {
            let touching = splits.chunk_by(|one, next| one.rows.end == next.rows.start);
            let ranges = touching.map(|it| it[0].rows.start..it[it.len() - 1].rows.end);
            (splits[0].file, ranges.collect::<RowRanges>())
        };
        let runs: Vec<_> = self.splits.chunk_by(ascends).map(run).collect();

        // A file's mapping is made beside its opening, since one thread takes all the files' units.
        let job = |&(file, _): &(usize, _)| {
            let (shared, kept, input) =
                (self.shared.clone(), kept.remove(&file), self.inputs.get(&file).cloned());
            (matches!(kept, Some(KeptFile::Open(_))), move || shared.open(file, kept, input))
        };
        let mut jobs = runs.iter().map(job).peekable();
        let open: Vec<_> =
            iter::from_fn(|| jobs.next_if(|(is_open, _)| *is_open)).map(|(_, job)| job).collect();
        let closed: Vec<_> = jobs.map(|(_, job)| job).collect();
        let opened = open.into_iter().map(|job| job()).chain(OrderedJobs::new(closed.into_iter()));

        let units_of =
            move |((file, rows), opened): (_, Result<(OpenedFile, ColumnMapping)>)| match opened {
                Ok((opened, mapping)) => mapping.units(opened, file, rows, window, &is_encoded),
                Err(error) => Box::new(iter::once(Err(error))),
            };
        Box::new(runs.into_iter().zip(opened).flat_map(units_of))
    }
}

impl PlanInputs {
    /// Opens a file, with what is kept of it, and through `input` if there is one.
    fn open(
        &self,
        file: usize,
        kept: Option<KeptFile>,
        input: Option<Arc<InputFile>>,
    ) -> Result<(OpenedFile, ColumnMapping)> {
        let input = || input.map_or_else(|| self.files[file].locator.open(), Ok);
        let opened = match kept {
            Some(KeptFile::Open(opened)) => opened,
            Some(KeptFile::Closed(closed)) => closed.reopen(input()?),
            None => {
                let input = input()?;
                input.guard(|| OpenedFile::of(&input, &self.scan))?
            }
        };
        let mapping = ColumnMapping::new(&self.schema, &self.keys, &self.files[file], &opened)?;
        Ok((opened, mapping))
    }
}

#[cfg(all(test, feature = "parquet"))]
mod tests {
    use std::fs::{self, File};

    use arrow_array::cast::AsArray;
    use arrow_array::types::Int64Type;
    use arrow_array::{ArrayRef, Int64Array, RecordBatch};
    use parquet::arrow::ArrowWriter;

    use super::*;
    use crate::io::Loader;
    use crate::io::dataset::DatasetSource;
    use crate::io::decoding::{DecodeThreads, ParallelDecoder};

    /// Returns the value and the partition of each row.
    fn read(plan: &ReadPlan) -> Vec<(i64, i64)> {
        let mut rows = Vec::new();
        let units = plan.units(HashMap::new(), 1 << 20, Vec::new());
        for chunk in ParallelDecoder::new(units, DecodeThreads::of_process(), 1 << 20) {
            let batch = chunk.unwrap().to_batch(&plan.shared.schema).unwrap();
            let column = |at| batch.column(at).as_primitive::<Int64Type>().values().to_vec();
            rows.extend(column(0).into_iter().zip(column(1)));
        }
        rows
    }

    #[test]
    fn a_plan_can_be_listed_reordered_and_read_again() {
        let folder = tempfile::tempdir().unwrap();
        for (part, groups) in [(7, [[0, 1], [2, 3]]), (8, [[4, 5], [6, 7]])] {
            let batches = groups.map(|values| {
                let values: ArrayRef = Arc::new(Int64Array::from(values.to_vec()));
                RecordBatch::try_from_iter([("x", values)]).unwrap()
            });
            let folder = folder.path().join(format!("part={part}"));
            fs::create_dir(&folder).unwrap();
            let file = File::create(folder.join("0.parquet")).unwrap();
            let mut writer = ArrowWriter::try_new(file, batches[0].schema(), None).unwrap();
            for batch in batches {
                writer.write(&batch).and_then(|()| writer.flush()).unwrap();
            }
            writer.close().unwrap();
        }
        let dataset = Loader::file(folder.path()).rows(1..6).open().unwrap();
        let DatasetSource::Files(mut plan, _) = dataset.source else { panic!("files have a plan") };

        let split = |file, row_group, rows| Split { file, row_group, rows };
        assert_eq!(plan.splits, [split(0, 0, 1..2), split(0, 1, 2..4), split(1, 0, 0..2)]);
        assert_eq!(read(&plan), [(1, 7), (2, 7), (3, 7), (4, 8), (5, 8)]);
        plan.splits.reverse();
        for _ in 0..2 {
            assert_eq!(read(&plan), [(4, 8), (5, 8), (2, 7), (3, 7), (1, 7)]);
        }
    }
}
