// The module that moves rows about. It knows widths and layouts, and no types.

#include "copy.cuh"
#include "extents.cuh"
#include "gather.cuh"
#include "masks.cuh"
#include "scan.cuh"
