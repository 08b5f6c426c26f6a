//! The dictionaries of a file or a stream.
//!
//! A dictionary is read once, together with all its deltas, and its batches share it. Arrow's reader
//! would make a longer copy for each delta.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hasher};
use std::ops::Range;
use std::slice;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, new_empty_array};
use arrow_data::ArrayData;
use arrow_ipc::DictionaryBatch;
use arrow_schema::{DataType, Field, FieldRef, Schema};
use arrow_select::concat::concat;

use super::body::BatchBody;
use super::frames::{MessageFrame, unreadable};
use crate::column::Layout;
use crate::io::fields::children;
use crate::io::files::input::InputFile;
use crate::io::files::reader::DictionarySize;
use crate::io::files::{FileResult, Problem};
use crate::system::MIB;
use crate::system::cut;

/// Merging dictionaries takes about this much for each value, even for one that has no bytes.
const MERGE_BYTES_PER_VALUE: usize = 16;

/// Where each dictionary lies, by its id. A position counts the batches and dictionaries in the order
/// in which they are to be read.
pub(super) struct DictionaryIndex(HashMap<i64, DictionaryVersions>);

struct DictionaryVersions {
    value_type: DataType,
    /// Each is a dictionary and then its deltas, and replaces the one before it.
    all: Vec<Vec<DictionaryMessage>>,
}

/// One message.
struct DictionaryMessage {
    position: usize,
    start: usize,
    body: Range<usize>,
    /// How many values the dictionary has once this part is added.
    len: usize,
}

impl DictionaryIndex {
    pub(super) fn of(schema: &Schema) -> FileResult<Self> {
        let mut by_id = HashMap::new();
        for (id, _, values) in all_dictionaries(schema.fields()) {
            let new = || DictionaryVersions { value_type: values.clone(), all: Vec::new() };
            // This also keeps a dictionary from holding itself.
            if by_id.entry(id).or_insert_with(new).value_type != *values {
                return Err(Problem::corrupt(format!("its dictionary {id} has two types")));
            }
        }
        Ok(Self(by_id))
    }

    pub(super) fn add(
        &mut self,
        position: usize,
        frame: &MessageFrame,
        header: DictionaryBatch<'_>,
    ) -> FileResult<()> {
        let refuse = || unreadable(frame.start);
        let versions = &mut self.0.get_mut(&header.id()).ok_or_else(refuse)?.all;
        if !header.isDelta() {
            versions.push(Vec::new());
        }
        let parts = versions.last_mut().ok_or_else(refuse)?;
        let added = header.data().and_then(|values| usize::try_from(values.length()).ok());
        let len = parts.last().map_or(0, |it| it.len).saturating_add(added.ok_or_else(refuse)?);
        parts.push(DictionaryMessage {
            position,
            start: frame.start,
            body: frame.body.clone(),
            len,
        });
        Ok(())
    }

    pub(super) fn has_replacements(&self) -> bool {
        self.0.values().any(|versions| versions.all.len() > 1)
    }

    /// It reads the dictionaries whose keys have 8 or 16 bits, and leaves the others out.
    ///
    /// Those of different members of a column are never merged with each other. So the first of each
    /// member count together as the longest of them, and likewise their replacements.
    pub(super) fn sizes(
        &self,
        input: &InputFile,
        column: &FieldRef,
    ) -> FileResult<Vec<DictionarySize>> {
        let mut sizes: Vec<(DefaultHasher, usize)> = Vec::new();
        for (id, keys, _) in all_dictionaries([column]) {
            let nameable = match keys {
                DataType::Int8 => 1 << 7,
                DataType::UInt8 => 1 << 8,
                DataType::Int16 => 1 << 15,
                DataType::UInt16 => 1 << 16,
                _ => continue,
            };
            let versions = &self.0[&id].all;
            sizes.resize_with(sizes.len().max(versions.len()), Default::default);
            for ((hasher, longest), parts) in sizes.iter_mut().zip(versions) {
                let len = parts[parts.len() - 1].len;
                *longest = len.min(nameable).max(*longest);
                hasher.write_usize(len);
                for piece in parts.iter().flat_map(|part| cut(part.body.clone(), MIB)) {
                    hasher.write(&input.read(piece)?);
                }
            }
        }
        let size = |(hasher, len): (DefaultHasher, _)| DictionarySize {
            fingerprint: hasher.finish(),
            len,
        };
        Ok(sizes.into_iter().map(size).collect())
    }
}

/// Reads a dictionary when a message first needs it, and keeps it until it is replaced.
#[derive(Default)]
pub(super) struct DictionaryReader {
    /// For each id, which version was read last, and its values.
    latest: HashMap<i64, (usize, ArrayRef)>,
    /// What was read since the caller last took this count.
    pub(super) new_bytes: usize,
}

impl DictionaryReader {
    /// What the message at this position needs for these of its columns.
    pub(super) fn at(
        &mut self,
        input: &InputFile,
        index: &DictionaryIndex,
        position: usize,
        columns: &[FieldRef],
    ) -> FileResult<MessageDictionaries> {
        let mut needed = MessageDictionaries::default();
        for (id, ..) in outer_dictionaries(columns) {
            let DictionaryVersions { value_type, all } = &index.0[&id];
            let begun = all.partition_point(|parts| parts[0].position < position);
            // A column of nulls may come before its dictionary.
            let Some(version) = begun.checked_sub(1) else { continue };
            let parts = &all[version];
            let values = match self.latest.get(&id) {
                Some((latest, values)) if *latest == version => values.clone(),
                _ => self.read(input, index, value_type, parts)?,
            };
            self.latest.insert(id, (version, values.clone()));
            let known = parts[parts.partition_point(|part| part.position < position) - 1].len;
            if known < values.len() {
                needed.known.insert(id, known);
            }
            needed.values.insert(id, values);
        }
        Ok(needed)
    }

    fn read(
        &mut self,
        input: &InputFile,
        index: &DictionaryIndex,
        value_type: &DataType,
        parts: &[DictionaryMessage],
    ) -> FileResult<ArrayRef> {
        let field = Arc::new(Field::new("values", value_type.clone(), true));
        let (schema, mut arrays) = (Arc::new(Schema::new([field.clone()])), Vec::new());
        let (len, mut bytes) = (parts[parts.len() - 1].len, 0_usize);
        InputFile::check_size(len.saturating_mul(MERGE_BYTES_PER_VALUE))?;
        for part in parts {
            let frame = MessageFrame::listed_at(input, part.start)?;
            let header = frame.message()?.header_as_dictionary_batch().and_then(|it| it.data());
            let body =
                BatchBody::of(&frame, header.ok_or_else(|| unreadable(part.start))?, &schema)?;
            let selection = body.select(&[0]);
            bytes = InputFile::check_size(bytes.saturating_add(selection.bytes(input)?))?;
            let inner = self.at(input, index, part.position, slice::from_ref(&field))?;
            arrays.extend(selection.decode(input, &schema, &inner)?);
        }
        self.new_bytes = self.new_bytes.saturating_add(bytes);
        join(value_type, arrays)
    }
}

/// A dictionary and its deltas as one array.
fn join(value_type: &DataType, mut parts: Vec<ArrayRef>) -> FileResult<ArrayRef> {
    parts.retain(|part| !part.is_empty());
    if parts.len() < 2 {
        return Ok(parts.pop().unwrap_or_else(|| new_empty_array(value_type)));
    }
    if can_share_items(value_type) {
        return Err(Problem::Unsupported("a dictionary of unions or list views has deltas".into()));
    }
    let parts: Vec<&dyn Array> = parts.iter().map(AsRef::as_ref).collect();
    let whole = concat(&parts).map_err(|error| {
        Problem::Unsupported(format!("a dictionary cannot be joined with its deltas: {error}"))
    })?;
    // Views keep a buffer for each delta, and every batch would go through all of those.
    if let Some(views) = whole.as_string_view_opt() {
        InputFile::check_size(views.total_buffer_bytes_used())?;
        return Ok(Arc::new(views.gc()));
    }
    if let Some(views) = whole.as_binary_view_opt() {
        InputFile::check_size(views.total_buffer_bytes_used())?;
        return Ok(Arc::new(views.gc()));
    }
    Ok(whole)
}

/// Joining such arrays copies an item for each row that names it, so no header bounds the result.
fn can_share_items(data_type: &DataType) -> bool {
    Layout::of(data_type).is_some_and(|layout| {
        matches!(layout, Layout::ListView(..) | Layout::DenseUnion(_))
            || layout.children().into_iter().any(can_share_items)
    })
}

/// The dictionaries of one message, by id.
#[derive(Default)]
pub(super) struct MessageDictionaries {
    pub(super) values: HashMap<i64, ArrayRef>,
    /// How many values came before the message, for those that have later deltas too.
    known: HashMap<i64, usize>,
}

impl MessageDictionaries {
    /// Refuses a key that names a value of a later delta.
    pub(super) fn check_keys(&self, field: &Field, array: &dyn Array) -> FileResult<()> {
        if self.known.is_empty() { Ok(()) } else { self.check_keys_of(field, &array.to_data()) }
    }

    fn check_keys_of(&self, field: &Field, data: &ArrayData) -> FileResult<()> {
        if let Some(&known) = encoding_of(field).and_then(|(id, ..)| self.known.get(&id)) {
            let values = vec![data.child_data()[0].slice(0, known)];
            data.clone().into_builder().child_data(values).build()?;
        }
        for (child, data) in child_fields(field.data_type()).into_iter().zip(data.child_data()) {
            self.check_keys_of(child, data)?;
        }
        Ok(())
    }
}

/// A dictionary's id, and the types of its keys and its values.
type Encoding<'a> = (i64, &'a DataType, &'a DataType);

fn encoding_of(field: &Field) -> Option<Encoding<'_>> {
    let DataType::Dictionary(keys, values) = field.data_type() else { return None };
    #[allow(deprecated, reason = "Arrow's decoder finds a dictionary by this id too")]
    Some((field.dict_id()?, keys, values))
}

/// The dictionaries at any depth, but for those within the values of another.
fn outer_dictionaries<'a>(fields: impl IntoIterator<Item = &'a FieldRef>) -> Vec<Encoding<'a>> {
    let (mut found, mut unseen) = (Vec::new(), Vec::from_iter(fields));
    while let Some(field) = unseen.pop() {
        found.extend(encoding_of(field));
        unseen.extend(child_fields(field.data_type()));
    }
    found
}

fn all_dictionaries<'a>(fields: impl IntoIterator<Item = &'a FieldRef>) -> Vec<Encoding<'a>> {
    let (mut found, mut unseen) = (Vec::new(), outer_dictionaries(fields));
    while let Some(encoding @ (_, _, values)) = unseen.pop() {
        found.push(encoding);
        unseen.extend(outer_dictionaries(child_fields(values)));
    }
    found
}

/// A dictionary's values have no field, so it has none.
fn child_fields(data_type: &DataType) -> Vec<&FieldRef> {
    use DataType::*;
    match data_type {
        Union(members, _) => members.iter().map(|(_, member)| member).collect(),
        RunEndEncoded(ends, values) => vec![ends, values],
        other => children(other).into_iter().flatten().collect(),
    }
}
