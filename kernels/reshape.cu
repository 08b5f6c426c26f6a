// The module that moves rows about. It knows widths and layouts, and no types.

#include "copy.cuh"
#include "gather.cuh"
#include "ranges.cuh"
#include "masks.cuh"
#include "scan.cuh"
#include "shuffle.cuh"
#include "take_text.cuh"
