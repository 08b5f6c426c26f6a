//! The kernels that decompress and decode Parquet's pages, and the tables that describe those.
//!
//! The tables are pinframe's own, and the kernels trust them. They trust nothing in a page. A kernel
//! that refuses one raises the fault word, and may leave any bytes in its outputs.

mod deltas;
mod reading;
mod snappy;
mod text;
mod unpacking;
mod values;

pub(crate) use self::snappy::{DecompressPages, SnappyPage, snappy_start};
pub(crate) use self::text::DecodeText;
pub(crate) use self::unpacking::UnpackPages;
pub(crate) use self::values::{DecodeLists, DecodeValues};
use super::{Bits, Integers};
use crate::driver::{AnyBytes, Module, ptx_module};

static PARQUET: Module = ptx_module!("parquet");

/// How a page's values are encoded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub(crate) struct PageEncoding(u32);

impl PageEncoding {
    pub(crate) const PLAIN: Self = Self(0);
    /// Keys into the chunk's dictionary.
    pub(crate) const KEYS: Self = Self(1);
    /// Booleans in runs.
    pub(crate) const BIT_RUNS: Self = Self(2);
    /// BYTE_STREAM_SPLIT.
    pub(crate) const SPLIT: Self = Self(3);
    /// DELTA_BINARY_PACKED.
    pub(crate) const DELTAS: Self = Self(4);
    /// DELTA_LENGTH_BYTE_ARRAY.
    pub(crate) const LENGTHS: Self = Self(5);
    /// DELTA_BYTE_ARRAY.
    pub(crate) const PREFIXES: Self = Self(6);
}

/// How a stored value becomes Arrow's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub(crate) struct ValueConversion(u32);

impl ValueConversion {
    /// Up to 16 little-endian bytes, which are cut short or extended by their sign. Floats count too.
    pub(crate) const INTEGER: Self = Self(0);
    pub(crate) const BIG_ENDIAN_INTEGER: Self = Self(1);
    pub(crate) const INT96_TIME: Self = Self(2);
    /// Any number of bytes, which stay as they are.
    pub(crate) const BYTES: Self = Self(3);
    pub(crate) const BIT: Self = Self(4);
    /// A key, which is looked up in [`ColumnInfo::categories`].
    pub(crate) const CATEGORY: Self = Self(5);
    pub(crate) const TEXT: Self = Self(6);
}

/// The length of levels that begin with their own length.
pub(crate) const LENGTH_PREFIXED: u32 = u32::MAX;

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct PageInfo {
    /// Where the decompressed page starts, in the sent bytes or in scratch space.
    pub(crate) start: u64,
    /// Where [`UnpackPages`] leaves its work in scratch space, or `NONE` if the page needs none.
    pub(crate) unpacked: u64,
    pub(crate) len: u32,
    pub(crate) is_in_scratch: u32,
    pub(crate) is_dictionary: u32,
    pub(crate) chunk: u32,
    pub(crate) encoding: PageEncoding,
    /// The number of places, which nulls and empty lists take too.
    pub(crate) values: u32,
    /// The number of rows that start in the page, and the first one's row in the batch.
    pub(crate) rows: u32,
    pub(crate) first_row: i32,
    pub(crate) repetition_len: u32,
    pub(crate) definition_len: u32,
}

/// The part of a column chunk that one batch takes.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct ChunkInfo {
    pub(crate) column: u32,
    /// The batch's rows that the chunk gives. Its pages may have others too.
    pub(crate) first_row: u32,
    pub(crate) end_row: u32,
    /// The index of the dictionary's page, or of its first entry among the column's categories.
    pub(crate) dictionary: u32,
    pub(crate) entries: u32,
    pub(crate) format: ValueFormat,
}

/// How a column chunk stores its values.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct ValueFormat {
    /// The definition level from which a list's place is an item, and that of a valid value.
    pub(crate) item_level: u32,
    pub(crate) max_level: u32,
    /// The bytes of a stored value, or of a category's key.
    pub(crate) width: u32,
    pub(crate) conversion: ValueConversion,
    /// For INT96, the nanoseconds in the column's unit, and whether times before 1970 need no change.
    pub(crate) time_step: u32,
    pub(crate) is_gregorian: u32,
}

/// Where a batch's rows of one column go. Measuring needs only the first three fields.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct ColumnInfo {
    /// The bytes of a value, an item or a view. It is zero for text with offsets.
    pub(crate) width: u64,
    /// The items of each list, if that is fixed.
    pub(crate) list_len: u64,
    pub(crate) is_utf8: u64,
    pub(crate) rows: u64,
    /// The last offset.
    pub(crate) total: u64,
    pub(crate) values: u64,
    /// These three start as zeros. `validity` is that of the values, and so of a list's items.
    pub(crate) bits: Bits,
    pub(crate) validity: Bits,
    pub(crate) list_validity: Bits,
    pub(crate) offsets: Integers,
    pub(crate) payload: u64,
    /// The index by which views name the payload.
    pub(crate) payload_index: u64,
    /// The column's key for each entry of each chunk's dictionary.
    pub(crate) categories: u64,
}

// SAFETY: its fields are integers with no gaps between them.
unsafe impl AnyBytes for PageInfo {}
// SAFETY: as for `PageInfo`.
unsafe impl AnyBytes for ChunkInfo {}
// SAFETY: as for `PageInfo`.
unsafe impl AnyBytes for ColumnInfo {}

/// The pages of one launch, and all that they refer to.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct PageRange {
    pub(crate) pages: u64,
    pub(crate) chunks: u64,
    pub(crate) columns: u64,
    pub(crate) sent: u64,
    pub(crate) scratch: u64,
    pub(crate) fault: u64,
    /// Each column has two words here, to which its null values and its null lists are added.
    pub(crate) nulls: u64,
    /// Without `starts`, a kernel only measures. It adds each page's items or bytes of payload to the
    /// page's word in `sizes`. With them, it writes the page's from there on.
    pub(crate) sizes: u64,
    pub(crate) starts: u64,
    pub(crate) first: u64,
    pub(crate) count: u64,
}
