//! The kind of values that a buffer probably holds.

use arrow_schema::DataType;

use crate::column::{Layout, Stride};

/// A shape picks the codecs to try. It is only a hint: any bytes come back exactly under any shape.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Shape {
    Words16,
    Words32,
    Words64,
    Words128,
    Words256,
    Floats32,
    Floats64,
    Offsets32,
    Offsets64,
    Views,
}

impl Shape {
    pub(crate) const ALL: [Self; 10] = {
        use Shape::*;
        [
            Words16, Words32, Words64, Words128, Words256, Floats32, Floats64, Offsets32,
            Offsets64, Views,
        ]
    };

    /// Returns the shape of one of the buffers after a column's validity. Bits, text and opaque
    /// bytes have none.
    pub(crate) fn of(data_type: &DataType, buffer: usize) -> Option<Self> {
        let layout = Layout::of(data_type)?;
        Some(match (data_type, layout.stride(buffer)) {
            (DataType::FixedSizeBinary(_), _) | (_, Stride::Bit | Stride::PointedInto) => {
                return None;
            }
            (DataType::Float32, _) => Self::Floats32,
            (DataType::Float64, _) => Self::Floats64,
            (DataType::Utf8View | DataType::BinaryView, _) => Self::Views,
            (DataType::ListView(_), _) if buffer == 0 => Self::Offsets32,
            (DataType::LargeListView(_), _) if buffer == 0 => Self::Offsets64,
            (_, Stride::Offsets(4)) => Self::Offsets32,
            (_, Stride::Offsets(_)) => Self::Offsets64,
            (_, Stride::Bytes(2)) => Self::Words16,
            (_, Stride::Bytes(4)) => Self::Words32,
            (_, Stride::Bytes(16)) => Self::Words128,
            (_, Stride::Bytes(32)) => Self::Words256,
            // Single bytes cannot be narrower, but they can be constant.
            (_, Stride::Bytes(_)) => Self::Words64,
        })
    }
}
