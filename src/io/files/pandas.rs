//! pandas' metadata for several files as one frame. Each file describes only its own index and dtypes.

use std::collections::HashMap;

use arrow_schema::{DataType, Field, FieldRef, Schema};
use miniserde::json::{self, Number, Object, Value};

pub(super) const KEY: &str = "pandas";

/// A named RangeIndex, which pandas stores in its metadata and not as a column.
#[derive(Clone, Debug)]
pub(super) struct NamedRange {
    pub(super) name: String,
    pub(super) start: i64,
    pub(super) step: i64,
    pub(super) len: usize,
}

/// One file's pandas metadata.
pub(super) struct PandasMetadata {
    metadata: Object,
    /// The columns that hold the levels of its index.
    pub(super) levels: Vec<String>,
    /// The named RangeIndex, unless one of the file's columns has its name.
    pub(super) range: Option<NamedRange>,
}

impl PandasMetadata {
    /// Parses a schema's pandas metadata. It returns `None` for metadata that pandas did not write.
    pub(super) fn of(schema: &Schema) -> Option<Self> {
        let metadata: Object = json::from_str(schema.metadata().get(KEY)?).ok()?;
        let Value::Array(index) = metadata.get("index_columns")? else { return None };
        let levels = index.iter().filter_map(text).map(str::to_owned).collect();
        let range =
            index.iter().find_map(named_range).filter(|it| schema.index_of(&it.name).is_err());
        Some(Self { metadata, levels, range })
    }

    /// Turns the RangeIndex into a level that is stored as a column, with the entry that pyarrow
    /// needs for one.
    pub(super) fn store_range(&mut self, name: &str) {
        self.levels.push(name.into());
        let pairs = [
            ("name", name),
            ("field_name", name),
            ("pandas_type", "int64"),
            ("numpy_type", "int64"),
        ];
        let pairs = pairs.map(|(key, value)| (key.into(), Value::String(value.into())));
        let entry = pairs.into_iter().chain([("metadata".into(), Value::Null)]).collect();
        if let Some(Value::Array(entries)) = self.metadata.get_mut("columns") {
            entries.push(Value::Object(entry));
        }
    }
}

fn text(value: &Value) -> Option<&str> {
    if let Value::String(text) = value { Some(text) } else { None }
}

fn named_range(level: &Value) -> Option<NamedRange> {
    let Value::Object(level) = level else { return None };
    let name = match level.get("name")? {
        Value::Null => return None,
        Value::String(name) => name.clone(),
        other => json::to_string(other),
    };
    let [start, stop, step] = ["start", "stop", "step"].map(|key| match level.get(key)? {
        Value::Number(Number::I64(number)) => Some(*number),
        Value::Number(Number::U64(number)) => i64::try_from(*number).ok(),
        _ => None,
    });
    let start = start?;
    let step = step.filter(|&step| step != 0)?;
    let span = (i128::from(stop?) - i128::from(start)) * i128::from(step.signum());
    let len = (span.max(0) as u128).div_ceil(step.unsigned_abs().into()).try_into().ok()?;
    Some(NamedRange { name, start, step, len })
}

/// Returns whether this is pyarrow's name for the column of an unnamed level.
fn is_unnamed_level(name: &str) -> bool {
    name.starts_with("__index_level_") && name.ends_with("__")
}

fn dtype(entry: &Object) -> &str {
    entry.get("numpy_type").and_then(text).unwrap_or_default()
}

/// Returns whether the dtype is one of pandas' own numbers or Booleans, which hold nulls.
fn is_masked(entry: &Object) -> bool {
    ["Int", "UInt", "Float", "boolean"].iter().any(|start| dtype(entry).starts_with(start))
}

/// The metadata of all the files that were added.
#[derive(Default)]
pub(super) struct CommonPandasMetadata {
    first: Option<Object>,
    /// The metadata of the first file without rows. It is only a fallback, since an empty frame may
    /// have no columns and then says nothing of their labels.
    first_without_rows: Option<Object>,
    /// The index levels of the first file with rows.
    levels: Option<Vec<String>>,
    do_levels_differ: bool,
    /// Each column's entry for each type that it has.
    entries: HashMap<String, Vec<(DataType, Object)>>,
}

impl CommonPandasMetadata {
    pub(super) fn add<'a>(
        &mut self,
        frame: Option<PandasMetadata>,
        fields: impl Iterator<Item = &'a FieldRef>,
        rows: usize,
    ) {
        let levels = frame.as_ref().map(|frame| frame.levels.clone()).unwrap_or_default();
        if rows > 0 {
            self.do_levels_differ |= *self.levels.get_or_insert_with(|| levels.clone()) != levels;
        }
        let Some(PandasMetadata { mut metadata, .. }) = frame else { return };
        let types: HashMap<&str, _> =
            fields.map(|it| (it.name().as_str(), it.data_type())).collect();
        let Some(Value::Array(entries)) = metadata.remove("columns") else { return };
        for entry in entries {
            let Value::Object(entry) = entry else { continue };
            let Some(name) = entry.get("field_name").or(entry.get("name")).and_then(text) else {
                continue;
            };
            // A partition's column has an entry too, although the file does not hold it.
            let data_type = types.get(name).copied().unwrap_or(&DataType::Null);
            let known = self.entries.entry(name.into()).or_default();
            if !known.iter().any(|(own, other)| own == data_type && dtype(other) == dtype(&entry)) {
                known.push((data_type.clone(), entry));
            }
        }
        let first = if rows > 0 { &mut self.first } else { &mut self.first_without_rows };
        first.get_or_insert(metadata);
    }

    /// Returns the levels of the index that all files share. Where the files differ there is no
    /// index, and its levels are plain columns.
    pub(super) fn levels(&self) -> &[String] {
        self.levels.as_deref().filter(|_| !self.do_levels_differ).unwrap_or_default()
    }

    /// Returns whether a column holds the row numbers that pandas keeps for a filtered frame, in
    /// only some of the files.
    pub(super) fn is_stray_row_numbers(&self, field: &Field) -> bool {
        let is_integer = field.data_type().is_integer() || field.data_type().is_null();
        is_integer
            && is_unnamed_level(field.name())
            && self.entries.contains_key(field.name())
            && !self.levels().contains(field.name())
    }

    /// Returns the metadata of a frame of these columns, if pandas wrote any of the files.
    pub(super) fn describe(mut self, fields: &[FieldRef], rows: usize) -> Option<String> {
        let mut metadata = self.first.take().or(self.first_without_rows.take())?;
        let is_chosen = |level: &String| fields.iter().any(|field| field.name() == level);
        self.do_levels_differ |= !self.levels().iter().all(is_chosen);
        let numbers =
            format!(r#"[{{"kind":"range","name":null,"start":0,"stop":{rows},"step":1}}]"#);
        let index = match self.levels() {
            [] => json::from_str(&numbers).ok()?,
            levels => Value::Array(levels.iter().cloned().map(Value::String).collect()),
        };
        let entries = fields.iter().filter_map(|field| self.take_entry(field)).map(Value::Object);
        metadata.insert("columns".into(), Value::Array(entries.collect()));
        metadata.insert("index_columns".into(), index);
        Some(json::to_string(&metadata))
    }

    /// Takes a column's entry from a file whose type is the common one, or else makes an entry that
    /// asks for no other type.
    fn take_entry(&mut self, field: &Field) -> Option<Object> {
        let mut known = self.entries.remove(field.name())?;
        let common = field.data_type();
        let is_common = |own: &DataType| match (own, common) {
            (DataType::Dictionary(_, own), DataType::Dictionary(_, common)) => own == common,
            _ => own == common,
        };
        let wants_mask = known.iter().any(|(_, entry)| is_masked(entry));
        let fitting =
            known.iter().position(|(own, it)| is_common(own) && is_masked(it) == wants_mask);
        let (_, mut entry) = known.swap_remove(fitting.unwrap_or(0));
        if fitting.is_none() {
            // Arrow and pandas have the same names for these.
            let is_masked = wants_mask && (common.is_integer() || common.is_floating());
            let dtype = if is_masked { common.to_string() } else { "object".into() };
            entry.insert("pandas_type".into(), Value::String(dtype.to_lowercase()));
            entry.insert("numpy_type".into(), Value::String(dtype));
            entry.insert("metadata".into(), Value::Null);
        }
        if is_unnamed_level(field.name()) && !self.levels().contains(field.name()) {
            entry.insert("name".into(), Value::String(field.name().clone()));
        }
        Some(entry)
    }
}
