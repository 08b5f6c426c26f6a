//! Converts a Polars chunk to an Arrow array on the same memory.

use std::collections::HashMap;
use std::sync::Arc;

use arrow_array::types::{
    ArrowDictionaryKeyType, BinaryViewType, ByteViewType, StringViewType, UInt8Type, UInt16Type,
    UInt32Type,
};
use arrow_array::{
    ArrayRef, BooleanArray, DictionaryArray, FixedSizeBinaryArray, FixedSizeListArray,
    GenericByteViewArray, LargeBinaryArray, LargeListArray, NullArray, PrimitiveArray, StructArray,
    downcast_primitive,
};
use arrow_buffer::{ArrowNativeType, Buffer, OffsetBuffer, ScalarBuffer};

use arrow_schema::DataType as Arrow;
use polars::polars_utils;
use polars::prelude::{CategoricalMapping, DataType};
use polars_arrow::array::{self as pl, Array, BinaryViewArrayGeneric, ViewType};
use polars_arrow::datatypes::PhysicalType;
use polars_arrow::offset::OffsetsBuffer;
use polars_arrow::types::NativeType;
use polars_arrow::with_match_primitive_type_full;
use polars_buffer::Buffer as PolarsBuffer;

use super::memory::{to_arrow_bits, to_arrow_buffer, to_arrow_nulls, to_arrow_payload};
use super::{ConvertResult, refuse};

type PolarsPayload = PolarsBuffer<PolarsBuffer<u8>>;
type ArrowPayload = Arc<[Buffer]>;

/// Converts the chunks of one upload. What they share in Polars they also share in Arrow, where the
/// upload then recognises it. Each entry keeps its original, so that no address is reused.
#[derive(Default)]
pub(super) struct ToArrow {
    payloads: HashMap<(usize, usize), (PolarsPayload, ArrowPayload)>,
    categories: HashMap<usize, (Arc<CategoricalMapping>, ArrayRef)>,
}

impl ToArrow {
    /// `chunk` must be a physical array of `dtype`, and `target` that dtype's Arrow type.
    pub(super) fn array(
        &mut self,
        chunk: &dyn Array,
        dtype: &DataType,
        target: &Arrow,
    ) -> ConvertResult<ArrayRef> {
        if dtype.is_extension() {
            return self.array(chunk, &dtype.to_storage(), target);
        }
        let len = chunk.len();
        let nulls = || to_arrow_nulls(chunk.validity());
        Ok(match (dtype, target) {
            (_, Arrow::Null) => Arc::new(NullArray::new(len)),
            (_, Arrow::Boolean) => Arc::new(BooleanArray::new(
                to_arrow_bits(downcast::<pl::BooleanArray>(chunk)?.values()),
                nulls(),
            )),
            (_, Arrow::Utf8View) => self.views::<str, StringViewType>(downcast(chunk)?),
            (_, Arrow::BinaryView) => self.views::<[u8], BinaryViewType>(downcast(chunk)?),
            (_, Arrow::LargeBinary) => {
                let bytes = downcast::<pl::BinaryArray<i64>>(chunk)?;
                Arc::new(LargeBinaryArray::try_new(
                    offsets(bytes.offsets()),
                    to_arrow_buffer(bytes.values()),
                    nulls(),
                )?)
            }
            (DataType::List(item), Arrow::LargeList(field)) => {
                let list = downcast::<pl::ListArray<i64>>(chunk)?;
                let items = self.array(&**list.values(), item, field.data_type())?;
                Arc::new(LargeListArray::try_new(
                    field.clone(),
                    offsets(list.offsets()),
                    items,
                    nulls(),
                )?)
            }
            (DataType::Array(item, _), Arrow::FixedSizeList(field, size)) => {
                let items = self.array(
                    &**downcast::<pl::FixedSizeListArray>(chunk)?.values(),
                    item,
                    field.data_type(),
                )?;
                Arc::new(FixedSizeListArray::try_new_with_length(
                    field.clone(),
                    *size,
                    items,
                    nulls(),
                    len,
                )?)
            }
            (DataType::Struct(members), Arrow::Struct(fields)) => {
                let children =
                    downcast::<pl::StructArray>(chunk)?.values().iter().zip(members).zip(fields);
                let children = children.map(|((child, member), field)| {
                    self.array(&**child, member.dtype(), field.data_type())
                });
                Arc::new(StructArray::try_new_with_length(
                    fields.clone(),
                    children.collect::<ConvertResult<_>>()?,
                    nulls(),
                    len,
                )?)
            }
            (_, Arrow::Dictionary(keys, _)) => {
                let categories = self.categories(dtype.cat_mapping()?)?;
                match **keys {
                    Arrow::UInt8 => dictionary::<UInt8Type>(chunk, categories)?,
                    Arrow::UInt16 => dictionary::<UInt16Type>(chunk, categories)?,
                    _ => dictionary::<UInt32Type>(chunk, categories)?,
                }
            }
            _ => fixed(chunk, target)?,
        })
    }

    fn views<P: ViewType + ?Sized, A: ByteViewType>(
        &mut self,
        chunk: &BinaryViewArrayGeneric<P>,
    ) -> ArrayRef {
        let payload = chunk.data_buffers();
        let (_, payload) = self
            .payloads
            .entry((payload.as_ptr().addr(), payload.len()))
            .or_insert_with(|| (payload.clone(), to_arrow_payload(payload)));
        let views = aligned(to_arrow_buffer(chunk.views()));
        let nulls = to_arrow_nulls(chunk.validity());
        // SAFETY: both libraries have the format's views, and each caller pairs text with text.
        Arc::new(unsafe { GenericByteViewArray::<A>::new_unchecked(views, payload.clone(), nulls) })
    }

    /// Returns all the categories of a mapping, each at the index of its key. A mapping only grows,
    /// so they cover every chunk that exists.
    fn categories(&mut self, mapping: &Arc<CategoricalMapping>) -> ConvertResult<ArrayRef> {
        let address = Arc::as_ptr(mapping).addr();
        if let Some((_, categories)) = self.categories.get(&address) {
            return Ok(categories.clone());
        }
        let categories = self.views::<str, StringViewType>(downcast(&*mapping.to_arrow(true))?);
        self.categories.insert(address, (mapping.clone(), categories.clone()));
        Ok(categories)
    }
}

fn downcast<A: Array>(chunk: &dyn Array) -> ConvertResult<&A> {
    match chunk.as_any().downcast_ref() {
        Some(typed) => Ok(typed),
        None => refuse!("a chunk of {:?} does not match its dtype", chunk.dtype()),
    }
}

/// Copies a buffer that is not aligned for `T`. Polars aligns views to 4 bytes and arrow-rs to 16.
/// Allocators give 16, but a mapped file may not.
fn aligned<T: ArrowNativeType>(buffer: Buffer) -> ScalarBuffer<T> {
    if buffer.as_ptr().cast::<T>().is_aligned() { buffer } else { Buffer::from(buffer.as_slice()) }
        .into()
}

fn offsets(offsets: &OffsetsBuffer<i64>) -> OffsetBuffer<i64> {
    // SAFETY: Polars' offsets are never empty, negative or decreasing either.
    unsafe { OffsetBuffer::new_unchecked(to_arrow_buffer(offsets.buffer()).into()) }
}

fn dictionary<K>(chunk: &dyn Array, categories: ArrayRef) -> ConvertResult<ArrayRef>
where
    K: ArrowDictionaryKeyType<Native: NativeType>,
{
    let keys = to_arrow_buffer(downcast::<pl::PrimitiveArray<K::Native>>(chunk)?.values());
    let keys = PrimitiveArray::<K>::new(keys.into(), to_arrow_nulls(chunk.validity()));
    // SAFETY: a categorical's valid keys are all in its mapping.
    Ok(Arc::new(unsafe { DictionaryArray::new_unchecked(keys, categories) }))
}

fn fixed(chunk: &dyn Array, target: &Arrow) -> ConvertResult<ArrayRef> {
    let PhysicalType::Primitive(native) = chunk.dtype().to_physical_type() else {
        refuse!("a chunk of {:?} does not match its dtype", chunk.dtype())
    };
    let values = with_match_primitive_type_full!(native, |$T| {
        to_arrow_buffer(downcast::<pl::PrimitiveArray<$T>>(chunk)?.values())
    });
    let nulls = to_arrow_nulls(chunk.validity());
    macro_rules! primitive {
        ($type:ty) => {
            Arc::new(
                PrimitiveArray::<$type>::try_new(values.into(), nulls)?
                    .with_data_type(target.clone()),
            )
        };
    }
    let array: ArrayRef = downcast_primitive! {
        target => (primitive),
        _ => Arc::new(FixedSizeBinaryArray::try_new(16, values, nulls)?),
    };
    if array.len() != chunk.len() {
        refuse!("a chunk of {:?} does not match its dtype", chunk.dtype());
    }
    Ok(array)
}
