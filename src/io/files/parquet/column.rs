//! A file's columns. Each has a Parquet schema of its own, so that the work on one does not grow with the
//! number of the others, and so that one that cannot be read leaves the others readable.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use arrow_array::RecordBatchReader;
use arrow_schema::{DataType, Field, FieldRef, Fields, Schema, SchemaRef};
use parquet::arrow::{
    ARROW_SCHEMA_META_KEY, FieldLevels, ProjectionMask, parquet_to_arrow_field_levels,
};
use parquet::file::metadata::FileMetaData;
use parquet::schema::types::{ColumnDescPtr, SchemaDescriptor, Type, TypePtr};

use super::convert::LeafConversion;
use super::footer::{Footer, is_all_dictionary_encoded};
use super::leaves::{leaves, map_leaves, slots_of_null_lists, with_raw_leaves};
use super::spark::Calendars;
use super::types::{LeafType, TimeRules};
use super::{dictionaries, hints, pages};
use crate::io::dataset::least_bytes;
use crate::io::fields::{children, keys_for, narrow_key_capacity};
use crate::io::files::pandas::PandasMetadata;
use crate::io::files::reader::DictionarySize;
use crate::io::files::{FileResult, Problem};
use crate::io::loader::ScanOptions;

/// A column that can be decoded.
pub(super) struct ParquetColumn {
    pub(super) field: FieldRef,
    pub(super) levels: FieldLevels,
    pub(super) leaves: Vec<Leaf>,
    /// The sizes of the dictionaries with keys of 8 or 16 bits, if the column is chosen.
    pub(super) dictionaries: Vec<DictionarySize>,
}

pub(super) struct Leaf {
    /// The leaf's position among the column chunks of a row group.
    pub(super) position: usize,
    pub(super) descriptor: ColumnDescPtr,
    pub(super) conversion: Option<LeafConversion>,
    pub(super) text: TextCopying,
    /// The bytes that a value takes while it is decoded, with its levels and without its text.
    pub(super) slot_bytes: usize,
    /// The bytes that a null fixed-size list inside another list takes.
    pub(super) null_list_bytes: usize,
}

impl Leaf {
    pub(super) fn is_repeated(&self) -> bool {
        self.descriptor.max_rep_level() > 0
    }
}

/// Whether the entries of a dictionary page are copied for each key that refers to them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum TextCopying {
    /// The leaf has views, or values of one size.
    NotCopied,
    Copied,
    /// The leaf has categories. They are copied in a batch that also has values without keys.
    CopiedOutsideDictionary,
}

impl TextCopying {
    fn of(data_type: &DataType) -> Self {
        use DataType::*;
        match data_type {
            Utf8 | LargeUtf8 | Binary | LargeBinary => Self::Copied,
            Dictionary(..) => Self::CopiedOutsideDictionary,
            _ => Self::NotCopied,
        }
    }
}

/// A file's schema, and for each of its fields the column or why that cannot be read.
#[derive(Clone)]
pub(super) struct FileColumns {
    pub(super) schema: SchemaRef,
    pub(super) columns: Arc<[Result<ParquetColumn, String>]>,
}

/// Returns a file's columns. That takes longer than parsing its footer, and a folder's files mostly have the same.
/// So each thread that opens files keeps those of its last one. Such threads serve only one dataset.
pub(super) fn columns_of(footer: &Footer, scan: &ScanOptions) -> FileResult<FileColumns> {
    thread_local! {
        static LAST: RefCell<Option<(FileMetaData, bool, FileColumns)>> = const { RefCell::new(None) };
    }
    let own = footer.metadata.file_metadata();
    let is_same = |(last, int96_nanoseconds, _): &&(FileMetaData, bool, _)| {
        (last.schema(), last.key_value_metadata(), last.created_by(), *int96_nanoseconds)
            == (own.schema(), own.key_value_metadata(), own.created_by(), scan.int96_nanoseconds)
    };
    if let Some(known) =
        LAST.with_borrow(|last| last.as_ref().filter(is_same).map(|it| it.2.clone()))
    {
        return Ok(known);
    }
    let hints = footer.value_of(ARROW_SCHEMA_META_KEY).and_then(hints::parse);
    let hints = hints.unwrap_or_else(Schema::empty);
    let columns = build_columns(footer, &hints, scan)?;
    // The keys and the order of categories depend on a file's pages.
    let mut all_leaves = hints.fields().iter().flat_map(|hint| leaves(hint));
    if !all_leaves.any(|leaf| matches!(leaf.data_type(), DataType::Dictionary(..))) {
        LAST.set(Some((own.clone(), scan.int96_nanoseconds, columns.clone())));
    }
    Ok(columns)
}

fn build_columns(footer: &Footer, hints: &Schema, scan: &ScanOptions) -> FileResult<FileColumns> {
    let hints_by_name: HashMap<_, _> = hints.fields().iter().map(|it| (&**it.name(), it)).collect();
    let calendars = Calendars::of(footer);
    let rules = TimeRules { calendars, int96_nanoseconds: scan.int96_nanoseconds };
    let metadata = Schema::empty().with_metadata(metadata_of(footer, hints, calendars));
    let chosen = chosen_names(scan, &metadata);

    let schema = footer.metadata.file_metadata().schema_descr();
    let roots: Vec<_> =
        (0..schema.num_columns()).map(|it| schema.get_column_root_idx(it)).collect();
    let mut fields = Vec::new();
    let mut columns = Vec::new();
    let mut leaves = 0..0;
    // A group without leaves has no field.
    for run in roots.chunk_by(|a, b| a == b) {
        leaves = leaves.end..leaves.end + run.len();
        let root = &schema.root_schema().get_fields()[run[0]];
        // The position tells columns of the same name apart.
        let hint = hints.fields().get(run[0]).filter(|hint| hint.name() == root.name());
        let hint = hint.or_else(|| hints_by_name.get(root.name()).copied());
        let is_chosen = chosen.as_ref().is_none_or(|names| names.contains(root.name()));
        let builder =
            ParquetColumnBuilder { footer, rules, root, positions: leaves.clone(), is_chosen };
        let column = builder.build(hint.map(Arc::as_ref))?;
        fields.push(match &column {
            Ok(column) => column.field.clone(),
            Err(_) => Arc::new(Field::new(root.name(), DataType::Null, true)),
        });
        columns.push(column);
    }
    Ok(FileColumns {
        schema: Schema::new_with_metadata(fields, metadata.metadata).into(),
        columns: columns.into(),
    })
}

/// Returns the names of the columns that will be read, unless all will. pandas' metadata can add
/// those of an index.
fn chosen_names(scan: &ScanOptions, metadata: &Schema) -> Option<HashSet<String>> {
    let names = scan.columns.as_ref()?.iter().cloned();
    let frame = scan.reads_index.then(|| PandasMetadata::of(metadata)).flatten();
    Some(names.chain(frame.into_iter().flat_map(|frame| frame.levels)).collect())
}

fn metadata_of(footer: &Footer, hints: &Schema, calendars: Calendars) -> HashMap<String, String> {
    let of_hints = hints.metadata().iter().map(|(key, value)| (key.clone(), value.clone()));
    let pairs = footer.metadata.file_metadata().key_value_metadata().into_iter().flatten();
    let of_footer = pairs.filter_map(|pair| Some((pair.key.clone(), pair.value.clone()?)));
    let all = of_hints.chain(of_footer);
    all.filter(|(key, _)| key != ARROW_SCHEMA_META_KEY && !calendars.is_stale(key)).collect()
}

struct ParquetColumnBuilder<'a> {
    footer: &'a Footer,
    rules: TimeRules,
    root: &'a TypePtr,
    positions: Range<usize>,
    /// Whether the column will be read. The pages of other columns are not looked at, so their keys
    /// are not widened.
    is_chosen: bool,
}

impl ParquetColumnBuilder<'_> {
    fn build(&self, hint: Option<&Field>) -> FileResult<Result<ParquetColumn, String>> {
        let unreadable = |problem: Problem| {
            let detail = match problem {
                Problem::Corrupt(detail) | Problem::Unsupported(detail) => detail,
                other => other.describe().1,
            };
            format!("the column {:?} has a type that cannot be read: {detail}", self.root.name())
        };
        let plain = match self.resolve(self.root.clone(), None) {
            Ok((_, plain)) => plain,
            Err(problem) => return Ok(Err(unreadable(problem))),
        };
        let suits = |hint: &&Field| leaves(hint).len() == self.positions.len() && is_sound(hint);
        if let Some(hint) = hint.filter(suits) {
            let types = self.leaf_types(&plain, Some(hint));
            let (request, dictionaries) = self.request(hint, &types)?;
            if let Ok(column) = self.column(&types, Some(request)) {
                return Ok(Ok(ParquetColumn { dictionaries, ..column }));
            }
        }
        Ok(self.column(&self.leaf_types(&plain, None), None).map_err(unreadable))
    }

    fn descriptors(&self) -> &[ColumnDescPtr] {
        &self.footer.metadata.file_metadata().schema_descr().columns()[self.positions.clone()]
    }

    fn leaf_types<'a>(&'a self, plain: &'a Field, hint: Option<&'a Field>) -> Vec<LeafType<'a>> {
        let mut hints = hint.map(leaves).unwrap_or_default().into_iter();
        let leaf_type = |(descriptor, plain): (&'a ColumnDescPtr, &'a Field)| LeafType {
            descriptor,
            plain: plain.data_type(),
            hint: hints.next(),
        };
        self.descriptors().iter().zip(leaves(plain)).map(leaf_type).collect()
    }

    /// Returns the field to ask the `parquet` crate for, and the dictionaries that decided its
    /// keys.
    fn request(
        &self,
        hint: &Field,
        types: &[LeafType],
    ) -> FileResult<(Field, Vec<DictionarySize>)> {
        let mut all_keys = Vec::new();
        let mut all_sizes = Vec::new();
        for (leaf, position) in types.iter().zip(self.positions.clone()) {
            let mut longest = 0;
            if self.is_chosen && leaf.keys().and_then(narrow_key_capacity).is_some() {
                let sizes;
                (sizes, longest) = dictionaries::sizes(self.footer, position)?;
                all_sizes.extend(sizes);
            }
            // The `parquet` crate needs the dictionary's length itself to be a valid key.
            all_keys.push(leaf.keys().map(|keys| keys_for(keys, longest.saturating_add(1))));
        }
        let request = map_leaves(hint, |leaf, hint| {
            let is_ordered = hint.dict_is_ordered() == Some(true)
                && self.keeps_order(self.positions.start + leaf);
            let data_type = types[leaf].request(self.rules, all_keys[leaf].take());
            hint.clone().with_data_type(data_type).with_dict_is_ordered(is_ordered)
        });
        Ok((request, all_sizes))
    }

    /// Returns whether a leaf keeps the order of its categories. Only dictionary pages tell that
    /// order, so it is lost where a chunk has values outside them.
    fn keeps_order(&self, leaf: usize) -> bool {
        let mut chunks = self.footer.nonempty_groups().map(|group| self.footer.chunk(group, leaf));
        chunks.all(|chunk| is_all_dictionary_encoded(chunk) != Some(false))
    }

    fn column(&self, types: &[LeafType], request: Option<Field>) -> FileResult<ParquetColumn> {
        let conversions: Vec<_> = types.iter().map(|leaf| leaf.conversion(self.rules)).collect();
        let mut is_raw = conversions.iter().map(|it| it.is_some_and(LeafConversion::is_raw));
        let (levels, decoded) = self.resolve(with_raw_leaves(self.root, &mut is_raw)?, request)?;
        let field = map_leaves(&decoded, |leaf, decoded| types[leaf].finish(decoded, self.rules));

        let decoded_leaves = leaves(&decoded);
        let null_slots = slots_of_null_lists(&decoded);
        let leaf_at = |(leaf, descriptor): (usize, &ColumnDescPtr)| {
            let data_type = decoded_leaves[leaf].data_type();
            let slot_bytes = least_bytes(data_type, 1) + 2 * size_of::<i16>();
            let null_slots = Some(null_slots[leaf]).filter(|&slots| slots > 1).unwrap_or(0);
            Leaf {
                position: self.positions.start + leaf,
                descriptor: descriptor.clone(),
                conversion: conversions[leaf],
                text: TextCopying::of(data_type),
                slot_bytes,
                null_list_bytes: null_slots.saturating_mul(slot_bytes),
            }
        };
        let leaves = self.descriptors().iter().enumerate().map(leaf_at).collect();
        Ok(ParquetColumn { field: field.into(), levels, leaves, dictionaries: Vec::new() })
    }

    /// Returns the levels and the field that the `parquet` crate decodes a column as. The crate
    /// tells those only through a decoder.
    fn resolve(
        &self,
        root: TypePtr,
        request: Option<Field>,
    ) -> FileResult<(FieldLevels, FieldRef)> {
        let message = Type::group_type_builder("schema").with_fields(vec![root]).build()?;
        let schema = SchemaDescriptor::new(message.into());
        let request = request.map(|field| Fields::from(vec![field]));
        let levels =
            parquet_to_arrow_field_levels(&schema, ProjectionMask::all(), request.as_ref())?;
        let decoded = pages::decode(&levels, &self.footer.metadata, Vec::new(), 1, None)?.schema();
        match decoded.fields().first().filter(|field| leaves(field).len() == self.positions.len()) {
            Some(field) => Ok((levels, field.clone())),
            None => Err(Problem::Unsupported("a map's keys or values are empty groups".into())),
        }
    }
}

/// Returns whether a hint is a possible type. arrow-rs parses a fixed-size list of any length, even
/// a negative one.
fn is_sound(hint: &Field) -> bool {
    let mut children = children(hint.data_type()).into_iter().flatten();
    !matches!(hint.data_type(), DataType::FixedSizeList(_, ..0)) && children.all(|it| is_sound(it))
}
