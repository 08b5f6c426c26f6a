//! An application on an older arrow-rs, which turns on pinframe's feature `arrow-58`. Its batches
//! and readers go to the device and come back, and the conversions copy no data.

#![forbid(unsafe_code)]

use std::error::Error;
use std::sync::Arc;

use arrow_array::types::Int32Type;
use arrow_array::{ArrayRef, Int64Array, ListArray, RecordBatch, RecordBatchIterator, StringArray};
use pinframe::arrow_58::{export_batch, export_reader, import_batch, import_reader, import_schema};
use pinframe::{Device, DeviceTable};

fn main() -> Result<(), Box<dyn Error>> {
    let delays = Int64Array::from(vec![Some(11), None, Some(-4)]);
    let origins = StringArray::from(vec![None, Some("EWR"), Some("JFK")]);
    let gates = [Some(vec![Some(7), None]), Some(vec![]), Some(vec![Some(21)])];
    let gates = ListArray::from_iter_primitive::<Int32Type, _, _>(gates);
    let batch = RecordBatch::try_from_iter([
        ("delay", Arc::new(delays) as ArrayRef),
        ("origin", Arc::new(origins)),
        ("gates", Arc::new(gates)),
    ])?;
    let device = Device::auto()?;

    // One batch goes there and back.
    let resident = device.upload(&import_batch(&batch)?)?;
    assert_eq!(export_batch(&device.download(&resident)?)?, batch);

    // A reader becomes a table on the device.
    let sent = [batch.clone(), batch.slice(1, 2)];
    let reader = RecordBatchIterator::new(sent.clone().map(Ok), batch.schema());
    let batches = device.upload_stream(import_reader(reader)?).collect::<Result<_, _>>()?;
    let table = DeviceTable::try_new(import_schema(&batch.schema())?, batches)?;

    // The table becomes a reader again, which downloads as it is read.
    let reader = export_reader(table.schema(), device.download_stream(table.batches()))?;
    assert_eq!(reader.collect::<Result<Vec<_>, _>>()?, sent);
    println!("{} rows came back unchanged", table.num_rows());
    Ok(())
}
