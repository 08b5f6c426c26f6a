//! Compares what a loan shows of each layout with the array on the host.

use arrow_array::{ArrowPrimitiveType, downcast_primitive};
use arrow_buffer::bit_util::get_bit;
use arrow_buffer::{ArrowNativeType, ToByteSlice};
use arrow_data::ArrayData;
use arrow_schema::{DataType, UnionMode};
use pinframe::{Device, DeviceColumn, Error};

use crate::lender::{Lender, Readable};
use crate::support::oracle::{index, index_width};

/// A column as a loan shows it.
pub(crate) struct Seen<'a> {
    pub(crate) device: &'a Device,
    pub(crate) lender: &'a Lender,
    pub(crate) column: DeviceColumn,
}

impl Seen<'_> {
    fn bytes<T: ArrowNativeType>(&self) -> Vec<u8> {
        let Self { device, lender, column } = self;
        let values = lend!(device, lender, |loan| loan.values::<T>(column).unwrap().read(lender));
        values.to_byte_slice().to_vec()
    }

    fn primitive_bytes(&self, data_type: &DataType) -> Vec<u8> {
        macro_rules! bytes {
            ($type:ty, $seen:ident) => {
                $seen.bytes::<<$type as ArrowPrimitiveType>::Native>()
            };
        }
        downcast_primitive! {
            data_type => (bytes, self),
            _ => unreachable!(),
        }
    }

    pub(crate) fn assert_validity(&self, expected: &ArrayData) {
        let Self { device, lender, column } = self;
        let seen = lend!(device, lender, |loan| loan.validity(column).unwrap().read(lender));
        let rows = expected.len();
        let nulls = arrow_array::make_array(expected.clone()).logical_nulls();
        let valid: Vec<_> =
            (0..rows).map(|row| nulls.as_ref().is_none_or(|it| it.is_valid(row))).collect();
        if column.validity().is_none() && column.null_count() == Some(0) {
            assert_eq!((seen.len(), valid.contains(&false)), (0, false));
        } else {
            assert_eq!((seen.len(), bits(&seen, 0, rows)), (rows.div_ceil(8), valid));
        }
    }

    pub(crate) fn assert_offsets(&self, expected: &ArrayData) {
        use DataType::*;
        let Self { device, lender, column } = self;
        let (buffer, count) = match expected.data_type() {
            Binary | LargeBinary | Utf8 | LargeUtf8 => (0, expected.len() + 1),
            List(_) | LargeList(_) | Map(..) => (0, expected.len() + 1),
            ListView(_) | LargeListView(_) => (0, expected.len()),
            Union(_, UnionMode::Dense) => (1, expected.len()),
            _ => {
                return lend!(device, lender, |loan| assert_wrong_type(
                    loan.offsets::<i32>(column)
                ));
            }
        };
        let seen = lend!(device, lender, |loan| match index_width(expected.data_type()) {
            4 => {
                let narrow = loan.offsets::<i32>(column).unwrap().read(lender);
                narrow.into_iter().map(i64::from).collect()
            }
            _ => loan.offsets::<i64>(column).unwrap().read(lender),
        });
        let offsets: Vec<_> = (0..count).map(|row| index(expected, buffer, row) as i64).collect();
        assert_eq!(seen, offsets);
    }

    pub(crate) fn assert_values(&self, expected: &ArrayData) {
        use DataType::*;
        let rows = expected.len();
        let slots = |data: &ArrayData, width: usize| {
            data.buffers()[0][data.offset() * width..][..data.len() * width].to_vec()
        };
        match expected.data_type() {
            Boolean => {
                let seen = self.bytes::<u8>();
                assert_eq!(seen.len(), rows.div_ceil(8));
                assert_eq!(
                    bits(&seen, 0, rows),
                    bits(&expected.buffers()[0], expected.offset(), rows)
                );
            }
            Binary | LargeBinary | Utf8 | LargeUtf8 => {
                assert_eq!(self.bytes::<u8>(), expected.buffers()[1].as_slice());
            }
            BinaryView | Utf8View => assert_eq!(self.bytes::<u128>(), slots(expected, 16)),
            FixedSizeBinary(size) => {
                assert_eq!(self.bytes::<u8>(), slots(expected, *size as usize))
            }
            FixedSizeList(..) => {
                assert_eq!(self.bytes::<i32>(), slots(&expected.child_data()[0], 4))
            }
            Union(..) => assert_eq!(self.bytes::<i8>(), slots(expected, 1)),
            Dictionary(key, _) => {
                assert_eq!(self.primitive_bytes(key), slots(expected, index_width(key)));
            }
            other if other.is_primitive() => {
                assert_eq!(self.primitive_bytes(other), slots(expected, index_width(other)));
            }
            _ => lend!(self.device, self.lender, |loan| {
                assert_wrong_type(loan.values::<i32>(&self.column));
            }),
        }
    }
}

#[track_caller]
pub(crate) fn assert_wrong_type<T>(result: pinframe::Result<T>) {
    let error = result.err();
    assert!(matches!(error, Some(Error::WrongType { .. })), "{error:?}");
}

fn bits(bytes: &[u8], start: usize, len: usize) -> Vec<bool> {
    (start..start + len).map(|bit| get_bit(bytes, bit)).collect()
}
