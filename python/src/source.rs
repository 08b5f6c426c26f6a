//! A producer's stream of host batches, which an upload or a load reads.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use pinframe::Result;
use pinframe::arrow_array::RecordBatch;
use pinframe::arrow_array::ffi::FFI_ArrowSchema;
use pinframe::arrow_array::ffi_stream::FFI_ArrowArrayStream;
use pinframe::arrow_schema::SchemaRef;
use pinframe::bindings::{self, Root};
use pyo3::prelude::*;

use crate::capsules::{Capsule, CapsuleStruct};
use crate::exit::or_stop_at_exit;
use crate::failure::{CallResult, Failure};
use crate::gil::{CustomDrop, adopt, adopt_thread_safe, wait};

pub(crate) enum Batches {
    /// All the batches of a frame or a table.
    InMemory(Vec<RecordBatch>),
    /// A reader, which runs its user's code, so that only the user's thread may pull it.
    Reader(Box<dyn Iterator<Item = Result<RecordBatch>> + Send>),
}

#[pyclass(frozen, module = "pinframe._native")]
pub(crate) struct Source {
    pub(crate) schema: SchemaRef,
    #[pyo3(get)]
    is_column: bool,
    batches: Mutex<Option<Batches>>,
    failure: Arc<OnceLock<String>>,
}

impl Source {
    pub(crate) fn take(&self) -> CallResult<Batches> {
        self.batches.lock().take().ok_or_else(|| Failure::Input("it is read already".into()))
    }
}

#[pymethods]
impl Source {
    /// Opens a stream. A struct is taken for a table, unless the caller knows that it `is_column`.
    #[new]
    fn new(
        py: Python<'_>,
        stream: Capsule<'_>,
        is_column: bool,
        is_in_memory: bool,
        is_thread_safe: bool,
    ) -> CallResult<Self> {
        let stream = CustomDrop::with_gil(FFI_ArrowArrayStream::take(&stream)?);
        wait(py, || -> Result<Self> {
            let mut root = Root::Batch;
            let failure = Arc::new(OnceLock::new());
            let adopt = if is_thread_safe { adopt_thread_safe } else { adopt };
            let root_of = |schema: &FFI_ArrowSchema| {
                root = bindings::root_of(schema, is_column);
                root
            };
            // SAFETY: the producer's promise.
            let open = || unsafe { bindings::read_stream(stream, root_of, adopt) };
            let (schema, mut batches) = or_stop_at_exit(open)?;
            let noted = failure.clone();
            let batches = std::iter::from_fn(move || {
                let batch = or_stop_at_exit(|| batches.next())?;
                if let Err(error) = &batch {
                    noted.get_or_init(|| error.to_string());
                }
                Some(batch)
            });
            let batches = if is_in_memory {
                Batches::InMemory(batches.collect::<Result<_>>()?)
            } else {
                Batches::Reader(Box::new(batches))
            };
            Ok(Self {
                schema,
                is_column: root == Root::Column,
                batches: Some(batches).into(),
                failure,
            })
        })
    }

    /// Returns the producer's error, if it has failed. A load reports that only after the rows
    /// before it.
    fn failure(&self) -> Option<&String> {
        self.failure.get()
    }

    fn names(&self) -> Vec<&str> {
        self.schema.fields().iter().map(|field| field.name().as_str()).collect()
    }

    fn metadata(&self, key: &str) -> Option<&String> {
        self.schema.metadata().get(key)
    }
}
