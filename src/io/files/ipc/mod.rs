//! Arrow IPC files and streams. Plain columns stay in the file until they are staged, and Arrow decodes
//! and checks the rest, a batch to a thread.

mod body;
mod frames;
mod verified;

use std::collections::HashMap;
use std::mem;
use std::ops::Range;
use std::sync::Arc;

use arrow_array::{ArrayRef, make_array};
use arrow_buffer::{BooleanBuffer, Buffer};
use arrow_data::ArrayData;
use arrow_ipc::reader::{read_dictionary, read_record_batch};
use arrow_schema::{DataType, Schema, SchemaRef};

use self::body::Body;
use self::frames::{Frame, unreadable, walk_file, walk_stream};
use super::input::Input;
use super::{Outcome, Problem, Reader, Units};
use crate::error::Remedy;
use crate::io::chunk::{Chunk, Unit, Values, next_rows};
use crate::io::loader::Choice;

const NO_END_MARKER: &str =
    "the stream has no end marker, so it may have been cut off between two batches";

type Dictionaries = Arc<HashMap<i64, ArrayRef>>;

pub(super) struct Ipc {
    input: Arc<Input>,
    schema: SchemaRef,
    index: Index,
    has_its_end: bool,
}

/// What all the headers say.
#[derive(Default)]
struct Index {
    /// Where each message starts, and its rows unless it is a dictionary.
    messages: Vec<(usize, Option<usize>)>,
    /// For each column, its text, and whether any batch needs decoding.
    columns: Vec<(usize, bool)>,
}

impl Index {
    fn add(&mut self, schema: &Schema, frame: &Frame) -> Outcome<()> {
        let body = body_of(frame, schema)?;
        self.messages.push((frame.start, body.as_ref().map(|body| body.rows)));
        self.columns.resize(schema.fields().len(), (0, false));
        for (body, (column, field)) in body.iter().cycle().zip(schema.fields().iter().enumerate()) {
            let (text, is_decoded) = &mut self.columns[column];
            *text = text.saturating_add(body.text_bytes(column, field.data_type()));
            *is_decoded |= body.plain(column, field.data_type()).is_none();
        }
        Ok(())
    }
}

/// `None` for a dictionary.
fn body_of(frame: &Frame, schema: &Schema) -> Outcome<Option<Body>> {
    let message = frame.message()?;
    match (message.header_as_record_batch(), message.header_as_dictionary_batch()) {
        (Some(batch), _) => {
            Body::of(frame, batch, Some(schema.fields().iter().map(|it| it.data_type()))).map(Some)
        }
        (_, Some(_)) => Ok(None),
        _ => Err(Problem::corrupt(format!(
            "the message at byte {} is neither a batch nor a dictionary",
            frame.start
        ))),
    }
}

impl Ipc {
    pub(super) fn open_file(input: &Arc<Input>) -> Outcome<Self> {
        let mut index = Index::default();
        let schema = walk_file(input, &mut |schema, frame| index.add(schema, frame))?.into();
        Ok(Self { input: input.clone(), schema, index, has_its_end: true })
    }

    pub(super) fn open_stream(input: &Arc<Input>, choice: &Choice) -> Outcome<Self> {
        let mut index = Index::default();
        let (schema, has_its_end) =
            walk_stream(input, &mut |schema, frame| index.add(schema, frame))?;
        if !has_its_end && !choice.allows_unterminated {
            let cause = "the stream has no end marker, so batches may be missing";
            return Err(Problem::CutOff(cause.into()).with_remedy(Remedy::AllowUnterminated));
        }
        Ok(Self { input: input.clone(), schema: schema.into(), index, has_its_end })
    }

    fn frame(&self, start: usize) -> Outcome<Frame> {
        Frame::at(&self.input, start)?.ok_or_else(|| unreadable(start))
    }

    /// Gives the size of the dictionary, with the values that it had before.
    fn add_dictionary(&self, start: usize, known: &mut Dictionaries) -> Outcome<usize> {
        let frame = self.frame(start)?;
        let message = frame.message()?;
        let dictionary = message.header_as_dictionary_batch().ok_or_else(|| unreadable(start))?;
        let values = dictionary.data().ok_or_else(|| unreadable(start))?;
        let body = Body::of(&frame, values, None::<std::iter::Empty<_>>)?;
        Input::check_size(body.decoded_bytes(&self.input, &[0])?)?;
        let (bytes, known) = (body.read(&self.input, &[0])?, Arc::make_mut(known));
        read_dictionary(&bytes, dictionary, &self.schema, known, &message.version())?;
        let whole = known.get(&dictionary.id()).filter(|_| dictionary.isDelta());
        Ok(whole.map_or(bytes.len(), |values| values.get_buffer_memory_size()))
    }

    fn unit(
        &self,
        start: usize,
        columns: &[usize],
        rows: Range<usize>,
        known: &Dictionaries,
    ) -> Outcome<Unit> {
        let frame = self.frame(start)?;
        let body = body_of(&frame, &self.schema)?.filter(|body| body.rows >= rows.end);
        let body = body.ok_or_else(|| unreadable(start))?;
        let is_decoded =
            |&it: &usize| !body.is_worth_storing(it, self.schema.field(it).data_type());
        let decoded: Vec<usize> = columns.iter().copied().filter(is_decoded).collect();
        let bitmaps = (columns.len() - decoded.len()).saturating_mul(body.rows / 8);
        let bytes = body
            .decoded_bytes(&self.input, &decoded)?
            .saturating_add(bitmaps.min(frame.body.len()));
        let is_sparse =
            bytes < Input::check_size(if decoded.is_empty() { 0 } else { frame.body.len() })? / 2;
        let is_quick = decoded.is_empty() && !columns.iter().any(|&it| body.has_nulls(it));
        let (schema, columns, known) = (self.schema.clone(), columns.to_vec(), known.clone());
        let part = self.input.part(columns.len(), move |input| {
            let mut arrays = Vec::new().into_iter();
            if !decoded.is_empty() {
                let (message, bytes) = (frame.message()?, body.read(input, &decoded)?);
                let batch = message.header_as_record_batch().ok_or_else(|| unreadable(start))?;
                let (projection, version) = (Some(&decoded[..]), message.version());
                let batch =
                    read_record_batch(&bytes, batch, schema.clone(), &known, projection, &version)?;
                let keep = |array: &ArrayRef| match is_sparse {
                    true => detached(array.to_data()).map(make_array),
                    false => Ok(array.clone()),
                };
                arrays = batch.columns().iter().map(keep).collect::<Outcome<Vec<_>>>()?.into_iter();
            }
            let values = |&column: &usize| match body.stored(input, column, schema.field(column))? {
                Some(stored) => Ok(Values::Stored(stored)),
                None => arrays.next().map(Values::Decoded).ok_or_else(|| unreadable(start)),
            };
            Ok(vec![Chunk::new(body.rows, columns.iter().map(values).collect::<Outcome<_>>()?)])
        });
        Ok(Unit { is_quick, ..Unit::new(vec![part], rows, bytes) })
    }
}

/// A copy, so that a small part of a message does not keep all of it. Dictionaries lie in others.
fn detached(data: ArrayData) -> Outcome<ArrayData> {
    let copy = |buffer: &Buffer| Buffer::from(buffer.as_slice());
    let nulls =
        data.nulls().map(|it| BooleanBuffer::new(copy(it.buffer()), it.offset(), it.len()).into());
    let buffers = data.buffers().iter().map(copy).collect();
    let children = match data.data_type() {
        DataType::Dictionary(..) => data.child_data().to_vec(),
        _ => data.child_data().iter().cloned().map(detached).collect::<Outcome<_>>()?,
    };
    Ok(data.into_builder().nulls(nulls).buffers(buffers).child_data(children).build()?)
}

impl Reader for Ipc {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn rows(&self) -> usize {
        self.index.messages.iter().filter_map(|(_, rows)| *rows).fold(0, usize::saturating_add)
    }

    fn text_bytes(&self, column: usize) -> usize {
        self.index.columns.get(column).map_or(0, |(text, _)| *text)
    }

    fn is_stored(&self, column: usize) -> bool {
        self.index.columns.get(column).is_none_or(|(_, is_decoded)| !is_decoded)
    }

    fn warning(&self) -> Option<&'static str> {
        (!self.has_its_end).then_some(NO_END_MARKER)
    }

    fn units(self: Box<Self>, columns: Vec<usize>, mut rest: Range<usize>, _: usize) -> Units {
        let (mut known, is_whole) = (Dictionaries::default(), rest.len() == self.rows());
        let mut new_dictionaries = 0;
        Box::new((0..self.index.messages.len()).filter_map(move |index| match self.index.messages
            [index]
        {
            _ if rest.is_empty() && !is_whole => None,
            (start, None) => {
                let added = self.add_dictionary(start, &mut known);
                added.map(|bytes| new_dictionaries += bytes).err().map(Err)
            }
            (start, Some(all)) => {
                let rows = next_rows(&mut rest, all);
                let kept = mem::take(&mut new_dictionaries);
                let with_kept =
                    |unit: Unit| Unit { bytes: unit.bytes.saturating_add(kept), ..unit };
                (is_whole || !rows.is_empty())
                    .then(|| self.unit(start, &columns, rows, &known).map(with_kept))
            }
        }))
    }
}
