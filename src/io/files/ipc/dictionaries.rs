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
use crate::io::fields::{children, narrow_key_capacity};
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
    /// Each version is a dictionary followed by its deltas, and replaces the version before it.
    all: Vec<Vec<DictionaryMessage>>,
}

/// The message of a dictionary or of one of its deltas.
struct DictionaryMessage {
    position: usize,
    start: usize,
    body: Range<usize>,
    /// The number of values in the dictionary once this message is added.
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

    /// Returns the sizes of a column's dictionaries whose keys have 8 or 16 bits. It reads those,
    /// and leaves the others out.
    ///
    /// The dictionaries of different members of a column are never merged with each other. So the
    /// first versions of all members count as the longest among them, and likewise each later
    /// version.
    pub(super) fn sizes(
        &self,
        input: &InputFile,
        column: &FieldRef,
    ) -> FileResult<Vec<DictionarySize>> {
        let mut sizes: Vec<(DefaultHasher, usize)> = Vec::new();
        for (id, keys, _) in all_dictionaries([column]) {
            let Some(capacity) = narrow_key_capacity(keys) else { continue };
            let versions = &self.0[&id].all;
            sizes.resize_with(sizes.len().max(versions.len()), Default::default);
            for ((hasher, longest), parts) in sizes.iter_mut().zip(versions) {
                let len = parts[parts.len() - 1].len;
                *longest = len.min(capacity).max(*longest);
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
    /// The version that was read last for each id, and its values.
    latest: HashMap<i64, (usize, ArrayRef)>,
    /// The bytes that were read since the caller last took this count.
    pub(super) new_bytes: usize,
}

impl DictionaryReader {
    /// Returns the dictionaries that the message at this position needs for these columns.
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
        let schema = Arc::new(Schema::new([field.clone()]));
        let len = parts[parts.len() - 1].len;
        let mut arrays = Vec::new();
        let mut bytes = 0_usize;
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

/// Joins a dictionary and its deltas into one array.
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

/// Returns whether several rows of this type can refer to one item. Joining such arrays copies the
/// item for each row, so no header bounds the result.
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
    /// The number of values that came before the message, for each dictionary that has later deltas
    /// too.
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

/// Returns the dictionaries at any depth, except those within the values of another.
fn outer_dictionaries<'a>(fields: impl IntoIterator<Item = &'a FieldRef>) -> Vec<Encoding<'a>> {
    let mut found = Vec::new();
    let mut unseen = Vec::from_iter(fields);
    while let Some(field) = unseen.pop() {
        found.extend(encoding_of(field));
        unseen.extend(child_fields(field.data_type()));
    }
    found
}

fn all_dictionaries<'a>(fields: impl IntoIterator<Item = &'a FieldRef>) -> Vec<Encoding<'a>> {
    let mut found = Vec::new();
    let mut unseen = outer_dictionaries(fields);
    while let Some(encoding @ (_, _, values)) = unseen.pop() {
        found.push(encoding);
        unseen.extend(outer_dictionaries(child_fields(values)));
    }
    found
}

/// Returns the fields of a type's children. A dictionary has none, since its values have no field.
fn child_fields(data_type: &DataType) -> Vec<&FieldRef> {
    use DataType::*;
    match data_type {
        Union(members, _) => members.iter().map(|(_, member)| member).collect(),
        RunEndEncoded(ends, values) => vec![ends, values],
        other => children(other).into_iter().flatten().collect(),
    }
}
