//! Arrays as the columns of one table: an HDF5 group's datasets, or the arrays of an `.npz`.

use std::collections::HashSet;
use std::num::NonZero;
use std::ops::Range;
use std::sync::{Arc, LazyLock};
use std::{iter, thread};

use arrow_schema::{Field, Schema, SchemaRef};

use super::array::{ArrayInfo, FileArray, Members};
use super::input::InputFile;
use super::problem::{MAX_LISTED, list};
use super::reader::RowRanges;
use super::{FileResult, FileUnits, FormatReader, Problem};
use crate::io::chunk::{DecodeUnit, Effort, RowChunk};
use crate::tuning::arrays::{MAX_UNIT_BYTES, TASK_BYTES};

static CORES: LazyLock<usize> =
    LazyLock::new(|| thread::available_parallelism().map_or(1, NonZero::get));

pub(super) struct ArrayGroup<A> {
    input: Arc<InputFile>,
    schema: SchemaRef,
    rows: usize,
    arrays: Vec<Arc<A>>,
    /// The index of each column's array, and of its member in that array.
    columns: Vec<(usize, usize)>,
}

impl<A: FileArray> ArrayGroup<A> {
    pub(super) fn of_one(input: &Arc<InputFile>, array: A) -> FileResult<Self> {
        let rows = array.info().rows();
        let fields = array.info().fields()?;
        Ok(Self::new(input, rows, vec![(array, fields)]))
    }

    /// Builds the table of the entries with these names. `open` returns an entry's array, or
    /// nothing if the entry holds no data, or the reason that it cannot be a column.
    ///
    /// Only the `chosen` entries must be valid columns of equal length. A chosen name that the
    /// group lacks is left out, since another file may have it.
    pub(super) fn of_entries(
        input: &Arc<InputFile>,
        names: &[String],
        chosen: Option<&[String]>,
        open: impl Fn(&str) -> FileResult<Option<A>>,
    ) -> FileResult<Self> {
        let chosen = chosen.map(Chosen::new);
        let open = |name: &str| {
            let with_fields = |array: A| array.info().fields().map(|fields| (array, fields));
            open(name)?.map(with_fields).transpose()
        };
        let mut arrays = match chosen.as_ref().and_then(|it| it.open_directly(names, open)) {
            Some(arrays) => arrays,
            None => open_all(names, chosen.as_ref(), open)?,
        };
        if arrays.len() > 1 {
            for (array, fields) in arrays.iter_mut().filter(|(array, _)| array.info().is_record) {
                for field in fields {
                    field.set_name(format!("{}.{}", array.info().name, field.name()));
                }
            }
        }
        Ok(Self::new(input, common_rows(&arrays, chosen.as_ref())?, arrays))
    }

    fn new(input: &Arc<InputFile>, rows: usize, opened: Vec<ArrayWithFields<A>>) -> Self {
        let mut arrays = Vec::new();
        let mut fields = Vec::new();
        let mut columns = Vec::new();
        for (array, own) in opened {
            columns.extend((0..own.len()).map(|member| (arrays.len(), member)));
            fields.extend(own);
            arrays.push(Arc::new(array));
        }
        Self { input: input.clone(), schema: Arc::new(Schema::new(fields)), rows, arrays, columns }
    }
}

/// An array, and the fields of its columns.
type ArrayWithFields<A> = (A, Vec<Field>);

struct Chosen<'a> {
    columns: HashSet<&'a str>,
    /// The entries that could give those columns: `a.b` may be the member `b` of the record `a`.
    entries: HashSet<&'a str>,
}

impl<'a> Chosen<'a> {
    fn new(columns: &'a [String]) -> Self {
        let columns: HashSet<_> = columns.iter().map(String::as_str).collect();
        let mut entries = columns.clone();
        for column in &columns {
            entries.extend(column.match_indices('.').map(|(dot, _)| &column[..dot]));
        }
        Self { columns, entries }
    }

    /// Opens only the chosen entries, if each chosen column is an array of its own name. That
    /// matters because opening an entry can mean opening another file.
    fn open_directly<A: FileArray>(
        &self,
        names: &[String],
        open: impl Fn(&str) -> FileResult<Option<ArrayWithFields<A>>>,
    ) -> Option<Vec<ArrayWithFields<A>>> {
        let mut arrays = Vec::new();
        for name in names.iter().filter(|name| self.columns.contains(name.as_str())) {
            arrays.push(open(name).ok()?.filter(|(array, _)| !array.info().is_record)?);
        }
        (!arrays.is_empty() && arrays.len() == self.columns.len()).then_some(arrays)
    }
}

fn open_all<A>(
    names: &[String],
    chosen: Option<&Chosen<'_>>,
    open: impl Fn(&str) -> FileResult<Option<ArrayWithFields<A>>>,
) -> FileResult<Vec<ArrayWithFields<A>>> {
    let mut arrays = Vec::new();
    let mut first_problem = None;
    for name in names {
        match open(name) {
            Ok(array) => arrays.extend(array),
            Err(problem) if chosen.is_none_or(|it| it.entries.contains(name.as_str())) => {
                return Err(problem);
            }
            Err(problem) => first_problem = first_problem.or(Some(problem)),
        }
    }
    if arrays.is_empty() {
        return Err(first_problem.unwrap_or(Problem::Mismatch("it has no arrays".into())));
    }
    Ok(arrays)
}

/// Returns the length of the chosen arrays. A group that has none of them still has rows, which are
/// null in those columns, and then all its arrays must agree on how many.
fn common_rows<A: FileArray>(
    arrays: &[ArrayWithFields<A>],
    chosen: Option<&Chosen<'_>>,
) -> FileResult<usize> {
    let is_chosen =
        |field: &Field| chosen.is_none_or(|it| it.columns.contains(field.name().as_str()));
    let of_chosen = arrays.iter().filter(|(_, fields)| fields.iter().any(is_chosen));
    let mut infos: Vec<_> = of_chosen.map(|(array, _)| array.info()).collect();
    let mut reason = "its arrays differ in length; choose columns of one length";
    if infos.is_empty() {
        reason = "it has none of the chosen columns, and its arrays differ in length";
        infos.extend(arrays.iter().map(|(array, _)| array.info()));
        if infos.iter().any(|info| !info.shape.is_empty()) {
            infos.retain(|info| !info.shape.is_empty());
        }
    }
    let rows = infos[0].rows();
    let Some(other) = infos.iter().position(|info| info.rows() != rows) else { return Ok(rows) };
    // The list may be cut short, and must show an array that differs.
    infos[other.min(MAX_LISTED - 1)..=other].rotate_right(1);
    let describe = |info: &&ArrayInfo| match info.shape.first() {
        Some(rows) => format!("{:?} ({rows} rows)", info.name),
        None => format!("{:?} (a scalar)", info.name),
    };
    Err(Problem::Mismatch(format!("{reason}: {}", list(infos.iter().map(describe)))))
}

/// Refuses an entry for a reason such as "is a group".
pub(super) fn no_column(name: &str, why: &str) -> Problem {
    Problem::Mismatch(format!("{name} {why}, so it cannot be a column; choose the other columns"))
}

impl<A: FileArray> FormatReader for ArrayGroup<A> {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn rows(&self) -> usize {
        self.rows
    }

    fn check(&self, column: usize) -> FileResult<()> {
        let (array, member) = self.columns[column];
        self.arrays[array].check(member)
    }

    fn chunk_rows(&self, column: usize) -> (usize, usize) {
        let chunking = self.arrays[self.columns[column].0].chunking();
        chunking.map_or((1, 0), |it| (it.rows.max(1), it.skipped_rows))
    }

    fn is_stored(&self, column: usize) -> bool {
        self.arrays[self.columns[column].0].is_stored()
    }

    fn units(self: Box<Self>, columns: Vec<usize>, rows: RowRanges, _: usize) -> FileUnits {
        let mut wanted: Vec<(Arc<A>, Members)> = Vec::new();
        for columns in columns.chunk_by(|&a, &b| self.columns[a].0 == self.columns[b].0) {
            let members =
                columns.iter().map(|&it| (self.columns[it].1, self.schema.fields()[it].clone()));
            wanted.push((self.arrays[self.columns[columns[0]].0].clone(), members.collect()));
        }
        let decoded = wanted.iter().map(|(array, _)| &**array).filter(|array| !array.is_stored());
        let decoded: Vec<_> = decoded.collect();
        let size = UnitSize::of(&decoded);
        let effort = if decoded.is_empty() { Effort::Positions } else { Effort::Decoding };
        let input = self.input;
        let shared = Arc::<A::Shared>::default();
        let (mut ranges, mut rest) = (rows.into_iter().filter(|rows| !rows.is_empty()), 0..0);
        Box::new(iter::from_fn(move || {
            if Range::is_empty(&rest) {
                rest = ranges.next()?;
            }
            let len = rest.len().min(size.rows - (rest.start + size.skipped_rows) % size.rows);
            let rows = rest.start..rest.start + len;
            rest.start = rows.end;
            let task = |(array, members): &(Arc<A>, Members)| {
                let read = array.clone().read(shared.clone(), members.clone(), rows.clone());
                input.task(members.len(), move |_| Ok(vec![RowChunk::new(len, read()?)]))
            };
            let bytes = len.saturating_mul(size.row_bytes).saturating_add(size.chunk_bytes);
            let unit = DecodeUnit::new(wanted.iter().map(task).collect(), 0..len, bytes);
            Some(Ok(DecodeUnit { effort, ..unit }))
        }))
    }
}

struct UnitSize {
    rows: usize,
    /// The number of rows by which the first unit is shorter than the others.
    skipped_rows: usize,
    row_bytes: usize,
    /// The bytes of the HDF5 chunks that are decoded at the same time.
    chunk_bytes: usize,
}

impl UnitSize {
    fn of(decoded: &[&impl FileArray]) -> Self {
        let row_bytes = decoded.iter().map(|array| array.info().row_bytes());
        let row_bytes = row_bytes.fold(0, usize::saturating_add);
        let chunkings = || decoded.iter().filter_map(|array| array.chunking());
        let all_chunks = chunkings().map(|it| it.bytes).fold(0, usize::saturating_add);
        let largest_chunk = chunkings().map(|it| it.bytes).max().unwrap_or(0);
        let chunk_bytes = all_chunks.min(largest_chunk.saturating_mul(*CORES));
        // Units end where the longest chunks do, so that those are decoded once.
        let (chunk_rows, skipped_rows) =
            chunkings().max().map_or((1, 0), |it| (it.rows, it.skipped_rows));
        let rows = match TASK_BYTES.saturating_mul(decoded.len()).checked_div(row_bytes) {
            Some(rows) => {
                let most = (MAX_UNIT_BYTES / row_bytes).max(1);
                ((rows.min(most) / chunk_rows).max(1) * chunk_rows).min(most)
            }
            None => usize::MAX,
        };
        Self { rows, skipped_rows, row_bytes, chunk_bytes }
    }
}
