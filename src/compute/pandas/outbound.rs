//! Making pandas' arrays of Arrow columns, so that a download is already what a frame holds.

use std::sync::Arc;

use arrow_schema::{DataType, Field, Schema};
use smallvec::smallvec;

use super::null_values;
use crate::column::{DeviceBatch, DeviceColumn, Layout, Node};
use crate::compute::kernels::{Bits, MarkNulls, MissingValues, NullMarking};
use crate::compute::text::{first_bit, validity_bytes};
use crate::compute::{Compute, Job};
use crate::error::{Error, Result};

/// An array that pandas needs of a column.
#[derive(Clone, Debug, PartialEq)]
pub enum PandasForm {
    /// The column as it is.
    Arrow,
    /// Floats or times with NaN or NaT in place of nulls, or Booleans as bytes.
    Numpy,
    /// A byte for each row, which is one at each null.
    Mask,
    /// Such a mask of floats, which is one at each NaN too.
    MaskWithNan,
    /// A dictionary's keys as this type of signed integers, with -1 in place of nulls.
    Codes(DataType),
    /// Strings with offsets of 64 bits.
    LargeText,
}

impl Compute {
    /// Queues the making of these forms of the columns at these positions.
    pub(crate) fn for_pandas(
        &self,
        batch: &DeviceBatch,
        forms: &[(usize, PandasForm)],
    ) -> Result<DeviceBatch> {
        let sources = batch.project(&forms.iter().map(|form| form.0).collect::<Vec<_>>())?;
        let columns = self.for_conversion().run(sources.columns(), |job| {
            let mut work = Vec::new();
            let mut columns = Vec::with_capacity(forms.len());
            for (column, (_, form)) in sources.columns().iter().zip(forms) {
                columns.push(job.in_form(column, form, &mut work)?);
            }
            // SAFETY: each reads an input's rows, and writes a buffer that was allocated for as many.
            unsafe { job.launch_all(MarkNulls::each(&work))? };
            Ok(columns)
        })?;
        let fields =
            sources.schema().fields().iter().zip(&columns).map(|(field, column)| {
                Field::clone(field).with_data_type(column.data_type().clone())
            });
        DeviceBatch::try_new(Arc::new(Schema::new(fields.collect::<Vec<_>>())), columns)
    }
}

impl Job<'_> {
    /// Allocates a form of an input, and adds its making to the work, which the caller must launch.
    fn in_form(
        &mut self,
        column: &DeviceColumn,
        form: &PandasForm,
        work: &mut Vec<NullMarking>,
    ) -> Result<DeviceColumn> {
        let data_type = column.data_type();
        let rows = NullMarking {
            len: column.len() as u64,
            validity: Bits::validity(column),
            ..NullMarking::default()
        };
        let mask = NullMarking { marker: 1, ..rows };
        let values = |width: usize| NullMarking {
            from: column.window(0).address,
            from_width: width as u64,
            kept_bits: u64::MAX,
            ..rows
        };
        let (to_type, marking) = match (form, column.layout(), null_values(data_type)) {
            (PandasForm::Arrow, ..) => return Ok(column.clone()),
            (PandasForm::Numpy, Layout::Bits, _) => {
                let from = Bits::values(column).0;
                (&DataType::UInt8, NullMarking { from, validity: Bits::ALL, kept_bits: 1, ..rows })
            }
            (PandasForm::Numpy, Layout::Fixed(width), Some((marker, _))) => {
                (data_type, NullMarking { marker, ..values(width) })
            }
            (PandasForm::Mask, Layout::Bits | Layout::Fixed(_), _) => (&DataType::UInt8, mask),
            (PandasForm::MaskWithNan, Layout::Fixed(width), Some((_, missing))) => (
                &DataType::UInt8,
                NullMarking { marker: 1, kept_bits: 0, missing, ..values(width) },
            ),
            // Only a download checks an untrusted column, and it would not see these keys.
            (PandasForm::Codes(codes), Layout::Dictionary { keys, .. }, _)
                if column.is_trusted() && codes.is_signed_integer() =>
            {
                let width = keys.primitive_width().unwrap_or(0);
                (codes, NullMarking { marker: u64::MAX, ..values(width) })
            }
            (PandasForm::LargeText, ..) if data_type == &DataType::Utf8 && column.is_trusted() => {
                return self.with_large_offsets(column, work);
            }
            _ => return Err(Error::wrong_type("", data_type, "a type that has this form")),
        };
        let width = to_type.primitive_width().unwrap_or(0);
        let to = self.allocate(column.len() * width)?;
        work.push(NullMarking { to: to.address(), to_width: width as u64, ..marking });
        // SAFETY: the buffer has a number for each row.
        Ok(unsafe { self.column(to_type, column.len(), None, (smallvec![to], vec![]), true) })
    }

    fn with_large_offsets(
        &mut self,
        text: &DeviceColumn,
        work: &mut Vec<NullMarking>,
    ) -> Result<DeviceColumn> {
        // The column keeps its validity, so its offsets start as many rows early as its first bit.
        let offset = first_bit(text);
        let len = 8 * (offset + text.len() + 1);
        let offsets = if offset > 0 { self.zeroed(len)? } else { self.allocate(len)? };
        work.push(NullMarking {
            from: text.window(0).address,
            from_width: 4,
            len: text.len() as u64 + 1,
            validity: Bits::ALL,
            missing: MissingValues::NONE,
            marker: 0,
            kept_bits: u64::MAX,
            to: offsets.address() + 8 * offset as u64,
            to_width: 8,
        });
        let node = Node {
            offset,
            null_count: text.bitmap_null_count(),
            validity: validity_bytes(text),
            buffers: smallvec![offsets, text.buffers()[1].clone()],
            ..Node::bare(DataType::LargeUtf8, text.len())
        };
        // SAFETY: it has the offsets, the bytes and the nulls of a trusted column.
        Ok(unsafe { DeviceColumn::new(node, self.engine.id, true) }.sliced_like(text))
    }
}
