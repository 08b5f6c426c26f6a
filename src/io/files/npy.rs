//! NumPy's `.npy`: a header, and one array in C or Fortran order.

use std::ops::Range;
use std::sync::Arc;

use arrow_schema::{DataType, Schema, SchemaRef, TimeUnit};
use npyz::{DType, Endianness, NpyHeader, Order, TimeUnits, TypeChar};

use super::element::{
    Element, Member, Places, TextEnd, UNIT_BYTES, number_type, product, tensor_field, tensor_of,
};
use super::input::{Contiguous, Input, swap};
use super::{Outcome, Problem, Reader, Units};
use crate::error::Result;
use crate::io::chunk::{Chunk, Flat, Plain, Stored, Unit, Values};

/// The name of the one column of an array without fields.
const COLUMN: &str = "values";

/// Enough for thousands of fields. NumPy itself refuses far less by default.
const LONGEST_HEADER: usize = 1 << 18;

/// The header's parser backtracks at each level of brackets.
const DEEPEST_HEADER: usize = 10;

pub(super) struct Npy {
    input: Arc<Input>,
    schema: SchemaRef,
    columns: Vec<Member>,
    start: usize,
    rows: usize,
    row_shape: Vec<usize>,
    element_bytes: usize,
    is_fortran: bool,
    is_record: bool,
}

impl Npy {
    pub(super) fn open(input: &Arc<Input>) -> Outcome<Self> {
        let (header, start) = read_header(input)?;
        let (dtype, shape) = (header.dtype(), header.shape().iter().map(|&len| len as usize));
        if dtype.uses_pickled_array() {
            return Err(Problem::Unsupported("it holds pickled Python objects".into()));
        }
        let (shape, element_bytes) =
            (shape.collect::<Vec<_>>(), dtype.num_bytes().unwrap_or(usize::MAX));
        let (&rows, row_shape) = shape.split_first().unwrap_or((&1, &[]));
        let (bytes, present) =
            (product(&[product(row_shape)?, element_bytes, rows])?, input.len - start);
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
        let columns = element_of(&dtype).into_columns(COLUMN);
        let fields = columns.iter().map(|it| tensor_field(it.element.field(&it.name)?, row_shape));
        Ok(Self {
            input: input.clone(),
            schema: Arc::new(Schema::new(fields.collect::<Outcome<Vec<_>>>()?)),
            columns,
            start,
            rows,
            row_shape: row_shape.to_vec(),
            element_bytes,
            is_fortran: header.order() == Order::Fortran && !row_shape.is_empty(),
            is_record: matches!(dtype, DType::Record(_)),
        })
    }

    /// The elements in C order.
    fn flat(&self, is_swapped: bool) -> Arc<dyn Flat> {
        let (input, start, width) = (self.input.clone(), self.start, self.element_bytes);
        let stored = Contiguous { input, start, width, is_swapped };
        match self.is_fortran {
            true => {
                Arc::new(Fortran { stored, rows: self.rows, row_shape: self.row_shape.clone() })
            }
            false => Arc::new(stored),
        }
    }

    fn decode(&self, columns: &[usize], rows: Range<usize>) -> Result<Chunk> {
        let each: usize = self.row_shape.iter().product();
        let mut bytes = vec![0; rows.len() * each * self.element_bytes];
        self.flat(false).read(rows.start * each, &mut bytes)?;
        let places = Places {
            bytes: &bytes,
            offset: 0,
            stride: self.element_bytes,
            count: rows.len() * each,
        };
        let decode = |&column: &usize| {
            let Member { name, offset, element } = &self.columns[column];
            let items = element.decode(name, places.after(*offset))?;
            tensor_of(items, self.schema.field(column), &self.row_shape, rows.len())
        };
        let arrays: Vec<_> = self.input.guard(|| columns.iter().map(decode).collect())?;
        Ok(Chunk::of(rows.len(), arrays))
    }
}

impl Reader for Npy {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn rows(&self) -> usize {
        self.rows
    }

    fn check(&self, column: usize) -> Outcome<()> {
        let Member { name, offset, element } = &self.columns[column];
        element.check(name, self.element_bytes.saturating_sub(*offset))
    }

    fn is_stored(&self, column: usize) -> bool {
        !self.is_record && matches!(self.columns[column].element, Element::Number { .. })
    }

    fn units(self: Box<Self>, columns: Vec<usize>, rows: Range<usize>, _: usize) -> Units {
        if let ([0], [Member { element: Element::Number { is_swapped, .. }, .. }]) =
            (&columns[..], &self.columns[..])
            && let Some(plain) =
                Plain::of(self.schema.field(0).data_type()).filter(|_| self.is_stored(0))
        {
            let stored = Stored { flat: self.flat(*is_swapped), plain, first_row: 0, nulls: None };
            let chunk = Chunk::new(self.rows, vec![Values::Stored(stored)]);
            let unit = Unit::new(vec![self.input.part(1, |_| Ok(vec![chunk]))], rows, 0);
            return Box::new([Ok(Unit { is_quick: true, ..unit })].into_iter());
        }
        let elements = self.row_shape.iter().product::<usize>();
        let (row_bytes, shared) =
            (elements.saturating_mul(self.element_bytes.max(4)), Arc::new((*self, columns)));
        Box::new(crate::transfer::cut(rows, (UNIT_BYTES / row_bytes.max(1)).max(1)).map(
            move |rows| {
                let (shared, len) = (shared.clone(), rows.len());
                let (input, columns) = (shared.0.input.clone(), shared.1.len());
                let part = input.part(columns, move |_| {
                    Ok(vec![shared.0.decode(&shared.1, rows).map_err(Problem::Named)?])
                });
                Ok(Unit::new(vec![part], 0..len, row_bytes.saturating_mul(2 * len)))
            },
        ))
    }
}

/// The header, and where the array starts.
fn read_header(input: &Input) -> Outcome<(NpyHeader, usize)> {
    let read = |end: usize| match end <= input.len {
        true => input.read(0..end),
        false => Err(Problem::CutOff("it ends inside its header".into())),
    };
    let len_bytes = if read(8)?[6] == 1 { 2 } else { 4 };
    let len =
        read(8 + len_bytes)?[8..].iter().rev().fold(0, |len, &byte| len << 8 | usize::from(byte));
    if len > LONGEST_HEADER {
        return Err(Problem::corrupt(format!("its header claims {len} bytes")));
    }
    let mut bytes = read(8 + len_bytes + len)?;
    let (start, text) = (bytes.len(), bytes.split_off(8 + len_bytes));
    let mut depth = 0_usize;
    for byte in &text {
        depth = (depth + usize::from(b"([{".contains(byte)))
            .saturating_sub(b")]}".contains(byte).into());
        if depth > DEEPEST_HEADER {
            return Err(Problem::Unsupported("the fields in its header nest too deeply".into()));
        }
    }
    // Versions 1 and 2 are Latin-1, and the parser takes only UTF-8.
    let text = if bytes[6] < 3 {
        text.into_iter().map(char::from).collect::<String>().into_bytes()
    } else {
        text
    };
    let prefix = [
        &bytes[..6],
        if bytes[6] < 3 { &[3, 0] } else { &bytes[6..8] },
        &(text.len() as u32).to_le_bytes(),
    ];
    let header = NpyHeader::from_reader(&[&prefix.concat()[..], &text].concat()[..]);
    Ok((header.map_err(|error| Problem::corrupt(format!("its header: {error}")))?, start))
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
                let member =
                    Member { name: field.name.clone(), offset, element: element_of(&field.dtype) };
                offset = offset.saturating_add(field.dtype.num_bytes().unwrap_or(usize::MAX));
                member
            });
            // An aligned record lists its padding as fields without names.
            return Element::Record(members.filter(|member| !member.name.is_empty()).collect());
        }
    };
    let (len, is_swapped) = (plain.size_field() as usize, plain.endianness() == Endianness::Big);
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

/// An array whose first index moves fastest, read as if its last did.
struct Fortran {
    stored: Contiguous,
    rows: usize,
    row_shape: Vec<usize>,
}

impl Flat for Fortran {
    /// Each position in a row has its values in one run of the file.
    fn read(&self, first: usize, out: &mut [u8]) -> Result<()> {
        let Self { stored: Contiguous { input, start, width, is_swapped }, rows, row_shape } = self;
        let (each, count) = (row_shape.iter().product::<usize>(), out.len() / width.max(&1));
        let mut run = Vec::new();
        for index in 0..count.min(each) {
            let (row, mut position, mut run_index) =
                ((first + index) / each, (first + index) % each, 0);
            for &len in row_shape.iter().rev() {
                (run_index, position) = (run_index * len + position % len, position / len);
            }
            run.resize((count - index).div_ceil(each) * width, 0);
            input.guard(|| {
                Ok(input.read_into(start + (run_index * rows + row) * width, &mut run)?)
            })?;
            if *is_swapped {
                swap(&mut run, *width);
            }
            let out = &mut out[index * width..];
            match width {
                4 => scatter::<4>(&run, out, each),
                8 => scatter::<8>(&run, out, each),
                _ => run
                    .chunks(*width)
                    .zip(out.chunks_mut(each * width))
                    .for_each(|(from, to)| to[..*width].copy_from_slice(from)),
            }
        }
        Ok(())
    }
}

fn scatter<const N: usize>(run: &[u8], out: &mut [u8], step: usize) {
    let places = out.as_chunks_mut::<N>().0.iter_mut().step_by(step);
    places.zip(run.as_chunks().0).for_each(|(to, from)| *to = *from);
}
