//! Converts a downloaded Arrow array to a Polars chunk, on the same memory wherever Polars has that
//! layout.

use std::collections::HashMap;

use arrow_array::cast::AsArray;
use arrow_array::types::{ByteViewType, Int16Type, Int32Type, Int64Type, RunEndIndexType};
use arrow_array::{
    Array, ArrayRef, GenericByteViewArray, GenericListViewArray, OffsetSizeTrait,
    downcast_primitive_array,
};
use arrow_buffer::{ArrowNativeType, OffsetBuffer};
use arrow_data::ArrayData;
use arrow_schema::DataType as Arrow;
use polars::polars_utils;
use polars::prelude::DataType;
use polars_arrow::array::{self as pl, ArrayRef as PolarsArray, BinaryViewArrayGeneric, ViewType};
use polars_arrow::bitmap::Bitmap;
use polars_arrow::datatypes::{ArrowDataType, Field, PhysicalType};
use polars_arrow::offset::{Offsets, OffsetsBuffer};
use polars_arrow::with_match_primitive_type_full;

use super::memory::{to_polars_bits, to_polars_buffer, to_polars_validity};
use super::relayout::{
    DictionaryValues, category_keys, check_rows, gather, physical_type, rescaled, views_of_bytes,
    with_null_fields,
};
use super::{ConvertResult, refuse};

/// Converts the chunks of one column.
#[derive(Default)]
pub(super) struct FromArrow {
    /// Whether the current chunk came from Polars with exactly this dtype, and so follows Polars'
    /// rules: keys are the mapping's own, times lie within a day, and a null struct's fields are
    /// null.
    pub(super) is_native: bool,
    /// The latest dictionary at each position in the dtype, and its conversion. Batches often share
    /// dictionaries.
    dictionaries: HashMap<*const DataType, (ArrayData, DictionaryValues)>,
}

impl FromArrow {
    /// `dtype` must be the array's own in Polars, or what `polars_dtype` gives for it.
    pub(super) fn chunk(
        &mut self,
        array: &dyn Array,
        dtype: &DataType,
    ) -> ConvertResult<PolarsArray> {
        if dtype.is_extension() {
            // The storage dtype is a temporary, so its address identifies nothing.
            return Self { is_native: self.is_native, ..Self::default() }
                .chunk(array, &dtype.to_storage());
        }
        let len = array.len();
        let validity = to_polars_validity(array.nulls());
        Ok(match (array.data_type(), dtype) {
            (Arrow::Dictionary(..), _) => self.dictionary(array, dtype)?,
            (Arrow::RunEndEncoded(ends, _), _) => match ends.data_type() {
                Arrow::Int16 => self.runs::<Int16Type>(array, dtype)?,
                Arrow::Int32 => self.runs::<Int32Type>(array, dtype)?,
                _ => self.runs::<Int64Type>(array, dtype)?,
            },
            (Arrow::Null, _) => pl::NullArray::new(ArrowDataType::Null, len).boxed(),
            (Arrow::Boolean, _) => pl::BooleanArray::new(
                ArrowDataType::Boolean,
                to_polars_bits(array.as_boolean().values()),
                validity,
            )
            .boxed(),
            (Arrow::Utf8View, _) => views::<_, str>(array.as_string_view(), validity),
            (Arrow::BinaryView, _) => views::<_, [u8]>(array.as_binary_view(), validity),
            (Arrow::LargeBinary, DataType::BinaryOffset) => {
                let bytes = array.as_binary::<i64>();
                let offsets = large_offsets(bytes.offsets());
                let values = to_polars_buffer(bytes.values());
                pl::BinaryArray::try_new(ArrowDataType::LargeBinary, offsets, values, validity)?
                    .boxed()
            }
            (_, DataType::String | DataType::Binary) => views_of_bytes(array, validity)?,
            (Arrow::List(_), DataType::List(item)) => {
                let lists = array.as_list::<i32>();
                list(large_offsets(lists.offsets()), self.chunk(lists.values(), item)?, validity)?
            }
            (Arrow::LargeList(_), DataType::List(item)) => {
                let lists = array.as_list::<i64>();
                list(large_offsets(lists.offsets()), self.chunk(lists.values(), item)?, validity)?
            }
            (Arrow::Map(..), DataType::List(entry)) => {
                let maps = array.as_map();
                list(large_offsets(maps.offsets()), self.chunk(maps.entries(), entry)?, validity)?
            }
            (Arrow::ListView(_), DataType::List(item)) => {
                self.list_view(array.as_list_view::<i32>(), item)?
            }
            (Arrow::LargeListView(_), DataType::List(item)) => {
                self.list_view(array.as_list_view::<i64>(), item)?
            }
            (Arrow::FixedSizeList(..), DataType::Array(item, size)) => {
                let items = self.chunk(array.as_fixed_size_list().values(), item)?;
                let array_type =
                    pl::FixedSizeListArray::default_datatype(items.dtype().clone(), *size);
                pl::FixedSizeListArray::try_new(array_type, len, items, validity)?.boxed()
            }
            (Arrow::Struct(_), DataType::Struct(_)) => self.struct_chunk(array, dtype, validity)?,
            (_, DataType::Time) if self.is_native => fixed(array, dtype, validity)?,
            _ => match rescaled(array, &validity)? {
                Some(chunk) => chunk,
                None => fixed(array, dtype, validity)?,
            },
        })
    }

    fn struct_chunk(
        &mut self,
        array: &dyn Array,
        dtype: &DataType,
        validity: Option<Bitmap>,
    ) -> ConvertResult<PolarsArray> {
        let DataType::Struct(members) = dtype else { refuse!("it is no {dtype}") };
        let mut fields = Vec::new();
        let mut children = Vec::new();
        for (child, member) in array.as_struct().columns().iter().zip(members) {
            let child = self.chunk(child, member.dtype())?;
            fields.push(Field::new(member.name().clone(), child.dtype().clone(), true));
            children.push(child);
        }
        let chunk = pl::StructArray::try_new(
            ArrowDataType::Struct(fields),
            array.len(),
            children,
            validity,
        )?;
        Ok(if self.is_native { chunk.boxed() } else { with_null_fields(chunk) })
    }

    fn dictionary(&mut self, array: &dyn Array, dtype: &DataType) -> ConvertResult<PolarsArray> {
        let dictionary = array.as_any_dictionary();
        let keys = dictionary.keys();
        let values = dictionary.values();
        if self.is_native {
            return fixed(keys, dtype, to_polars_validity(keys.nulls()));
        }
        let DictionaryValues { chunk: values, own_key_width } =
            self.dictionary_values(values, dtype)?;
        if own_key_width == keys.data_type().primitive_width() {
            return fixed(keys, dtype, to_polars_validity(keys.nulls()));
        }
        let positions =
            if values.is_empty() { vec![0; keys.len()] } else { dictionary.normalized_keys() };
        let rows =
            positions.into_iter().enumerate().map(|(row, key)| keys.is_valid(row).then_some(key));
        gather(values, dtype, rows)
    }

    fn dictionary_values(
        &mut self,
        values: &ArrayRef,
        dtype: &DataType,
    ) -> ConvertResult<DictionaryValues> {
        let data = values.to_data();
        if let Some((_, converted)) =
            self.dictionaries.get(&std::ptr::from_ref(dtype)).filter(|(seen, _)| seen.ptr_eq(&data))
        {
            return Ok(converted.clone());
        }
        let converted = if values.data_type().is_string() {
            category_keys(&*self.chunk(values, &DataType::String)?, dtype)?
        } else {
            DictionaryValues { chunk: self.chunk(values, dtype)?, own_key_width: None }
        };
        self.dictionaries.insert(dtype, (data, converted.clone()));
        Ok(converted)
    }

    fn runs<R: RunEndIndexType>(
        &mut self,
        array: &dyn Array,
        dtype: &DataType,
    ) -> ConvertResult<PolarsArray> {
        let runs = array.as_run::<R>();
        let ends = runs.run_ends();
        let mut run = 0;
        let rows = (ends.offset()..ends.offset() + ends.len()).map(|row| {
            while ends.values()[run].as_usize() <= row {
                run += 1;
            }
            Some(run)
        });
        gather(self.chunk(runs.values(), dtype)?, dtype, rows)
    }

    fn list_view<O: OffsetSizeTrait>(
        &mut self,
        lists: &GenericListViewArray<O>,
        item: &DataType,
    ) -> ConvertResult<PolarsArray> {
        let range = |row: usize| {
            let start = lists.offsets()[row].as_usize();
            start..start + if lists.is_valid(row) { lists.sizes()[row].as_usize() } else { 0 }
        };
        let offsets =
            Offsets::<i64>::try_from_lengths((0..lists.len()).map(|row| range(row).len()))?;
        check_rows(offsets.last().as_usize())?;
        let items = gather(
            self.chunk(lists.values(), item)?,
            item,
            (0..lists.len()).flat_map(range).map(Some),
        )?;
        list(offsets.into(), items, to_polars_validity(lists.nulls()))
    }
}

/// Shares values of a fixed width without converting them.
fn fixed(
    array: &dyn Array,
    dtype: &DataType,
    validity: Option<Bitmap>,
) -> ConvertResult<PolarsArray> {
    let physical = physical_type(dtype);
    let values = downcast_primitive_array! {
        array => Some(array.values().inner()),
        _ => array.as_fixed_size_binary_opt().map(|bytes| bytes.values()),
    };
    let (PhysicalType::Primitive(native), Some(values)) = (physical.to_physical_type(), values)
    else {
        refuse!("it is no {dtype}")
    };
    with_match_primitive_type_full!(native, |$T| {
        let values = to_polars_buffer::<$T>(values).sliced(..array.len());
        Ok(pl::PrimitiveArray::try_new(physical, values, validity)?.boxed())
    })
}

fn views<A: ByteViewType, P: ViewType + ?Sized>(
    array: &GenericByteViewArray<A>,
    validity: Option<Bitmap>,
) -> PolarsArray {
    let payload: Vec<_> = array.data_buffers().iter().map(to_polars_buffer::<u8>).collect();
    let payload_len = payload.iter().map(|buffer| buffer.len()).sum();
    let views = to_polars_buffer(array.views().inner());
    // SAFETY: both libraries have the format's views, and each caller pairs text with text.
    // The sum of the lengths is left for Polars to find if it ever needs it.
    unsafe {
        BinaryViewArrayGeneric::<P>::new_unchecked(
            P::DATA_TYPE,
            views,
            payload.into(),
            validity,
            None,
            payload_len,
        )
    }
    .boxed()
}

fn large_offsets<O: OffsetSizeTrait>(offsets: &OffsetBuffer<O>) -> OffsetsBuffer<i64> {
    let large = if O::IS_LARGE {
        to_polars_buffer(offsets.inner().inner())
    } else {
        offsets.iter().map(|offset| offset.as_usize() as i64).collect()
    };
    // SAFETY: Arrow's offsets are never empty, negative or decreasing either.
    unsafe { OffsetsBuffer::new_unchecked(large) }
}

fn list(
    offsets: OffsetsBuffer<i64>,
    items: PolarsArray,
    validity: Option<Bitmap>,
) -> ConvertResult<PolarsArray> {
    let list_type = pl::ListArray::<i64>::default_datatype(items.dtype().clone());
    Ok(pl::ListArray::try_new(list_type, offsets, items, validity)?.boxed())
}
