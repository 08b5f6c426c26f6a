//! The native half of the Python package, which `pinframe/_native.pyi` describes. The package's own
//! classes wrap it, and have the documentation.

mod arguments;
mod capsules;
mod chunks;
mod device;
mod exit;
mod export;
mod failure;
mod gil;
mod host;
mod import;
mod ipc;
mod load;
mod objects;
mod progress;
mod query;
mod resident;
mod schema;
mod source;
mod sparse;
mod tensor;
mod train;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::{
        device::{Device, list_devices, memory_limit},
        exit::shut_down,
        host::{Host, HostBuffer},
        import::{Importer, Upload, device_type_of},
        ipc::{from_ipc, to_ipc},
        load::{Dataset, Stream, open_dataset},
        objects::{Filling, fill_with_none, is_all_none},
        query::{Expr, Growing},
        resident::{Resident, side_by_side},
        schema::{Schema, one_below_another},
        source::Source,
        sparse::Sparse,
        tensor::{Tensor, TensorSpec},
        train::{DataLoader, Epoch},
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_export]
    const MIN_CONVERTED_ROWS: usize = pinframe::bindings::MIN_CONVERTED_ROWS;
}
