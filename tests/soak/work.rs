//! The kinds of work. Each round checks all that it gets back, and panics at a wrong value.

use std::sync::Arc;

use arrow_select::take::take_record_batch;
use parquet::arrow::ArrowWriter;
use parquet::basic::Compression;
use parquet::file::properties::WriterProperties;
use pinframe::arrow_array::cast::AsArray;
use pinframe::arrow_array::types::{Float32Type, Int64Type};
use pinframe::arrow_array::{
    ArrayRef, Float64Array, Int64Array, RecordBatch, StringArray, UInt32Array,
};
use pinframe::{
    DataLoader, DataLoaderOptions, Decoder, Device, LoadOptions, Loader, Minibatch, Query, Result,
    Scalar, TensorSpec, TensorType, col, len,
};
use rand::Rng;
use rand::rngs::StdRng;
use tempfile::NamedTempFile;

type Round = fn(&Workload, &Device, &mut StdRng) -> Result<()>;

pub(crate) const KINDS: [(&str, Round); 4] = [
    ("transfers", Workload::transfer),
    ("loads", Workload::load),
    ("questions", Workload::ask),
    ("epochs", Workload::train),
];

/// An epoch reads the file this many times, which is more than the device's budget.
const COPIES: usize = 4;
const BUDGET_IN_FILES: usize = 3;
const ROW_GROUPS: usize = 8;

/// A table whose rows follow from their numbers, and the same as a file.
pub(crate) struct Workload {
    table: RecordBatch,
    file: NamedTempFile,
}

fn price_of(id: i64) -> Option<f64> {
    (id % 11 != 3).then(|| (id * 7919 % 10_000) as f64 / 4.0)
}

fn ids_of(rows: &RecordBatch) -> &[i64] {
    rows.column(0).as_primitive::<Int64Type>().values()
}

/// It avoids Arrow's filter, which grows a vector. glibc grows one in whichever arena its first block came from, and
/// the memory that stayed there would pass for pinframe's.
fn dearer_than(rows: &RecordBatch, least: f64) -> RecordBatch {
    let ids = ids_of(rows);
    let is_dear = |&row: &u32| price_of(ids[row as usize]).is_some_and(|price| price > least);
    let mut kept = Vec::with_capacity(ids.len());
    kept.extend((0..ids.len() as u32).filter(is_dear));
    take_record_batch(rows, &UInt32Array::from(kept)).unwrap()
}

impl Workload {
    pub(crate) fn new(rows: usize) -> Self {
        let ids = || 0..rows as i64;
        let name_of = |id| (id % 13 != 5).then(|| format!("trip {:x}", id * 2_654_435_761));
        let table = RecordBatch::try_from_iter([
            ("id", Arc::new(Int64Array::from_iter_values(ids())) as ArrayRef),
            ("price", Arc::new(Float64Array::from_iter(ids().map(price_of)))),
            ("name", Arc::new(StringArray::from_iter(ids().map(name_of)))),
        ])
        .unwrap();
        let file = NamedTempFile::new().unwrap();
        let snappy = WriterProperties::builder().set_compression(Compression::SNAPPY).build();
        let mut writer = ArrowWriter::try_new(&file, table.schema(), Some(snappy)).unwrap();
        for group in 0..ROW_GROUPS {
            let (start, end) = (rows * group / ROW_GROUPS, rows * (group + 1) / ROW_GROUPS);
            writer.write(&table.slice(start, end - start)).and_then(|()| writer.flush()).unwrap();
        }
        writer.close().unwrap();
        Self { table, file }
    }

    /// Every round fits it alone, and not all fit together.
    pub(crate) fn device_budget(&self) -> usize {
        BUDGET_IN_FILES * 36 * self.table.num_rows()
    }

    /// Returns from one row to half of all, with each order of magnitude as likely.
    fn some_rows(&self, random: &mut StdRng) -> RecordBatch {
        let all = self.table.num_rows();
        let rows = ((all / 2) as f64).powf(random.random()) as usize;
        self.table.slice(random.random_range(0..all - rows), rows)
    }

    fn some_decoder(random: &mut StdRng) -> LoadOptions {
        let decoders = [Decoder::Auto, Decoder::Host, Decoder::Device];
        LoadOptions::new().decoder(decoders[random.random_range(0..decoders.len())])
    }

    fn transfer(&self, device: &Device, random: &mut StdRng) -> Result<()> {
        let rows = self.some_rows(random);
        assert!(device.download(&device.upload(&rows)?)? == rows);
        Ok(())
    }

    fn load(&self, device: &Device, random: &mut StdRng) -> Result<()> {
        let mut expected = self.some_rows(random);
        let first = ids_of(&expected)[0] as usize;
        let mut loader = Loader::file(&self.file).rows(first..first + expected.num_rows());
        if random.random() {
            let least = random.random_range(0.0..2500.0);
            loader = loader.filter(col("price").gt(least));
            expected = dearer_than(&expected, least);
        }
        let loaded = device.load(loader.open()?, &Self::some_decoder(random))?;
        assert!(device.download(&loaded)?.columns() == expected.columns());
        Ok(())
    }

    fn ask(&self, device: &Device, random: &mut StdRng) -> Result<()> {
        let (rows, least) = (self.some_rows(random), random.random_range(0.0..2500.0));
        let (condition, expected) = (col("price").gt(least), dearer_than(&rows, least));
        let query = Query::new(device, device.upload(&rows)?);
        let totals = [expected.num_rows() as i128, ids_of(&expected).iter().sum::<i64>().into()];
        let answers = query.reduce_where(&condition, &[len(), col("id").sum()])?;
        assert_eq!(answers, totals.map(Scalar::Integer));
        let kept = device.contiguous(query.filter(&condition)?.table())?;
        assert!(device.download(&kept)? == expected);
        Ok(())
    }

    /// Runs an epoch of tables or of tensors. Half of them are left early.
    fn train(&self, device: &Device, random: &mut StdRng) -> Result<()> {
        let rows = self.table.num_rows();
        let mut options = DataLoaderOptions::new(random.random_range(rows / 100..rows / 50))
            .shuffle(true)
            .seed(random.random())
            .load_options(Self::some_decoder(random));
        if random.random() {
            let prices = TensorSpec::matrix(["price"]).dtype(TensorType::Float32).fill(-1);
            options = options.tensor("id", TensorSpec::column("id")).tensor("price", prices);
        }
        let files = Loader::files([&self.file; COPIES]).open()?;
        let mut loader = DataLoader::new(device, files, &options)?;
        let steps = random.random_range(0..2 * loader.len());
        let mut seen = vec![0; rows];
        for step in loader.next_epoch()?.take(steps) {
            for &id in self.checked_ids(device, &step?)?.as_primitive::<Int64Type>().values() {
                seen[id as usize] += 1;
            }
        }
        let fewest = if steps >= loader.len() { COPIES } else { 0 };
        assert!(seen.iter().all(|count| (fewest..=COPIES).contains(count)));
        Ok(())
    }

    fn checked_ids(&self, device: &Device, step: &Minibatch) -> Result<ArrayRef> {
        if let Some(table) = step.table() {
            let rows = device.download(table)?;
            let expected = take_record_batch(&self.table, rows.column(0)).unwrap();
            assert!(rows.columns() == expected.columns());
            return Ok(rows.column(0).clone());
        }
        let [ids, prices] = ["id", "price"].map(|name| step.tensor(name).unwrap());
        // An export's memory goes back to the pool in a way of its own.
        drop(device.export_dlpack(prices)?);
        let (ids, prices) = (device.download(ids.values())?, device.download(prices.values())?);
        let expected = ids.as_primitive::<Int64Type>().values().iter();
        let expected = expected.map(|&id| price_of(id).unwrap_or(-1.0) as f32);
        assert!(prices.as_primitive::<Float32Type>().values().iter().copied().eq(expected));
        Ok(ids)
    }
}
