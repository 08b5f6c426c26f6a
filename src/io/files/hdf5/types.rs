//! HDF5's datatypes as elements.

use rust_hdf5::{ByteOrder, DatatypeMessage};

use crate::io::files::element::{Element, RecordMember, TextEnd, number_type};

/// Returns the element of a datatype, in the file's byte order.
pub(super) fn element_of(datatype: &DatatypeMessage) -> Element {
    use DatatypeMessage::*;
    let unsupported = || Element::Unsupported(format!("the type {datatype}"));
    let number = |kind, size: u32, order: &ByteOrder| match number_type(kind, size as usize) {
        Some(data_type) => {
            Element::Number { data_type, is_swapped: *order == ByteOrder::BigEndian }
        }
        None => unsupported(),
    };
    match datatype {
        &FixedPoint { size, ref byte_order, signed, bit_offset: 0, bit_precision, .. }
            if u64::from(bit_precision) == 8 * u64::from(size) =>
        {
            number(if signed { 'i' } else { 'u' }, size, byte_order)
        }
        FloatingPoint { size, byte_order, .. } if datatype.ieee_format().is_some() => {
            number('f', *size, byte_order)
        }
        // PyTables stores a Boolean as a bit field, and h5py as an enum.
        BitField { size: 1, .. } => number('u', 1, &ByteOrder::LittleEndian),
        Enum { members, .. }
            if members
                .iter()
                .map(|it| (&*it.name, &*it.value))
                .eq([("FALSE", &[0][..]), ("TRUE", &[1])]) =>
        {
            Element::Boolean
        }
        Enum { base, .. } => element_of(base),
        &FixedString { size, padding, .. } => {
            let end = match padding {
                0 => TextEnd::FirstZero,
                2 => TextEnd::Before(b' '),
                _ => TextEnd::Before(0),
            };
            Element::Utf8 { len: size as usize, end }
        }
        VarLenString { .. } => Element::VariableText,
        Array { dims, base } => Element::Array {
            shape: dims.iter().map(|&len| len as usize).collect(),
            item: element_of(base).into(),
            item_bytes: base.element_size() as usize,
        },
        Compound { members, .. } => Element::Record(
            members
                .iter()
                .map(|it| RecordMember {
                    name: it.name.clone(),
                    offset: it.offset as usize,
                    element: element_of(&it.datatype),
                })
                .collect(),
        ),
        _ => unsupported(),
    }
}
