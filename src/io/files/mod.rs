//! Files as one dataset, and what each format's reader must do.

#[cfg(any(feature = "hdf5", feature = "npy"))]
mod element;
mod format;
#[cfg(feature = "hdf5")]
mod hdf5;
mod input;
#[cfg(feature = "ipc")]
mod ipc;
#[cfg(feature = "npy")]
mod npy;
#[cfg(feature = "parquet")]
mod parquet;
mod problem;
mod reader;

use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::{iter, thread};

use arrow_schema::{Field, Schema};

use self::input::Input;
use self::problem::{Outcome, Problem};
use self::reader::{Reader, Units, reader_of};
use super::chunk::{Unit, next_rows};
use super::dataset::{AllUnits, Dataset, Feed, FileFormat};
use super::loader::Choice;
use crate::column::check_nesting;
use crate::error::{Error, Result};
use crate::system::{MIB, interrupt};

/// Later files are closed once they are checked, and opened again in their turn.
const MOST_KEPT_OPEN: usize = 16;

/// Parquet's footer is parsed by recursion, before its depth can be checked.
const STACK_BYTES: usize = 256 * MIB;

/// A reader, and the chosen columns in it.
struct Opened {
    input: Arc<Input>,
    format: FileFormat,
    reader: Box<dyn Reader>,
    positions: Vec<usize>,
    schema: Schema,
}

impl Opened {
    fn of(path: PathBuf, choice: &Choice) -> Result<Self> {
        let input = Arc::new(Input::open(path)?);
        input.guard(|| {
            let format = format::recognise(&input)?;
            let reader = reader_of(format, &input, choice)?;
            let (all, mismatch) =
                (reader.schema(), |error: Error| Problem::Mismatch(error.to_string()));
            let positions = choice.positions(&all).map_err(mismatch)?;
            for &position in &positions {
                reader.check(position)?;
                check_nesting(all.field(position).data_type(), "")
                    .map_err(|_| Problem::too_deep())?;
            }
            if i64::try_from(reader.rows()).is_err() {
                return Err(Problem::corrupt("it claims an impossible number of rows"));
            }
            Ok(Self {
                input: input.clone(),
                format,
                schema: all.project(&positions)?,
                positions,
                reader,
            })
        })
    }

    fn check_same_columns(&self, expected: &Schema, whose: &str) -> Result<()> {
        let describe = |field: &Arc<Field>| {
            let extension =
                field.extension_type_name().into_iter().chain(field.extension_type_metadata());
            let own = format!("{:?} of {}", field.name(), field.data_type());
            extension.fold(own, |all, more| all + " " + more)
        };
        let [own, expected] = [&self.schema, expected].map(|schema| schema.fields());
        let differs = |(a, b): &(&Arc<Field>, &Arc<Field>)| {
            a.data_type() != b.data_type() || describe(a) != describe(b)
        };
        let reason = match own.iter().zip(expected).find(differs) {
            Some((own, expected)) => {
                format!("{}, where {whose} has {}", describe(own), describe(expected))
            }
            None if own.len() == expected.len() => return Ok(()),
            None => format!("{} columns, where {whose} has {}", own.len(), expected.len()),
        };
        Err(self.input.error(Problem::Mismatch(format!("it has {reason}"))))
    }

    /// Units of the chosen columns, in their chosen order and once for each time they were named.
    fn units(self, rows: Range<usize>, window: usize) -> impl Iterator<Item = Result<Unit>> + Send {
        let mut columns = self.positions.clone();
        columns.sort_unstable();
        columns.dedup();
        let order: Arc<[usize]> =
            self.positions.iter().map(|it| columns.partition_point(|at| at < it)).collect();
        let (input, mut units) = (self.input, self.reader.units(columns, rows, window));
        iter::from_fn(move || {
            let unit =
                input.guard(|| units.next().map(|unit| unit.and_then(Input::admit)).transpose());
            Some(unit.transpose()?.map(|unit| Unit { order: Some(order.clone()), ..unit }))
        })
    }
}

/// An interrupted caller does not wait for the work, which may be reading a pipe. It interrupts the
/// work in turn.
fn on_a_deep_stack<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let ((sender, outcome), caller) = (mpsc::channel(), Arc::new(()));
    let waiting = Arc::downgrade(&caller);
    let has_left = move || waiting.strong_count() == 0;
    let builder = thread::Builder::new().name("pinframe-read".into()).stack_size(STACK_BYTES);
    let run = move || drop(sender.send(interrupt::interruptible(has_left, work)));
    builder.spawn(run).map_err(Error::no_thread)?;
    interrupt::receive(&outcome)?.ok_or(Error::Internal { reason: "opening a file panicked" })?
}

/// A file's place in the dataset.
struct Member {
    path: PathBuf,
    kept: Option<Opened>,
    all_rows: usize,
    rows: Range<usize>,
}

pub(super) fn open_all(paths: Vec<PathBuf>, choice: Choice) -> Result<Dataset> {
    let surveyed = choice.clone();
    let (mut dataset, members) = on_a_deep_stack(move || survey(paths, &surveyed))?;
    let schema = dataset.schema.clone();
    let units_of = move |Member { path, kept, all_rows, rows }, window| -> AllUnits {
        let reopen = || {
            let choice = choice.clone();
            let opened = on_a_deep_stack(move || Opened::of(path, &choice))?;
            let has_new_nulls =
                |(own, all): (&Arc<Field>, &Arc<Field>)| own.is_nullable() && !all.is_nullable();
            let is_same = opened.reader.rows() == all_rows
                && opened.check_same_columns(&schema, "").is_ok()
                && !opened.schema.fields().iter().zip(schema.fields()).any(has_new_nulls);
            if is_same { Ok(opened) } else { Err(opened.input.error(Problem::changed())) }
        };
        match kept.map_or_else(reopen, Ok) {
            Ok(opened) => Box::new(opened.units(rows, window)),
            Err(error) => Box::new(iter::once(Err(error))),
        }
    };
    dataset.feed = Feed::Units(Box::new(move |window| {
        Box::new(members.into_iter().flat_map(move |member| units_of(member, window)))
    }));
    Ok(dataset)
}

fn survey(paths: Vec<PathBuf>, choice: &Choice) -> Result<(Dataset, Vec<Member>)> {
    let (mut all, mut members, mut rest) = (None::<Dataset>, Vec::new(), choice.rows.clone());
    for path in paths {
        interrupt::check()?;
        let opened = Opened::of(path.clone(), choice)?;
        let Opened { input, reader, positions, schema, .. } = &opened;
        let dataset = all.get_or_insert_with(|| Dataset {
            schema: Arc::new(schema.clone()),
            rows: Some(0),
            text_bytes: vec![0; positions.len()],
            is_stored: true,
            files: Vec::new(),
            format: Some(opened.format),
            warnings: Vec::new(),
            feed: Feed::Chunks(Box::new(iter::empty())),
            is_read_by_caller: false,
        });
        opened.check_same_columns(&dataset.schema, "the first file")?;
        let either = |(all, own): (&Arc<Field>, &Arc<Field>)| {
            (**all).clone().with_nullable(all.is_nullable() || own.is_nullable())
        };
        let fields: Vec<_> =
            dataset.schema.fields().iter().zip(schema.fields()).map(either).collect();
        dataset.schema =
            Arc::new(Schema::new_with_metadata(fields, dataset.schema.metadata().clone()));

        let all_rows = reader.rows();
        let rows = next_rows(&mut rest, all_rows);
        dataset.rows = dataset.rows.map(|sum| sum.saturating_add(rows.len()));
        dataset.is_stored &= positions.iter().all(|&column| reader.is_stored(column));
        for (bytes, &column) in dataset.text_bytes.iter_mut().zip(positions) {
            *bytes = bytes.saturating_add(if rows.len() == all_rows {
                reader.text_bytes(column)
            } else {
                0
            });
        }
        dataset
            .warnings
            .extend(reader.warning().map(|it| format!("{}: warning: {it}", path.display())));
        dataset.files.push(path.clone());
        let stays_open = members.len() < MOST_KEPT_OPEN || input.is_copy();
        members.push(Member { path, kept: stays_open.then_some(opened), all_rows, rows });
    }
    Ok((all.ok_or_else(|| Error::invalid_argument("there is no file to load"))?, members))
}
