//! Each kernel's argument, and its twin: the plain Rust that says what it does, and does it on the
//! host device. The files here match those under `kernels/`, and each struct matches its namesake
//! word for word. An address of zero stands for "none".

mod common;
mod copy;
mod extents;
mod gather;
mod masks;
mod numbers;
mod numeric;
mod scan;

use std::ffi::CStr;

pub(super) use self::common::*;
pub(super) use self::copy::*;
pub(super) use self::extents::*;
pub(super) use self::gather::*;
pub(super) use self::masks::*;
#[cfg(feature = "bindings")]
pub(crate) use self::numbers::nearest_f16;
pub(super) use self::numbers::*;
pub(super) use self::numeric::*;
pub(super) use self::scan::*;
use crate::driver::{Memory, Module};

static RESHAPE: Module =
    Module { name: "reshape", ptx: include_str!("../../../kernels/reshape.ptx") };
static NUMERIC: Module =
    Module { name: "numeric", ptx: include_str!("../../../kernels/numeric.ptx") };

pub(super) trait Kernel: Copy + Send + 'static {
    const NAME: &CStr;
    const MODULE: &Module = &RESHAPE;

    fn blocks(&self) -> u64;

    fn shared_bytes(&self) -> u64 {
        0
    }

    fn twin(&self, memory: &Memory);
}

#[cfg(test)]
mod tests {
    use super::*;

    fn declaration<K: Kernel>() -> (&'static str, String) {
        let name = K::NAME.to_str().unwrap();
        (K::MODULE.ptx, format!(".b8 {name}_param_0[{}]", size_of::<K>()))
    }

    #[test]
    fn each_kernel_has_a_twin_with_an_argument_of_its_size() {
        macro_rules! declarations {
            ($($kernel:ty),*) => { [$(declaration::<$kernel>()),*] };
        }
        let twins = declarations!(
            AndBits,
            CheckAscending,
            Convert,
            CopyBits,
            CopyBytes,
            CountBits,
            GatherBits,
            GatherValues,
            Interleave,
            ListBits,
            MarkRows,
            MeasureRanges,
            MeasureRuns,
            MeasureUnion,
            MeasureViews,
            PackBytes,
            PatchNulls,
            PlaceOffsets,
            PlaceRunEnds,
            PlaceSizes,
            RankRows,
            RepointViews,
            ResolveIndices,
            ScanTiles,
            Search,
            ShiftIntegers,
            ShiftUnion,
            ShiftViews,
            SpreadBytes,
            SpreadIndices,
            StoreWords,
            SumTiles,
            Survey
        );
        for (ptx, declaration) in &twins {
            assert!(ptx.contains(declaration), "{declaration}");
        }
        let entries = [&RESHAPE, &NUMERIC].map(|module| module.ptx.matches(".entry ").count());
        assert_eq!(twins.len(), entries.iter().sum());
    }
}
