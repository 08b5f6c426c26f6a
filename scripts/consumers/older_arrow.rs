//! An application on an older arrow-rs, whose batches reach pinframe through the C stream.

use std::error::Error;
use std::sync::Arc;

use arrow_array::ffi_stream::{ArrowArrayStreamReader, FFI_ArrowArrayStream as OurStream};
use arrow_array::types::Int32Type;
use arrow_array::{ArrayRef, Int64Array, ListArray, RecordBatch, RecordBatchIterator, StringArray};
use pinframe::Device;
use pinframe::arrow_array::ffi_stream::FFI_ArrowArrayStream as TheirStream;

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
    let sent = [batch.clone(), batch.slice(1, 2)];

    let device = Device::auto()?;
    let reader = RecordBatchIterator::new(sent.clone().map(Ok), batch.schema());
    let mut stream = OurStream::new(Box::new(reader));
    // SAFETY: both types are the C interface's struct, and `from_raw` leaves this one released.
    let table = unsafe { device.upload_c_stream(TheirStream::from_raw((&raw mut stream).cast()))? };

    let mut stream = device.download_c_stream(&table)?;
    // SAFETY: as above.
    let reader = unsafe { ArrowArrayStreamReader::from_raw((&raw mut stream).cast()) }?;
    assert_eq!(reader.collect::<Result<Vec<_>, _>>()?, sent);
    println!("{} rows came back unchanged", table.num_rows());
    Ok(())
}
