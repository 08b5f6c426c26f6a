//! The header of an `.npy`: a Python dictionary with the array's type, order and shape.

use std::io::Read;

use arrow_schema::{DataType, TimeUnit};
use npyz::{DType, Endianness, NpyHeader, Order, TimeUnits, TypeChar};

use super::problem_of;
use crate::io::files::array::ArrayInfo;
use crate::io::files::element::{Element, RecordMember, TextEnd, number_type};
use crate::io::files::format::NPY_MAGIC;
use crate::io::files::{FileResult, Problem};

/// This is enough for thousands of fields. NumPy itself refuses far shorter headers by default.
const MAX_HEADER_BYTES: usize = 1 << 18;

/// The header's parser backtracks at each level of brackets.
const MAX_HEADER_DEPTH: usize = 10;

pub(super) struct ArrayHeader {
    pub(super) info: ArrayInfo,
    pub(super) is_fortran: bool,
    /// The length of the header in the file. The values follow it.
    pub(super) len: usize,
}

impl ArrayHeader {
    /// Reads the start of an `.npy` of `total` bytes, and checks that its values fill the rest.
    pub(super) fn read(source: impl Read, total: usize, name: &str) -> FileResult<Self> {
        let (header, len) = parse(source, total)?;
        let dtype = header.dtype();
        if dtype.uses_pickled_array() {
            return Err(Problem::Unsupported("it holds pickled Python objects".into()));
        }
        let shape = header.shape().iter().map(|&len| len as usize).collect();
        let element_bytes = dtype.num_bytes().unwrap_or(usize::MAX);
        let info = ArrayInfo::new(name, shape, element_of(&dtype), element_bytes)?;
        let bytes = info.row_elements() * element_bytes * info.rows();
        let present = total - len;
        if bytes > present {
            return Err(Problem::CutOff(format!(
                "its header claims {bytes} bytes, and it has {present}"
            )));
        }
        if bytes < present {
            let more = present - bytes;
            return Err(Problem::Unsupported(format!(
                "{more} more bytes follow its array, as when several are saved to one file"
            )));
        }
        let is_fortran = header.order() == Order::Fortran && info.shape.len() > 1;
        Ok(Self { info, is_fortran, len })
    }
}

/// Returns the header, and its length in the file.
fn parse(mut source: impl Read, total: usize) -> FileResult<(NpyHeader, usize)> {
    let mut position = 0;
    let mut read = |len: usize| {
        position += len;
        if position > total {
            return Err(Problem::CutOff("it ends inside its header".into()));
        }
        let mut bytes = vec![0; len];
        source.read_exact(&mut bytes).map_err(problem_of)?;
        Ok(bytes)
    };
    let start = read(NPY_MAGIC.len() + 2)?;
    let Some(&[version @ 1..=3, 0]) = start.strip_prefix(NPY_MAGIC) else {
        return Err(Problem::corrupt("it does not start as any version of .npy does"));
    };
    let len = read(if version == 1 { 2 } else { 4 })?;
    let len = len.iter().rev().fold(0, |len, &byte| len << 8 | usize::from(byte));
    if len > MAX_HEADER_BYTES {
        return Err(if len > total {
            Problem::corrupt(format!("its header claims {len} bytes"))
        } else {
            Problem::Unsupported(format!("its header has {len} bytes"))
        });
    }
    let text = to_python_3(&read(len)?)?;
    // Versions 1 and 2 are Latin-1, and the parser takes only version 3's UTF-8.
    let text = match version {
        3 => text,
        _ => text.into_iter().map(char::from).collect::<String>().into_bytes(),
    };
    let bytes = [NPY_MAGIC, &[3, 0], &(text.len() as u32).to_le_bytes(), &text].concat();
    match NpyHeader::from_reader(&bytes[..]).map_err(|error| error.to_string()) {
        Ok(header) => Ok((header, position)),
        // The parser tells only in words that it met an unknown dtype, or a field with a title.
        Err(why) if why.contains("invalid type string") || why.contains("a string for id") => {
            Err(Problem::Unsupported(format!("its dtype ({why:.200})")))
        }
        Err(why) => Err(Problem::corrupt(format!("its header: {why}"))),
    }
}

/// Drops the letters of Python 2's `1L` and `u'name'`, and refuses brackets that nest too deeply.
fn to_python_3(text: &[u8]) -> FileResult<Vec<u8>> {
    let mut out = Vec::with_capacity(text.len());
    let mut open_quote = None;
    let mut depth = 0_usize;
    let mut bytes = text.iter().copied().peekable();
    while let Some(byte) = bytes.next() {
        match (open_quote, byte) {
            // The name in this escape could hide a quote, and with it brackets, from this count.
            (Some(_), b'\\') if bytes.peek() == Some(&b'N') => {
                return Err(Problem::Unsupported("its header has a character by its name".into()));
            }
            (Some(_), b'\\') => {
                out.push(byte);
                out.extend(bytes.next());
                continue;
            }
            (Some(quote), _) if byte == quote => open_quote = None,
            (None, b'\'' | b'"') => open_quote = Some(byte),
            (None, b'L') if out.last().is_some_and(u8::is_ascii_digit) => continue,
            (None, b'u') if matches!(bytes.peek(), Some(b'\'' | b'"')) => continue,
            (None, b'(' | b'[' | b'{') => depth += 1,
            (None, b')' | b']' | b'}') => depth = depth.saturating_sub(1),
            _ => {}
        }
        if depth > MAX_HEADER_DEPTH {
            return Err(Problem::Unsupported("the fields in its header nest too deeply".into()));
        }
        out.push(byte);
    }
    Ok(out)
}

fn element_of(dtype: &DType) -> Element {
    let plain = match dtype {
        DType::Plain(plain) => plain,
        DType::Array(len, item) => {
            return match element_of(item) {
                Element::Array { shape, item, item_bytes } => Element::Array {
                    shape: [vec![*len as usize], shape].concat(),
                    item,
                    item_bytes,
                },
                element => {
                    let item_bytes = item.num_bytes().unwrap_or(usize::MAX);
                    Element::Array { shape: vec![*len as usize], item: element.into(), item_bytes }
                }
            };
        }
        DType::Record(fields) => {
            let mut offset = 0_usize;
            let members = fields.iter().map(|field| {
                let member = RecordMember {
                    name: field.name.clone(),
                    offset,
                    element: element_of(&field.dtype),
                };
                offset = offset.saturating_add(field.dtype.num_bytes().unwrap_or(usize::MAX));
                member
            });
            // An aligned record lists its padding as fields without names.
            return Element::Record(members.filter(|member| !member.name.is_empty()).collect());
        }
    };
    let len = plain.size_field() as usize;
    let is_swapped = plain.endianness() == Endianness::Big;
    let number =
        |kind| number_type(kind, len).map(|data_type| Element::Number { data_type, is_swapped });
    let unit = plain.time_units().and_then(|unit| match unit {
        TimeUnits::Second => Some(TimeUnit::Second),
        TimeUnits::Millisecond => Some(TimeUnit::Millisecond),
        TimeUnits::Microsecond => Some(TimeUnit::Microsecond),
        TimeUnits::Nanosecond => Some(TimeUnit::Nanosecond),
        _ => None,
    });
    let time = |data_type| Element::Time { data_type, is_swapped };
    let element = match plain.type_char() {
        TypeChar::Bool => Some(Element::Boolean),
        TypeChar::Int => number('i'),
        TypeChar::Uint => number('u'),
        TypeChar::Float => number('f'),
        TypeChar::DateTime if plain.time_units() == Some(TimeUnits::Day) => {
            Some(time(DataType::Date32))
        }
        TypeChar::DateTime => unit.map(|unit| time(DataType::Timestamp(unit, None))),
        TypeChar::TimeDelta => unit.map(|unit| time(DataType::Duration(unit))),
        TypeChar::ByteStr => Some(Element::Utf8 { len, end: TextEnd::Before(0) }),
        TypeChar::UnicodeStr => Some(Element::Utf32 { len, is_swapped }),
        _ => None,
    };
    element.unwrap_or_else(|| {
        Element::Unsupported(format!("the dtype {plain}, which Arrow has no type for"))
    })
}
