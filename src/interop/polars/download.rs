//! Downloads batches as a Polars frame whose memory is the pool's blocks.

use arrow_array::ArrayRef;
use arrow_schema::{Field, FieldRef, Schema};
use polars::chunked_array::flags::StatisticsFlags;
use polars::prelude::{DataFrame, DataType, IntoColumn, PlSmallStr, Series};
use polars::series::IsSorted;
use polars_arrow::array::new_empty_array;

use super::dtype::{polars_dtype, repeated_name};
use super::from_arrow::FromArrow;
use super::origin::PolarsInfo;
use super::relayout::{check_rows, physical_type};
use super::{ConvertResult, Refusal};
use crate::call::Call;
use crate::column::{DeviceBatch, DeviceColumn, Kept};
use crate::error::Result;
use crate::transfer::{DownloadOptions, Engine, Pending};

/// Everything that is known about a series before its bytes arrive, so that a refusal costs no
/// transfer.
struct SeriesPlan {
    name: PlSmallStr,
    dtype: DataType,
    sorted: IsSorted,
    /// Whether each chunk's values came from Polars with this dtype.
    native: Vec<bool>,
}

impl SeriesPlan {
    fn new(field: &Field, chunks: &[&DeviceColumn]) -> Result<Self> {
        let dtype = || {
            check_rows(chunks.iter().map(|chunk| chunk.len()).fold(0, usize::saturating_add))?;
            let origin = chunks.iter().find_map(|chunk| PolarsInfo::of(chunk, Kept::Type));
            origin.map_or_else(|| polars_dtype(field), |origin| Ok(origin.dtype.clone()))
        };
        let dtype = dtype().map_err(|refusal| refusal.of_column(field.name()))?;
        let native = chunks
            .iter()
            .map(|chunk| {
                PolarsInfo::of(chunk, Kept::Values).is_some_and(|origin| origin.dtype == dtype)
            })
            .collect();
        Ok(Self {
            name: field.name().into(),
            dtype,
            sorted: PolarsInfo::sortedness(chunks),
            native,
        })
    }

    fn series<'a>(&self, arrays: impl Iterator<Item = &'a ArrayRef>) -> Result<Series> {
        let mut converter = FromArrow::default();
        let chunks = arrays.zip(&self.native).filter(|(array, _)| !array.is_empty()).map(
            |(array, &native)| {
                converter.is_native = native;
                converter.chunk(array, &self.dtype)
            },
        );
        let chunks = chunks
            .collect::<ConvertResult<Vec<_>>>()
            .map_err(|refusal| refusal.of_column(&self.name))?;

        let mut series = if chunks.is_empty() {
            self.empty_series()
        } else if self.is_taken_unread() {
            // SAFETY: all are physical arrays of the dtype that keep Polars' rules.
            unsafe {
                Series::from_chunks_and_dtype_unchecked(self.name.clone(), chunks, &self.dtype)
            }
        } else {
            let mut series = self.empty_series();
            // SAFETY: as above, and the length and the null count are made anew.
            *unsafe { series.chunks_mut() } = chunks;
            series.compute_len();
            series
        };
        series.set_sorted_flag(self.sorted);
        Ok(series)
    }

    /// Returns whether Polars makes a series of this dtype without a pass over its chunks. It would scan
    /// times, and rebuild the bitmaps of structs.
    fn is_taken_unread(&self) -> bool {
        use DataType::{Binary, Boolean, Date, Datetime, Duration, Null, String};
        self.dtype.is_primitive_numeric()
            || matches!(
                self.dtype,
                Binary | Boolean | Date | Datetime(..) | Duration(_) | Null | String
            )
    }

    /// Returns an empty series without the flags that Polars sets for no rows, since they may be
    /// false of the real rows.
    fn empty_series(&self) -> Series {
        let chunks = vec![new_empty_array(physical_type(&self.dtype))];
        // SAFETY: the chunk is a physical array of that dtype.
        let mut empty = unsafe {
            Series::from_chunks_and_dtype_unchecked(self.name.clone(), chunks, &self.dtype)
        }
        .into_column();
        empty.set_flags(StatisticsFlags::empty());
        empty.take_materialized_series()
    }
}

pub(super) fn download_series(
    engine: &Engine,
    call: &mut Call,
    column: &DeviceColumn,
    options: &DownloadOptions,
) -> Result<Pending<Series>> {
    let name = column.origin.as_ref().map_or("", |origin| &origin.name);
    let plan = SeriesPlan::new(&Field::new(name, column.data_type().clone(), true), &[column])?;
    Ok(engine
        .download_column(call, column, options)?
        .and_then(move |array| plan.series([&array].into_iter())))
}

pub(super) fn download_frame(
    engine: &Engine,
    call: &mut Call,
    schema: &Schema,
    batches: &[DeviceBatch],
    options: &DownloadOptions,
) -> Result<Pending<DataFrame>> {
    check_names(schema)?;
    let plan = |(index, field): (usize, &FieldRef)| {
        SeriesPlan::new(
            field,
            &batches.iter().map(|batch| &batch.columns()[index]).collect::<Vec<_>>(),
        )
    };
    let plans = schema.fields().iter().enumerate().map(plan).collect::<Result<Vec<_>>>()?;
    let columns = batches.iter().flat_map(DeviceBatch::columns).cloned().collect();
    let fields = schema.fields().clone();
    let name_of = move |index: usize| fields[index % fields.len()].name().clone();
    let rows = batches.iter().map(DeviceBatch::num_rows).sum();
    Ok(engine
        .download(call, columns, name_of, options, None)?
        .and_then(move |arrays| assemble(&plans, &arrays, rows)))
}

fn check_names(schema: &Schema) -> Result<()> {
    if let Some(name) = repeated_name(schema.fields().iter().map(|field| &**field)) {
        return Err(Refusal("Polars refuses two columns of one name".into()).of_column(name));
    }
    Ok(())
}

/// Builds the frame. `arrays` holds the first batch's columns, then the second's, and so on. The plans'
/// names must differ.
fn assemble(plans: &[SeriesPlan], arrays: &[ArrayRef], rows: usize) -> Result<DataFrame> {
    let column = |(index, plan): (usize, &SeriesPlan)| {
        plan.series(arrays.iter().skip(index).step_by(plans.len())).map(Series::into_column)
    };
    let columns = plans.iter().enumerate().map(column).collect::<Result<_>>()?;
    // SAFETY: the names differ, and each column has all its batches' rows.
    Ok(unsafe { DataFrame::new_unchecked(rows, columns) })
}

/// A frame on the batches' own memory, for the benchmarks. There must be at least one.
#[cfg(feature = "raw")]
pub(crate) fn frame_of(batches: &[arrow_array::RecordBatch]) -> Result<DataFrame> {
    check_names(batches[0].schema_ref())?;
    let plan = |field: &FieldRef| {
        Ok(SeriesPlan { native: vec![false; batches.len()], ..SeriesPlan::new(field, &[])? })
    };
    let plans = batches[0].schema_ref().fields().iter().map(plan).collect::<Result<Vec<_>>>()?;
    let arrays: Vec<ArrayRef> = batches.iter().flat_map(|batch| batch.columns()).cloned().collect();
    assemble(&plans, &arrays, batches.iter().map(|batch| batch.num_rows()).sum())
}
