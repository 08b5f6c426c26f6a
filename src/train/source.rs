//! The rows that a training loader draws from: a resident table, or files that it loads a window at a time.

use std::sync::Arc;

use arrow_array::UInt64Array;
use arrow_schema::SchemaRef;
#[cfg(feature = "files")]
use parking_lot::Mutex;

use super::DataLoaderOptions;
use super::list_lengths::{ListLengths, has_varying_lists};
use super::order::{DealtSplits, WindowPlan};
use crate::column::{DeviceBatch, DeviceColumn, DeviceTable, Tabular, categories_of};
use crate::compute::Compute;
use crate::device::Device;
use crate::error::{Error, Result};
#[cfg(feature = "files")]
use crate::io::SplitDataset;
use crate::io::sample::{Digest, spread};
use crate::io::{Dataset, Portion};
use crate::order_constants::IDENTIFYING_ROWS;

/// What a [`DataLoader`](super::DataLoader) takes: a [`DeviceTable`], a [`DeviceBatch`] or a [`Dataset`] of files.
#[derive(Debug)]
#[non_exhaustive]
pub enum TrainingData {
    /// Rows that are on the device. The loader shares their memory.
    Resident(DeviceTable),
    /// Rows that are in files.
    Files(Box<Dataset>),
}

impl From<DeviceTable> for TrainingData {
    fn from(table: DeviceTable) -> Self {
        Self::Resident(table)
    }
}

impl From<DeviceBatch> for TrainingData {
    fn from(batch: DeviceBatch) -> Self {
        Self::Resident(batch.into())
    }
}

impl From<Dataset> for TrainingData {
    fn from(dataset: Dataset) -> Self {
        Self::Files(dataset.into())
    }
}

pub(super) struct RowSource {
    rows: StoredRows,
    pub(super) schema: SchemaRef,
    pub(super) split_rows: Vec<usize>,
    pub(super) row_bytes: usize,
    pub(super) window_rows: usize,
    pub(super) digest: u64,
    pub(super) list_lengths: ListLengths,
}

enum StoredRows {
    /// If the table was filtered, it comes with the filter's mask.
    Resident(DeviceTable, Option<DeviceColumn>),
    /// If all rows fit one window, they are kept once they are loaded.
    #[cfg(feature = "files")]
    Files(Box<SplitDataset>, Option<Mutex<Option<DeviceTable>>>),
}

/// A window's rows on the device.
pub(super) struct LoadedWindow {
    pub(super) plan: WindowPlan,
    pub(super) table: DeviceTable,
    portions: Vec<Portion>,
}

impl RowSource {
    pub(super) fn open(
        device: &Device,
        data: TrainingData,
        options: &DataLoaderOptions,
        window_bytes: usize,
    ) -> Result<Self> {
        let columns = options.tensors.iter().flat_map(|(_, spec)| spec.columns());
        let mut names: Vec<&str> = columns.map(String::as_str).collect();
        names.sort_unstable();
        names.dedup();
        let names = Some(&names[..]).filter(|_| !options.tensors.is_empty());
        match data {
            TrainingData::Resident(table) => {
                let mut table = names.map_or(Ok(table.clone()), |names| table.select(names))?;
                if let Some(mask) = &options.mask {
                    table = device.compute.filter(&table, mask)?;
                }
                Self::of_table(device, table, options, window_bytes)
            }
            #[cfg(feature = "files")]
            TrainingData::Files(dataset) => {
                let mut load = options.load.clone();
                // A load would otherwise plan with all the memory that the steps need too.
                load.spare_bytes = window_bytes;
                let files = SplitDataset::new(*dataset, names, load)?;
                Self::of_files(device, files, options, window_bytes)
            }
            #[cfg(not(feature = "files"))]
            TrainingData::Files(_) => Err(crate::io::read_only_once()),
        }
    }

    fn of_table(
        device: &Device,
        mut table: DeviceTable,
        options: &DataLoaderOptions,
        window_bytes: usize,
    ) -> Result<Self> {
        check_tensors(options, table.schema())?;
        let (rows, bytes) = (table.num_rows(), table.bytes());
        // A take from one batch is faster, and only one batch has one dictionary.
        let has_codes = with_own_codes(options, table.schema()).is_some();
        if table.batches().len() > 1 && (bytes <= window_bytes || has_codes) {
            table = device.compute.join(&table)?.into();
        }
        let mut digest = digest_of_names(table.schema());
        if rows > 0 {
            let sampled = spread(rows, IDENTIFYING_ROWS).map(|row| row as u64);
            let indices = device.upload(&UInt64Array::from_iter_values(sampled))?;
            for column in device.download(&device.take(&table, &indices)?)?.columns() {
                digest.add_values(column);
            }
        }
        let mut list_lengths = lengths_to_find(options, table.schema());
        list_lengths.search(device, &table)?;
        Ok(Self {
            list_lengths,
            schema: table.schema().clone(),
            rows: StoredRows::Resident(table, options.mask.clone()),
            split_rows: vec![rows],
            row_bytes: bytes.div_ceil(rows.max(1)),
            window_rows: rows,
            digest: digest.0,
        })
    }

    #[cfg(feature = "files")]
    fn of_files(
        device: &Device,
        mut files: SplitDataset,
        options: &DataLoaderOptions,
        window_bytes: usize,
    ) -> Result<Self> {
        let (compute, schema) = (&device.compute, files.schema.clone());
        check_tensors(options, &schema)?;
        let mut digest = digest_of_names(&schema);
        files.identify(&mut digest)?;
        let row_bytes = files.row_bytes(compute)?;
        let window_rows = (window_bytes / row_bytes).max(options.batch_size);
        files.cut_for(window_rows);
        let split_rows = files.count(compute, &mut digest)?;
        let rows: usize = split_rows.iter().sum();

        if let Some(name) = with_own_codes(options, &schema)
            && (rows > window_rows || files.num_files > 1)
        {
            return Err(Error::invalid_argument(format!(
                "files and row groups may each number the categories of {name:?} in their own way; \
                 give `codes` the list of categories"
            )));
        }
        let budget = compute.engine.pools.device.usage().budget;
        let needed = rows.min(window_rows).saturating_mul(row_bytes);
        if needed > budget {
            return Err(Error::invalid_argument(format!(
                "a window of {needed} bytes does not fit the device's budget of {budget}; \
                 lower window_bytes or batch_size"
            )));
        }
        let mut list_lengths = lengths_to_find(options, &schema);
        for (split, &rows) in split_rows.iter().enumerate().filter(|(_, rows)| **rows > 0) {
            if list_lengths.are_known() {
                break;
            }
            let rows = files.load(compute, &[Portion { split, rows: 0..rows }])?;
            list_lengths.search(device, &rows.into())?;
        }
        let rows = StoredRows::Files(files.into(), (rows <= window_rows).then(Mutex::default));
        Ok(Self {
            rows,
            schema,
            split_rows,
            row_bytes,
            window_rows,
            digest: digest.0,
            list_lengths,
        })
    }

    /// Blocks until a window's rows are on the device.
    #[cfg_attr(not(feature = "files"), expect(unused_variables))]
    pub(super) fn load(
        &self,
        compute: &Compute,
        splits: &DealtSplits,
        plan: WindowPlan,
    ) -> Result<LoadedWindow> {
        let portions = splits.portions(&plan.rows);
        let table = match &self.rows {
            StoredRows::Resident(table, _) => table.clone(),
            #[cfg(feature = "files")]
            StoredRows::Files(files, None) => files.load(compute, &portions)?.into(),
            #[cfg(feature = "files")]
            StoredRows::Files(files, Some(kept)) => {
                // Two passes at once may both load it, so that neither waits where it cannot be cancelled.
                let known = kept.lock().clone();
                let table =
                    known.map_or_else(|| files.load(compute, &portions).map(Into::into), Ok)?;
                kept.lock().get_or_insert(table).clone()
            }
        };
        Ok(LoadedWindow { plan, table, portions })
    }

    /// Returns the position in the source of one of a window's rows.
    #[cfg_attr(not(feature = "files"), expect(unused_variables))]
    pub(super) fn source_row(
        &self,
        compute: &Compute,
        LoadedWindow { portions, .. }: &LoadedWindow,
        row: usize,
    ) -> Result<usize> {
        match &self.rows {
            StoredRows::Resident(_, None) => Ok(row),
            StoredRows::Resident(_, Some(mask)) => {
                let kept = compute.kept_row_numbers((&mask.to_table()).into(), mask)?;
                compute.fetch_row_number(&kept, row)
            }
            #[cfg(feature = "files")]
            StoredRows::Files(files, _) => files.source_row(compute, portions, row),
        }
    }
}

fn check_tensors(options: &DataLoaderOptions, schema: &SchemaRef) -> Result<()> {
    for (position, (name, spec)) in options.tensors.iter().enumerate() {
        if options.tensors[..position].iter().any(|(earlier, _)| Arc::eq(earlier, name)) {
            return Err(Error::invalid_argument(format!("two tensors are named {name:?}")));
        }
        spec.check(schema)?;
    }
    Ok(())
}

/// Returns the name of a column whose codes would follow its dictionary. An Enum's follow its field.
fn with_own_codes<'a>(options: &'a DataLoaderOptions, schema: &SchemaRef) -> Option<&'a String> {
    let is_enum = |name| schema.field_with_name(name).is_ok_and(|it| categories_of(it).is_some());
    let specs = options.tensors.iter().filter(|(_, spec)| spec.has_own_codes());
    specs.flat_map(|(_, spec)| spec.columns()).find(|name| !is_enum(name))
}

fn lengths_to_find(options: &DataLoaderOptions, schema: &SchemaRef) -> ListLengths {
    let specs = options.tensors.iter().map(|(_, spec)| spec);
    let specs = specs.filter(|spec| spec.is_row_wise() && spec.row_bytes(schema).is_none());
    let varies = |name: &&str| {
        schema.field_with_name(name).is_ok_and(|it| has_varying_lists(it.data_type()))
    };
    ListLengths::of(specs.flat_map(|spec| spec.columns()).map(String::as_str).filter(varies))
}

fn digest_of_names(schema: &SchemaRef) -> Digest {
    let mut digest = Digest::new();
    for field in schema.fields() {
        digest.add_bytes(field.name().as_bytes());
    }
    digest
}
