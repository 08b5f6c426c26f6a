//! pandas' metadata for several files as one frame. Each file describes only its own index and dtypes.

use std::collections::{HashMap, HashSet};
use std::mem;

use arrow_schema::{DataType, Field, FieldRef, Schema};
use serde_json::{Map, Value, json};

pub(super) const KEY: &str = "pandas";

/// A named RangeIndex, which pandas stores in its metadata and not as a column.
#[derive(Clone, Debug)]
pub(super) struct NamedRange {
    pub(super) name: String,
    pub(super) start: i64,
    pub(super) step: i64,
    pub(super) len: usize,
}

/// One file's metadata.
pub(super) struct Frame {
    metadata: Map<String, Value>,
    /// The columns that hold the levels of its index.
    pub(super) levels: Vec<String>,
    /// Its name is none of the file's columns.
    pub(super) range: Option<NamedRange>,
}

impl Frame {
    /// Metadata that pandas did not write is left alone.
    pub(super) fn of(schema: &Schema) -> Option<Self> {
        let metadata: Map<_, _> = serde_json::from_str(schema.metadata().get(KEY)?).ok()?;
        let index = metadata.get("index_columns")?.as_array()?;
        let levels = index.iter().filter_map(|level| Some(level.as_str()?.to_owned())).collect();
        let range =
            index.iter().find_map(named_range).filter(|it| schema.index_of(&it.name).is_err());
        Some(Self { metadata, levels, range })
    }
}

fn named_range(level: &Value) -> Option<NamedRange> {
    let name = match level.get("name")? {
        Value::Null => return None,
        Value::String(name) => name.clone(),
        other => other.to_string(),
    };
    let [start, stop, step] = ["start", "stop", "step"].map(|key| level.get(key)?.as_i64());
    let (start, step) = (start?, step.filter(|&step| step != 0)?);
    let span = (i128::from(stop?) - i128::from(start)) * i128::from(step.signum());
    let len = (span.max(0) as u128).div_ceil(step.unsigned_abs().into()).try_into().ok()?;
    Some(NamedRange { name, start, step, len })
}

/// pyarrow's name for the column of an unnamed level.
fn is_unnamed_level(name: &str) -> bool {
    name.starts_with("__index_level_") && name.ends_with("__")
}

fn field_name(entry: &Value) -> Option<&str> {
    entry.get("field_name").or(entry.get("name"))?.as_str()
}

/// The metadata of all the files that were added.
#[derive(Default)]
pub(super) struct Frames {
    first: Option<Map<String, Value>>,
    /// Those of the first file with rows.
    levels: Option<Vec<String>>,
    do_levels_differ: bool,
    /// Each column's entry for each type that it has.
    entries: HashMap<String, Vec<(DataType, Value)>>,
}

impl Frames {
    /// A range that became a column must be among the frame's levels.
    pub(super) fn add<'a>(
        &mut self,
        frame: Option<Frame>,
        fields: impl Iterator<Item = &'a FieldRef>,
        rows: usize,
    ) {
        let levels = frame.as_ref().map(|frame| frame.levels.clone()).unwrap_or_default();
        if rows > 0 {
            self.do_levels_differ |= *self.levels.get_or_insert_with(|| levels.clone()) != levels;
        }
        let Some(Frame { mut metadata, .. }) = frame else { return };
        let types: HashMap<&str, _> =
            fields.map(|it| (it.name().as_str(), it.data_type())).collect();
        let entries = metadata.get_mut("columns").and_then(Value::as_array_mut);
        for entry in entries.map(mem::take).unwrap_or_default() {
            let Some(name) = field_name(&entry) else { continue };
            // A partition's column has an entry too, for a type that it no longer has.
            let data_type = types.get(name).copied().unwrap_or(&DataType::Null);
            let known = self.entries.entry(name.into()).or_default();
            let is_same = |(kind, other): &(DataType, Value)| {
                kind == data_type && other["numpy_type"] == entry["numpy_type"]
            };
            if !known.iter().any(is_same) {
                known.push((data_type.clone(), entry));
            }
        }
        self.first.get_or_insert(metadata);
    }

    /// The index that all files have. Where they differ there is none, and its levels are plain columns.
    pub(super) fn levels(&self) -> &[String] {
        self.levels.as_deref().filter(|_| !self.do_levels_differ).unwrap_or_default()
    }

    /// Whether a column is what pandas keeps of a filtered frame's row numbers, in only some files.
    pub(super) fn is_stray_row_numbers(&self, field: &Field) -> bool {
        let is_integer = field.data_type().is_integer() || field.data_type().is_null();
        is_integer
            && is_unnamed_level(field.name())
            && self.entries.contains_key(field.name())
            && !self.levels().contains(field.name())
    }

    /// The metadata of a frame of these columns, if pandas wrote any of the files.
    pub(super) fn describe(&self, fields: &[FieldRef], rows: usize) -> Option<String> {
        let mut metadata = self.first.clone()?;
        let index = match self.levels() {
            [] => json!([{"kind": "range", "name": null, "start": 0, "stop": rows, "step": 1}]),
            levels => json!(levels),
        };
        let mut seen = HashSet::new();
        let distinct = fields.iter().filter(|field| seen.insert(field.name()));
        metadata.insert("index_columns".into(), index);
        metadata.insert("columns".into(), distinct.filter_map(|it| self.entry_of(it)).collect());
        Some(Value::Object(metadata).to_string())
    }

    fn entry_of(&self, field: &Field) -> Option<Value> {
        let (known, common) = (self.entries.get(field.name())?, field.data_type());
        let is_same = |own: &DataType| match (own, common) {
            (DataType::Dictionary(_, own), DataType::Dictionary(_, common)) => own == common,
            _ => own == common,
        };
        // Where one file has a dtype that holds nulls, the column does.
        let is_masked = |entry: &Value| {
            let dtype = entry["numpy_type"].as_str().unwrap_or_default();
            ["Int", "UInt", "Float", "boolean"].iter().any(|start| dtype.starts_with(start))
        };
        let wants_mask = known.iter().any(|(_, entry)| is_masked(entry));
        let fitting =
            known.iter().find(|(own, entry)| is_same(own) && is_masked(entry) == wants_mask);
        let mut entry = fitting.unwrap_or(known.first()?).1.as_object()?.clone();
        if fitting.is_none() {
            let (pandas_type, numpy_type) =
                match wants_mask && (common.is_integer() || common.is_floating()) {
                    true => (common.to_string().to_lowercase(), common.to_string()),
                    false => ("object".into(), "object".into()),
                };
            entry.insert("pandas_type".into(), pandas_type.into());
            entry.insert("numpy_type".into(), numpy_type.into());
            entry.insert("metadata".into(), Value::Null);
        }
        if is_unnamed_level(field.name()) && !self.levels().contains(field.name()) {
            entry.insert("name".into(), field.name().as_str().into());
        }
        Some(entry.into())
    }
}
