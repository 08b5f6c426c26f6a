//! Reads an array in Fortran order, whose first index varies fastest, as if it were in C order.

use std::sync::Arc;

use crate::error::Result;
use crate::io::chunk::ValueReader;

pub(super) struct Fortran {
    /// The elements in the file's order.
    pub(super) stored: Arc<dyn ValueReader>,
    pub(super) width: usize,
    pub(super) rows: usize,
    pub(super) row_shape: Vec<usize>,
}

impl ValueReader for Fortran {
    /// Reads one run of the file for each position in a row, since a position's values lie
    /// together.
    fn read(&self, first: usize, out: &mut [u8]) -> Result<()> {
        let Self { stored, width, rows, row_shape } = self;
        let each: usize = row_shape.iter().product();
        let count = out.len() / width.max(&1);
        let mut run = Vec::new();
        for index in 0..count.min(each) {
            let row = (first + index) / each;
            let mut position = (first + index) % each;
            let mut run_index = 0;
            for &len in row_shape.iter().rev() {
                run_index = run_index * len + position % len;
                position /= len;
            }
            run.resize((count - index).div_ceil(each) * width, 0);
            stored.read(run_index * rows + row, &mut run)?;
            let out = &mut out[index * width..];
            match width {
                4 => scatter::<4>(&run, out, each),
                8 => scatter::<8>(&run, out, each),
                _ => {
                    for (from, to) in run.chunks(*width).zip(out.chunks_mut(each * width)) {
                        to[..*width].copy_from_slice(from);
                    }
                }
            }
        }
        Ok(())
    }
}

fn scatter<const N: usize>(run: &[u8], out: &mut [u8], step: usize) {
    let places = out.as_chunks_mut::<N>().0.iter_mut().step_by(step);
    for (to, from) in places.zip(run.as_chunks().0) {
        *to = *from;
    }
}
