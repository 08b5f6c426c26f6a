//! Sums the squares of a file's Int64 and Float64 columns within 1 GiB of the GPU, whatever the
//! file's size. A kernel works on each batch while the next ones load.
//!
//!     cargo run --release --example out_of_core [FILE]

use std::env;
use std::error::Error;
use std::time::Instant;

use cudarc::driver::sys::CUevent_flags::CU_EVENT_DEFAULT;
use cudarc::driver::{CudaContext, LaunchConfig, PushKernelArg};
use pinframe::arrow_schema::DataType::{Float64, Int64};
use pinframe::{Device, DeviceSelector, LoadOptions, Loader};

const GRID: LaunchConfig =
    LaunchConfig { grid_dim: (1024, 1, 1), block_dim: (256, 1, 1), shared_mem_bytes: 0 };

fn main() -> Result<(), Box<dyn Error>> {
    let path = env::args_os().nth(1).unwrap_or("datasets/flights.parquet".into());
    let device =
        Device::builder().device(DeviceSelector::Cuda(0)).device_budget(1 << 30).build()?;
    let stream = CudaContext::new(0)?.new_stream()?;
    let module = stream.context().load_module(include_str!("out_of_core.ptx").into())?;
    let add_squares = module.load_function("add_squares")?;
    let mut total = stream.alloc_zeros(1)?;

    let schema = Loader::file(&path).open()?.schema().clone();
    let numbers = schema.fields().iter().filter(|it| [Int64, Float64].contains(it.data_type()));
    let dataset = Loader::file(&path).columns(numbers.map(|field| field.name())).open()?;

    let start = Instant::now();
    let mut busy_seconds = 0.0;
    let mut rows = 0;
    for batch in device.load_batches(dataset, &LoadOptions::new().cast_lossy(Int64, Float64))? {
        let batch = batch?;
        let fill = |column| device.fill_null(column, 0.0);
        let columns = batch.columns().iter().map(fill).collect::<Result<Vec<_>, _>>()?;

        let loan = device.lend(&stream)?;
        let values =
            columns.iter().map(|it| loan.values::<f64>(it)).collect::<Result<Vec<_>, _>>()?;
        let began = stream.record_event(Some(CU_EVENT_DEFAULT))?;
        for values in &values {
            let len = batch.num_rows();
            let mut launch = stream.launch_builder(&add_squares);
            // SAFETY: the arguments are those of out_of_core.cu, and there are `len` values.
            unsafe { launch.arg(values).arg(&len).arg(&mut total).launch(GRID)? };
        }
        let ended = stream.record_event(Some(CU_EVENT_DEFAULT))?;
        drop(values);
        loan.end()?;
        busy_seconds += f64::from(began.elapsed_ms(&ended)?) / 1e3;
        rows += batch.num_rows();
    }
    let seconds = start.elapsed().as_secs_f64();

    let total: f64 = stream.clone_dtoh(&total)?[0];
    println!("{rows} rows in {seconds:.3} s; their squares sum to {total:e}");
    println!("the GPU waited for data {:.1}% of the time", 100.0 * (1.0 - busy_seconds / seconds));
    Ok(())
}
