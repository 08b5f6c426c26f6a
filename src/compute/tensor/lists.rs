//! Following levels of lists down to their items, and finding the length that they share.

use arrow_schema::DataType;

use super::plan::row_width;
use crate::column::{DeviceBuffer, DeviceColumn, Layout};
use crate::compute::Job;
use crate::compute::kernels::{Bits, Integers, ItemMap, MeasureLists, NONE, PADDING};
use crate::error::{Error, Result};

/// The host searches this many lists at a time for one of another length.
const SEARCHED_LISTS: usize = 1 << 16;

/// Where the values of a column's rows lie, some levels of lists below those rows.
pub(super) struct RowPlaces {
    pub(super) chunks: Vec<ChunkPlaces>,
    /// The dimensions that the levels above have given a row.
    pub(super) shape: Vec<usize>,
    /// The scratch that the maps point into.
    pub(super) scratch: Vec<DeviceBuffer>,
    /// Whether a list above may be null, and so stand for nulls.
    pub(super) has_null_lists: bool,
}

pub(super) struct ChunkPlaces {
    /// The job holds this column, and the map names only rows that it has.
    pub(super) column: DeviceColumn,
    pub(super) map: ItemMap,
    pub(super) first_row: usize,
    pub(super) rows: usize,
}

/// The start and the length of the list at each place of all rows, in scratch.
pub(super) struct MeasuredLists {
    pub(super) starts: DeviceBuffer,
    /// These have room for one more word, so that they can be summed.
    pub(super) lens: DeviceBuffer,
}

pub(super) fn items_of(lists: &DeviceColumn) -> DeviceColumn {
    lists.sliced_child(0).expect("the plan has found lists here")
}

impl RowPlaces {
    /// Starts at the rows of a job's inputs.
    pub(super) fn of_rows<'a>(columns: impl Iterator<Item = &'a DeviceColumn>) -> Self {
        let mut chunks = Vec::new();
        let mut first_row = 0;
        for column in columns {
            let rows = column.len();
            chunks.push(ChunkPlaces {
                column: column.clone(),
                map: ItemMap::ROWS,
                first_row,
                rows,
            });
            first_row += rows;
        }
        Self { chunks, shape: Vec::new(), scratch: Vec::new(), has_null_lists: false }
    }

    pub(super) fn rows(&self) -> usize {
        self.chunks.last().map_or(0, |last| last.first_row + last.rows)
    }

    /// Returns the number of places in a row.
    pub(super) fn width(&self) -> usize {
        self.shape.iter().product()
    }

    pub(super) fn may_have_nulls(&self) -> bool {
        self.has_null_lists || self.chunks.iter().any(|chunk| chunk.column.nulls().is_some())
    }

    /// Adds a level's dimensions, and returns the number of places that each of its lists has.
    fn widen(&mut self, dimensions: &[usize], name: &str) -> Result<u64> {
        self.shape.extend(dimensions);
        row_width(&self.shape, name)?;
        Ok(dimensions.iter().product::<usize>() as u64)
    }

    /// Goes down through lists of a fixed size that have no nulls, which need no measuring.
    fn enter_fixed(&mut self, dimensions: &[usize], name: &str) -> Result<()> {
        let size = self.widen(dimensions, name)?;
        for chunk in &mut self.chunks {
            chunk.column = items_of(&chunk.column);
            chunk.map.places_per_list *= size;
            chunk.map.group = chunk.map.group.saturating_mul(size);
        }
        Ok(())
    }

    fn enter_measured(
        &mut self,
        lists: MeasuredLists,
        dimensions: &[usize],
        name: &str,
    ) -> Result<()> {
        let lists_per_row = self.width() as u64;
        let places_per_list = self.widen(dimensions, name)?;
        for chunk in &mut self.chunks {
            let skipped = 8 * chunk.first_row as u64 * lists_per_row;
            let [starts, lens] = [&lists.starts, &lists.lens].map(|it| it.address() + skipped);
            chunk.column = items_of(&chunk.column);
            chunk.map = ItemMap { starts, lens, lists_per_row, places_per_list, group: 1 };
        }
        self.scratch = vec![lists.starts, lists.lens];
        Ok(())
    }
}

impl Job<'_> {
    /// Goes down through the remaining levels, whose lists must be equally long, and as long as any `required`
    /// lengths. `values` stands in for each chunk's innermost column, and the job must hold it.
    pub(super) fn descend(
        &mut self,
        places: &mut RowPlaces,
        levels: &[Option<Vec<usize>>],
        required: &[usize],
        values: &[DeviceColumn],
        name: &str,
    ) -> Result<()> {
        for (depth, level) in levels.iter().enumerate() {
            let has_nulls = places.chunks.iter().any(|chunk| chunk.column.nulls().is_some());
            places.has_null_lists |= has_nulls;
            match level {
                Some(dimensions) if !has_nulls => places.enter_fixed(dimensions, name)?,
                Some(dimensions) => {
                    let lists = self.measure_lists(places, NONE, &DeviceBuffer::EMPTY, name)?;
                    places.enter_measured(lists, dimensions, name)?;
                }
                None => {
                    let (lists, shortest, longest) = self.survey_lists(places, NONE, name)?;
                    let required = required.get(depth).copied();
                    let length = required.unwrap_or(longest);
                    if shortest < length || length < longest {
                        return Err(self.first_unequal(&lists, places.width(), required, name)?);
                    }
                    places.enter_measured(lists, &[length], name)?;
                }
            }
        }
        for (chunk, values) in places.chunks.iter_mut().zip(values) {
            assert_eq!(chunk.column.len(), values.len());
            chunk.column = self.typed_nulls(values, &DataType::Boolean)?;
        }
        Ok(())
    }

    /// Goes down through one level, whose lists are cut or padded to a length, or to the longest.
    pub(super) fn pad_level(
        &mut self,
        places: &mut RowPlaces,
        length: Option<usize>,
        name: &str,
    ) -> Result<()> {
        let (lists, length) = match length {
            Some(length) => {
                (self.measure_lists(places, PADDING, &DeviceBuffer::EMPTY, name)?, length)
            }
            None => {
                self.survey_lists(places, PADDING, name).map(|(lists, _, most)| (lists, most))?
            }
        };
        places.enter_measured(lists, &[length], name)
    }

    /// Queues the measuring of the lists at all places. `if_null` is the start of a null one, and
    /// `extremes` is empty or two zeroed words of scratch.
    pub(super) fn measure_lists(
        &mut self,
        places: &RowPlaces,
        if_null: u64,
        extremes: &DeviceBuffer,
        name: &str,
    ) -> Result<MeasuredLists> {
        let width = places.width();
        let count = places.rows().saturating_mul(width);
        let starts = self.scratch(count)?;
        let lens = self.scratch(count.saturating_add(1))?;
        let is_trusted = places.chunks.iter().all(|chunk| chunk.column.is_trusted());
        let fault = self.check_bounds(is_trusted, name)?;
        for &ChunkPlaces { ref column, map, first_row, rows } in &places.chunks {
            let integers = |buffer, width| Integers::signed(column.window(buffer).address, width);
            let none = Integers::default();
            let (offsets, sizes, fixed_size) = match column.layout() {
                Layout::List(_, width) => (integers(0, width), none, 0),
                Layout::ListView(_, width) => (integers(0, width), integers(1, width), 0),
                layout => (none, none, layout.child_rows_per_row().unwrap_or(0) as u64),
            };
            let skipped = (8 * first_row * width) as u64;
            // SAFETY: the map names only the column's rows, and each place has a start and a length.
            unsafe {
                self.launch(MeasureLists {
                    map,
                    rows: rows as u64,
                    validity: Bits::validity(column),
                    offsets,
                    sizes,
                    fixed_size,
                    limit: items_of(column).len() as u64,
                    if_null,
                    starts: starts.address() + skipped,
                    lens: lens.address() + skipped,
                    extremes: extremes.address(),
                    fault,
                })?
            };
        }
        Ok(MeasuredLists { starts, lens })
    }

    /// Measures lists, and waits for the least and the greatest length of those that are not null.
    /// Without any, the greatest is zero.
    fn survey_lists(
        &mut self,
        places: &RowPlaces,
        if_null: u64,
        name: &str,
    ) -> Result<(MeasuredLists, usize, usize)> {
        let extremes = self.zeroed_scratch(2)?;
        let lists = self.measure_lists(places, if_null, &extremes, name)?;
        let extremes = self.fetch(&extremes)?;
        Ok((lists, !extremes[1] as usize, extremes[0] as usize))
    }

    /// Returns the error for the first list of another length than `first_len`, or than those before it.
    fn first_unequal(
        &self,
        lists: &MeasuredLists,
        lists_per_row: usize,
        mut first_len: Option<usize>,
        name: &str,
    ) -> Result<Error> {
        let count = lists.starts.len() / 8;
        for first in (0..count).step_by(SEARCHED_LISTS) {
            let bytes = 8 * first..8 * count.min(first + SEARCHED_LISTS);
            let starts = self.download::<u64>(lists.starts.window(bytes.clone()))?;
            let lens = self.download::<u64>(lists.lens.window(bytes))?;
            for (list, (start, len)) in (first..).zip(starts.into_iter().zip(lens)) {
                let found = len as usize;
                if start >= PADDING {
                    continue;
                }
                let expected = *first_len.get_or_insert(found);
                if found != expected {
                    let row = list / lists_per_row;
                    return Ok(Error::UnequalLists { column: name.into(), row, expected, found });
                }
            }
        }
        Err(Error::Internal { reason: "lists of unequal lengths were all equally long" })
    }
}
