//! The Arrow layouts that pages are decoded to.

use arrow_schema::DataType;

use crate::column::Layout;
use crate::compute::kernels::ColumnInfo;
use crate::tuning::pages::MAX_FIXED_LIST_BYTES;

/// Widths are in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ColumnForm {
    /// It has no values, so its pages are not read.
    Null,
    Bits,
    Fixed {
        width: usize,
    },
    /// A dictionary whose keys have this width.
    Categories {
        width: usize,
    },
    Text {
        offset_width: usize,
        is_utf8: bool,
    },
    Views {
        is_utf8: bool,
    },
    List {
        offset_width: usize,
        width: usize,
    },
    FixedList {
        len: usize,
        width: usize,
    },
}

/// The kernel that decodes a column. A batch's pages are in this order, so that each launch takes one range.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum PageKernel {
    Text,
    Lists,
    Flat,
}

impl ColumnForm {
    /// Returns `None` for a type that only the host decodes.
    pub(crate) fn of(data_type: &DataType) -> Option<Self> {
        let is_utf8 =
            matches!(data_type, DataType::Utf8 | DataType::LargeUtf8 | DataType::Utf8View);
        Some(match Layout::of(data_type)? {
            Layout::Null => Self::Null,
            Layout::Bits => Self::Bits,
            Layout::Fixed(width @ 1..) => Self::Fixed { width },
            Layout::Dictionary { keys, .. } => Self::Categories { width: keys.primitive_width()? },
            Layout::Bytes(offset_width) => Self::Text { offset_width, is_utf8 },
            Layout::Views => Self::Views { is_utf8 },
            Layout::List(item, offset_width) => {
                Self::List { offset_width, width: item.data_type().primitive_width()? }
            }
            Layout::FixedList(item, len @ 1..) => {
                let width = item.data_type().primitive_width();
                let width = width.filter(|width| len * width <= MAX_FIXED_LIST_BYTES)?;
                Self::FixedList { len, width }
            }
            _ => return None,
        })
    }

    pub(crate) fn kernel(self) -> PageKernel {
        match self {
            Self::Text { .. } | Self::Views { .. } => PageKernel::Text,
            Self::List { .. } | Self::FixedList { .. } => PageKernel::Lists,
            _ => PageKernel::Flat,
        }
    }

    /// Returns whether the number of rows tells where each row goes, so that many batches can fill one column.
    pub(crate) fn can_be_placed(self) -> bool {
        !matches!(self, Self::Categories { .. } | Self::Text { .. } | Self::List { .. })
    }

    /// Returns the bytes of a value, an item or a view.
    pub(crate) fn width(self) -> usize {
        match self {
            Self::Null | Self::Bits | Self::Text { .. } => 0,
            Self::Views { .. } => 16,
            Self::Fixed { width }
            | Self::Categories { width }
            | Self::List { width, .. }
            | Self::FixedList { width, .. } => width,
        }
    }

    pub(crate) fn offset_width(self) -> usize {
        match self {
            Self::Text { offset_width, .. } | Self::List { offset_width, .. } => offset_width,
            _ => 0,
        }
    }

    /// Returns how many values or items this many rows have. A list of any length has `total`.
    pub(super) fn slots(self, rows: usize, total: usize) -> usize {
        match self {
            Self::List { .. } => total,
            Self::FixedList { len, .. } => rows.saturating_mul(len),
            _ => rows,
        }
    }

    pub(super) fn allows_total(self, rows: usize, total: usize) -> bool {
        self.kernel() != PageKernel::Lists || self.slots(rows, total) == total
    }

    pub(super) fn payload_len(self, total: usize) -> usize {
        if self.kernel() == PageKernel::Text { total } else { 0 }
    }

    /// Returns the bytes that only measuring can tell.
    pub(super) fn measured_bytes(self, total: usize) -> usize {
        if let Self::List { width, .. } = self { total * width } else { self.payload_len(total) }
    }

    /// Returns what the kernels need in order to measure.
    pub(super) fn info(self) -> ColumnInfo {
        let list_len = if let Self::FixedList { len, .. } = self { len as u64 } else { 0 };
        let is_utf8 =
            matches!(self, Self::Text { is_utf8: true, .. } | Self::Views { is_utf8: true });
        ColumnInfo {
            width: self.width() as u64,
            list_len,
            is_utf8: is_utf8.into(),
            ..ColumnInfo::default()
        }
    }
}
