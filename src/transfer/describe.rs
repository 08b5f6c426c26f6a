//! Describing arrays as the buffers that their rows reach: slices trimmed, offsets rebased.

use std::collections::HashMap;
use std::ops::{Range, Sub};

use arrow_array::Array;
use arrow_buffer::{ArrowNativeType, BooleanBuffer, Buffer, NullBuffer, ScalarBuffer};
use arrow_data::ArrayData;
use arrow_schema::UnionFields;

use super::source::{Mapped, Source};
use super::views::Views;
use crate::column::{Layout, Node, Width, check_nesting};
use crate::error::{Error, Result};

/// A column as it will be on the device. Its buffers are positions among the sources.
#[derive(Clone)]
pub(super) struct Outline(pub(super) Node<usize, Outline>);

/// All that one upload sends.
#[derive(Default)]
pub(crate) struct Description {
    pub(super) columns: Vec<Outline>,
    pub(super) sources: Vec<Box<dyn Source>>,
    /// Batches often share dictionaries and view payloads, which then travel once. Both are found
    /// by address, and kept alive meanwhile so that no address is reused.
    dictionaries: HashMap<(usize, usize), (ArrayData, Outline)>,
    payloads: HashMap<(usize, usize), usize>,
}

/// A node's buffers and children, or the rule that its array breaks.
type Contents = Described<(Vec<usize>, Vec<Outline>)>;
type Described<T> = Result<T, &'static str>;

trait Offset: ArrowNativeType + Ord + Sub<Output = Self> {}
impl<T: ArrowNativeType + Ord + Sub<Output = T>> Offset for T {}

/// Some rows of an array.
#[derive(Clone, Copy)]
struct Rows<'a> {
    data: &'a ArrayData,
    /// The first row's position in the buffers, the array's own offset included.
    first: usize,
    len: usize,
}

impl Rows<'_> {
    fn range(self) -> Range<usize> {
        self.first..self.first + self.len
    }

    fn fixed(self, buffer: usize, width: usize) -> Buffer {
        self.data.buffers()[buffer].slice_with_length(self.first * width, self.len * width)
    }

    fn values<T: ArrowNativeType>(self, buffer: usize) -> ScalarBuffer<T> {
        self.fixed(buffer, size_of::<T>()).into()
    }
}

impl Description {
    /// Adds a column. Only errors use its name.
    pub(crate) fn push(&mut self, array: &dyn Array, name: &str) -> Result<()> {
        check_nesting(array.data_type(), name)?;
        let outline = self.outline(&array.to_data(), 0..array.len());
        let invalid =
            |reason: &str| Error::InvalidArray { column: name.into(), reason: reason.into() };
        self.columns.push(outline.map_err(invalid)?);
        Ok(())
    }

    fn add(&mut self, source: impl Source + 'static) -> usize {
        self.add_boxed(Box::new(source))
    }

    fn add_boxed(&mut self, source: Box<dyn Source>) -> usize {
        self.sources.push(source);
        self.sources.len() - 1
    }

    fn outline(&mut self, data: &ArrayData, range: Range<usize>) -> Described<Outline> {
        if range.end > data.len() {
            return Err("a row points past the end of a child");
        }
        let rows = Rows { data, first: data.offset() + range.start, len: range.len() };
        let nulls = data.nulls().map(|nulls| match range.len() == nulls.len() {
            true => nulls.clone(),
            false => nulls.slice(range.start, range.len()),
        });
        let nulls = nulls.filter(|nulls| nulls.null_count() > 0);
        let null_count = nulls.as_ref().map_or(0, NullBuffer::null_count);
        let validity = nulls.as_ref().map(|nulls| self.add(nulls.inner().clone()));
        let (buffers, children) = self.contents(rows, nulls)?;
        let (data_type, len) = (data.data_type().clone(), rows.len);
        Ok(Outline(Node { data_type, len, offset: 0, null_count, validity, buffers, children }))
    }

    fn contents(&mut self, rows: Rows<'_>, nulls: Option<NullBuffer>) -> Contents {
        let Rows { data, first, len } = rows;
        Ok(match Layout::of(data.data_type()).ok_or("no such type exists")? {
            Layout::Null => (vec![], vec![]),
            Layout::Bits => {
                (vec![self.add(BooleanBuffer::new(data.buffers()[0].clone(), first, len))], vec![])
            }
            Layout::Fixed(width) => (vec![self.add(rows.fixed(0, width))], vec![]),
            Layout::Bytes(width) => {
                let (offsets, reach) = self.offsets(rows, width);
                let bytes = data.buffers()[1].slice_with_length(reach.start, reach.len());
                (vec![offsets, self.add(bytes)], vec![])
            }
            Layout::Views => (self.views(rows, nulls), vec![]),
            Layout::List(width) => {
                let (offsets, reach) = self.offsets(rows, width);
                (vec![offsets], self.children(data, reach)?)
            }
            Layout::ListView(Width::Narrow) => self.list_view::<i32>(rows)?,
            Layout::ListView(Width::Wide) => self.list_view::<i64>(rows)?,
            Layout::FixedList(size) => {
                (vec![], self.children(data, first * size..(first + len) * size)?)
            }
            Layout::Struct => (vec![], self.children(data, rows.range())?),
            Layout::SparseUnion => {
                (vec![self.add(rows.fixed(0, 1))], self.children(data, rows.range())?)
            }
            Layout::DenseUnion(fields) => self.dense_union(rows, fields)?,
            Layout::Dictionary(width) => (
                vec![self.add(rows.fixed(0, width))],
                vec![self.dictionary(&data.child_data()[0])?],
            ),
            Layout::RunEnds(2) => self.runs::<i16>(rows)?,
            Layout::RunEnds(4) => self.runs::<i32>(rows)?,
            Layout::RunEnds(_) => self.runs::<i64>(rows)?,
        })
    }

    fn children(&mut self, data: &ArrayData, range: Range<usize>) -> Described<Vec<Outline>> {
        data.child_data().iter().map(|child| self.outline(child, range.clone())).collect()
    }

    /// Adds offsets that start at zero, and gives the range that they spanned.
    fn offsets(&mut self, rows: Rows<'_>, width: Width) -> (usize, Range<usize>) {
        match width {
            Width::Narrow => self.offsets_of::<i32>(rows),
            Width::Wide => self.offsets_of::<i64>(rows),
        }
    }

    fn offsets_of<T: Offset>(&mut self, rows: Rows<'_>) -> (usize, Range<usize>) {
        if rows.len == 0 {
            // Arrow requires the one entry, and some producers leave it out.
            return (self.add(Buffer::from_vec(vec![T::default()])), 0..0);
        }
        let offsets = Rows { len: rows.len + 1, ..rows }.values::<T>(0);
        let (base, end) = (offsets[0], offsets[rows.len]);
        let source = match base.as_usize() {
            0 => self.add(offsets.into_inner()),
            _ => self.add(Mapped(offsets, move |_, offset| offset - base)),
        };
        (source, base.as_usize()..end.as_usize())
    }

    fn views(&mut self, rows: Rows<'_>, nulls: Option<NullBuffer>) -> Vec<usize> {
        let payload = rows.data.buffers()[1..].to_vec();
        match (Views { views: rows.values(0), nulls, payload }).compact() {
            Ok(sources) => sources.into_iter().map(|source| self.add_boxed(source)).collect(),
            Err(Views { views, payload, .. }) => {
                let mut buffers = vec![self.add(views.into_inner())];
                buffers.extend(payload.into_iter().map(|buffer| self.shared_payload(buffer)));
                buffers
            }
        }
    }

    fn shared_payload(&mut self, buffer: Buffer) -> usize {
        *self.payloads.entry((buffer.as_ptr().addr(), buffer.len())).or_insert_with(|| {
            self.sources.push(Box::new(buffer));
            self.sources.len() - 1
        })
    }

    /// Sends the child from the first item that any row reaches to the last.
    fn list_view<T: Offset>(&mut self, rows: Rows<'_>) -> Contents {
        let (offsets, sizes) = (rows.values::<T>(0), rows.values::<T>(1));
        let mut reach = Reach::default();
        for (offset, size) in offsets.iter().zip(&sizes).filter(|(_, size)| size.as_usize() > 0) {
            reach.cover(offset.as_usize(), size.as_usize());
        }
        let reach = reach.range();
        let base = T::usize_as(reach.start);
        // An empty row may point anywhere, and must still point into the child.
        let end = T::from_usize(reach.end);
        let rebase = move |_, offset: T| end.map_or(offset, |end| offset.min(end)).max(base) - base;
        let buffers = vec![self.add(Mapped(offsets, rebase)), self.add(sizes.into_inner())];
        Ok((buffers, self.children(rows.data, reach)?))
    }

    /// Sends each child from the first item that any row reaches to the last.
    fn dense_union(&mut self, rows: Rows<'_>, fields: &UnionFields) -> Contents {
        let (type_ids, offsets) = (rows.values::<u8>(0), rows.values::<i32>(1));
        let mut reaches = [Reach::default(); 256];
        for (&id, &offset) in type_ids.iter().zip(&offsets) {
            let offset = usize::try_from(offset).map_err(|_| "a union's offset is negative")?;
            reaches[usize::from(id)].cover(offset, 1);
        }
        let children = fields.iter().zip(rows.data.child_data());
        let children = children
            .map(|((id, _), child)| self.outline(child, reaches[usize::from(id as u8)].range()))
            .collect::<Described<_>>()?;
        let bases = reaches.map(|reach| reach.range().start as i32);
        let ids = self.add(type_ids.inner().clone());
        let rebase = move |row: usize, offset: i32| offset - bases[usize::from(type_ids[row])];
        Ok((vec![ids, self.add(Mapped(offsets, rebase))], children))
    }

    /// Sends all values, used or not: an ordered dictionary's categories are part of its meaning.
    fn dictionary(&mut self, values: &ArrayData) -> Described<Outline> {
        let key = (first_address(values), values.len());
        if let Some((_, outline)) =
            self.dictionaries.get(&key).filter(|(seen, _)| seen.ptr_eq(values))
        {
            return Ok(outline.clone());
        }
        let outline = self.outline(values, 0..values.len())?;
        self.dictionaries.insert(key, (values.clone(), outline.clone()));
        Ok(outline)
    }

    fn runs<T: Offset>(&mut self, rows: Rows<'_>) -> Contents {
        let [ends, values] = rows.data.child_data() else { return Err("runs need two children") };
        let all_ends = Rows { data: ends, first: ends.offset(), len: ends.len() }.values::<T>(0);
        let run_of = |row| all_ends.partition_point(|end| end.as_usize() <= row);
        let Range { start, end } = rows.range();
        let runs = if rows.len == 0 { 0..0 } else { run_of(start)..run_of(end - 1) + 1 };
        if runs.end > all_ends.len() {
            return Err("the runs end before the rows do");
        }
        let (base, limit) = (T::usize_as(start), T::usize_as(end));
        let rebase = move |_, end: T| end.min(limit) - base;
        let ends = Outline(Node {
            data_type: ends.data_type().clone(),
            len: runs.len(),
            offset: 0,
            null_count: 0,
            validity: None,
            buffers: vec![self.add(Mapped(all_ends.slice(runs.start, runs.len()), rebase))],
            children: vec![],
        });
        Ok((vec![], vec![ends, self.outline(values, runs)?]))
    }
}

fn first_address(data: &ArrayData) -> usize {
    match (data.buffers().first(), data.child_data().first()) {
        (Some(buffer), _) => buffer.as_ptr().addr(),
        (None, child) => child.map_or(0, first_address),
    }
}

/// The shortest range that covers some others.
#[derive(Clone, Copy)]
struct Reach {
    start: usize,
    end: usize,
}

impl Default for Reach {
    fn default() -> Self {
        Self { start: usize::MAX, end: 0 }
    }
}

impl Reach {
    fn cover(&mut self, start: usize, len: usize) {
        self.start = self.start.min(start);
        self.end = self.end.max(start.saturating_add(len));
    }

    fn range(self) -> Range<usize> {
        self.start.min(self.end)..self.end
    }
}
