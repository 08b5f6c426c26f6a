//! Other libraries' forms of Arrow data.

mod c_stream;

pub(crate) use c_stream::read_c_stream;
