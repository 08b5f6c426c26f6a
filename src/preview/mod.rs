//! A table's first and last rows, as text or as HTML.

mod cells;
mod escape;
mod fetch;
mod render;
mod scalars;

use std::fmt;

use self::cells::cell_text;
use self::escape::{MAX_CELL_WIDTH, cut, visible};
use self::fetch::Fetcher;
use crate::column::{DeviceTable, Resident};
use crate::device::Device;
use crate::query::Query;

/// The shape, the types and the first and last rows of a table, a batch or a column. It prints as
/// text, and [`Preview::to_html`] gives the same for a notebook. It needs the feature `preview`.
///
/// ```
/// # use pinframe::arrow_array::Int64Array;
/// use pinframe::{Device, Preview};
///
/// let device = Device::auto()?;
/// let delays = device.upload(&Int64Array::from(vec![Some(11), None, Some(-4)]))?;
/// let text = Preview::new(&device, &delays).to_string();
/// assert!(text.starts_with("3 rows, 1 column") && text.ends_with("   11\n null\n   -4"));
/// # Ok::<(), pinframe::Error>(())
/// ```
///
/// Long values are cut, and characters that a terminal would act on or hide are shown as escapes. A
/// time with a zone is shown in that zone, or as UTC if arrow-rs does not know the zone. It knows
/// named zones only with arrow-array's feature `chrono-tz`. The form is for people to read, and may
/// change between releases.
#[derive(Clone, Debug)]
pub struct Preview {
    summary: String,
    columns: Vec<ShownColumn>,
    failure: Option<String>,
}

#[derive(Clone, Debug)]
struct ShownColumn {
    name: String,
    type_name: String,
    cells: Vec<String>,
    is_numeric: bool,
}

/// This stands for rows, columns or characters that are left out.
const ELLIPSIS: &str = "…";

impl Preview {
    /// Works like [`Preview::with_limits`], with 10 rows and 8 columns.
    pub fn new(device: &Device, resident: &impl Resident) -> Self {
        Self::with_limits(device, resident, 10, 8)
    }

    /// Reads at most this many rows and columns, half of them from each end.
    ///
    /// It blocks to download the bytes that it shows, in pieces of 64. It runs no kernel, takes no
    /// device memory, and keeps nothing of the table alive. It waits up to two seconds for kernels
    /// that write the shown columns. If the values cannot be read, the preview has only the shape and
    /// the types, and [`Preview::failure`] tells why.
    pub fn with_limits(
        device: &Device,
        resident: &impl Resident,
        rows: usize,
        columns: usize,
    ) -> Self {
        let table = resident.to_table();
        let fields = table.schema().fields();
        let positions = both_ends(fields.len(), columns);
        let places = locate(&table, &both_ends(table.num_rows(), rows));
        let read = Fetcher::run(device, |fetcher| {
            let mut cell = |position: Option<usize>, place: Option<(usize, usize)>| {
                let Some((position, (batch, row))) = position.zip(place) else {
                    return ELLIPSIS.to_owned();
                };
                let column = &table.batches()[batch].columns()[position];
                cell_text(fetcher, &fields[position], column, row)
            };
            let column = |&position| places.iter().map(|&place| cell(position, place)).collect();
            positions.iter().map(column).collect::<Vec<Vec<String>>>()
        });
        let (cells, failure) = match read {
            Ok(cells) => (cells, None),
            Err(reason) => (vec![Vec::new(); positions.len()], Some(visible(&reason))),
        };
        let columns = positions.into_iter().zip(cells).map(|(position, cells)| {
            let Some(position) = position else {
                let (name, type_name) = (ELLIPSIS.into(), String::new());
                return ShownColumn { name, type_name, cells, is_numeric: false };
            };
            let field = &fields[position];
            let type_name = scalars::type_name(field, table.extension_at(position));
            ShownColumn {
                name: cut(visible(field.name()), MAX_CELL_WIDTH),
                type_name: cut(visible(&type_name), MAX_CELL_WIDTH),
                cells,
                is_numeric: field.data_type().is_numeric(),
            }
        });
        Self { summary: render::summary(device, &table), columns: columns.collect(), failure }
    }

    /// Puts a title in front of the line that gives the shape.
    #[must_use]
    pub fn titled(self, title: &str) -> Self {
        Self { summary: format!("{}: {}", visible(title), self.summary), ..self }
    }

    /// Returns why the preview has no values, if they could not be read. Both forms say it too.
    pub fn failure(&self) -> Option<&str> {
        self.failure.as_deref()
    }

    /// Returns an HTML fragment with a table, in which all names, types and values are escaped.
    pub fn to_html(&self) -> String {
        render::html(self)
    }
}

impl fmt::Display for Preview {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&render::text(self))
    }
}

impl Query {
    /// Returns the table's [`Preview`], for which it blocks to download the rows that are shown.
    pub fn preview(&self) -> Preview {
        Preview::new(self.device(), self.table())
    }
}

/// Returns at most `limit` positions from both ends, with `None` in place of those between them.
fn both_ends(count: usize, limit: usize) -> Vec<Option<usize>> {
    if count <= limit {
        return (0..count).map(Some).collect();
    }
    let (first, last) = (0..limit.div_ceil(2), count - limit / 2..count);
    first.map(Some).chain([None]).chain(last.map(Some)).collect()
}

/// Returns the batch of each of these ascending rows, and the row's position in that batch.
fn locate(table: &DeviceTable, rows: &[Option<usize>]) -> Vec<Option<(usize, usize)>> {
    let (mut batch, mut first_row) = (0, 0);
    let mut place_of = |row: usize| {
        while row - first_row >= table.batches()[batch].num_rows() {
            first_row += table.batches()[batch].num_rows();
            batch += 1;
        }
        (batch, row - first_row)
    };
    rows.iter().map(|row| row.map(&mut place_of)).collect()
}
