//! HDF5 files: one dataset, or a group of equally long ones, as a table.

mod array;
mod types;

use std::ops::Range;
use std::sync::Arc;

use arrow_schema::{Field, Schema, SchemaRef};
use rust_hdf5::{H5File, Hdf5Error};

use self::array::Array;
use super::element::{UNIT_BYTES, tensor_field};
use super::input::Input;
use super::{Outcome, Problem, Reader, Units};
use crate::io::chunk::{Chunk, Unit};
use crate::io::loader::Choice;
use crate::system::MIB;

/// Where one row of chunks is larger, each chunk is decoded for several units.
const LARGEST_UNIT: usize = 128 * MIB;

/// No superblock is longer, and no file with a root group shorter.
const SHORTEST_FILE: usize = 100;

const MOST_LISTED: usize = 20;

pub(super) struct Hdf5 {
    input: Arc<Input>,
    schema: SchemaRef,
    arrays: Vec<Arc<Array>>,
    /// Each column's array, and its member there.
    columns: Vec<(usize, usize)>,
}

impl Hdf5 {
    pub(super) fn open(input: &Arc<Input>, choice: &Choice) -> Outcome<Self> {
        if input.len < SHORTEST_FILE {
            return Err(Problem::CutOff("it ends inside its superblock".into()));
        }
        let file = H5File::options().best_effort_locking().open(input.place()?)?;
        let paths = chosen_paths(&file, choice.dataset.as_deref())?;
        let block = choice.block.as_deref().unwrap_or_default();
        let open =
            |path: &String| Ok(Arc::new(Array::open(input, file.dataset(path)?, path, block)?));
        let arrays = paths.iter().map(open).collect::<Outcome<Vec<_>>>()?;
        if arrays.iter().any(|array| array.rows != arrays[0].rows) {
            let lens = paths
                .iter()
                .zip(&arrays)
                .map(|(path, array)| format!("{path} ({} rows)", array.rows));
            return Err(Problem::Mismatch(format!(
                "the group's datasets differ in length; name one of {}",
                list(lens)
            )));
        }
        let (mut fields, mut columns) = (Vec::new(), Vec::new());
        for (index, (array, path)) in arrays.iter().zip(&paths).enumerate() {
            for (position, member) in array.members.iter().enumerate() {
                let name = match array.is_record && arrays.len() > 1 {
                    true => format!("{}.{}", path.rsplit('/').next().unwrap_or(path), member.name),
                    false => member.name.clone(),
                };
                fields.push(tensor_field(member.element.field(&name)?, array.row_shape())?);
                columns.push((index, position));
            }
        }
        Ok(Self { input: input.clone(), schema: Arc::new(Schema::new(fields)), arrays, columns })
    }
}

fn chosen_paths(file: &H5File, chosen: Option<&str>) -> Outcome<Vec<String>> {
    let refuse = |problem: String| {
        let all = file.dataset_names()?;
        let names = all.iter().map(|name| format!("/{}", name.trim_start_matches('/')));
        Err(Problem::Mismatch(match all.len() {
            0 => "it has no datasets".into(),
            _ => format!("{problem}; choose a dataset or a group from {}", list(names)),
        }))
    };
    let Some(chosen) = chosen else {
        return match &file.dataset_names()?[..] {
            [only] => Ok(vec![format!("/{}", only.trim_start_matches('/'))]),
            all => refuse(format!("it has {} datasets", all.len())),
        };
    };
    let path = format!("/{}", chosen.trim_matches('/'));
    let group =
        if path == "/" { Ok(file.root_group()) } else { file.root_group().group(&path[1..]) };
    match (group, file.dataset(&path)) {
        (_, Ok(_)) => Ok(vec![path]),
        (Ok(group), _) => match &group.dataset_names()?[..] {
            [] => refuse(format!("the group {path} has no datasets of its own")),
            names => Ok(names
                .iter()
                .map(|name| format!("{}/{name}", path.trim_end_matches('/')))
                .collect()),
        },
        (_, Err(Hdf5Error::NotFound(_))) => refuse(format!("it has no {path}")),
        (_, Err(error)) => Err(error.into()),
    }
}

fn list(names: impl ExactSizeIterator<Item = String>) -> String {
    let more = (names.len() > MOST_LISTED).then(|| format!("{} more", names.len() - MOST_LISTED));
    names.take(MOST_LISTED).chain(more).collect::<Vec<_>>().join(", ")
}

impl Reader for Hdf5 {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn rows(&self) -> usize {
        self.arrays[0].rows
    }

    fn check(&self, column: usize) -> Outcome<()> {
        let (array, member) = self.columns[column];
        self.arrays[array].check(member)
    }

    fn is_stored(&self, column: usize) -> bool {
        self.arrays[self.columns[column].0].is_stored()
    }

    fn units(self: Box<Self>, columns: Vec<usize>, mut rest: Range<usize>, _: usize) -> Units {
        type Wanted = (Arc<Array>, Arc<[(usize, Arc<Field>)]>);
        let of_one_array = columns.chunk_by(|&a, &b| self.columns[a].0 == self.columns[b].0);
        let wanted = of_one_array.map(|columns| {
            let members =
                columns.iter().map(|&it| (self.columns[it].1, self.schema.fields()[it].clone()));
            (self.arrays[self.columns[columns[0]].0].clone(), members.collect())
        });
        let wanted: Vec<Wanted> = wanted.collect();
        let decoded = || wanted.iter().map(|(array, _)| array).filter(|array| !array.is_stored());
        let row_bytes = decoded().map(|array| array.row_bytes()).fold(0, usize::saturating_add);
        let chunk_bytes = decoded().map(|array| array.chunk_bytes()).fold(0, usize::saturating_add);
        // Units end where the longest chunks do, so that those are decoded once.
        let (chunk_rows, phase) =
            decoded().filter_map(|it| it.chunk_rows()).max().unwrap_or((1, 0));
        let unit_rows = match UNIT_BYTES.saturating_mul(wanted.len()).checked_div(row_bytes) {
            Some(rows) => (rows / chunk_rows)
                .max(1)
                .saturating_mul(chunk_rows)
                .min((LARGEST_UNIT / row_bytes).max(1)),
            None => usize::MAX,
        };
        let (input, is_quick) = (self.input, decoded().next().is_none());
        Box::new(std::iter::from_fn(move || {
            let len = rest.len().min(unit_rows - (rest.start + phase) % unit_rows);
            let rows = Some(rest.start..rest.start + len).filter(|rows| !rows.is_empty())?;
            rest.start = rows.end;
            let part = |(array, members): &Wanted| {
                let (array, members, rows) = (array.clone(), members.clone(), rows.clone());
                input.part(members.len(), move |_| {
                    Ok(vec![Chunk::new(len, array.read(&members, rows)?)])
                })
            };
            let bytes = len.saturating_mul(row_bytes).saturating_add(chunk_bytes);
            Some(Ok(Unit {
                is_quick,
                ..Unit::new(wanted.iter().map(part).collect(), 0..len, bytes)
            }))
        }))
    }
}

impl From<Hdf5Error> for Problem {
    fn from(error: Hdf5Error) -> Self {
        match error {
            Hdf5Error::Io(error) => Self::Io(error),
            Hdf5Error::Unsupported(detail) => Self::Unsupported(detail),
            // The crate tells these only in words.
            other if other.to_string().contains("truncated") => Self::CutOff(other.to_string()),
            other => Self::corrupt(other),
        }
    }
}
