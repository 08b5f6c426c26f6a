//! Converting the values of columns into their places in a tensor's rows.

use arrow_array::{Array, Float64Array};

use super::DeviceTensor;
use super::coefficients::RowCoefficients;
use super::lists::{ChunkPlaces, RowPlaces};
use super::output::from_row;
use super::plan::{TensorPlan, row_width};
use super::row_type::ValueKind;
use crate::column::{DeviceBuffer, DeviceColumn};
use crate::compute::concat::starts;
use crate::compute::kernels::{
    CoefficientCycle, Conversion, Convert, ConvertItems, CopyBytes, FaultWord, Interleave, Numbers,
    Piece, Scaling,
};
use crate::compute::{Job, MatrixOrder};
use crate::error::Result;

/// Up to this many coefficients travel in kernels' arguments, which is quicker than an upload.
const MAX_STORED_COEFFICIENTS: usize = 2048;

/// One of the table's columns, as a part of each of the tensor's rows.
struct RowPart<'a> {
    places: &'a RowPlaces,
    values: ValueKind,
    /// The position of its first value in a row.
    first_place: usize,
    inexact: FaultWord,
    null: FaultWord,
}

/// Scales or shifts along a row, with their copy on the device if a kernel needs one.
struct StoredCoefficients {
    host: RowCoefficients,
    device: DeviceBuffer,
}

impl StoredCoefficients {
    fn at(&self, place: usize) -> f64 {
        let index = place.checked_rem(self.host.values.len());
        index.map_or(0.0, |index| self.host.values[index])
    }

    /// Returns them for the part of a row that starts at this place. Only a matrix has several parts,
    /// and its coefficients do not repeat.
    fn cycle(&self, first_place: usize) -> CoefficientCycle {
        if self.device.is_empty() {
            return CoefficientCycle::default();
        }
        CoefficientCycle {
            values: self.device.address() + 8 * first_place as u64,
            repeats: self.host.repeats as u64,
            period: self.host.values.len() as u64,
        }
    }
}

/// Returns whether a chunk has one value for each row, in the order of the rows.
fn is_flat(chunk: &ChunkPlaces) -> bool {
    chunk.map.starts == 0 && chunk.map.width() == 1
}

/// Returns whether a column's values already lie in memory as the tensor has them.
fn is_copy(plan: &TensorPlan<'_>, places: &RowPlaces) -> bool {
    let is_dense = |chunk: &ChunkPlaces| chunk.map.starts == 0 && chunk.column.nulls().is_none();
    plan.sources[0].values.numbers() == plan.tensor_type.numbers()
        && places.width() > 0
        && places.chunks.iter().all(is_dense)
}

impl Job<'_> {
    /// Makes the tensor of the plan's sources, whose places must be at their innermost values, with the
    /// same rows in each chunk.
    pub(super) fn dense_tensor(
        &mut self,
        plan: &TensorPlan<'_>,
        sources: &[RowPlaces],
        rows: usize,
        order: MatrixOrder,
    ) -> Result<DeviceTensor> {
        let shapes: Vec<_> = sources.iter().map(|places| places.shape.clone()).collect();
        let mut shape = plan.row_shape(&shapes);
        let width = row_width(&shape, "")?;
        // Without rows, lists have no length that the coefficients could suit.
        let coefficients = if rows == 0 { None } else { plan.coefficients(&shapes)? };
        let is_in_row_order = order == MatrixOrder::RowMajor || width == 1;
        let values = match sources {
            [only] if coefficients.is_none() && is_in_row_order && is_copy(plan, only) => {
                self.copy_values(only)?
            }
            _ => self.convert_values(plan, sources, coefficients, [rows, width], order)?,
        };
        shape.insert(0, rows);
        Ok(self.finish_tensor(values, plan.tensor_type, shape, order))
    }

    fn copy_values(&mut self, places: &RowPlaces) -> Result<DeviceBuffer> {
        let windows: Vec<_> = places.chunks.iter().map(|chunk| chunk.column.window(0)).collect();
        if let [only] = windows[..] {
            // SAFETY: the job holds each chunk's column.
            return unsafe { self.copy_by_driver(only) };
        }
        let lens = windows.iter().map(|window| window.len);
        let to = self.allocate(lens.clone().fold(0, usize::saturating_add))?;
        let pieces = windows.iter().zip(starts(lens));
        let pieces: Vec<_> = pieces
            .map(|(from, start)| Piece::new(from.address, to.address() + start as u64, from.len))
            .collect();
        // SAFETY: the job holds each chunk's column, and each has its place.
        unsafe { self.launch_all(CopyBytes::each(&pieces))? };
        Ok(to)
    }

    fn convert_values(
        &mut self,
        plan: &TensorPlan<'_>,
        sources: &[RowPlaces],
        coefficients: Option<[RowCoefficients; 2]>,
        [rows, width]: [usize; 2],
        order: MatrixOrder,
    ) -> Result<DeviceBuffer> {
        let to_type = plan.tensor_type.numbers();
        let values = self.allocate(rows.saturating_mul(width).saturating_mul(to_type.width()))?;
        if values.is_empty() {
            return Ok(values);
        }
        let are_all_flat = sources.iter().all(|places| places.chunks.iter().all(is_flat));
        let coefficients = match coefficients {
            Some([scales, shifts]) => Some([
                self.store_coefficients(scales, are_all_flat)?,
                self.store_coefficients(shifts, are_all_flat)?,
            ]),
            None => None,
        };
        let parts = self.row_parts(plan, sources)?;
        let (row_stride, place_stride) = match order {
            MatrixOrder::RowMajor => (width, 1),
            MatrixOrder::ColumnMajor => (1, rows),
        };
        let if_null = plan.if_null.unwrap_or(0);

        for (index, &ChunkPlaces { first_row, rows: len, .. }) in
            sources[0].chunks.iter().enumerate()
        {
            let len = len as u64;
            let address_of = |part: &RowPart<'_>| {
                let position = first_row * row_stride + part.first_place * place_stride;
                values.address() + (position * to_type.width()) as u64
            };
            let conversion = |part: &RowPart<'_>| Conversion {
                from: Numbers::stored_as(&part.places.chunks[index].column, part.values.numbers()),
                scaling: coefficients.as_ref().map_or_else(Scaling::default, |both| {
                    let [scale, shift] = both.each_ref().map(|it| it.at(part.first_place));
                    Scaling { is_set: 1, scale, shift }
                }),
                inexact: from_row(part.inexact, first_row),
                null: from_row(part.null, first_row),
            };
            let is_flat = |part: &RowPart<'_>| is_flat(&part.places.chunks[index]);
            for run in parts.chunk_by(|one, other| is_flat(one) && is_flat(other)) {
                let first = &run[0];
                // SAFETY: the maps name only rows of held columns, each value has its place in the
                // tensor, and each place has its coefficients.
                unsafe {
                    if !is_flat(first) {
                        let [scales, shifts] =
                            coefficients.as_ref().map_or_else(Default::default, |both| {
                                both.each_ref().map(|it| it.cycle(first.first_place))
                            });
                        self.launch(ConvertItems {
                            items: conversion(first),
                            map: first.places.chunks[index].map,
                            scales,
                            shifts,
                            rows: len,
                            to: address_of(first),
                            row_stride: row_stride as u64,
                            place_stride: place_stride as u64,
                            to_type,
                            if_null,
                            padding: plan.padding,
                        })?;
                    } else if row_stride == 1 {
                        self.launch_all(run.iter().map(|part| Convert {
                            column: conversion(part),
                            len,
                            to: address_of(part),
                            to_type,
                            if_null,
                        }))?;
                    } else {
                        let columns: Vec<_> = run.iter().map(conversion).collect();
                        let to = address_of(first);
                        self.launch_all(Interleave::each(
                            &columns,
                            len,
                            to,
                            width as u64,
                            to_type,
                            if_null,
                        ))?;
                    }
                }
            }
        }
        Ok(values)
    }

    /// Gives each source its place in a row, and its checks.
    fn row_parts<'a>(
        &mut self,
        plan: &TensorPlan<'_>,
        sources: &'a [RowPlaces],
    ) -> Result<Vec<RowPart<'a>>> {
        let mut parts = Vec::with_capacity(sources.len());
        let mut first_place = 0;
        for (source, places) in plan.sources.iter().zip(sources) {
            let (values, name) = (source.values, &source.name);
            let null = self.check_no_nulls(plan, places.may_have_nulls(), name)?;
            let inexact = match values {
                // Hardly any decimal fraction is a float, so asking for floats is asking to round.
                ValueKind::Decimals => FaultWord::default(),
                _ => self.check_values_kept(plan, values.numbers(), name)?,
            };
            parts.push(RowPart { places, values, first_place, inexact, null });
            first_place += places.width();
        }
        Ok(parts)
    }

    /// Copies coefficients to the device, unless each conversion needs only one of them.
    fn store_coefficients(
        &mut self,
        host: RowCoefficients,
        are_all_flat: bool,
    ) -> Result<StoredCoefficients> {
        let device = match host.values.len() {
            len if len == 1 || are_all_flat => DeviceBuffer::EMPTY,
            ..=MAX_STORED_COEFFICIENTS => {
                self.store(&host.values.iter().map(|value| value.to_bits()).collect::<Vec<_>>())?
            }
            _ => self.upload_input(&Float64Array::from(host.values.clone()))?.values_slice(),
        };
        Ok(StoredCoefficients { host, device })
    }

    /// Blocks to upload an array, which the job then holds.
    pub(super) fn upload_input(&mut self, array: &dyn Array) -> Result<DeviceColumn> {
        let engine = self.engine;
        let column = engine.wait(engine.upload_column(self.call, [array], None)?)?;
        self.read(&column.buffers()[0])?;
        Ok(column)
    }
}
